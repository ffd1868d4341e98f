/* Inputs are rows of a table, which the CPU looks up, so that a failure points at one op. */
#include "probe/doctor/cases.h"

#include <math.h>

#include "base/check.h"
#include "engine/format/noise.h"

#define NONE BH_NO_VALUE
#define KIND(name) (1U << BH_OP_##name)
#define ATTENTION (KIND(ROPE) | KIND(ATTENTION))

/* A GPU may round factors to F16. With quantized weights, it may round inputs to 8 bits. */
#define FLOATS 5e-3
#define BYTES 4e-2

enum {
    WIDTH = 256, /* a whole block of every type */
    HEAD = 64,
    MODEL_WIDTH = 4096,
    MODEL_HEAD = 128,
};

struct bh_case_builder {
    struct bh_builder plan;
    enum bh_type type;
    bool decodes;
    uint64_t noise;
};

static const float *vector(struct bh_case_builder *b, size_t count, float low, float high)
{
    float *values = bh_arena_allocate(&b->plan.plan->arena, count, sizeof *values);
    for (size_t at = 0; at < count; at++)
        values[at] = bh_noise_between(&b->noise, low, high);
    return values;
}

/* Random blocks of some types are far smaller than their bound, so this is the bound that gives
 * weights a root mean square of 1. */
static float unit_bound(enum bh_type type)
{
    enum {
        SAMPLE = 16 * WIDTH
    };
    static uint8_t stored[SAMPLE * sizeof(float)];
    static float weights[SAMPLE];
    bh_noise_weights(&(uint64_t){1}, type, stored, SAMPLE, 1);
    bh_type_to_floats(type, stored, weights, SAMPLE);
    float squares = 0;
    for (size_t at = 0; at < SAMPLE; at++)
        squares += weights[at] * weights[at];
    return sqrtf(SAMPLE / squares);
}

static struct bh_matrix *matrices(struct bh_case_builder *b, enum bh_type type, size_t columns,
                                  size_t rows, size_t count)
{
    uint8_t *stored =
        bh_arena_allocate(&b->plan.plan->arena, count * rows, bh_type_bytes(type, columns));
    bh_noise_weights(&b->noise, type, stored, count * rows * columns,
                     unit_bound(type) / sqrtf((float)columns));
    struct bh_matrix matrix = {stored, type, columns, rows, count, rows};
    if (b->decodes && type != BH_TYPE_F32) {
        float *floats =
            bh_arena_allocate(&b->plan.plan->arena, count * rows * columns, sizeof *floats);
        bh_type_to_floats(type, stored, floats, count * rows * columns);
        matrix.data = floats;
        matrix.type = BH_TYPE_F32;
    }
    return bh_add_matrix(&b->plan, matrix);
}

static struct bh_value look_up(struct bh_case_builder *b, enum bh_type type, size_t width,
                               float size)
{
    return bh_add_embed(&b->plan, (struct bh_embed){matrices(b, type, width, BH_CASE_VOCABULARY, 1),
                                                    size * sqrtf((float)width / 3)});
}

/* Between -size and size. */
static struct bh_value input(struct bh_case_builder *b, size_t width, float size)
{
    return look_up(b, BH_TYPE_F32, width, size);
}

static struct bh_norm rms(struct bh_case_builder *b, size_t width)
{
    return (struct bh_norm){BH_NORM_RMS, .weight = vector(b, width, 0.5F, 1.5F), .epsilon = 1e-5F};
}

static struct bh_value embed(struct bh_case_builder *b)
{
    return look_up(b, b->type, WIDTH, 1);
}

static struct bh_value matmul(struct bh_case_builder *b)
{
    struct bh_matrix *matrix = matrices(b, b->type, WIDTH, 37, 1);
    matrix->bias = vector(b, 37, -0.1F, 0.1F);
    struct bh_matmul op = {{matrix}, rms(b, WIDTH)};
    struct bh_value x = input(b, WIDTH, 1);
    return bh_add_matmul(&b->plan, x, input(b, 37, 0.1F), op);
}

static struct bh_value gated_matmul(struct bh_case_builder *b)
{
    struct bh_matmul op = {.activation = BH_SILU, .gated = true};
    for (size_t at = 0; at < 2; at++)
        op.matrices[at] = matrices(b, b->type, WIDTH, 64, 1);
    return bh_add_matmul(&b->plan, input(b, WIDTH, 2), NONE, op);
}

/* A GPU keeps its largest tiles and workgroups for matrices as tall or as wide as a real model's.
 */
static struct bh_value tall_matmul(struct bh_case_builder *b)
{
    struct bh_matmul op = {{matrices(b, b->type, 96, MODEL_WIDTH, 1)}};
    return bh_add_matmul(&b->plan, input(b, 96, 1), NONE, op);
}

static struct bh_value wide_matmul(struct bh_case_builder *b)
{
    struct bh_matmul op = {{matrices(b, b->type, MODEL_WIDTH, 37, 1)}, rms(b, MODEL_WIDTH)};
    return bh_add_matmul(&b->plan, input(b, MODEL_WIDTH, 1), NONE, op);
}

static struct bh_value matmul_by_head(struct bh_case_builder *b)
{
    struct bh_matmul op = {{matrices(b, BH_TYPE_F16, 32, 20, 3)}, .head_stride = 32};
    return bh_add_matmul(&b->plan, input(b, 96, 1), NONE, op);
}

static struct bh_value route(struct bh_case_builder *b)
{
    return bh_add_route(&b->plan, input(b, 4, 2),
                        (struct bh_route){2, .normalize = true, .scale = 1});
}

static struct bh_value grouped_route(struct bh_case_builder *b)
{
    struct bh_route op = {3, true, vector(b, 24, -0.2F, 0.2F), 4, 2, 2, true, 25};
    return bh_add_route(&b->plan, input(b, 24, 3), op);
}

static struct bh_value experts(struct bh_case_builder *b)
{
    size_t inner = BH_MAX(bh_type_info(b->type)->block_size, 32);
    struct bh_experts op = {.activation = BH_SILU};
    op.gate = matrices(b, b->type, inner, inner, 4);
    op.up = matrices(b, b->type, inner, inner, 4);
    op.down = matrices(b, b->type, inner, 70, 4);
    struct bh_value x = input(b, inner, 2);
    return bh_add_experts(&b->plan, x, route(b), NONE, op);
}

static struct bh_value given(struct bh_case_builder *b)
{
    struct bh_value x = input(b, 12, 0.5F);
    return bh_add_elementwise(&b->plan, x, NONE, bh_add_given(&b->plan, (struct bh_given){7, 12}),
                              (struct bh_elementwise){BH_IDENTITY, 1, 1});
}

static struct bh_value selection(struct bh_case_builder *b)
{
    return bh_add_select(&b->plan, input(b, 37, 1));
}

static struct bh_value pool(struct bh_case_builder *b)
{
    return bh_add_pool(&b->plan, input(b, 37, 1), BH_POOL_MEAN);
}

static struct bh_value merge(struct bh_case_builder *b)
{
    return bh_add_merge(&b->plan, input(b, 21, 1), (struct bh_merger){4});
}

static struct bh_value gated_norm(struct bh_case_builder *b)
{
    struct bh_norm op = {BH_NORM_RMS, HEAD, vector(b, HEAD, -2, 2), 1e-5F};
    struct bh_value x = input(b, WIDTH, 2);
    struct bh_value gate = input(b, WIDTH, 3);
    return bh_add_norm(&b->plan, x, gate, input(b, WIDTH, 1), op);
}

static struct bh_value layer_norm(struct bh_case_builder *b)
{
    struct bh_norm op = {BH_NORM_LAYER, 70, vector(b, 70, -2, 2), 1e-5F};
    op.bias = vector(b, 70, -1, 1);
    return bh_add_norm(&b->plan, input(b, 70, 2), NONE, NONE, op);
}

static struct bh_value angles(struct bh_case_builder *b)
{
    return bh_add_angles(&b->plan,
                         (struct bh_angles){HEAD / 2, vector(b, HEAD / 2, 0, 1), NULL, 1});
}

/* `x` has q, which is WIDTH wide, and then one head each of k and v. */
static struct bh_value attend(struct bh_case_builder *b, struct bh_value x, struct bh_value turns,
                              struct bh_cache_slot slot, struct bh_attention op)
{
    size_t head = (x.width - WIDTH) / 2;
    slot.heads = 1;
    slot.key_width = slot.value_width = head;
    op.slot = bh_add_slot(&b->plan, slot);
    op.scale = 3 / sqrtf((float)head);
    struct bh_value q = bh_add_rope(
        &b->plan, bh_slice_value(&b->plan, x, 0, WIDTH), bh_slice_value(&b->plan, x, WIDTH, head),
        bh_slice_value(&b->plan, x, WIDTH + head, head), turns, (struct bh_rope){op.slot});
    return bh_add_attention(&b->plan, q, op);
}

static struct bh_value attention_over(struct bh_case_builder *b, struct bh_cache_slot slot,
                                      struct bh_attention op)
{
    struct bh_value x = input(b, WIDTH + 2 * HEAD, 1);
    return attend(b, x, angles(b), slot, op);
}

static struct bh_value attention(struct bh_case_builder *b)
{
    return attention_over(b, (struct bh_cache_slot){BH_PAGES_FULL}, (struct bh_attention){0});
}

static struct bh_value wide_attention(struct bh_case_builder *b)
{
    struct bh_value x = input(b, WIDTH + 2 * MODEL_HEAD, 1);
    return attend(b, x, angles(b), (struct bh_cache_slot){BH_PAGES_FULL}, (struct bh_attention){0});
}

static struct bh_value windowed_attention(struct bh_case_builder *b)
{
    b->plan.plan->window = 45;
    return attention_over(
        b, (struct bh_cache_slot){BH_PAGES_WINDOW},
        (struct bh_attention){.soft_cap = 2, .sinks = vector(b, WIDTH / HEAD, -1, 3)});
}

static struct bh_value encoder_attention(struct bh_case_builder *b)
{
    return attention_over(b, (struct bh_cache_slot){.transient = true},
                          (struct bh_attention){.slopes = vector(b, WIDTH / HEAD, 0, 0.5F)});
}

static struct bh_value conv(struct bh_case_builder *b)
{
    struct bh_conv op = {4, vector(b, 4 * 70, -1, 1)};
    op.bias = vector(b, 70, -1, 1);
    return bh_add_conv(&b->plan, input(b, 70, 1), op);
}

static struct bh_value scan(struct bh_case_builder *b)
{
    struct bh_scan op = {vector(b, 16 * 70, -2, -0.01F)};
    op.skip = vector(b, 70, -1, 1);
    struct bh_value x = input(b, 3 * 70 + 2 * 16, 2);
    struct bh_builder *plan = &b->plan;
    return bh_add_scan(plan, bh_slice_value(plan, x, 0, 70), bh_slice_value(plan, x, 70, 70),
                       bh_slice_value(plan, x, 210, 16), bh_slice_value(plan, x, 226, 16),
                       bh_slice_value(plan, x, 140, 70), op);
}

static struct bh_value delta(struct bh_case_builder *b)
{
    struct bh_delta op = {1, vector(b, 2, -0.5F, -0.01F), 0.7F};
    struct bh_value x = input(b, 4 * 32 + 4, 0.25F);
    struct bh_builder *plan = &b->plan;
    return bh_add_delta(plan, bh_slice_value(plan, x, 0, 32), bh_slice_value(plan, x, 32, 32),
                        bh_slice_value(plan, x, 64, 64), bh_slice_value(plan, x, 128, 2),
                        bh_slice_value(plan, x, 130, 2), op);
}

static struct bh_value join(struct bh_case_builder *b)
{
    struct bh_value a = input(b, 30, 1);
    return bh_add_join(&b->plan, a, input(b, 9, 1), (struct bh_join){3, {{2, 10, 7}, {4, 0, 5}}});
}

static struct bh_value elementwise(struct bh_case_builder *b)
{
    struct bh_value factor = input(b, 70, 1);
    struct bh_value x = input(b, 70, 3);
    for (enum bh_activation kind = BH_IDENTITY; kind <= BH_SOFTPLUS; kind++)
        x = bh_add_elementwise(&b->plan, x, factor, x, (struct bh_elementwise){kind, 1, 0.9F});
    return x;
}

/* Two of Llama's layers. */
static struct bh_value model(struct bh_case_builder *b)
{
    struct bh_builder *plan = &b->plan;
    struct bh_value x = look_up(b, BH_TYPE_Q8_0, WIDTH, 4);
    struct bh_value turns = angles(b);
    for (int layer = 0; layer < 2; layer++) {
        struct bh_matmul mixing = {.norm = rms(b, WIDTH)};
        for (size_t at = 0; at < 3; at++)
            mixing.matrices[at] = matrices(b, BH_TYPE_Q4_K, WIDTH, at ? HEAD : WIDTH, 1);
        struct bh_value mixed = attend(b, bh_add_matmul(plan, x, NONE, mixing), turns,
                                       (struct bh_cache_slot){0}, (struct bh_attention){0});
        x = bh_add_matmul(plan, mixed, x,
                          (struct bh_matmul){{matrices(b, BH_TYPE_F16, WIDTH, WIDTH, 1)}});
        struct bh_matmul up = {.norm = rms(b, WIDTH), .activation = BH_SILU, .gated = true};
        for (size_t at = 0; at < 2; at++)
            up.matrices[at] = matrices(b, BH_TYPE_Q4_0, WIDTH, HEAD, 1);
        struct bh_value inner = bh_add_matmul(plan, x, NONE, up);
        x = bh_add_matmul(plan, inner, x,
                          (struct bh_matmul){{matrices(b, BH_TYPE_Q8_0, HEAD, WIDTH, 1)}});
    }
    struct bh_matmul output = {.norm = rms(b, WIDTH)};
    output.matrices[0] = matrices(b, BH_TYPE_Q6_K, WIDTH, BH_CASE_VOCABULARY, 1);
    return bh_add_matmul(plan, bh_add_select(plan, x), NONE, output);
}

/* Each of these runs for every type of weights. */
static const struct bh_case typed[] = {
    {"embed", "", embed, KIND(EMBED)},
    {"matmul", "", matmul, KIND(MATMUL)},
    {"matmul", "gated", gated_matmul, KIND(MATMUL)},
    {"experts", "", experts, KIND(EXPERTS)},
};

static const struct bh_case others[] = {
    {"matmul", "by head", matmul_by_head, KIND(MATMUL), BH_TYPE_F16, true, FLOATS},
    {"matmul", "tall", tall_matmul, KIND(MATMUL), BH_TYPE_Q4_0, true, BYTES, true},
    {"matmul", "wide", wide_matmul, KIND(MATMUL), BH_TYPE_Q4_K, true, BYTES, true},
    {"given", "", given, KIND(GIVEN), .tolerance = FLOATS},
    {"select", "", selection, KIND(SELECT), .tolerance = FLOATS},
    {"pool", "", pool, KIND(POOL), .tolerance = FLOATS},
    {"merge", "", merge, KIND(MERGE), .tolerance = FLOATS},
    {"norm", "RMS", gated_norm, KIND(NORM), .tolerance = FLOATS},
    {"norm", "layer", layer_norm, KIND(NORM), .tolerance = FLOATS},
    {"angles", "", angles, KIND(ANGLES), .tolerance = FLOATS},
    {"rope and attention", "", attention, ATTENTION, BH_TYPE_F16, true, FLOATS},
    {"rope and attention", "", attention, ATTENTION, BH_TYPE_Q8_0, true, BYTES},
    /* The last bit of a key can tip its rounding, and a step of Q4_0 is an eighth. */
    {"rope and attention", "", attention, ATTENTION, BH_TYPE_Q4_0, true, 0.15},
    {"rope and attention", "wide", wide_attention, ATTENTION, BH_TYPE_F16, true, FLOATS, true},
    {"rope and attention", "windowed", windowed_attention, ATTENTION, BH_TYPE_F16, true, FLOATS},
    {"rope and attention", "encoder", encoder_attention, ATTENTION, BH_TYPE_F16, true, FLOATS},
    {"route", "", route, KIND(ROUTE), .tolerance = FLOATS},
    {"route", "in groups", grouped_route, KIND(ROUTE), .tolerance = FLOATS},
    {"conv", "", conv, KIND(CONV), .tolerance = FLOATS},
    {"scan", "", scan, KIND(SCAN), .tolerance = FLOATS},
    {"delta", "", delta, KIND(DELTA), .tolerance = FLOATS},
    {"join", "", join, KIND(JOIN), .tolerance = FLOATS},
    {"elementwise", "", elementwise, KIND(ELEMENTWISE), .tolerance = FLOATS},
    {"the built-in model", "", model, UINT32_MAX, .tolerance = BYTES},
};

static size_t list_types(enum bh_type types[BH_TYPE_LIMIT])
{
    size_t count = 0;
    for (uint32_t type = 0; type < BH_TYPE_LIMIT; type++)
        if (bh_type_info(type) && bh_type_info(type)->supported)
            types[count++] = (enum bh_type)type;
    return count;
}

size_t bh_case_count(void)
{
    enum bh_type types[BH_TYPE_LIMIT];
    return list_types(types) * BH_COUNT(typed) + BH_COUNT(others);
}

struct bh_case bh_case_at(size_t index)
{
    enum bh_type types[BH_TYPE_LIMIT] = {0};
    size_t typed_count = list_types(types) * BH_COUNT(typed);
    if (index >= typed_count)
        return others[index - typed_count];
    struct bh_case test = typed[index % BH_COUNT(typed)];
    test.type = types[index / BH_COUNT(typed)];
    test.has_type = true;
    test.is_extra = test.build != matmul && test.type != BH_TYPE_F16 && test.type != BH_TYPE_Q4_K;
    test.tolerance = bh_type_info(test.type)->decode && test.build != embed ? BYTES : FLOATS;
    if (test.build == experts)
        test.tolerance *= M_SQRT2; /* inputs are rounded twice in a row */
    return test;
}

void bh_case_build(const struct bh_case *test, bool decodes, struct bh_plan *plan)
{
    struct bh_error error;
    struct bh_case_builder builder = {.type = test->type, .decodes = decodes, .noise = 1};
    bh_builder_start(&builder.plan, plan, &error);
    struct bh_value result = test->build(&builder);
    BH_ASSERT(bh_builder_finish(&builder.plan, result, BH_CASE_ROWS, BH_CASE_ROWS));
}
