/* Each op and each of its options, at awkward sizes, through the harness. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/check.h"
#include "engine/cpu/cpu.h"
#include "tests/unit/engine/cases.h"

static void every_type_is_looked_up_and_multiplied(void **state)
{
    (void)state;
    for (uint32_t type = 0; type < BH_TYPE_LIMIT; type++) {
        if (!bh_type_info(type) || !bh_type_info(type)->supported)
            continue;
        start();
        struct bh_matrix *table = matrices(type, 256, HARNESS_VOCABULARY, 1);
        struct bh_value x = bh_add_embed(&builder, (struct bh_embed){table, 3});
        check(bh_add_matmul(&builder, x, NONE, (struct bh_matmul){{table}}), 37,
              bh_type_info(type)->decode ? bytes : floats);
        start();
        check(bh_add_embed(&builder,
                           (struct bh_embed){matrices(type, 256, HARNESS_VOCABULARY, 1), 3}),
              5, floats);
    }
}

static void a_matmul_takes_several_types_a_norm_biases_and_a_residual(void **state)
{
    (void)state;
    start();
    struct bh_matmul matmul = {
        {biased(matrices(BH_TYPE_Q4_K, 256, 133, 1)), matrices(BH_TYPE_F16, 256, 1, 1),
         biased(matrices(BH_TYPE_Q6_K, 256, 16, 1)), matrices(BH_TYPE_Q4_K, 256, 7, 1)},
        {BH_NORM_RMS, .weight = vector(256, 0.5F, 1.5F), .epsilon = 0.1F},
    };
    check(bh_add_matmul(&builder, input(256, 1), input(157, 1), matmul), 150, bytes);
}

static void every_activation_gates(void **state)
{
    (void)state;
    for (enum bh_activation activation = BH_IDENTITY; activation <= BH_CLAMPED_SILU; activation++) {
        start();
        struct bh_matmul matmul = {
            {biased(matrices(BH_TYPE_F32, 19, 83, 1)), biased(matrices(BH_TYPE_BF16, 19, 83, 1))},
            .activation = activation,
            .gated = true,
        };
        check(bh_add_matmul(&builder, input(19, 8), NONE, matmul), 20, floats);
    }
}

static void each_head_has_its_own_matrix(void **state)
{
    (void)state;
    start();
    struct bh_matmul matmul = {{biased(matrices(BH_TYPE_F16, 10, 21, 5))}, .head_stride = 13};
    check(bh_add_matmul(&builder, input(65, 1), input(105, 1), matmul), 20, floats);
}

static void floats_are_quantized_as_they_are_packed(void **state)
{
    (void)state;
    start();
    struct bh_matmul matmul = {{matrices(BH_TYPE_BF16, 96, 50, 1)}};
    harness_check(&builder, bh_add_matmul(&builder, input(96, 1), NONE, matmul),
                  (struct trial){20, bytes, .options.quantize = true});
}

static void norms_work_by_head_with_a_gate_and_a_residual(void **state)
{
    (void)state;
    start();
    struct bh_norm norm = {BH_NORM_RMS, 11, vector(11, -2, 2), 0.3F};
    check(bh_add_norm(&builder, input(55, 2), input(55, 3), input(55, 1), norm), 9, floats);
    start();
    check(
        bh_add_norm(&builder, input(70, 2), NONE, NONE, (struct bh_norm){BH_NORM_L2, .epsilon = 5}),
        9, floats);
}

static void layer_norms_have_a_bias_and_fuse_into_a_matmul(void **state)
{
    (void)state;
    start();
    struct bh_norm norm = {BH_NORM_LAYER, 11, vector(11, -2, 2), 0.3F, vector(11, -1, 1)};
    check(bh_add_norm(&builder, input(55, 2), NONE, input(55, 1), norm), 9, floats);
    start();
    struct bh_matmul matmul = {
        {matrices(BH_TYPE_F16, 37, 20, 1)},
        {BH_NORM_LAYER, 37, vector(37, -2, 2), 1e-12F, vector(37, -1, 1)},
        BH_EXACT_GELU,
    };
    check(bh_add_matmul(&builder, input(37, 2), NONE, matmul), 9, floats);
}

static struct bh_value sum(struct bh_value a, struct bh_value b)
{
    return bh_add_elementwise(&builder, a, NONE, b, (struct bh_elementwise){BH_IDENTITY, 1, 1});
}

static void tables_are_looked_up_by_index_and_by_type(void **state)
{
    (void)state;
    for (size_t types = 1; types <= 2; types++) {
        start();
        struct bh_embed by_index = {matrices(BH_TYPE_F16, 9, 52, 1), 1, BH_BY_INDEX, 2};
        struct bh_embed by_type = {matrices(BH_TYPE_F32, 9, types, 1), 1, BH_BY_TYPE};
        check(sum(bh_add_embed(&builder, by_index), bh_add_embed(&builder, by_type)), 50, floats);
    }
}

static void given_rows_take_the_place_of_tokens(void **state)
{
    (void)state;
    start();
    struct bh_value x = sum(input(12, 3), bh_add_given(&builder, (struct bh_given){17, 12}));
    harness_check(&builder, x, (struct trial){50, floats, .given_width = 29});
}

static void sequences_are_pooled_and_rows_merged(void **state)
{
    (void)state;
    for (enum bh_pool_kind kind = BH_POOL_MEAN; kind <= BH_POOL_LAST; kind++) {
        start();
        check(bh_add_pool(&builder, input(21, 1), kind), 70, floats);
    }
    start();
    struct bh_value x = bh_add_merge(&builder, input(21, 1), (struct bh_merger){4});
    check(bh_add_matmul(&builder, x, NONE, (struct bh_matmul){{matrices(BH_TYPE_F32, 84, 5, 1)}}),
          200, floats);
}

static void hidden_rows_come_beside_logits(void **state)
{
    (void)state;
    start();
    struct bh_value x = bh_add_matmul(&builder, bh_add_select(&builder, input(20, 1)), input(30, 1),
                                      (struct bh_matmul){{matrices(BH_TYPE_F32, 20, 30, 1)}});
    plan.hidden = bh_add_norm(&builder, x, NONE, NONE, (struct bh_norm){BH_NORM_RMS});
    check(bh_add_matmul(&builder, x, NONE, (struct bh_matmul){{matrices(BH_TYPE_F32, 30, 99, 1)}}),
          200, floats);
}

static void a_slice_does_bounded_work(void **state)
{
    (void)state;
    enum {
        ROWS = 480,
        WIDTH = 64
    };
    start();
    struct bh_value x = bh_add_matmul(&builder, input(WIDTH, 1), NONE,
                                      (struct bh_matmul){{matrices(BH_TYPE_F32, WIDTH, WIDTH, 1)}});
    assert_true(bh_builder_finish(&builder, x, ROWS, 1));
    struct bh_kernels kernels;
    bh_kernels_fill_best(&kernels);
    struct bh_backend_options options = {.threads = 1, .no_repack = true};
    struct bh_backend *backend = bh_cpu_create(&plan, &options, &kernels, &error);
    static const int32_t tokens[ROWS];
    struct bh_batch batch = {ROWS, 1, 1, .tokens = tokens,
                             .sequences = &(struct bh_sequence){0, ROWS, .logit_count = 1}};
    backend->start(backend, &batch);
    size_t slices = 0;
    for (float *logits = NULL; !logits; slices++)
        assert_true(backend->advance(backend, ROWS * WIDTH * WIDTH / 10.0, &logits, &error));
    assert_in_range(slices, 10, 25);
    backend->destroy(backend);
    bh_plan_release(&plan);
}

static void joins_and_elementwise_ops_mix_whole_and_selected_rows(void **state)
{
    (void)state;
    start();
    struct bh_value x = bh_add_join(&builder, input(30, 1), input(9, 1),
                                    (struct bh_join){3, {{2, 10, 7}, {4, 0, 5}}});
    x = bh_add_elementwise(&builder, input(1, 2), bh_add_select(&builder, x), input(36, 1),
                           (struct bh_elementwise){BH_SIGMOID, 2, 3});
    check(bh_add_elementwise(&builder, x, NONE, NONE, (struct bh_elementwise){BH_TANH, 0.2F, 5}),
          30, floats);
}

static void attention_spans_segments(void **state)
{
    (void)state;
    check_attention(
        (struct attention_case){{BH_PAGES_FULL, 1, 20, 12}, 3, 10, .trial = {600, halves}});
}

static void attention_serves_any_number_of_heads_per_key(void **state)
{
    (void)state;
    static const size_t groups[] = {1, 2, 7, 50};
    for (size_t at = 0; at < BH_COUNT(groups); at++)
        check_attention((struct attention_case){{BH_PAGES_FULL, 2, 8, 72},
                                                groups[at],
                                                2,
                                                {.first = 3, .interleaved = true},
                                                .trial = {40, halves}});
}

static void a_window_hides_older_tokens_and_their_pages(void **state)
{
    (void)state;
    static const uint32_t windows[] = {1, 32, 45, 270};
    for (size_t at = 0; at < BH_COUNT(windows); at++)
        check_attention((struct attention_case){
            {BH_PAGES_WINDOW, 1, 8, 8}, 2, .window = windows[at], .trial = {560, halves}});
}

static void attention_has_sinks_a_cap_sharpening_and_several_axes(void **state)
{
    (void)state;
    check_attention((struct attention_case){
        {BH_PAGES_FULL, 2, 16, 16},
        2,
        8,
        .attention = {.soft_cap = 1.5F, .sharpening = 0.5F, .sharpening_period = 50},
        .sinks = true,
        .trial = {280, halves, .with_positions = true}});
}

static void an_encoder_sees_both_ways_or_its_span_with_or_without_alibi(void **state)
{
    (void)state;
    for (int kind = 0; kind < 3; kind++)
        check_attention(
            (struct attention_case){{BH_PAGES_FULL, 2, 12, 12, .transient = true},
                                    kind == 0 ? 2 : 1,
                                    kind == 1 ? 0 : 4,
                                    .attention.local = kind == 2,
                                    .slopes = kind == 1,
                                    .trial = {300, halves, .options.key_type = BH_TYPE_Q4_0}});
}

static void values_may_lie_in_the_keys(void **state)
{
    (void)state;
    check_attention((struct attention_case){
        {BH_PAGES_FULL, 1, 26, 20, true}, 4, 3, {.first = 20}, .trial = {280, halves}});
}

static void the_cache_may_be_quantized(void **state)
{
    (void)state;
    static const struct trial trials[] = {
        {280, 3e-2, .options = {.key_type = BH_TYPE_Q8_0, .value_type = BH_TYPE_Q8_0}},
        {100, 0.25, .options = {.key_type = BH_TYPE_Q4_0}},
        {100, 0.25, .options = {.value_type = BH_TYPE_Q4_0}},
    };
    for (size_t at = 0; at < BH_COUNT(trials); at++)
        check_attention(
            (struct attention_case){{BH_PAGES_FULL, 2, 64, 64}, 1, 4, .trial = trials[at]});
    check_attention((struct attention_case){{BH_PAGES_FULL, 1, 64, 32, true},
                                            3,
                                            .trial = {70, 3e-2, .options.key_type = BH_TYPE_Q8_0}});
}

static void routes_choose_within_the_best_groups(void **state)
{
    (void)state;
    start();
    struct bh_route route = {3, true, vector(24, -0.2F, 0.2F), 4, 2, 2, true, 25};
    check(bh_add_route(&builder, input(24, 3), route), 40, floats);
    start();
    route = (struct bh_route){2,
                              .groups = 3,
                              .groups_used = 1,
                              .group_rank_size = 1,
                              .scale = 30,
                              .expert_scales = vector(9, 1, 2)};
    check(bh_add_route(&builder, input(9, 3), route), 40, floats);
}

static void experts_take_the_rows_routed_to_them(void **state)
{
    (void)state;
    static const enum bh_type types[][3] = {{BH_TYPE_F16, BH_TYPE_F32, BH_TYPE_F16},
                                            {BH_TYPE_MXFP4, BH_TYPE_Q8_0, BH_TYPE_Q5_0}};
    for (size_t at = 0; at < BH_COUNT(types); at++) {
        start();
        struct bh_experts experts = {biased(matrices(types[at][0], 64, 32, 7)),
                                     matrices(types[at][1], 64, 32, 7),
                                     biased(matrices(types[at][2], 32, 37, 7)), BH_SILU};
        struct bh_value route = bh_add_route(&builder, input(7, 2),
                                             (struct bh_route){3, .normalize = true, .scale = 1});
        check(bh_add_experts(&builder, input(64, 1), route, at ? NONE : input(37, 1), experts), 150,
              at ? bytes : floats);
    }
}

static void a_convolution_remembers_across_steps(void **state)
{
    (void)state;
    for (size_t taps = 1; taps <= 4; taps += 3) {
        start();
        check(bh_add_conv(&builder, input(301, 1),
                          (struct bh_conv){taps, vector(taps * 301, -1, 1), vector(301, -1, 1)}),
              50, floats);
    }
}

static void a_scan_remembers_across_steps(void **state)
{
    (void)state;
    start();
    struct bh_scan scan = {vector(5 * 301, -2, -0.01F), vector(301, -1, 1)};
    check(bh_add_scan(&builder, input(301, 1), input(301, 4), input(5, 1), input(5, 1),
                      input(301, 2), scan),
          50, floats);
}

static void the_delta_rule_remembers_across_steps(void **state)
{
    (void)state;
    start();
    struct bh_delta delta = {2, vector(6, -0.5F, -0.01F), 0.7F};
    check(bh_add_delta(&builder, input(18, 1), input(18, 0.4F), input(6 * 43, 1), input(6, 2),
                       input(6, 2), delta),
          50, floats);
}

static void contradicting_shapes_are_an_error(void **state)
{
    (void)state;
    start();
    struct bh_value x = bh_add_matmul(&builder, input(8, 1), NONE,
                                      (struct bh_matmul){{matrices(BH_TYPE_F32, 9, 4, 1)}});
    x = bh_add_norm(&builder, x, NONE, NONE, (struct bh_norm){BH_NORM_RMS});
    assert_false(bh_builder_finish(&builder, x, 1, 1));
    assert_non_null(strstr(error.message, "a matrix and its input"));
    bh_plan_release(&plan);
}

int main(int count, char **arguments)
{
    harness_read_arguments(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_is_looked_up_and_multiplied),
        cmocka_unit_test(a_matmul_takes_several_types_a_norm_biases_and_a_residual),
        cmocka_unit_test(every_activation_gates),
        cmocka_unit_test(each_head_has_its_own_matrix),
        cmocka_unit_test(floats_are_quantized_as_they_are_packed),
        cmocka_unit_test(norms_work_by_head_with_a_gate_and_a_residual),
        cmocka_unit_test(joins_and_elementwise_ops_mix_whole_and_selected_rows),
        cmocka_unit_test(layer_norms_have_a_bias_and_fuse_into_a_matmul),
        cmocka_unit_test(tables_are_looked_up_by_index_and_by_type),
        cmocka_unit_test(given_rows_take_the_place_of_tokens),
        cmocka_unit_test(sequences_are_pooled_and_rows_merged),
        cmocka_unit_test(hidden_rows_come_beside_logits),
        cmocka_unit_test(a_slice_does_bounded_work),
        cmocka_unit_test(attention_spans_segments),
        cmocka_unit_test(an_encoder_sees_both_ways_or_its_span_with_or_without_alibi),
        cmocka_unit_test(attention_serves_any_number_of_heads_per_key),
        cmocka_unit_test(a_window_hides_older_tokens_and_their_pages),
        cmocka_unit_test(attention_has_sinks_a_cap_sharpening_and_several_axes),
        cmocka_unit_test(values_may_lie_in_the_keys),
        cmocka_unit_test(the_cache_may_be_quantized),
        cmocka_unit_test(routes_choose_within_the_best_groups),
        cmocka_unit_test(experts_take_the_rows_routed_to_them),
        cmocka_unit_test(a_convolution_remembers_across_steps),
        cmocka_unit_test(a_scan_remembers_across_steps),
        cmocka_unit_test(the_delta_rule_remembers_across_steps),
        cmocka_unit_test(contradicting_shapes_are_an_error),
    };
    return cmocka_run_group_tests(tests, seed_randomness, NULL);
}
