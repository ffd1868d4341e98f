/* Where a sampler says that the best logits suffice, hiding the others must change nothing. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/check.h"
#include "engine/sample/sampler.h"

enum {
    SIZE = 700,
    DEPTH = 64,
    HISTORY = 90,
    MOST_LATER = 8,
};

static uint32_t draws;

static double uniform(void)
{
    return bh_random_uniform((struct bh_random_key){2}, draws++);
}

static int64_t below(int64_t limit)
{
    return (int64_t)(uniform() * (double)limit);
}

static double sometimes(double value, double otherwise)
{
    return uniform() < 0.3 ? value : otherwise;
}

static struct bh_slice piece_of(const void *context, int32_t token)
{
    (void)context, (void)token;
    return bh_slice_of("a");
}

/* llama-server's defaults. */
static struct bh_sampler usual_sampler(void)
{
    struct bh_sampler sampler = {.temperature = 0.8,
                                 .top_k = 40,
                                 .top_p = 0.95,
                                 .min_p = 0.05,
                                 .typical_p = 1,
                                 .repeat_penalty = 1,
                                 .repeat_last_n = 64,
                                 .dry_base = 1.75,
                                 .dry_penalty_last_n = -1,
                                 .piece = piece_of};
    for (enum bh_stage stage = 0; stage < BH_STAGE_COUNT; stage++)
        sampler.stages[sampler.stage_count++] = stage;
    return sampler;
}

static struct bh_sampler random_sampler(struct bh_bias *biases)
{
    struct bh_sampler sampler = usual_sampler();
    for (size_t at = 0; draws % 3 && at < sampler.stage_count; at++)
        sampler.stages[at] = (enum bh_stage)below(BH_STAGE_COUNT);
    sampler.temperature = sometimes(0, 0.5 + 3 * uniform());
    sampler.dynatemp_range = sometimes(uniform(), 0);
    sampler.dynatemp_exponent = 1;
    sampler.top_k = (int64_t)sometimes((double)below(3), (double)below(DEPTH + 10));
    sampler.top_p = sometimes(uniform(), 1);
    sampler.min_p = sometimes(uniform(), 0);
    sampler.min_keep = (int64_t)sometimes((double)below(100), 0);
    sampler.typical_p = sometimes(uniform(), 1);
    sampler.top_n_sigma = sometimes(uniform(), -1);
    sampler.xtc_probability = sometimes(1, 0);
    sampler.xtc_threshold = uniform() / 50;
    sampler.repeat_penalty = sometimes(0.5 + 3 * uniform(), 1);
    sampler.repeat_last_n = below(HISTORY) - 1;
    sampler.presence_penalty = sometimes(8 * uniform() - 2, 0);
    sampler.frequency_penalty = sometimes(8 * uniform() - 2, 0);
    sampler.dry_multiplier = sometimes(5, 0);
    sampler.dry_penalty_last_n = below(HISTORY) - 1;
    sampler.mirostat = (int64_t)sometimes((double)below(3), 0);
    sampler.mirostat_eta = 0.1;
    sampler.biases = biases;
    sampler.bias_count = (size_t)sometimes((double)below(DEPTH + 4), 0);
    for (size_t at = 0; at < sampler.bias_count; at++)
        biases[at] = (struct bh_bias){(int32_t)at, (float)sometimes(-INFINITY, -5)};
    if (sampler.bias_count && uniform() < 0.2)
        biases[0] = (struct bh_bias){SIZE - 1, 9};
    return sampler;
}

/* The logits fall slowly with the id, and the history and the biases take the first ids: the worst
 * case, in which every lowered token makes room for one from further down. */
static void hiding_all_but_the_best_changes_nothing(void **state)
{
    (void)state;
    int compared = 0;
    for (uint32_t round = 0; round < 20000; round++) {
        struct bh_bias biases[DEPTH + 4];
        struct bh_sampler sampler = random_sampler(biases);
        int32_t history[HISTORY + MOST_LATER];
        size_t count = (size_t)below(HISTORY) + 1;
        size_t later = (size_t)below(MOST_LATER);
        int64_t period = 1 + below(HISTORY);
        for (size_t at = 0; at < count + later; at++)
            history[at] = (int32_t)(sampler.bias_count + (count + later - at - 1) % (size_t)period);
        if (!bh_sampler_stays_within(&sampler, &(struct bh_sampler_step){history, count}, later,
                                     DEPTH))
            continue;

        struct bh_candidate kept[2][DEPTH + 1] = {0};
        float mus[2];
        for (int hides = 0; hides < 2; hides++) {
            float logits[SIZE];
            for (int id = 0; id < SIZE; id++)
                logits[id] = hides && id >= DEPTH ? -INFINITY : 1 - (float)id / 256;
            struct bh_sampler_step step = {history, count + later, {round}, 10};
            struct bh_candidates *set = bh_candidates_open_best(logits, SIZE);
            assert_true(bh_sampler_choose(&sampler, &step, set, &kept[hides][DEPTH]));
            size_t found = bh_candidates_rank_above(set, -INFINITY);
            assert_in_range(found, 1, DEPTH);
            memcpy(kept[hides], set->list, found * sizeof *set->list);
            /* Only differences of logits are probabilities. */
            for (size_t at = 0; at < found; at++)
                kept[hides][at].logit -= set->peak;
            kept[hides][DEPTH].logit -= set->peak;
            mus[hides] = step.mu;
        }
        assert_memory_equal(kept[0], kept[1], sizeof kept[0]);
        assert_memory_equal(&mus[0], &mus[1], sizeof mus[0]);
        compared++;
    }
    assert_in_range(compared, 2000, 18000);
}

static bool suffices(struct bh_sampler sampler, size_t distinct)
{
    int32_t history[HISTORY];
    for (size_t at = 0; at < HISTORY; at++)
        history[at] = (int32_t)(at % distinct);
    return bh_sampler_stays_within(&sampler, &(struct bh_sampler_step){history, HISTORY}, 0, DEPTH);
}

static void common_settings_need_only_the_best(void **state)
{
    (void)state;
    struct bh_sampler sampler = usual_sampler();
    assert_true(suffices(sampler, HISTORY));
    sampler.repeat_penalty = 1.1;
    assert_true(suffices(sampler, DEPTH - 40));
    assert_false(suffices(sampler, DEPTH - 40 + 1));
    sampler.temperature = 0;
    sampler.top_k = 0;
    assert_true(suffices(sampler, DEPTH - 1));
    assert_false(suffices(sampler, DEPTH));
    sampler = usual_sampler();
    sampler.top_k = DEPTH;
    sampler.xtc_probability = 1;
    assert_true(suffices(sampler, HISTORY));
    sampler.top_k++;
    assert_false(suffices(sampler, HISTORY));
}

static void a_row_of_the_best_must_still_hold_numbers(void **state)
{
    (void)state;
    float logits[SIZE];
    for (int id = 0; id < SIZE; id++)
        logits[id] = -INFINITY;
    assert_null(bh_candidates_open_best(logits, SIZE));
    logits[3] = 1;
    assert_non_null(bh_candidates_open_best(logits, SIZE));
    assert_null(bh_candidates_open(logits, SIZE));
    const float wrong[] = {NAN, -NAN, INFINITY};
    for (size_t at = 0; at < BH_COUNT(wrong); at++) {
        logits[SIZE - 1] = wrong[at];
        assert_null(bh_candidates_open_best(logits, SIZE));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(hiding_all_but_the_best_changes_nothing),
        cmocka_unit_test(common_settings_need_only_the_best),
        cmocka_unit_test(a_row_of_the_best_must_still_hold_numbers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
