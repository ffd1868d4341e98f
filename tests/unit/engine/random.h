/* Seeded random weights and inputs for the engine's tests. */
#pragma once

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/format/noise.h"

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
    return bh_noise_below(&random_state, limit);
}

static inline float random_between(float low, float high)
{
    return bh_noise_between(&random_state, low, high);
}

static inline void set_scales(enum bh_type type, uint8_t *block, float size)
{
    bh_noise_scales(&random_state, type, block, size);
}

static inline void random_weights(enum bh_type type, uint8_t *stored, size_t count, float size)
{
    bh_noise_weights(&random_state, type, stored, count, size);
}
