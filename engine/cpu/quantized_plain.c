/* Quantized matrices in plain C: the definition that the other instruction sets are tested against,
 * and what runs where there is none. A prepared block is a float scale and an int8 per column. */
#include <math.h>
#include <string.h>

#include "base/check.h"
#include "engine/cpu/forms.h"
#include "engine/cpu/kernels.h"
#include "engine/format/half.h"

BH_TEMPLATE void prepare(struct bh_form form, const float *row, size_t columns, uint8_t *prepared)
{
    for (const float *end = row + columns; row < end; row += form.block_size) {
        /* Compared as bits, a NaN is the largest of all, so it reaches the scale and the output. */
        uint32_t largest = 0;
        for (int at = 0; at < form.block_size; at++) {
            uint32_t magnitude = bh_bits_from_float(row[at]) & 0x7FFFFFFF;
            largest = BH_MAX(largest, magnitude);
        }
        float scale = bh_float_from_bits(largest) / 127;
        memcpy(prepared, &scale, sizeof scale);
        prepared += sizeof scale;
        for (int at = 0; at < form.block_size; at++)
            *prepared++ = isnormal(scale) ? (uint8_t)lrintf(row[at] * (1 / scale)) : 0;
    }
}

BH_TEMPLATE float multiply_block(struct bh_form form, const struct bh_block *block,
                                 const int8_t *input)
{
    int total = 0;
    float float_total = 0;
    int minimums = 0;
    for (int group = 0; group < form.block_size / form.group_size; group++) {
        int products = 0;
        int inputs = 0;
        for (int at = group * form.group_size; at < (group + 1) * form.group_size; at++) {
            int code = form.codebook ? form.codebook[block->codes[at]] : block->codes[at];
            products += (int16_t)(code - form.zero) * input[at];
            inputs += input[at];
        }
        if (form.grouping == BH_FLOAT_GROUPS)
            float_total += bh_float_group_scale(block->group_scales[group]) * (float)products;
        else
            total += block->group_scales[group] * products;
        if (form.has_minimum)
            minimums += block->group_minimums[group] * inputs;
    }
    return (form.grouping == BH_FLOAT_GROUPS ? float_total : (float)total) *
               bh_scale_to_float(form, block->scale) -
           (float)minimums * bh_float_from_half(block->minimum);
}

BH_TEMPLATE void multiply(struct bh_form form, size_t tokens, const struct bh_tile *tile)
{
    for (size_t index = tile->first_block; index < tile->first_block + tile->block_count; index++) {
        struct bh_block blocks[BH_PANEL_ROWS];
        const uint8_t *packed = tile->panels[0] + index * bh_panel_block(form).bytes;
        bh_panel_read_block(form, 0, packed, 0, BH_PANEL_ROWS, blocks);
        for (size_t token = 0; token < tokens; token++) {
            const uint8_t *input = tile->inputs[token] + index * (sizeof(float) + form.block_size);
            float scale;
            memcpy(&scale, input, sizeof scale);
            for (size_t row = 0; row < BH_PANEL_ROWS; row++)
                tile->sums[token * tile->sums_stride + row] +=
                    scale *
                    multiply_block(form, &blocks[row], (const int8_t *)input + sizeof scale);
        }
    }
}

#define DEFINE_KERNELS(type, ...)                                                   \
    static const struct bh_form form_##type = {__VA_ARGS__};                        \
    static void prepare_##type(const float *row, size_t columns, uint8_t *prepared) \
    {                                                                               \
        prepare(form_##type, row, columns, prepared);                               \
    }                                                                               \
    static void single_##type(const struct bh_tile *tile)                           \
    {                                                                               \
        multiply(form_##type, 1, tile);                                             \
    }                                                                               \
    static void wide_##type(const struct bh_tile *tile)                             \
    {                                                                               \
        multiply(form_##type, BH_MOST_TILE_TOKENS, tile);                           \
    }
BH_FOR_EACH_FORM(DEFINE_KERNELS)

#define FILL_ENTRY(type, ...)                                        \
    kernels->multipliers[BH_TYPE_##type] = (struct bh_multiplier){   \
        .block_size = form_##type.block_size,                        \
        .weight_block_bytes = bh_panel_block(form_##type).bytes,     \
        .input_block_bytes = sizeof(float) + form_##type.block_size, \
        .prepare = prepare_##type,                                   \
        .tiles = {[1] = {single_##type, 1}},                         \
        .most_tokens = 1,                                            \
        .wide = wide_##type,                                         \
        .wide_tokens = BH_MOST_TILE_TOKENS,                          \
    };

void bh_fill_quantized_plain(struct bh_kernels *kernels)
{
    BH_FOR_EACH_FORM(FILL_ENTRY)
}
