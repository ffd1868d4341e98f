/* Covers a product of panels and tokens with a multiplier's tiles, on one thread. */
#pragma once

#include "engine/cpu/kernels.h"

enum {
    BH_UNPACKED_BYTES = 16384
};

struct bh_tiling {
    const struct bh_multiplier *multiplier;
    /* Tiles take up to BH_MOST_TILE_PANELS at once, so both this list and each token's sums are
     * padded to a multiple of that; the padding repeats any panel. Panels that are that far apart
     * in the list are best consecutive in memory. */
    const uint8_t *const *panels;
    size_t panel_count;
    const uint8_t *const *inputs;
    size_t token_count;
    size_t columns;
    float *sums; /* [token][panel][16], added to */
    size_t sums_stride;
    const uint8_t *next_panel; /* what this thread will probably read afterwards; never NULL */
    uint8_t *unpacked;         /* scratch of BH_UNPACKED_BYTES, aligned to 64 */
};

void bh_tiling_run(const struct bh_tiling *tiling);
