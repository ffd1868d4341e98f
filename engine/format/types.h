/* The types in which tensors are stored. Numbers, names and block layouts are those of GGUF
 * (ggml's docs/gguf.md and ggml-common.h).
 *
 * Every quantized type decodes into the one exact form of forms.h, so kernels are written for that
 * form and not for each type. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "engine/format/forms.h"
#include "engine/format/half.h"

enum bh_type {
    BH_TYPE_F32 = 0,
    BH_TYPE_F16 = 1,
    BH_TYPE_Q4_0 = 2,
    BH_TYPE_Q4_1 = 3,
    BH_TYPE_Q5_0 = 6,
    BH_TYPE_Q5_1 = 7,
    BH_TYPE_Q8_0 = 8,
    BH_TYPE_Q2_K = 10,
    BH_TYPE_Q3_K = 11,
    BH_TYPE_Q4_K = 12,
    BH_TYPE_Q5_K = 13,
    BH_TYPE_Q6_K = 14,
    BH_TYPE_IQ2_XXS = BH_GRID_IQ2_XXS,
    BH_TYPE_IQ2_XS = BH_GRID_IQ2_XS,
    BH_TYPE_IQ3_XXS = BH_GRID_IQ3_XXS,
    BH_TYPE_IQ1_S = BH_GRID_IQ1_S,
    BH_TYPE_IQ4_NL = 20,
    BH_TYPE_IQ3_S = BH_GRID_IQ3_S,
    BH_TYPE_IQ2_S = BH_GRID_IQ2_S,
    BH_TYPE_IQ4_XS = 23,
    BH_TYPE_IQ1_M = BH_GRID_IQ1_M,
    BH_TYPE_BF16 = 30,
    BH_TYPE_MXFP4 = 39,
    BH_TYPE_NVFP4 = 40,
};

enum {
    BH_TYPE_LIMIT = 64, /* above every type's number */
    BH_LARGEST_BLOCK = 256,
    BH_MOST_GROUPS = 16,
};

/* One block in the common form. */
struct bh_block {
    uint32_t scale;   /* see bh_scale_to_float() */
    uint16_t minimum; /* F16 */
    int8_t group_scales[BH_MOST_GROUPS];
    uint8_t group_minimums[BH_MOST_GROUPS];
    uint8_t codes[BH_LARGEST_BLOCK] __attribute__((aligned(16))); /* or packing is slower */
};

struct bh_type_info {
    const char *name;
    uint16_t block_size; /* weights */
    uint16_t block_bytes;
    bool supported; /* the others are known only so that errors can name them */

    /* Quantized types alone. A block of one group leaves that group's scale and minimum at 1. */
    void (*decode)(const uint8_t *stored, struct bh_block *block);
};

extern const uint32_t bh_grid_points[BH_GRID_TABLE_WORDS];

/* A block holds an F16; or an exponent e for 2^(e - 128), which undoes the codebook's doubling; or,
 * if its groups' scales are floats, an F32. */
static inline float bh_scale_to_float(struct bh_form form, uint32_t scale)
{
    if (form.scale_is_exponent)
        return bh_float_from_bits(scale < 2 ? 0x200000U << scale : (scale - 1U) << 23);
    if (form.grouping == BH_FLOAT_GROUPS)
        return bh_float_from_bits(scale);
    return bh_float_from_half((uint16_t)scale) * (form.grid ? BH_GRID_UNIT(form.grid) : 1);
}

/* Unsigned E4M3, read as the F16 with the same bits of exponent and fraction. That is 256 times too
 * small, which the block's scale makes up for. */
static inline float bh_float_group_scale(int8_t scale)
{
    return bh_float_from_half((uint16_t)(scale << 7));
}

/* NULL for a number that GGUF does not define. */
const struct bh_type_info *bh_type_info(uint32_t type);
/* All zeros for a type that is not quantized, or not supported. */
struct bh_form bh_form_of(enum bh_type type);

/* `count` is a whole number of blocks. */
size_t bh_type_bytes(enum bh_type type, size_t count);
/* The type is a supported one. `stored` needs no alignment. */
void bh_type_to_floats(enum bh_type type, const void *stored, float *floats, size_t count);
void bh_block_to_floats(struct bh_form form, const struct bh_block *block, float *floats);
/* Quantizes to Q8_0, in the common form. */
void bh_block_from_floats(const float floats[32], struct bh_block *block);

/* Finds the scale of a stored block of a grid type, and returns where its words start. */
const uint8_t *bh_grid_split(struct bh_form form, const uint8_t *stored, uint16_t *scale);
/* Decodes all but the scale, from words that are `stride` bytes apart. */
void bh_grid_read_block(struct bh_form form, const uint8_t *words, size_t stride,
                        struct bh_block *block);
