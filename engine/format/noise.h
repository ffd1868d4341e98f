/* Seeded random numbers and weights, for checking kernels. Any number will do as a first state. */
#pragma once

#include "engine/format/types.h"

size_t bh_noise_below(uint64_t *state, size_t limit);
float bh_noise_between(uint64_t *state, float low, float high);
/* Any bytes are valid codes, so only a block's scales have to be chosen. */
void bh_noise_scales(uint64_t *state, enum bh_type type, uint8_t *block, float size);
/* `count` weights of up to about `size`, as a file would store them. */
void bh_noise_weights(uint64_t *state, enum bh_type type, uint8_t *stored, size_t count,
                      float size);
