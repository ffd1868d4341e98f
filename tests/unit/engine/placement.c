/* Where ops go, for a made-up model in which only weights and pages take memory. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "engine/plan/builder.h"
#include "engine/plan/placement.h"
#include "engine/plan/uses.h"

enum {
    LAYERS = 6,
    WIDTH = 32,
    EXPERTS = 4,
    MATRIX = WIDTH * WIDTH * 4, /* bytes */
    DENSE_LAYER = 2 * MATRIX + EXPERTS * WIDTH * 4,
    LAYER_EXPERTS = 3 * EXPERTS * MATRIX,
    WHOLE = LAYERS * (DENSE_LAYER + LAYER_EXPERTS) + MATRIX,
    PAGE = 256, /* of one layer */
};

static struct bh_plan plan;
static struct bh_builder builder;
static struct bh_error error;
static struct bh_placement_facts facts;
static uint8_t devices[128];

static const struct bh_matrix *matrix(const char *name, size_t rows, size_t count)
{
    char *full = bh_arena_allocate(&plan.arena, 64, 1);
    if (builder.stage >= 1 && builder.stage <= LAYERS)
        snprintf(full, 64, "blk.%u.%s.weight", builder.stage - 1, name);
    else
        snprintf(full, 64, "%s.weight", name);
    return bh_add_matrix(
        &builder,
        (struct bh_matrix){
            .type = BH_TYPE_F32, .columns = WIDTH, .rows = rows, .count = count, .name = full});
}

static struct bh_value multiply(struct bh_value x, const struct bh_matrix *weights)
{
    return bh_add_matmul(&builder, x, BH_NO_VALUE, (struct bh_matmul){{weights}});
}

/* The last layer attends to the cache of the first. */
static void build(bool tied)
{
    bh_plan_release(&plan);
    bh_builder_start(&builder, &plan, &error);
    const struct bh_matrix *table = matrix("token_embd", WIDTH, 1);
    struct bh_value x = bh_add_embed(&builder, (struct bh_embed){table, 1});
    const struct bh_cache_slot *first = NULL;
    for (builder.stage = 1; builder.stage <= LAYERS; builder.stage++) {
        bool shares = builder.stage == LAYERS;
        const struct bh_cache_slot *slot =
            shares ? first
                   : bh_add_slot(&builder, (struct bh_cache_slot){BH_PAGES_FULL, 1, WIDTH, WIDTH});
        first = first ?: slot;
        x = multiply(x, matrix("attn_q", WIDTH, 1));
        struct bh_value own = shares ? BH_NO_VALUE : x;
        x = bh_add_rope(&builder, x, own, own, BH_NO_VALUE, (struct bh_rope){slot});
        x = bh_add_attention(&builder, x, (struct bh_attention){slot, 1});
        x = multiply(x, matrix("attn_output", WIDTH, 1));
        struct bh_value route = bh_add_route(
            &builder, multiply(x, matrix("ffn_gate_inp", EXPERTS, 1)), (struct bh_route){2});
        x = bh_add_experts(&builder, x, route, x,
                           (struct bh_experts){matrix("ffn_gate_exps", WIDTH, EXPERTS),
                                               matrix("ffn_up_exps", WIDTH, EXPERTS),
                                               matrix("ffn_down_exps", WIDTH, EXPERTS)});
    }
    x = multiply(x, tied ? table : matrix("output", WIDTH, 1));
    assert_true(bh_builder_finish(&builder, x, 8, 8));
}

static bool measure(void *context, const uint8_t *op_devices, struct bh_gpu_needs *needs,
                    struct bh_error *failure)
{
    (void)context, (void)failure;
    memset(needs, 0, 3 * sizeof *needs);
    for (size_t index = 0; index < plan.ops.count; index++) {
        const struct bh_op *op = &plan.ops.items[index];
        if (op_devices[index] == 0 || op->kind == BH_OP_EMBED)
            continue;
        struct bh_gpu_needs *own = &needs[op_devices[index] - 1];
        const struct bh_matrix *matrices[BH_MATMUL_MATRICES];
        for (size_t at = bh_op_matrices(op, matrices); at-- > 0;)
            own->weight_bytes += matrices[at]->count * matrices[at]->rows * WIDTH * 4;
        if (op->kind == BH_OP_ROPE && op->inputs[1].buffer)
            own->page_bytes[BH_PAGES_FULL] += PAGE;
    }
    return true;
}

static const struct bh_placed_gpu roomy[] = {{"CUDA0", 1 << 30}, {"CUDA1", 1 << 30}};

static bool try_to_place(struct bh_placement_request request, size_t pages)
{
    request.gpus = request.gpus ?: roomy;
    request.gpu_count = request.gpu_count ?: 1;
    struct bh_placement_scales scales = {measure, .pools = {{pages}}};
    return bh_place(&plan, &request, &scales, devices, &facts, &error);
}

static void place(struct bh_placement_request request)
{
    assert_true(try_to_place(request, 0));
}

/* The device of each stage's first op of the kind, as digits. */
static const char *where(enum bh_op_kind kind)
{
    static char digits[LAYERS + 3];
    size_t count = 0;
    uint32_t next_stage = 0;
    for (size_t index = 0; index < plan.ops.count; index++) {
        if (plan.ops.items[index].kind == kind && plan.ops.items[index].stage >= next_stage) {
            next_stage = plan.ops.items[index].stage + 1;
            digits[count++] = (char)('0' + devices[index]);
        }
    }
    digits[count] = '\0';
    return digits;
}

static void the_output_and_the_last_layers_go_first(void **state)
{
    (void)state;
    build(false);
    static const char *const expected[] = {"0000000", "0000001", "0000011", "0000111"};
    for (int64_t layers = 0; layers < 4; layers++) {
        place((struct bh_placement_request){.gpu_layers = layers});
        assert_string_equal(where(BH_OP_MATMUL), expected[layers]);
    }
    assert_string_equal(facts.summary,
                        "CUDA0: 2 layers and the output, 117 KiB; CPU: 4 layers, 226 KiB");
    place((struct bh_placement_request){.gpu_layers = 999});
    assert_string_equal(where(BH_OP_MATMUL), "1111111");
}

static void a_table_goes_to_a_gpu_only_for_the_output(void **state)
{
    (void)state;
    build(false);
    place((struct bh_placement_request){.gpu_layers = 99});
    assert_string_equal(where(BH_OP_EMBED), "0");
    build(true);
    place((struct bh_placement_request){.gpu_layers = 99});
    assert_string_equal(where(BH_OP_EMBED), "1");
    place((struct bh_placement_request){.gpu_layers = 99, .gpu_count = 2});
    assert_string_equal(where(BH_OP_EMBED), "0");
}

static void layers_follow_shares_or_else_memory(void **state)
{
    (void)state;
    build(false);
    static const struct {
        struct bh_placed_gpu gpus[3];
        size_t count;
        const char *expected;
    } cases[] = {
        {{{"CUDA0", WHOLE, 0}, {"CUDA1", WHOLE, 1}}, 2, "2222222"},
        {{{"CUDA0", WHOLE, 1}, {"CUDA1", WHOLE, 0}}, 2, "1111111"},
        {{{"CUDA0", WHOLE, 2}, {"CUDA1", WHOLE, 0}, {"CUDA2", WHOLE, 5}}, 3, "1133333"},
        {{{"CUDA0", WHOLE}, {"CUDA1", WHOLE / 2}}, 2, "1111222"},
    };
    for (size_t at = 0; at < BH_COUNT(cases); at++) {
        place((struct bh_placement_request){cases[at].gpus, cases[at].count, .gpu_layers = 99});
        assert_string_equal(where(BH_OP_MATMUL), cases[at].expected);
    }
    assert_string_equal(where(BH_OP_ATTENTION), "111121");
}

/* By weights the first would get four layers, whose caches do not fit it. */
static void a_full_gpu_hands_layers_to_another_before_the_cpu(void **state)
{
    (void)state;
    build(false);
    const size_t layer = DENSE_LAYER + LAYER_EXPERTS;
    struct bh_placed_gpu gpus[] = {{"CUDA0", 33 * layer / 2}, {"CUDA1", 23 * layer / 2}};
    struct bh_placement_request request = {gpus, 2, .gpu_layers = BH_LAYERS_THAT_FIT};
    place(request);
    assert_string_equal(where(BH_OP_EXPERTS), "111122");
    assert_true(try_to_place(request, 4 * layer / PAGE));
    assert_string_equal(where(BH_OP_EXPERTS), "111222");
    assert_true(facts.is_whole);
}

static void experts_and_then_layers_make_room(void **state)
{
    (void)state;
    build(false);
    static const struct {
        size_t memory;
        size_t pages;
        const char *experts;
        const char *products;
    } cases[] = {
        {WHOLE, 0, "111111", "1111111"},
        {WHOLE, 1, "011111", "1111111"},
        {WHOLE - 2 * LAYER_EXPERTS - 1, 0, "000111", "1111111"},
        {MATRIX + 2 * DENSE_LAYER, 0, "000000", "0000111"},
        {1, 0, "000000", "0000000"},
    };
    for (size_t at = 0; at < BH_COUNT(cases); at++) {
        struct bh_placed_gpu gpu = {"CUDA0", cases[at].memory};
        assert_true(
            try_to_place((struct bh_placement_request){&gpu, .gpu_layers = BH_LAYERS_THAT_FIT},
                         cases[at].pages));
        assert_string_equal(where(BH_OP_EXPERTS), cases[at].experts);
        assert_string_equal(where(BH_OP_MATMUL), cases[at].products);
        assert_int_equal(facts.is_whole, at == 0);
    }
}

static void the_first_pattern_wins_and_takes_a_whole_layer_along(void **state)
{
    (void)state;
    build(false);
    struct bh_tensor_override overrides[] = {{"blk\\.(2|3)\\.", "cuda1"}, {"exps", "CPU"}};
    struct bh_placed_gpu gpus[] = {{"CUDA0", WHOLE, 1}, {"CUDA1", WHOLE, 0}};
    place((struct bh_placement_request){gpus, 2, .gpu_layers = 99, .overrides = overrides,
                                        .override_count = 2});
    assert_string_equal(where(BH_OP_EXPERTS), "002200");
    assert_string_equal(where(BH_OP_MATMUL), "1122111");
    assert_string_equal(where(BH_OP_ATTENTION), "112211");
}

static void flags_keep_experts_or_the_cache_on_the_cpu(void **state)
{
    (void)state;
    build(false);
    place((struct bh_placement_request){.gpu_layers = 99, .cpu_expert_layers = 2});
    assert_string_equal(where(BH_OP_EXPERTS), "001111");
    assert_non_null(strstr(facts.summary, "CPU: the experts of 2 layers"));
    place((struct bh_placement_request){.gpu_layers = 99, .cache_on_cpu = true});
    assert_string_equal(where(BH_OP_ROPE), "000000");
    assert_non_null(strstr(facts.summary, "the cache and attention are on the CPU"));
    assert_string_equal(where(BH_OP_ATTENTION), "000000");
    assert_string_equal(where(BH_OP_MATMUL), "1111111");
}

static void a_bad_pattern_or_device_is_named(void **state)
{
    (void)state;
    build(false);
    struct bh_tensor_override overrides[] = {{"blk.(1", "CPU"}, {"exps", "CUDA7"}};
    static const char *const named[] = {"`blk.(1`", "CUDA7"};
    for (size_t at = 0; at < 2; at++) {
        assert_false(try_to_place(
            (struct bh_placement_request){.overrides = overrides + at, .override_count = 1}, 0));
        assert_non_null(strstr(error.message, named[at]));
    }
    bh_plan_release(&plan);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_output_and_the_last_layers_go_first),
        cmocka_unit_test(a_table_goes_to_a_gpu_only_for_the_output),
        cmocka_unit_test(layers_follow_shares_or_else_memory),
        cmocka_unit_test(a_full_gpu_hands_layers_to_another_before_the_cpu),
        cmocka_unit_test(experts_and_then_layers_make_room),
        cmocka_unit_test(the_first_pattern_wins_and_takes_a_whole_layer_along),
        cmocka_unit_test(flags_keep_experts_or_the_cache_on_the_cpu),
        cmocka_unit_test(a_bad_pattern_or_device_is_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
