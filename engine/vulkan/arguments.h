/* What the host tells a shader. This file is both C and GLSL, so the two cannot disagree.
 *
 * Every dispatch is one row of workgroups, and a shader derives its place from its group's number.
 * So any dispatch can be cut anywhere, for a device's limit or for its watchdog. */
#ifndef BH_VULKAN_ARGUMENTS_H
#define BH_VULKAN_ARGUMENTS_H

/* Specialization constants, as X(id, name in GLSL, name in C). Floats travel as their bits. */
#define BH_FOR_EACH_CONSTANT(X)                                                  \
    X(0, THREADS, threads) /* a power of two, and whole subgroups */             \
    X(1, SUBGROUP, subgroup)                                                     \
    /* A matrix: its enum bh_type, and for a quantized one its form (panel.h) */ \
    X(2, TYPE, type)                                                             \
    X(3, BLOCK_SIZE, block_size)                                                 \
    X(4, GROUP_SIZE, group_size)                                                 \
    X(5, CODE_BITS, code_bits)                                                   \
    X(6, ZERO, zero)                                                             \
    X(7, CODE_FLIP, code_flip)                                                   \
    X(8, HAS_MINIMUM, has_minimum)                                               \
    X(9, SCALE_IS_EXPONENT, scale_is_exponent)                                   \
    X(10, HAS_CODEBOOK, has_codebook)                                            \
    X(11, GROUPING, grouping)                                                    \
    X(12, GRID, grid)                                                            \
    X(13, MINIMUMS_AT, minimums_at)                                              \
    X(14, GROUP_SCALES_AT, group_scales_at)                                      \
    X(15, GROUP_MINIMUMS_AT, group_minimums_at)                                  \
    X(16, CODES_AT, codes_at)                                                    \
    X(17, BLOCK_BYTES, block_bytes)                                              \
    /* A product */                                                              \
    X(18, TOKENS, tokens) /* that one thread multiplies */                       \
    X(19, PARTS, parts)                                                          \
    X(20, GATED, gated)                                                          \
    X(21, NORMED, normed)                                                        \
    X(22, STAGED, staged)                                                        \
    X(23, MATRIX_M, matrix_m) /* the device's cooperative matrices */            \
    X(24, MATRIX_N, matrix_n)                                                    \
    X(25, MATRIX_K, matrix_k)                                                    \
    /* A slot of the cache (gpu_step.h) */                                       \
    X(26, TABLE, table)                                                          \
    X(27, HEADS, heads)                                                          \
    X(28, HEAD_BYTES, head_bytes)                                                \
    X(29, KEY_TYPE, key_type)                                                    \
    X(30, KEY_WIDTH, key_width)                                                  \
    X(31, KEY_BYTES, key_bytes)                                                  \
    X(32, KEY_CODES, key_codes)                                                  \
    X(33, KEY_SCALES, key_scales)                                                \
    X(34, VALUE_TYPE, value_type)                                                \
    X(35, VALUE_WIDTH, value_width)                                              \
    X(36, VALUE_BYTES, value_bytes)                                              \
    X(37, VALUE_CODES, value_codes)                                              \
    X(38, VALUE_SCALES, value_scales)                                            \
    /* Attention */                                                              \
    X(39, SHARING, sharing) /* heads of q for each head of the slot */           \
    X(40, WINDOW, window)                                                        \
    X(41, LOCAL, local)                                                          \
    X(42, SOFT_CAP, soft_cap)                                                    \
    X(43, SHARPENING, sharpening)                                                \
    X(44, PERIOD, period)                                                        \
    X(45, QUADS, quads)         /* of queries, in a workgroup */                 \
    X(46, KEY_LANES, key_lanes) /* threads that share a key */                   \
    X(47, VALUE_LANES, value_lanes)                                              \
    X(48, QUERIES_FIT, queries_fit) /* in shared memory */

/* What shaders know of the engine's enums. passes.c holds these against them. */
#define BH_FOR_EACH_ENUMERATOR(X) \
    X(BH_TYPE_F32, 0)             \
    X(BH_TYPE_F16, 1)             \
    X(BH_TYPE_Q4_0, 2)            \
    X(BH_TYPE_Q8_0, 8)            \
    X(BH_NIBBLE_GROUPS, 1)        \
    X(BH_FLOAT_GROUPS, 2)         \
    X(BH_IDENTITY, 0)             \
    X(BH_SILU, 1)                 \
    X(BH_GELU, 2)                 \
    X(BH_EXACT_GELU, 3)           \
    X(BH_QUICK_GELU, 4)           \
    X(BH_SIGMOID, 5)              \
    X(BH_TANH, 6)                 \
    X(BH_SOFTPLUS, 7)             \
    X(BH_CLAMPED_SILU, 8)         \
    X(BH_BY_INDEX, 1)             \
    X(BH_BY_TYPE, 2)              \
    X(BH_POOL_MEAN, 0)            \
    X(BH_POOL_LAST, 2)            \
    X(BH_NORM_NONE, 0)            \
    X(BH_NORM_L2, 2)              \
    X(BH_NORM_LAYER, 3)           \
    X(BH_PAGE_TOKENS, 32)         \
    X(BH_GPU_TRANSIENT_TABLE, 2)  \
    X(BH_MOST_BEST, 64)           \
    X(BH_MOST_EXPERTS, 1024)

/* PARTS: which of a matrix's parts a product uses. A pair is a row and one of its experts. */
#define BH_ONE_PART 0
#define BH_EACH_HEAD 1
#define BH_EXPERTS_BY_ROW 2  /* the output has a row for each pair */
#define BH_EXPERTS_BY_PAIR 3 /* and so has the input */

/* STAGED: a product's input, each row in chunks of 32 columns, the last padded with zeros. */
#define BH_AS_FLOATS 0
#define BH_AS_BYTES 1  /* a chunk is 32 int8; then as floats their scale, and each half's sum */
#define BH_AS_HALVES 2 /* after 16 bytes that start with the row's scale, as a float */

#define BH_MOST_SPLITS 64 /* of attention; their number is 1, or a multiple of 4 */

#define BH_TILE_ROWS 128       /* of a matrix, in a workgroup of GEMM */
#define BH_TILE_TOKEN_GROUPS 4 /* its tokens are this many times TOKENS */

#ifdef GL_core_profile
#define BH_ROWS bh_rows
#else
#include <stdint.h>
#define BH_ROWS struct bh_rows
#endif

/* As struct bh_gpu_value. */
struct bh_rows {
    uint64_t address;
    uint32_t stride;
    uint32_t width;
};

struct bh_embed_arguments {
    BH_ROWS result;
    uint64_t panels;
    uint64_t tables;
    uint64_t rows;
    uint64_t given;
    uint32_t given_stride;
    uint32_t table_rows;
    uint32_t lookup;
    uint32_t first_row;
    float scale;
    uint32_t count;
};

struct bh_given_arguments {
    BH_ROWS result;
    BH_ROWS given;
    uint64_t rows;
    uint32_t count;
};

/* For select, pool and merge. */
struct bh_gather_arguments {
    BH_ROWS result;
    BH_ROWS x;
    uint64_t list; /* the selected rows, or the sequences */
    uint32_t list_count;
    uint32_t pool_kind;
    uint32_t count;
};

struct bh_norm_arguments {
    BH_ROWS result; /* for stage, its stride is in bytes */
    BH_ROWS x;
    BH_ROWS gate;
    BH_ROWS residual;
    uint64_t weight;
    uint64_t bias;
    uint32_t kind;
    uint32_t width;
    float epsilon;
    uint32_t heads;
    uint32_t head_stride;
};

struct bh_product_arguments {
    uint64_t tables;  /* words: the grids' points, then 16 of a codebook for each type */
    uint64_t weights; /* panels, or unless PARTS is BH_ONE_PART the list of each part's */
    uint64_t bias;
    uint64_t up_weights; /* if GATED */
    uint64_t up_bias;
    uint64_t x;
    uint64_t result;
    uint64_t residual;
    uint64_t norm_weight; /* if NORMED */
    uint64_t route;       /* for GEMM, the jobs that group.comp made of it */
    uint32_t x_bytes;     /* from one row to the next */
    uint32_t part_bytes;  /* from one head of x to the next, or from one row of the route */
    uint32_t result_stride;
    uint32_t residual_stride;
    uint32_t rows; /* of the matrix */
    uint32_t columns;
    uint32_t count; /* of rows, pairs, or places for pairs in the jobs */
    uint32_t used;
    uint32_t activation; /* GEMV alone applies it */
    float epsilon;
};

/* A job is its expert, its number of pairs, and room for `tile` pairs. */
struct bh_group_arguments {
    BH_ROWS route;
    uint64_t jobs;
    uint32_t job_count;
    uint32_t tile;
    uint32_t experts;
    uint32_t pairs;
};

struct bh_combine_arguments {
    BH_ROWS result;
    BH_ROWS pairs;
    BH_ROWS route;
    BH_ROWS residual;
    uint32_t count;
};

struct bh_angles_arguments {
    BH_ROWS result;
    uint64_t rows;
    uint64_t frequencies;
    uint64_t axes;
    float magnitude;
    uint32_t count;
};

struct bh_rope_arguments {
    uint64_t result;
    uint64_t q;
    uint64_t k;
    uint64_t v;
    uint64_t angles;
    uint64_t rows;
    uint64_t sequences;
    uint64_t pages;
    uint64_t slot_offset;
    uint32_t result_stride;
    uint32_t q_stride;
    uint32_t k_stride;
    uint32_t v_stride;
    uint32_t angles_stride;
    uint32_t pairs;
    uint32_t first;
    uint32_t interleaved;
    uint32_t count;
};

struct bh_attention_arguments {
    BH_ROWS result;
    BH_ROWS q;
    uint64_t rows;
    uint64_t sequences;
    uint64_t tiles;
    uint64_t pages;
    uint64_t slot_offset;
    uint64_t sinks;
    uint64_t slopes;
    /* [tile][head of the slot][query][split]: the largest score, the total weight, the values */
    uint64_t partials;
    uint32_t queries; /* the most of one tile and one head of the slot */
    uint32_t splits;
    float scale;
};

struct bh_route_arguments {
    BH_ROWS result;
    BH_ROWS logits;
    uint64_t bias;
    uint64_t expert_scales;
    uint32_t is_sigmoid;
    uint32_t groups;
    uint32_t groups_used;
    uint32_t group_rank_size;
    uint32_t normalizes;
    float scale;
};

struct bh_conv_arguments {
    BH_ROWS result;
    BH_ROWS x;
    uint64_t weight;
    uint64_t bias;
    uint64_t rows;
    uint64_t sequences;
    uint64_t state;
    uint32_t taps;
    uint32_t count;
};

/* For scan and delta. */
struct bh_recurrence_arguments {
    BH_ROWS result;
    uint64_t inputs[5];
    uint64_t decay;
    uint64_t skip;
    uint64_t sequences;
    uint64_t state;
    uint32_t strides[5];
    uint32_t states; /* of a channel; or the heads of the keys */
    float scale;
};

struct bh_join_arguments {
    BH_ROWS result;
    BH_ROWS a; /* each as wide as its part */
    BH_ROWS b;
    uint32_t a_step;
    uint32_t b_step;
    uint32_t count;
};

struct bh_elementwise_arguments {
    BH_ROWS result;
    BH_ROWS a;
    BH_ROWS b;
    BH_ROWS c;
    uint32_t activation;
    float input_scale;
    float output_scale;
    uint32_t count;
};

struct bh_best_arguments {
    BH_ROWS logits;
    uint64_t candidates;
};

#endif
