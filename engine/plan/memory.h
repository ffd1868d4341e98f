/* The memory that an engine's caller maps for it. */
#pragma once

#include <stddef.h>

#include "base/check.h"
#include "engine/plan/batch.h"

enum {
    BH_GPU_ALIGNMENT = 256
};

/* Item n lies at base + n * stride. Both are multiples of 64. */
struct bh_engine_array {
    void *base;
    size_t stride;
};

struct bh_engine_memory {
    const void *packed;
    struct bh_engine_array pages[BH_PAGE_GROUPS];
    struct bh_engine_array states;
};

/* What a plan needs of one GPU. */
struct bh_gpu_needs {
    size_t weight_bytes;
    size_t scratch_bytes;
    size_t page_bytes[BH_PAGE_GROUPS]; /* its part of each page */
    size_t state_bytes;
};

/* How many of each the GPUs have room for. */
struct bh_gpu_pools {
    size_t pages[BH_PAGE_GROUPS];
    size_t states;
};

static inline size_t bh_gpu_needs_total(const struct bh_gpu_needs *needs,
                                        const struct bh_gpu_pools *pools)
{
    size_t bytes = needs->weight_bytes + needs->scratch_bytes +
                   pools->states * bh_round_up(needs->state_bytes, BH_GPU_ALIGNMENT);
    for (int group = 0; group < BH_PAGE_GROUPS; group++)
        bytes += pools->pages[group] * bh_round_up(needs->page_bytes[group], BH_GPU_ALIGNMENT);
    return bytes;
}
