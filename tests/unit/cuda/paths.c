/* The sizes at which the CUDA module takes another path, and which the op suite does not reach.
 * Usage: cuda_paths DEVICE [PATTERN] */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/check.h"
#include "tests/unit/engine/cases.h"

enum {
    MANY_ROWS = 140 /* enough for cuBLAS */
};

static void check_uncut(struct bh_value result, size_t length, double tolerance)
{
    harness_check(&builder, result, (struct trial){length, tolerance, .uncut = true});
}

static struct bh_value product(struct bh_value x, struct bh_matrix *matrix)
{
    return bh_add_matmul(&builder, x, NONE, (struct bh_matmul){{matrix}});
}

static struct bh_matrix *exact(struct bh_matrix *matrix)
{
    matrix->exact = true;
    return matrix;
}

static bool is_supported(uint32_t type)
{
    return bh_type_info(type) && bh_type_info(type)->supported;
}

/* Several blocks, and where the type allows it, a last span that is not whole. */
static void every_type_is_decoded_for_cublas(void **state)
{
    (void)state;
    for (uint32_t type = 0; type < BH_TYPE_LIMIT; type++) {
        if (!is_supported(type))
            continue;
        size_t block = bh_type_info(type)->block_size;
        size_t columns = bh_round_up(261, block);
        start();
        check_uncut(product(input(columns, 1), matrices(type, columns, 18, 1)), MANY_ROWS,
                    block > 1 ? bytes : halves);
    }
}

static void a_large_matrix_is_decoded_in_bands(void **state)
{
    (void)state;
    start();
    check_uncut(product(input(4100, 1), biased(matrices(BH_TYPE_F32, 4100, 135, 1))), 33, floats);
    start();
    check_uncut(product(input(8192, 1), matrices(BH_TYPE_Q8_0, 8192, 131, 1)), 129, bytes);
}

static void an_exact_matrix_never_has_its_input_quantized(void **state)
{
    (void)state;
    for (size_t rows = 9; rows < 600; rows += 521) {
        start();
        check_uncut(product(input(64, 1), exact(matrices(BH_TYPE_Q5_1, 64, rows, 1))), 9, halves);
    }
}

static void inputs_may_be_too_large_or_too_small_for_halves(void **state)
{
    (void)state;
    static const float sizes[] = {1e8F, 1e-9F};
    for (size_t at = 0; at < BH_COUNT(sizes); at++) {
        start();
        check_uncut(product(input(40, sizes[at]), matrices(BH_TYPE_BF16, 40, 33, 1)), MANY_ROWS,
                    halves);
    }
}

static void the_matrices_of_one_op_may_go_different_ways(void **state)
{
    (void)state;
    start();
    struct bh_matmul matmul = {
        {biased(matrices(BH_TYPE_Q4_0, 288, 150, 1)), biased(matrices(BH_TYPE_F32, 288, 5, 1)),
         matrices(BH_TYPE_F16, 288, 40, 1), exact(matrices(BH_TYPE_Q8_0, 288, 3, 1))},
        {BH_NORM_LAYER, 288, vector(288, 0.5F, 1.5F), 0.1F, vector(288, -1, 1)},
        BH_GELU,
    };
    check_uncut(bh_add_matmul(&builder, input(288, 1), input(198, 1), matmul), MANY_ROWS, bytes);
}

static void a_gate_goes_every_way(void **state)
{
    (void)state;
    static const enum bh_type ups[] = {BH_TYPE_Q4_1, BH_TYPE_F16, BH_TYPE_F32};
    for (size_t at = 0; at < BH_COUNT(ups); at++) {
        start();
        struct bh_matmul matmul = {
            {biased(matrices(BH_TYPE_Q8_0, 256, 70, 1)), biased(matrices(ups[at], 256, 70, 1))},
            .activation = BH_SILU,
            .gated = true,
        };
        check_uncut(bh_add_matmul(&builder, input(256, 1), input(70, 1), matmul), MANY_ROWS, bytes);
    }
}

static void an_input_may_be_wider_than_shared_memory(void **state)
{
    (void)state;
    enum {
        WIDTH = 33024
    };
    start();
    struct bh_matmul matmul = {
        {matrices(BH_TYPE_Q4_K, WIDTH, 17, 1), matrices(BH_TYPE_F16, WIDTH, 3, 1)},
        {BH_NORM_RMS, .weight = vector(WIDTH, 0.5F, 1.5F)},
    };
    check(bh_add_matmul(&builder, input(WIDTH, 1), NONE, matmul), 5, bytes);
    start();
    check(bh_add_norm(&builder, input(5001, 1), NONE, NONE, (struct bh_norm){BH_NORM_LAYER}), 3,
          floats);
}

static void heads_have_quantized_matrices_and_may_share_their_input(void **state)
{
    (void)state;
    for (size_t stride = 0; stride < 300; stride += 259) {
        start();
        struct bh_matmul matmul = {{biased(matrices(BH_TYPE_Q5_0, 256, 21, 2))},
                                   .head_stride = stride};
        check_uncut(bh_add_matmul(&builder, input(515, 1), input(42, 1), matmul), MANY_ROWS, bytes);
    }
}

static void check_experts(enum bh_type type, size_t count, size_t used, size_t length)
{
    start();
    struct bh_experts experts = {matrices(type, 64, 160, count),
                                 biased(matrices(type, 64, 160, count)),
                                 matrices(type, 160, 20, count), BH_CLAMPED_SILU};
    struct bh_value route = bh_add_route(&builder, input(count, 2),
                                         (struct bh_route){used, .normalize = true, .scale = 1});
    check_uncut(bh_add_experts(&builder, input(64, 1), route, NONE, experts), length,
                type == BH_TYPE_F16 ? halves : bytes);
}

static void an_expert_may_get_several_tiles_of_rows_or_none(void **state)
{
    (void)state;
    check_experts(BH_TYPE_F16, 3, 2, MANY_ROWS);
    check_experts(BH_TYPE_IQ4_NL, 20, 1, 22);
}

static void a_route_has_more_experts_than_threads(void **state)
{
    (void)state;
    start();
    struct bh_route route = {8, true, vector(600, -0.2F, 0.2F), 8, 4, 2, true, 5000};
    check(bh_add_route(&builder, input(600, 3), route), 4, floats);
}

static void attention_takes_the_heads_of_real_models(void **state)
{
    (void)state;
    static const struct attention_case cases[] = {
        {{BH_PAGES_FULL, 1, 128, 128}, 4, 64, .trial = {140, halves, .uncut = true}},
        {{BH_PAGES_FULL, 1, 256, 256}, 2, 8, .sinks = true, .trial = {70, halves}},
        {{BH_PAGES_FULL, 1, 576, 512, true}, 3, 32, {.first = 512}, .trial = {40, halves}},
        {{BH_PAGES_FULL, 1, 160, 96},
         2,
         .trial = {40, 0.25, .options = {.key_type = BH_TYPE_Q8_0, .value_type = BH_TYPE_Q4_0}}},
    };
    for (size_t at = 0; at < BH_COUNT(cases); at++)
        check_attention(cases[at]);
}

static void attention_takes_heads_too_wide_for_tensor_cores(void **state)
{
    (void)state;
    check_attention(
        (struct attention_case){{BH_PAGES_FULL, 1, 4096, 4090}, 2, .trial = {3, halves}});
    check_attention((struct attention_case){
        {BH_PAGES_WINDOW, 1, 24, 520}, 3, .sinks = true, .window = 135, .trial = {150, halves}});
}

static void states_may_be_larger_than_a_thread_holds(void **state)
{
    (void)state;
    start();
    struct bh_scan scan = {vector(37 * 9, -2, -0.01F), vector(9, -1, 1)};
    check(bh_add_scan(&builder, input(9, 1), input(9, 30), input(37, 1), input(37, 1), input(9, 2),
                      scan),
          20, floats);
    start();
    struct bh_delta delta = {1, vector(2, -0.5F, -0.01F), 0.7F};
    check(bh_add_delta(&builder, input(130, 1), input(130, 0.1F), input(2 * 9, 1), input(2, 2),
                       input(2, 2), delta),
          20, floats);
    start();
    check(bh_add_conv(&builder, input(5, 1),
                      (struct bh_conv){16, vector(16 * 5, -1, 1), vector(5, -1, 1)}),
          40, floats);
}

int main(int count, char **arguments)
{
    harness_read_arguments(count, arguments);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_is_decoded_for_cublas),
        cmocka_unit_test(a_large_matrix_is_decoded_in_bands),
        cmocka_unit_test(an_exact_matrix_never_has_its_input_quantized),
        cmocka_unit_test(inputs_may_be_too_large_or_too_small_for_halves),
        cmocka_unit_test(the_matrices_of_one_op_may_go_different_ways),
        cmocka_unit_test(a_gate_goes_every_way),
        cmocka_unit_test(an_input_may_be_wider_than_shared_memory),
        cmocka_unit_test(heads_have_quantized_matrices_and_may_share_their_input),
        cmocka_unit_test(an_expert_may_get_several_tiles_of_rows_or_none),
        cmocka_unit_test(a_route_has_more_experts_than_threads),
        cmocka_unit_test(attention_takes_the_heads_of_real_models),
        cmocka_unit_test(attention_takes_heads_too_wide_for_tensor_cores),
        cmocka_unit_test(states_may_be_larger_than_a_thread_holds),
    };
    return cmocka_run_group_tests(tests, seed_randomness, NULL);
}
