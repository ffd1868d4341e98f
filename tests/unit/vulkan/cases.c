/* What the op suite leaves out of the Vulkan module's paths: aligned inputs, the shapes that only
 * large sizes get, and values beyond F16. A test's first word says what it needs of the device. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/check.h"
#include "tests/unit/engine/cases.h"

static struct bh_value aligned_input(size_t width, float size)
{
    return bh_add_embed(&builder,
                        (struct bh_embed){matrices(BH_TYPE_F32, width, HARNESS_VOCABULARY, 1),
                                          size * sqrtf((float)width) / 2});
}

static void check_uncut(struct bh_value result, size_t length, double tolerance)
{
    harness_check(&builder, result, (struct trial){length, tolerance, .uncut = true});
}

static void subgroups_sum_a_product_with_its_norm_and_gate(void **state)
{
    (void)state;
    start();
    struct bh_matmul matmul = {
        {biased(matrices(BH_TYPE_Q4_K, 1280, 21, 1)), matrices(BH_TYPE_Q4_K, 1280, 21, 1)},
        {BH_NORM_RMS, .weight = vector(1280, 0.5F, 1.5F), .epsilon = 0.1F},
        BH_SILU,
        .gated = true,
    };
    check(bh_add_matmul(&builder, aligned_input(1280, 1), input(21, 1), matmul), 7, bytes);
}

static void subgroups_sum_norms_and_routes_of_many_experts(void **state)
{
    (void)state;
    start();
    struct bh_norm norm = {BH_NORM_LAYER, 288, vector(288, 1, 2), 0.3F};
    struct bh_value x = bh_add_norm(&builder, input(288, 2), NONE, NONE, norm);
    struct bh_route route = {9, false, NULL, 8, 3, 2, true, 300};
    check(bh_add_route(&builder, x, route), 3, floats);
}

static void subgroups_share_long_keys_of_the_delta_rule(void **state)
{
    (void)state;
    start();
    struct bh_delta delta = {1, vector(2, -0.5F, -0.01F), 0.7F};
    check(bh_add_delta(&builder, input(270, 1), input(270, 0.1F), input(2 * 5, 1), input(2, 2),
                       input(2, 2), delta),
          5, floats);
}

static void subgroups_attend_to_a_quantized_cache(void **state)
{
    (void)state;
    check_attention((struct attention_case){
        {BH_PAGES_FULL, 1, 64, 32},
        3,
        4,
        .sinks = true,
        .trial = {45, bytes, .options = {.key_type = BH_TYPE_Q8_0, .value_type = BH_TYPE_Q8_0}}});
}

static void cards_attend_in_rounds_and_splits(void **state)
{
    (void)state;
    check_attention((struct attention_case){{BH_PAGES_FULL, 1, 20, 72}, 3, .trial = {140, halves}});
}

/* Each has its own inner loop: minimums for each 16 columns, scales alone, and floats. */
static void cards_tile_products(void **state)
{
    (void)state;
    start();
    struct bh_matmul matmul = {
        {matrices(BH_TYPE_Q2_K, 256, 261, 1), biased(matrices(BH_TYPE_F16, 256, 19, 1))}};
    check_uncut(bh_add_matmul(&builder, aligned_input(256, 1), NONE, matmul), 70, bytes);
}

static void cards_have_larger_tiles_for_large_matrices(void **state)
{
    (void)state;
    start();
    struct bh_matmul matmul = {{matrices(BH_TYPE_Q8_0, 32, 4100, 1)}};
    struct bh_value y = bh_add_matmul(&builder, aligned_input(32, 1), NONE, matmul);
    check_uncut(y, 140, bytes);
}

static void cards_group_experts(void **state)
{
    (void)state;
    start();
    struct bh_experts experts = {matrices(BH_TYPE_MXFP4, 160, 32, 12),
                                 matrices(BH_TYPE_MXFP4, 160, 32, 12),
                                 biased(matrices(BH_TYPE_MXFP4, 32, 9, 12)), BH_SILU};
    struct bh_value route =
        bh_add_route(&builder, input(12, 2), (struct bh_route){2, .normalize = true, .scale = 1});
    check_uncut(bh_add_experts(&builder, aligned_input(160, 1), route, NONE, experts), 60, bytes);
}

static void any_input_may_be_far_beyond_f16(void **state)
{
    (void)state;
    start();
    struct bh_matmul matmul = {{matrices(BH_TYPE_F16, 96, 20, 1)}};
    check_uncut(bh_add_matmul(&builder, aligned_input(96, 1e9F), NONE, matmul), 70, floats);
}

static void any_head_may_be_too_wide_for_shared_memory(void **state)
{
    (void)state;
    check_attention(
        (struct attention_case){{BH_PAGES_FULL, 1, 1800, 1030, true}, 1, .trial = {3, halves}});
}

static void any_scan_may_have_more_states_than_registers(void **state)
{
    (void)state;
    start();
    struct bh_scan scan = {vector(35 * 9, -2, -0.01F), vector(9, -1, 1)};
    check(bh_add_scan(&builder, input(9, 1), input(9, 4), input(35, 1), input(35, 1), input(9, 2),
                      scan),
          9, floats);
}

/* The frequencies are powers of two, so that the product is exact in a float. */
static void any_angle_may_be_millions_of_turns(void **state)
{
    (void)state;
    static const float frequencies[] = {0, 0x1p-40F, 0x1p-3F, 1, -0x1p10F, 0x1p17F};
    start();
    check(bh_add_angles(&builder, (struct bh_angles){BH_COUNT(frequencies), frequencies, NULL, 1}),
          150, floats);
}

static void any_matrix_may_exceed_a_storage_buffers_range(void **state)
{
    (void)state;
    enum {
        COLUMNS = 4096,
        FIRST_ROW = 8200, /* lavapipe's range is 128 MiB */
        ROWS = FIRST_ROW + 5,
    };
    start();
    float *stored = bh_arena_allocate(&plan.arena, (size_t)ROWS * COLUMNS, sizeof *stored);
    random_weights(BH_TYPE_F32, (uint8_t *)(stored + FIRST_ROW * COLUMNS), 5 * COLUMNS, 1);
    struct bh_matrix *table =
        bh_add_matrix(&builder, (struct bh_matrix){stored, BH_TYPE_F32, COLUMNS, ROWS, 1, ROWS});
    check(bh_add_embed(&builder, (struct bh_embed){table, 1, BH_BY_INDEX, FIRST_ROW}), 5, floats);
}

int main(int count, char **arguments)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(subgroups_sum_a_product_with_its_norm_and_gate),
        cmocka_unit_test(subgroups_sum_norms_and_routes_of_many_experts),
        cmocka_unit_test(subgroups_share_long_keys_of_the_delta_rule),
        cmocka_unit_test(subgroups_attend_to_a_quantized_cache),
        cmocka_unit_test(cards_attend_in_rounds_and_splits),
        cmocka_unit_test(cards_tile_products),
        cmocka_unit_test(cards_have_larger_tiles_for_large_matrices),
        cmocka_unit_test(cards_group_experts),
        cmocka_unit_test(any_input_may_be_far_beyond_f16),
        cmocka_unit_test(any_head_may_be_too_wide_for_shared_memory),
        cmocka_unit_test(any_scan_may_have_more_states_than_registers),
        cmocka_unit_test(any_angle_may_be_millions_of_turns),
        cmocka_unit_test(any_matrix_may_exceed_a_storage_buffers_range),
    };
    harness_read_arguments(count, arguments);
    return cmocka_run_group_tests(tests, seed_randomness, NULL);
}
