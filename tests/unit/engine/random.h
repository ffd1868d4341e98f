/* Seeded random weights and inputs for the engine's tests. */
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/format/types.h"

__attribute__((weak)) uint64_t random_state; /* one for all the files of a test */

/* TEST_SEED repeats or varies a run. */
static inline int seed_randomness(void **state)
{
    (void)state;
    const char *given = getenv("TEST_SEED");
    random_state = given ? strtoull(given, NULL, 10) : 1;
    printf("seed %llu\n", (unsigned long long)random_state);
    return 0;
}

static inline size_t random_below(size_t limit)
{
    random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (size_t)((random_state >> 32) * limit >> 32);
}

static inline float random_between(float low, float high)
{
    return low + (high - low) * (float)random_below(1 << 24) * 0x1p-24F;
}

/* Any bytes are valid codes, so only a block's scales have to be chosen. */
static inline void set_scales(enum bh_type type, uint8_t *block, float size)
{
    struct bh_form form = bh_form_of(type);
    float largest_code = (float)(form.zero ? form.zero : 1 << (form.code_bits - 1));
    float largest_group = form.grid ? 16 * BH_GRID_UNIT(form.grid) : form.code_bits == 2 ? 16 : 64;
    float largest = largest_code * (form.block_size > 32 ? largest_group : 1);
    uint16_t scales[2];
    for (int at = 0; at < 2; at++)
        scales[at] = bh_half_from_float(random_between(-size, size) / largest);

    if (form.scale_is_exponent) {
        block[0] = (uint8_t)(128 + ilogbf(size / 8) - (int)random_below(3));
    } else if (form.grouping == BH_FLOAT_GROUPS) {
        for (int at = 0; at < 4; at++)
            block[at] = (uint8_t)(bh_half_from_float(random_between(0, size) / (6 * 256)) >> 7);
    } else if (type == BH_TYPE_IQ1_M) {
        for (int at = 0; at < 4; at++)
            block[49 + 2 * at] = (uint8_t)((block[49 + 2 * at] & 15) | scales[0] >> 4 * at << 4);
    } else {
        size_t bytes = form.has_minimum ? 4 : 2;
        bool is_last = type == BH_TYPE_Q2_K || type == BH_TYPE_Q3_K || type == BH_TYPE_Q6_K;
        memcpy(block + (is_last ? bh_type_info(type)->block_bytes - bytes : 0), scales, bytes);
    }
}

/* `count` weights of up to about `size`. */
static inline void random_weights(enum bh_type type, uint8_t *stored, size_t count, float size)
{
    const struct bh_type_info *info = bh_type_info(type);
    for (size_t at = 0; at < count; at += info->block_size, stored += info->block_bytes) {
        float value = random_between(-size, size);
        uint16_t half = type == BH_TYPE_F16 ? bh_half_from_float(value)
                                            : (uint16_t)(bh_bits_from_float(value) >> 16);
        if (!info->decode) {
            memcpy(stored, type == BH_TYPE_F32 ? (void *)&value : (void *)&half, info->block_bytes);
            continue;
        }
        for (size_t byte = 0; byte < info->block_bytes; byte++)
            stored[byte] = (uint8_t)random_below(256);
        set_scales(type, stored, size);
    }
}
