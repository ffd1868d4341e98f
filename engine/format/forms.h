/* The forms of the quantized types, as constants, so that one template per instruction set or GPU
 * API can be compiled for each. Every type decodes into one exact form:
 *
 *     weight = scale * group_scale * (code - zero) - minimum * group_minimum
 *
 * A type with a codebook has codebook[code] in place of the code. This header is C and C++. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "engine/format/grids.h"

/* What a group's scale is, where a block has several groups. */
enum bh_grouping {
    BH_BYTE_GROUPS,   /* an int8; a minimum is a uint8 */
    BH_NIBBLE_GROUPS, /* four bits, in one byte with the minimum */
    BH_FLOAT_GROUPS,  /* a float of seven bits: see bh_float_group_scale() */
};

struct bh_form {
    int block_size;
    int group_size;
    int code_bits; /* 0 for a grid */
    int zero;      /* for a grid, also the largest magnitude of (code - zero) */
    bool has_minimum;
    bool scale_is_exponent;
    const uint8_t *codebook; /* [16], or NULL */
    enum bh_grouping grouping;
    int grid; /* one of grids.h, or 0 */
};

/* The values of E2M1 (OCP Microscaling Formats 1.0), doubled, plus a zero of 16. */
static const uint8_t bh_mxfp4_codebook[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                              16, 15, 14, 13, 12, 10, 8,  4};
/* The values that GGUF defines for IQ4_NL and IQ4_XS, plus a zero of 128. */
static const uint8_t bh_iq4_codebook[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                            129, 141, 153, 166, 181, 197, 217, 241};

/* X(type, the members of its bh_form; those left out are 0) */
#define BH_FOR_EACH_FORM(X) BH_FOR_EACH_CODED_FORM(X) BH_FOR_EACH_GRID_FORM(X)

#define BH_FOR_EACH_CODED_FORM(X)                             \
    X(Q4_0, 32, 32, 4, 8, false)                              \
    X(Q4_1, 32, 32, 4, 0, true)                               \
    X(Q5_0, 32, 32, 5, 16, false)                             \
    X(Q5_1, 32, 32, 5, 0, true)                               \
    X(Q8_0, 32, 32, 8, 128, false)                            \
    X(Q2_K, 256, 16, 2, 0, true, false, 0, BH_NIBBLE_GROUPS)  \
    X(Q3_K, 256, 16, 3, 4, false)                             \
    X(Q4_K, 256, 32, 4, 0, true)                              \
    X(Q5_K, 256, 32, 5, 0, true)                              \
    X(Q6_K, 256, 16, 6, 32, false)                            \
    X(IQ4_NL, 32, 32, 4, 128, false, false, bh_iq4_codebook)  \
    X(IQ4_XS, 256, 32, 4, 128, false, false, bh_iq4_codebook) \
    X(MXFP4, 32, 32, 4, 16, false, true, bh_mxfp4_codebook)   \
    X(NVFP4, 64, 16, 4, 16, false, false, bh_mxfp4_codebook, BH_FLOAT_GROUPS)

#define BH_FOR_EACH_GRID_FORM(X)                                                 \
    X(IQ1_S, 256, 32, 0, 9, false, false, 0, BH_BYTE_GROUPS, BH_GRID_IQ1_S)      \
    X(IQ1_M, 256, 16, 0, 9, false, false, 0, BH_BYTE_GROUPS, BH_GRID_IQ1_M)      \
    X(IQ2_XXS, 256, 32, 0, 43, false, false, 0, BH_BYTE_GROUPS, BH_GRID_IQ2_XXS) \
    X(IQ2_XS, 256, 16, 0, 43, false, false, 0, BH_BYTE_GROUPS, BH_GRID_IQ2_XS)   \
    X(IQ2_S, 256, 16, 0, 43, false, false, 0, BH_BYTE_GROUPS, BH_GRID_IQ2_S)     \
    X(IQ3_XXS, 256, 32, 0, 62, false, false, 0, BH_BYTE_GROUPS, BH_GRID_IQ3_XXS) \
    X(IQ3_S, 256, 32, 0, 15, false, false, 0, BH_BYTE_GROUPS, BH_GRID_IQ3_S)
