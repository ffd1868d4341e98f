/* The memory budget: its defaults, and what it says when memory is short. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "worker/budget.h"

#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)

/* One full context takes 4 GiB. */
static const struct bh_engine_facts model = {
    .context = 131072, .page_bytes = {MIB}, .packed_bytes = 2 * GIB, .scratch_bytes = 192 * MIB};

static struct bh_budget_request usual(size_t memory)
{
    return (struct bh_budget_request){.memory = memory,
                                      .sharers = 1,
                                      .parallel = 16,
                                      .max_rows = 512,
                                      .cache_ram = BH_CACHE_RAM_DEFAULT};
}

static struct bh_budget divided(const struct bh_engine_facts *facts,
                                struct bh_budget_request request)
{
    struct bh_budget budget;
    struct bh_error error;
    assert_true(bh_budget_divide(facts, &request, &budget, &error));
    return budget;
}

static void assert_refused(const struct bh_engine_facts *facts, struct bh_budget_request request,
                           const char *size, const char *remedy)
{
    struct bh_budget budget;
    struct bh_error error;
    assert_false(bh_budget_divide(facts, &request, &budget, &error));
    assert_int_equal(error.code, BH_ERROR_MEMORY);
    assert_non_null(strstr(error.message, size));
    assert_non_null(strstr(error.message, remedy));
}

static void the_cache_gets_eight_gibibytes_or_a_quarter_or_what_is_left(void **state)
{
    (void)state;
    assert_int_equal(divided(&model, usual(64 * GIB)).cache_ram, 8 * GIB);
    assert_int_equal(divided(&model, usual(16 * GIB)).cache_ram, 4 * GIB);
    assert_int_equal(divided(&model, usual(7 * GIB)).cache_ram, 768 * MIB);
    assert_int_equal(divided(&model, usual(7 * GIB)).working, 4 * GIB);

    struct bh_budget_request request = usual(7 * GIB);
    request.cache_ram = (int64_t)(100 * GIB);
    assert_int_equal(divided(&model, request).cache_ram, 768 * MIB);
    request.cache_is_file = true;
    assert_int_equal(divided(&model, request).cache_ram, 100 * GIB);
    request = usual(64 * GIB);
    request.cache_ram = BH_CACHE_RAM_ALL;
    assert_int_equal(divided(&model, request).cache_ram, 57 * GIB + 768 * MIB);
}

static void a_default_context_is_lowered_and_an_explicit_one_refused(void **state)
{
    (void)state;
    struct bh_budget_request request = usual(3 * GIB + 256 * MIB);
    assert_int_equal(divided(&model, request).context, 32768);
    request.context_is_explicit = true;
    assert_refused(&model, request, "needs 4.0 GiB, but 1.0 GiB", "-c 32768");
}

static void weights_that_do_not_fit_can_run_from_their_file(void **state)
{
    (void)state;
    assert_refused(&model, usual(2 * GIB), "need 2.0 GiB", "--no-repack");
    struct bh_engine_facts mapped = model;
    mapped.packed_bytes = 0;
    mapped.mapped_bytes = 20 * GIB;
    assert_int_equal(divided(&mapped, usual(2 * GIB)).cache_ram, 0);

    struct bh_budget_request shared = usual(2 * GIB);
    shared.sharers = 2;
    assert_int_equal(divided(&model, shared).context, 768 * 32);
}

static void recurrent_states_lower_a_default_parallel(void **state)
{
    (void)state;
    struct bh_engine_facts recurrent = {
        .context = 1 << 20, .state_bytes = 128 * MIB, .scratch_bytes = 192 * MIB};
    struct bh_budget_request request = usual(GIB + 256 * MIB);
    assert_int_equal(divided(&recurrent, request).parallel, 2);
    assert_int_equal(divided(&recurrent, request).context, 1 << 20);
    request.parallel_is_explicit = true;
    assert_refused(&recurrent, request, "need 2.0 GiB", "lower -np");
}

static void windowed_layers_need_no_full_context(void **state)
{
    (void)state;
    struct bh_engine_facts windowed = model;
    windowed.window = 1024;
    windowed.page_bytes[BH_PAGES_WINDOW] = MIB;
    assert_int_equal(divided(&windowed, usual(64 * GIB)).working, 4 * GIB + (16 * 33 + 16) * MIB);
}

/* Two GPUs, each with half of every page; the second has so much beside its weights. */
static struct bh_engine_facts on_gpus(size_t spare)
{
    struct bh_engine_facts facts = model;
    facts.packed_bytes = 0;
    facts.gpu_count = 2;
    struct bh_gpu_needs needs = {GIB, 0, {MIB / 2}};
    facts.gpus[0] = (struct bh_gpu_facts){"CUDA0", "", 80 * GIB, needs};
    facts.gpus[1] = (struct bh_gpu_facts){"CUDA1", "", GIB + spare, needs};
    return facts;
}

static void the_fullest_gpu_bounds_the_context(void **state)
{
    (void)state;
    struct bh_engine_facts facts = on_gpus(260 * MIB);
    struct bh_budget_request request = usual(64 * GIB);
    struct bh_budget budget = divided(&facts, request);
    assert_int_equal(budget.context, 16640);
    assert_int_equal(budget.gpu_pools.pages[BH_PAGES_FULL], 520);
    assert_int_equal(budget.gpu_pools.pages[BH_PAGES_WINDOW], 0);
    request.context_is_explicit = true;
    assert_refused(&facts, request, "CUDA1 has 1.3 GiB", "-c 16640");
    facts = on_gpus(MIB);
    assert_refused(&facts, usual(64 * GIB), "1.0 GiB of weights", "-ngl");
}

static void gpus_hold_no_more_pages_than_the_cache_unless_np_asks(void **state)
{
    (void)state;
    struct bh_engine_facts facts = on_gpus(79 * GIB);
    struct bh_budget_request request = usual(256 * GIB);
    assert_int_equal(divided(&facts, request).gpu_pools.pages[BH_PAGES_FULL], 4096 + 8192);
    request.parallel_is_explicit = true;
    struct bh_budget budget = divided(&facts, request);
    assert_int_equal(budget.gpu_pools.pages[BH_PAGES_FULL], 16 * 4096);
    assert_int_equal(budget.working + budget.cache_ram, 64 * GIB);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_cache_gets_eight_gibibytes_or_a_quarter_or_what_is_left),
        cmocka_unit_test(a_default_context_is_lowered_and_an_explicit_one_refused),
        cmocka_unit_test(weights_that_do_not_fit_can_run_from_their_file),
        cmocka_unit_test(recurrent_states_lower_a_default_parallel),
        cmocka_unit_test(windowed_layers_need_no_full_context),
        cmocka_unit_test(the_fullest_gpu_bounds_the_context),
        cmocka_unit_test(gpus_hold_no_more_pages_than_the_cache_unless_np_asks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
