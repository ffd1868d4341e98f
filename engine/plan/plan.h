/* A model as a flat list of coarse ops over values of fixed width. Every shape in a finished plan
 * has been checked, so a back end checks none, and it never sees a name from the model's file.
 * What a back end may fuse is in an op's signature, so it matches no patterns either. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/arena.h"
#include "base/memory.h"
#include "engine/format/types.h"
#include "engine/plan/batch.h"

enum {
    BH_OP_INPUTS = 5,
    BH_MATMUL_MATRICES = 4,
    BH_MOST_EXPERTS = 1024,
};

/* Floats: some columns of a buffer, in each of its rows. Buffer 0 stands for no value. */
struct bh_value {
    uint32_t buffer;
    uint32_t offset;
    uint32_t width;
};

/* Written by one op. Buffers whose lives do not overlap share their place in the arena. */
struct bh_plan_buffer {
    uint32_t stride;  /* floats from one row to the next */
    bool logit_rows;  /* it has only the rows that yield logits */
    bool hidden_rows; /* and after them, those that yield hidden rows */
    size_t place;     /* floats from the arena's start */
};

/* `count` matrices: experts, heads, or just one. */
struct bh_matrix {
    const void *data; /* as stored, in the file's mapping */
    enum bh_type type;
    size_t columns;
    size_t rows;
    size_t count;
    size_t part_rows;  /* stored rows from one matrix to the next; above `rows` in a fused tensor */
    const float *bias; /* [count][rows], or NULL */
    size_t index;      /* in the plan's list */
    bool multiplied;   /* if not, it is only looked up */
    bool exact;        /* too sensitive to be quantized at load, as a router is */
    /* [count]: where each matrix lies, if they are stored apart and `data` is NULL. */
    const void *const *parts;
    const char *name;     /* for placement alone; may be NULL */
    const float *factors; /* [count], or NULL: see bh_packing. Never on a table. */
};

/* One layer's share of each page of its group. */
struct bh_cache_slot {
    enum bh_page_group group;
    size_t heads;
    size_t key_width;
    size_t value_width;
    bool value_in_key; /* a value is its key's first `value_width` elements, and is not stored */
    size_t index;      /* in the plan's list */
    /* An encoder's: it lies in the back end's scratch rather than in pages, until the next
     * transient slot is written. It holds whole sequences, and attention over it sees both ways. */
    bool transient;
};

enum bh_activation {
    BH_IDENTITY,
    BH_SILU,
    BH_GELU, /* the tanh form */
    BH_EXACT_GELU,
    BH_QUICK_GELU, /* x sigmoid(1.702 x) */
    BH_SIGMOID,
    BH_TANH,
    BH_SOFTPLUS,
    /* Only as a gate: g sigmoid(1.702 g) (u + 1), with g = min(gate, 7) and u = up within +-7. */
    BH_CLAMPED_SILU,
};

enum bh_op_kind {
    BH_OP_EMBED,
    BH_OP_GIVEN,
    BH_OP_SELECT,
    BH_OP_POOL,
    BH_OP_MERGE,
    BH_OP_NORM,
    BH_OP_MATMUL,
    BH_OP_ANGLES,
    BH_OP_ROPE,
    BH_OP_ATTENTION,
    BH_OP_ROUTE,
    BH_OP_EXPERTS,
    BH_OP_CONV,
    BH_OP_SCAN,
    BH_OP_DELTA,
    BH_OP_JOIN,
    BH_OP_ELEMENTWISE,
    BH_OP_KINDS,
};

/* Each op's comment starts with its inputs, in order. Those in brackets may be absent. */

enum bh_lookup {
    BH_BY_TOKEN,
    BH_BY_INDEX, /* the token's in its sequence, plus `first_row` */
    BH_BY_TYPE,  /* 1 in the second part of a pair if the table has that row, else 0 */
};

/* No input. Each token's row of the table, times `scale`. By token, a row that is given in the
 * batch is its own first columns, unscaled. */
struct bh_embed {
    const struct bh_matrix *table;
    float scale;
    enum bh_lookup lookup;
    size_t first_row;
};

/* No input. Some columns of each row that is given in the batch; zeros for a token. */
struct bh_given {
    size_t first;
    size_t width;
};

/* x. BH_OP_SELECT keeps the rows that yield logits; it has no parameters. */

/* The next two take whole sequences, and their rows are those that yield logits. */

/* x. One row for each sequence, whose `logit_count` is 1. */
enum bh_pool_kind {
    BH_POOL_MEAN,
    BH_POOL_FIRST,
    BH_POOL_LAST,
};

/* x. Each `rows` consecutive rows side by side. A sequence has `rows` times `logit_count` rows. */
struct bh_merger {
    size_t rows;
};

enum bh_norm_kind {
    BH_NORM_NONE,
    BH_NORM_RMS,
    BH_NORM_L2,    /* x / sqrt(sum of squares + epsilon) */
    BH_NORM_LAYER, /* RMS, of x less its mean */
};

/* x, [gate], [residual]. (norm(x) * weight + bias) * silu(gate) + residual, in groups of `width`.
 */
struct bh_norm {
    enum bh_norm_kind kind;
    size_t width;        /* a head's, or 0 for all of x */
    const float *weight; /* [width], or NULL */
    float epsilon;
    const float *bias; /* [width], or NULL */
};

/* x, [residual]. activation(W norm(x) + bias) + residual, for each matrix, side by side.
 * If `gated`, there are two and the result is activation(first) * second + residual.
 * A matrix with a count takes one slice of x for each of its parts, `head_stride` apart. */
struct bh_matmul {
    const struct bh_matrix *matrices[BH_MATMUL_MATRICES]; /* up to the first NULL */
    struct bh_norm norm;
    enum bh_activation activation;
    bool gated;
    size_t head_stride;
};

/* No input. `count` cosines and then as many sines, of position[axis] * frequency, each times
 * `magnitude`. All layers with the same RoPE settings share one such value. */
struct bh_angles {
    size_t count;
    const float *frequencies;
    const uint8_t *axes; /* [count], or NULL for axis 0 */
    float magnitude;
};

/* q, [k], [v], [angles]. Gives q with each head rotated. Rotates k alike, and writes k and v to
 * the cache. Without k, an earlier layer has written the slot. */
struct bh_rope {
    const struct bh_cache_slot *slot;
    size_t first;     /* a head's first rotated element */
    bool interleaved; /* pairs are neighbours, rather than half the rotated width apart */
};

/* q. Attention over the slot, in which the step's own rows are already; causal unless the slot is
 * transient. Consecutive heads of q share a head of the slot. A windowed slot is seen through the
 * plan's window. */
struct bh_attention {
    const struct bh_cache_slot *slot;
    float scale;
    float soft_cap;     /* scores become cap * tanh(score / cap), unless this is 0 */
    const float *sinks; /* [heads of q]: the score of one more token, whose value is 0; or NULL */
    /* Unless this is 0, token t's scale is times 1 + sharpening * log(1 + floor(t / period)). */
    float sharpening;
    size_t sharpening_period;
    const float *slopes; /* [heads of q]: ALiBi takes slope * distance off each score; or NULL */
    bool local;          /* a transient slot is seen through the batch's spans */
};

/* logits. The numbers of the `used` best experts, and then their weights. */
struct bh_route {
    size_t used;
    bool sigmoid;      /* scores are sigmoids of the logits, rather than their softmax */
    const float *bias; /* [experts], added to the scores for choosing alone; or NULL */
    /* If `groups` is above 1, only the best `groups_used` are chosen from. A group's rank is the
     * sum of its best `group_rank_size` scores. */
    size_t groups;
    size_t groups_used;
    size_t group_rank_size;
    bool normalize; /* the chosen weights sum to 1 */
    float scale;
    const float *expert_scales; /* [experts], a last factor of each weight; or NULL */
};

/* x, route, [residual]. residual + the sum of weight * down(activation(gate x) * up x). */
struct bh_experts {
    const struct bh_matrix *gate;
    const struct bh_matrix *up;
    const struct bh_matrix *down;
    enum bh_activation activation;
};

/* `state` below counts floats from the start of a sequence's recurrent state. */

/* x. silu of a causal convolution of each channel by itself. State: [taps - 1][channels]. */
struct bh_conv {
    size_t taps;
    const float *weight; /* [taps][channels], the oldest first */
    const float *bias;   /* [channels] */
    size_t state;
};

/* x, step, write, read, gate. Mamba's selective scan, with d = softplus(step):
 *     h = exp(d decay) h + d x write;    output = (h . read + skip x) silu(gate)
 * State: [width of write][channels]. */
struct bh_scan {
    const float *decay; /* as the state */
    const float *skip;  /* [channels] */
    size_t state;
};

/* q, k, v, alpha, beta. The gated delta rule, for each head of v:
 *     S = exp(decay softplus(alpha)) S;    S += sigmoid(beta) k (v - S'k)';    output = scale S'q
 * Head h of v goes with head h % key_heads of q and k. State: [heads][key width][value width]. */
struct bh_delta {
    size_t key_heads;
    const float *decay; /* [heads] */
    float scale;
    size_t state;
};

/* a, [b]. For each head, a part of a and then a part of b. */
struct bh_join {
    size_t heads;
    struct bh_join_part {
        size_t first;
        size_t stride; /* from one head's part to the next; 0 repeats it */
        size_t width;
    } parts[2];
};

/* a, [b], [c]. (activation(a * input_scale) * b + c) * output_scale.
 * If a is 1 wide, it serves every column of b. */
struct bh_elementwise {
    enum bh_activation activation;
    float input_scale;
    float output_scale;
};

struct bh_op {
    enum bh_op_kind kind;
    struct bh_value output;
    struct bh_value inputs[BH_OP_INPUTS];
    union {
        struct bh_embed embed;
        struct bh_given given;
        enum bh_pool_kind pool;
        struct bh_merger merge;
        struct bh_norm norm;
        struct bh_matmul matmul;
        struct bh_angles angles;
        struct bh_rope rope;
        struct bh_attention attention;
        struct bh_route route;
        struct bh_experts experts;
        struct bh_conv conv;
        struct bh_scan scan;
        struct bh_delta delta;
        struct bh_join join;
        struct bh_elementwise elementwise;
    };
    uint32_t stage; /* 0 before the layers, n + 1 in layer n, and one more after the last */
};

struct bh_plan {
    struct bh_arena arena; /* holds matrices, slots and vectors */
    BH_LIST(struct bh_op) ops;
    BH_LIST(struct bh_plan_buffer) buffers;
    BH_LIST(struct bh_matrix *) matrices;
    BH_LIST(struct bh_cache_slot *) slots;
    struct bh_value logits; /* all of its buffer, whose stride is its width */
    /* Likewise, or no value. Set before the plan is finished. Of the ops over selected rows, those
     * up to this one's also run for the batch's hidden rows. */
    struct bh_value hidden;

    uint32_t stage_count;
    uint32_t window;
    size_t state_floats;
    uint32_t max_rows;
    uint32_t max_logits;
    size_t arena_floats;
};

const char *bh_op_name(enum bh_op_kind kind);

size_t bh_plan_most_rows(const struct bh_plan *plan, const struct bh_plan_buffer *buffer);
size_t bh_plan_rows(const struct bh_plan_buffer *buffer, const struct bh_batch *batch);

/* Gives each buffer its place, and the arena its size. */
void bh_plan_place_buffers(struct bh_plan *plan, uint32_t max_rows, uint32_t max_logits);
void bh_plan_release(struct bh_plan *plan);
