/* The table of CPU kernels, which each instruction set fills in its own way.
 *
 * Within one table, an output depends on its own inputs alone: every tile of a type finishes a
 * block's integer sum first, and then adds the blocks in order with the same float operations. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "engine/format/panel.h"
#include "engine/plan/batch.h"
#include "engine/plan/plan.h"

enum {
    BH_MOST_TILE_TOKENS = 6,
    BH_MOST_TILE_PANELS = 4,
    BH_PAGE_STREAMS = 8,
};

/* A few panels times a few tokens, over a run of blocks. A float is a block by itself. */
struct bh_tile {
    const struct bh_form *form; /* the multiplier's */
    const uint8_t *const *panels;
    const uint8_t *const *inputs; /* each token's prepared row */
    size_t first_block;
    size_t block_count;
    const uint8_t *unpacked; /* for a wide tile: what `unpack` made of these blocks */
    float *sums;             /* [token][panel][16], added to */
    size_t sums_stride;      /* floats from one token to the next */
    /* A tile of one panel prefetches from here on, `prefetch_rate` 256ths as fast as it reads. */
    const uint8_t *prefetch;
    size_t prefetch_rate;
};

typedef void bh_tile_kernel(const struct bh_tile *tile);

/* How matrices of one type are multiplied. */
struct bh_multiplier {
    const struct bh_form *form; /* for tiles that serve several types; else NULL */
    size_t block_size;
    size_t weight_block_bytes;
    size_t input_block_bytes;
    size_t unpacked_block_bytes; /* if more than a byte for each weight */
    /* 8-bit codes are packed as (code ^ this), a byte for each column of a step. */
    uint32_t code_flip;

    /* Makes one token's row ready for the tiles. Quantized types quantize it, block by block. */
    void (*prepare)(const float *row, size_t columns, uint8_t *prepared);

    /* By the number of tokens, up to `most_tokens`. Few tokens leave registers for several panels,
     * and memory delivers several streams faster than one. */
    struct {
        bh_tile_kernel *run;
        size_t panels;
    } tiles[BH_MOST_TILE_TOKENS + 1];
    size_t most_tokens;

    /* For many tokens: one panel, whose codes `unpack` has spread to a byte each unless it is NULL.
     * It prefetches at a rate of 64 at most. `wide` itself may be NULL. */
    bh_tile_kernel *wide;
    size_t wide_tokens;
    void (*unpack)(const uint8_t *blocks, size_t block_count, uint8_t *unpacked);
    bool always_unpacks; /* for the other tiles of one panel too */
};

/* Queries times the keys in some pages, or their weights times the values. Each output is one chain
 * of multiply-adds from zero. Outputs are written in whole pairs of panels. */
struct bh_page_product {
    const uint16_t *const *pages; /* F16 panels, as pages.h lays them out */
    size_t tokens;                /* from the first page's start; later places may hold anything */
    size_t width;
    size_t query_count;
    const float *inputs; /* [query][width] for keys, [query][token] for values */
    size_t input_stride;
    float *outputs; /* the other way round */
    size_t output_stride;
    /* Where to prefetch from meanwhile, in turns, since memory delivers several streams faster than
     * one: `prefetch_step` bytes for each 64 of the pages. */
    const uint8_t *upcoming[BH_PAGE_STREAMS];
    size_t prefetch_step;
};

/* One token's step of a selective scan over `count` channels. `decay` and `state` are
 * [state_size][stride]. */
struct bh_scan_step {
    const float *input, *step, *skip; /* [count] */
    const float *write, *read;        /* [state_size] */
    const float *decay;
    float *state;
    float *output;
    size_t count, state_size, stride;
};

/* One token's step of the gated delta rule for one head. `state` is [key_width][value_width]. */
struct bh_delta_step {
    const float *query, *key, *value;
    float decay, strength;
    float *state;
    float *output;
    size_t key_width, value_width;
};

struct bh_kernels {
    const char *name;
    struct bh_multiplier multipliers[BH_TYPE_LIMIT];

    /* Arrays of any length and alignment. An output may be one of the inputs. */
    float (*dot)(const float *a, const float *b, size_t count);
    /* output = a * a_scale + b * b_scale */
    void (*mix)(const float *a, float a_scale, const float *b, float b_scale, float *output,
                size_t count);
    /* output = a * scale * b; b may be NULL */
    void (*scale)(const float *a, float scale, const float *b, float *output, size_t count);
    /* output = a - the mean of a */
    void (*center)(const float *a, float *output, size_t count);
    /* output = a * b + c */
    void (*multiply_add)(const float *a, const float *b, const float *c, float *output,
                         size_t count);
    /* output = activation(gate) * up; up may be NULL */
    void (*activate)(enum bh_activation activation, const float *gate, const float *up,
                     float *output, size_t count);
    /* Replaces scores by exp(score - *largest) and returns their sum. At least one is not -inf.
     * Scores of -inf at the end, or in multiples of 8 at the start, change nothing. */
    float (*exponentiate)(float *scores, size_t count, float *largest);
    void (*to_halves)(const float *floats, uint16_t *halves, size_t count);
    /* One block of a quantized page (pages.h) to its part of the F16 panels. */
    void (*decode_keys)(const uint8_t *block, bool four_bits, uint16_t *first_panel,
                        uint16_t *second_panel);
    void (*decode_values)(const uint8_t *block, bool four_bits, uint16_t *panels);
    void (*multiply_keys)(const struct bh_page_product *product);
    void (*multiply_values)(const struct bh_page_product *product);
    void (*scan)(const struct bh_scan_step *step);
    void (*delta)(const struct bh_delta_step *step);
};

/* Of those that a CPU has, the last is the best. */
enum bh_instruction_set {
    BH_PLAIN_C,
    BH_AVX2,
    BH_AVX_VNNI,
    BH_AVX512_VNNI,
    BH_NEON,
    BH_NEON_DOTPROD,
    BH_NEON_I8MM,
    BH_INSTRUCTION_SETS,
};

/* False, leaving the table unusable, if this CPU or this build lacks the set. */
bool bh_kernels_fill(struct bh_kernels *kernels, enum bh_instruction_set set);
void bh_kernels_fill_best(struct bh_kernels *kernels);

/* What bh_kernels_fill() is made of. The float kernels are one source, compiled for each set. */
typedef void bh_fill_kernels(struct bh_kernels *kernels);
bh_fill_kernels bh_fill_floats_plain, bh_fill_floats_avx2;
bh_fill_kernels bh_fill_float_tiles_plain, bh_fill_float_tiles_avx2, bh_fill_float_tiles_avx512;
bh_fill_kernels bh_fill_quantized_plain, bh_fill_quantized_avx2, bh_fill_quantized_avx_vnni,
    bh_fill_quantized_avx512, bh_fill_quantized_neon, bh_fill_quantized_dotprod,
    bh_fill_quantized_i8mm;
