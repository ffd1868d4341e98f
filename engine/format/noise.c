/* A linear congruential generator, with Knuth's constants, and blocks of every type. */
#include "engine/format/noise.h"

#include <math.h>
#include <string.h>

size_t bh_noise_below(uint64_t *state, size_t limit)
{
    *state = *state * 6364136223846793005ULL + 1442695040888963407ULL;
    return (size_t)((*state >> 32) * limit >> 32);
}

float bh_noise_between(uint64_t *state, float low, float high)
{
    return low + (high - low) * (float)bh_noise_below(state, 1 << 24) * 0x1p-24F;
}

void bh_noise_scales(uint64_t *state, enum bh_type type, uint8_t *block, float size)
{
    struct bh_form form = bh_form_of(type);
    float largest_code = (float)(form.zero ? form.zero : 1 << (form.code_bits - 1));
    float largest_group = form.grid ? 16 * BH_GRID_UNIT(form.grid) : form.code_bits == 2 ? 16 : 64;
    float largest = largest_code * (form.block_size > 32 ? largest_group : 1);
    uint16_t scales[2];
    for (int at = 0; at < 2; at++)
        scales[at] = bh_half_from_float(bh_noise_between(state, -size, size) / largest);

    if (form.scale_is_exponent) {
        block[0] = (uint8_t)(128 + ilogbf(size / 8) - (int)bh_noise_below(state, 3));
    } else if (form.grouping == BH_FLOAT_GROUPS) {
        for (int at = 0; at < 4; at++)
            block[at] =
                (uint8_t)(bh_half_from_float(bh_noise_between(state, 0, size) / (6 * 256)) >> 7);
    } else if (type == BH_TYPE_IQ1_M) {
        for (int at = 0; at < 4; at++)
            block[49 + 2 * at] = (uint8_t)((block[49 + 2 * at] & 15) | scales[0] >> 4 * at << 4);
    } else {
        size_t bytes = form.has_minimum ? 4 : 2;
        bool is_last = type == BH_TYPE_Q2_K || type == BH_TYPE_Q3_K || type == BH_TYPE_Q6_K;
        memcpy(block + (is_last ? bh_type_info(type)->block_bytes - bytes : 0), scales, bytes);
    }
}

void bh_noise_weights(uint64_t *state, enum bh_type type, uint8_t *stored, size_t count, float size)
{
    const struct bh_type_info *info = bh_type_info(type);
    for (size_t at = 0; at < count; at += info->block_size, stored += info->block_bytes) {
        float value = bh_noise_between(state, -size, size);
        uint16_t half = type == BH_TYPE_F16 ? bh_half_from_float(value)
                                            : (uint16_t)(bh_bits_from_float(value) >> 16);
        if (!info->decode) {
            memcpy(stored, type == BH_TYPE_F32 ? (void *)&value : (void *)&half, info->block_bytes);
            continue;
        }
        for (size_t byte = 0; byte < info->block_bytes; byte++)
            stored[byte] = (uint8_t)bh_noise_below(state, 256);
        bh_noise_scales(state, type, stored, size);
    }
}
