/* What cases for the harness are built from. A file that includes this builds one plan at a time.
 */
#pragma once

#include "tests/unit/engine/harness.h"
#include "tests/unit/engine/random.h"

#define NONE BH_NO_VALUE

/* Float rounding alone; with keys and values rounded to F16; with inputs rounded to 8 bits. */
static const double floats = 2e-5, halves = 3e-3, bytes = 3e-2;

static struct bh_plan plan;
static struct bh_error error;
static struct bh_builder builder;

static inline void start(void)
{
    bh_builder_start(&builder, &plan, &error);
}

static inline const float *vector(size_t count, float low, float high)
{
    float *values = bh_arena_allocate(&plan.arena, count, sizeof *values);
    for (size_t at = 0; at < count; at++)
        values[at] = random_between(low, high);
    return values;
}

static inline struct bh_matrix *matrices(enum bh_type type, size_t columns, size_t rows,
                                         size_t count)
{
    /* With stored rows to spare, as in a fused tensor. */
    size_t part_rows = rows + (count > 1 ? 3 : 0);
    uint8_t *stored =
        bh_arena_allocate(&plan.arena, count * part_rows, bh_type_bytes(type, columns));
    random_weights(type, stored, count * part_rows * columns, 2 / sqrtf((float)columns));
    return bh_add_matrix(&builder,
                         (struct bh_matrix){stored, type, columns, rows, count, part_rows});
}

static inline struct bh_matrix *biased(struct bh_matrix *matrix)
{
    matrix->bias = vector(matrix->count * matrix->rows, -1, 1);
    return matrix;
}

/* Between -size and size, and a slice, so that its stride is not its width. */
static inline struct bh_value input(size_t width, float size)
{
    struct bh_embed embed = {matrices(BH_TYPE_F32, width + 1, HARNESS_VOCABULARY, 1),
                             size * sqrtf((float)width + 1) / 2};
    return bh_slice_value(&builder, bh_add_embed(&builder, embed), 1, width);
}

static inline void check(struct bh_value result, size_t length, double tolerance)
{
    harness_check(&builder, result, (struct trial){length, tolerance});
}

struct attention_case {
    struct bh_cache_slot slot;
    size_t group;
    size_t pairs; /* that RoPE turns */
    struct bh_rope rope;
    struct bh_attention attention;
    bool sinks;
    bool slopes;
    uint32_t window;
    struct trial trial;
};

static inline void check_attention(struct attention_case test)
{
    static const uint8_t axes[] = {0, 1, 2, 3, 2, 1, 0, 1};
    start();
    plan.window = test.window;
    const struct bh_cache_slot *slot = test.rope.slot = test.attention.slot =
        bh_add_slot(&builder, test.slot);
    struct bh_value angles = NONE;
    if (test.pairs)
        angles = bh_add_angles(&builder,
                               (struct bh_angles){test.pairs, vector(test.pairs, 0, 0.5F),
                                                  test.trial.with_positions ? axes : NULL, 1.2F});
    size_t keys = slot->heads * slot->key_width;
    struct bh_value k = input(keys, 1);
    struct bh_value v = slot->value_in_key ? NONE : input(slot->heads * slot->value_width, 1);
    struct bh_value q = bh_add_rope(&builder, input(test.group * keys, 1), k, v, angles, test.rope);
    test.attention.scale = 3 / sqrtf((float)slot->key_width);
    test.attention.sinks = test.sinks ? vector(test.group * slot->heads, -1, 4) : NULL;
    test.attention.slopes = test.slopes ? vector(test.group * slot->heads, 0, 0.5F) : NULL;
    struct bh_value y = bh_add_attention(&builder, q, test.attention);

    /* A second layer reads the same slot. */
    q = bh_add_rope(&builder, input(test.group * keys, 1), NONE, NONE, angles, test.rope);
    y = bh_add_elementwise(&builder, y, NONE, bh_add_attention(&builder, q, test.attention),
                           (struct bh_elementwise){BH_IDENTITY, 1, 1});
    harness_check(&builder, y, test.trial);
}
