/* An op and a step as a GPU's kernels see them. plan.h says what each op computes.
 *
 * A launch may depend on bh_gpu_op and bh_gpu_step, and on nothing else: whatever they point to is
 * read by the kernels. So a recording serves every step with the same bh_gpu_step, however long its
 * sequences have grown. Memory that an op has not written may hold NaNs. */
#pragma once

#include "engine/format/panel.h"
#include "engine/plan/plan.h"

typedef uint64_t bh_address; /* in a device's memory; 0 for none */

/* Floats: element c of row r is at address + 4 (r stride + c). Only those are the op's to write. */
struct bh_gpu_value {
    bh_address address;
    uint32_t stride;
    uint32_t width;
};

/* Panels (panel.h) of the type `packing.packed`, with `packing.code_flip`. Each part is aligned to
 * 64 bytes, and its panels follow each other. A table that is only looked up is packed too. */
struct bh_gpu_matrix {
    bh_address panels; /* of the first part */
    bh_address parts;  /* bh_address [count]: of each, since they may lie in several allocations */
    bh_address bias;   /* float [count][rows] */
    struct bh_packing packing;
    size_t panel_bytes;
    uint32_t rows;
    uint32_t count; /* 0 for no matrix */
    bool exact;     /* its input must not be quantized either */
};

/* The keys, or the values, of one head in a page. Token t's elements start at `codes` + t
 * `token_bytes`, which is a multiple of 16.
 *
 *     F16    halves, and then zeros
 *     Q8_0   signed bytes
 *     Q4_0   element e + 8, in the low nibble of byte e / 2 if e is even, else in the high one
 *
 * The latter two have a width that 32 divides, and an F16 scale for each 32 elements, at `scales`:
 * [BH_PAGE_TOKENS][width / 32]. It is the largest magnitude over 127, or in Q4_0 the element of the
 * largest magnitude over -8. */
struct bh_gpu_tokens {
    enum bh_type type;
    uint32_t width;
    uint32_t token_bytes;
    uint32_t codes; /* bytes from the head's start */
    uint32_t scales;
};

enum {
    BH_GPU_TRANSIENT_TABLE = BH_PAGE_GROUPS,
    BH_GPU_TABLES,
};

/* Head h starts at the page's address + offset + h head_bytes, a multiple of 64. Where values lie
 * in the keys, they are described as the keys are, with a smaller width. */
struct bh_gpu_slot {
    uint32_t table;  /* which of a sequence's page tables */
    uint32_t window; /* tokens that a row sees, its own included; 0 for all */
    uint32_t heads;
    uint32_t head_bytes;
    uint64_t offset;
    struct bh_gpu_tokens keys;
    struct bh_gpu_tokens values;
};

struct bh_gpu_op {
    const struct bh_op *op; /* for its kind and parameters; its vectors and matrices are below */
    /* Of the output, and at least 1. Where rows are independent, a long op comes in pieces, each
     * with its values' addresses moved. That never happens to an op that reads the step's tables.
     */
    uint32_t rows;
    struct bh_gpu_value output;
    struct bh_gpu_value inputs[BH_OP_INPUTS];
    struct bh_gpu_matrix matrices[BH_MATMUL_MATRICES]; /* a table; or gate, up and down */
    /* The op's arrays in the order in which plan.h declares them; for a matmul, its norm's. All are
     * floats but the angles' axes, which are uint32_t here. */
    bh_address vectors[2];
    struct bh_gpu_slot slot;
    uint64_t state; /* bytes from a sequence's `state` to the op's; a multiple of 64 */
    bh_address scratch;
};

struct bh_gpu_row {
    int32_t token;     /* negative if the row is given */
    uint32_t sequence; /* in the step */
    uint32_t index;    /* in its sequence */
    uint32_t is_second_part;
    int32_t positions[BH_POSITION_AXES];
    struct bh_span span; /* for local attention */
    uint32_t unused[2];
};

struct bh_gpu_sequence {
    bh_address state; /* which counts as zeros if `start` is 0 */
    uint32_t first_row;
    uint32_t row_count;
    uint32_t start;
    uint32_t first_logit;
    uint32_t logit_count;
    uint32_t page_table[BH_GPU_TABLES]; /* its first entries in `pages` */
};

/* Consecutive rows of one sequence. */
struct bh_gpu_tile {
    uint32_t first_row;
    uint32_t row_count;
};

struct bh_gpu_candidate {
    int32_t token;
    float logit;
};

struct bh_gpu_step {
    uint32_t row_count;
    uint32_t sequence_count;
    uint32_t selected_count;
    /* Attention is for the rows of the tiles alone, which are not always all. */
    uint32_t tile_count;
    uint32_t largest_tile; /* no tile has more rows */
    /* No sequence has more tokens, with the step's own. It is rounded far up: a hint for how many
     * ways to split attention. */
    uint32_t longest;
    uint32_t given_stride; /* floats; no op reads further into a given row */
    uint32_t unused;

    /* Each is aligned to 16 bytes. */
    bh_address rows;      /* bh_gpu_row [row_count] */
    bh_address sequences; /* bh_gpu_sequence [sequence_count] */
    bh_address selected;  /* uint32_t [selected_count]: the rows for BH_OP_SELECT, in order */
    bh_address tiles;     /* bh_gpu_tile [tile_count] */
    bh_address pages;     /* bh_address []; 0 for a page that batch.h says is never read */
    bh_address given;     /* float [row_count][given_stride], where the row is given */
};
