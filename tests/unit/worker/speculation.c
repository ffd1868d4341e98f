/* The parts of speculation by themselves, on simulated machines whose times are known. */
#include <math.h>

#include "tests/unit/worker/rig.h"
#include "worker/speculate/shares.h"
#include "worker/speculate/speculator.h"

#define MIB ((size_t)1 << 20)

enum {
    STEPS = 1500,
    RUNS = 4,
    MOST_REPLIES = 16,
};

static uint64_t random_state;

static double uniform(void)
{
    return (double)(fake_mix(++random_state) >> 11) * 0x1p-53;
}

static struct bh_draft propose(struct bh_ngrams *ngrams, const int32_t *text, uint32_t count)
{
    struct bh_draft draft = {.wishes = {BH_MOST_DRAFTED, .adaptive = true}};
    bh_ngrams_follow(ngrams, text, count);
    bh_ngrams_propose(ngrams, text, &draft);
    return draft;
}

static void lookup_takes_the_longest_match_and_repeats_one_that_overlaps(void **state)
{
    (void)state;
    static const int32_t text[] = {1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3, 7, 8, 7, 8};
    struct bh_ngrams ngrams = {0};
    assert_int_equal(propose(&ngrams, text, 1).count, 0);
    assert_int_equal(propose(&ngrams, text, 7).count, 0);
    assert_memory_equal(propose(&ngrams, text, 12).tokens, text + 3, 9 * sizeof *text);
    struct bh_draft draft = propose(&ngrams, text, 16);
    assert_int_equal(draft.count, BH_MOST_DRAFTED);
    for (uint32_t at = 0; at < draft.count; at++)
        assert_int_equal(draft.tokens[at], 7 + at % 2);
    bh_ngrams_release(&ngrams);
}

static void lookup_goes_on_after_a_changed_token_and_finds_its_way_after_an_added_one(void **state)
{
    (void)state;
    int32_t *text = rig_text(1, 5000);
    memcpy(text + 3000, text, 1000 * sizeof *text);
    text[3500]++;
    memcpy(text + 4001, text + 1000, 999 * sizeof *text);
    struct bh_ngrams ngrams = {0};
    uint32_t wrong = 0;
    for (uint32_t count = 3002; count < 5000; count++) {
        struct bh_draft draft = propose(&ngrams, text, count);
        wrong += draft.count == 0 || draft.tokens[0] != text[count];
    }
    assert_int_equal(wrong, 1 + 3);
    assert_true(propose(&ngrams, text, 5000).chances[0] > 0.95);
    bh_ngrams_release(&ngrams);
    free(text);
}

/* Every pair has been seen countless times, and never for long: with no bound on a search, this
 * would take hours. */
static void lookup_is_linear_in_a_text_of_two_tokens(void **state)
{
    (void)state;
    const uint32_t count = 300000;
    int32_t *text = rig_text(2, count);
    for (uint32_t at = 0; at < count; at++)
        text[at] %= 2;
    struct bh_ngrams ngrams = {0};
    bh_ngrams_follow(&ngrams, text, 1);
    assert_float_equal(propose(&ngrams, text, count).chances[0], 0.5, 0.2);
    bh_ngrams_release(&ngrams);
    free(text);
}

/* The time of a step with so many rows. */
typedef double machine(double rows);

static double gpu(double rows)
{
    return 1 + 0.01 * rows;
}

static double cpu(double rows)
{
    return fmax(1 + 0.04 * rows, 0.3 + 0.2 * rows);
}

static double experts(double rows)
{
    return 0.2 + 12 * (1 - pow(15.0 / 16, rows)) + 0.05 * rows;
}

static double no_gain(double rows)
{
    return rows;
}

struct outcome {
    double speed; /* over that without drafts, of the first reply */
    double others_speed;
};

/* The first reply's guesses are right with this chance; the others have none. One step in twenty is
 * interrupted, and the steps slow down as the text grows. */
static struct outcome simulate(machine *time_of, uint32_t replies, double chance, bool is_recurrent)
{
    struct bh_costs costs;
    bh_costs_init(&costs);
    struct bh_company company = {replies, 1};
    double spent = 0;
    uint32_t steps = 0;
    uint32_t tokens = 0;
    for (uint32_t behind = 0; steps < STEPS; steps++) {
        struct bh_draft draft = {{.adaptive = true}, BH_MOST_DRAFTED - behind};
        draft.rows_at_stake = is_recurrent ? behind + 1 : 0;
        for (uint32_t at = 0; at < draft.count; at++)
            draft.chances[at] = (float)chance;
        bh_lengths_choose(&(struct bh_offer){&costs, company, behind, 48, 1},
                          &(struct bh_draft *){&draft}, 1);
        double seconds = time_of(replies + behind + draft.chosen);
        double noise = (0.95 + 0.1 * uniform()) * (uniform() < 0.05 ? 1 + 9 * uniform() : 1);
        bh_costs_note_step(&costs, company, behind + draft.chosen,
                           seconds * noise * (1 + (double)steps / STEPS));
        spent += seconds / time_of(replies);
        uint32_t accepted = 0;
        while (accepted < draft.chosen && uniform() < chance)
            accepted++;
        tokens += accepted + 1;
        behind = is_recurrent && accepted < draft.chosen ? behind + 1 + accepted : 0;
    }
    return (struct outcome){tokens / spent, steps / spent};
}

static void lengths_come_close_to_the_best_on_any_machine(void **state)
{
    (void)state;
    machine *const machines[] = {gpu, cpu, experts, no_gain};
    const double chances[] = {0.05, 0.2, 0.5, 0.8, 0.97};
    for (size_t at = 0; at < BH_COUNT(machines) * BH_COUNT(chances); at++) {
        machine *time_of = machines[at / BH_COUNT(chances)];
        double chance = chances[at % BH_COUNT(chances)];
        double best = 1;
        for (int rows = 2; rows <= BH_PAGE_TOKENS; rows++)
            best = fmax(best, (1 - pow(chance, rows)) / (1 - chance) * time_of(1) / time_of(rows));
        double speed = 0;
        double recurrent_speed = 0;
        for (int run = 0; run < RUNS; run++) {
            speed += simulate(time_of, 1, chance, false).speed / RUNS;
            recurrent_speed += simulate(time_of, 1, chance, true).speed / RUNS;
        }
        /* Good odds with dear rows are the hard case, since only a trial shows the loss. */
        double least = chance > 0.5 ? 0.93 : 0.97;
        if (speed < 0.85 * best || fmin(speed, recurrent_speed) < least)
            fail_msg("case %zu: %.3f, or %.3f if recurrent, where %.3f is possible", at, speed,
                     recurrent_speed, best);
    }
}

static void one_reply_gains_only_where_the_others_lose_less(void **state)
{
    (void)state;
    for (uint32_t replies = 2; replies <= MOST_REPLIES; replies *= 2) {
        struct outcome outcome = simulate(cpu, replies, 0.9, false);
        assert_true(
            pow(outcome.speed / outcome.others_speed, 1.0 / replies) * outcome.others_speed > 0.97);
        assert_true(replies > 2 || outcome.speed > 2);
        assert_true(replies < MOST_REPLIES || outcome.others_speed > 0.95);
    }
    double speed = 0;
    for (int run = 0; run < RUNS; run++)
        speed += simulate(gpu, MOST_REPLIES, 0.9, false).speed / RUNS;
    assert_true(speed > 3);
}

static void lengths_keep_within_their_limits(void **state)
{
    (void)state;
    struct bh_costs costs;
    bh_costs_init(&costs);
    struct bh_draft weak = {{.adaptive = true}, 4, .chances = {0.6f, 0.01f, 0.01f, 0.01f}};
    struct bh_draft strong = {{.adaptive = true}, 4, .chances = {1, 1, 1, 1}};
    struct bh_draft *const drafts[] = {&weak, &strong};
    static const struct {
        uint32_t rows, drafts, least, weak, strong;
    } cases[] = {
        {9, 2, 0, 1, 4}, {3, 2, 0, 1, 2}, {9, 1, 0, 0, 4}, {9, 2, 2, 2, 4}, {9, 2, 5, 0, 4}};
    for (size_t at = 0; at < BH_COUNT(cases); at++) {
        weak.wishes.least = cases[at].least;
        bh_lengths_choose(&(struct bh_offer){&costs, {2, 1}, 0, cases[at].rows, cases[at].drafts},
                          drafts, 2);
        assert_int_equal(weak.chosen, cases[at].weak);
        assert_int_equal(strong.chosen, cases[at].strong);
    }
}

struct pair {
    struct bh_engine_facts facts[2];
    struct bh_budget budgets[2];
    struct bh_claimant claimants[2];
    struct bh_error error;
};

/* A model of 4,000 MiB whose page has 4, and a draft model of an eighth and a quarter of those. */
static bool divide(struct pair *pair, size_t memory, size_t gpu_memory, uint32_t explicit_context)
{
    for (int at = 1; at >= 0; at--) {
        struct bh_gpu_needs needs = {(at ? 500 : 4000) * MIB, 0, {(at ? 1 : 4) * MIB}};
        pair->facts[at] = (struct bh_engine_facts){
            .context = !at && explicit_context ? explicit_context : 32768,
            .page_bytes = {needs.page_bytes[0]},
            .packed_bytes = gpu_memory ? 0 : needs.weight_bytes,
            .gpus = {{"CUDA0", "", gpu_memory, needs}},
            .gpu_count = gpu_memory > 0,
        };
        pair->claimants[at] =
            (struct bh_claimant){&pair->facts[at],
                                 {memory, 1, !at && explicit_context, 4, .max_rows = 64,
                                  .cache_ram = BH_CACHE_RAM_DEFAULT},
                                 &pair->budgets[at]};
    }
    pair->facts[0].gpus[0].memory -= bh_shares_reserve(&pair->claimants[1], "CUDA0");
    return bh_shares_divide(&pair->claimants[0], &pair->claimants[1], &pair->error);
}

static void the_two_models_share_what_memory_there_is(void **state)
{
    (void)state;
    static struct pair pair;
    const struct bh_budget *model = &pair.budgets[0];
    const struct bh_budget *draft = &pair.budgets[1];
    assert_true(divide(&pair, 64000 * MIB, 0, 0));
    assert_true(model->context == 32768 && draft->context == 32768);
    assert_int_equal(model->cache_ram + draft->cache_ram, 8192 * MIB);
    assert_in_range(draft->cache_ram / MIB, 8192 / 5 - 5, 8192 / 5 + 5);

    for (int on_gpu = 0; on_gpu < 2; on_gpu++) {
        assert_true(divide(&pair, (on_gpu ? 64000 : 7000) * MIB, on_gpu * 7000 * MIB, 0));
        assert_in_range(draft->context, 13000, model->context);
        size_t pages =
            on_gpu ? 4 * model->gpu_pools.pages[0] + draft->gpu_pools.pages[0]
                   : (model->working + model->cache_ram + draft->working + draft->cache_ram) / MIB;
        assert_in_range(4500 + pages, 6900, 7000);
    }

    assert_true(divide(&pair, 7000 * MIB, 0, 18432));
    assert_true(model->context == 18432 && draft->context < 4500);
    assert_false(divide(&pair, 4400 * MIB, 0, 0));
    assert_non_null(strstr(pair.error.message, "beside the draft model: the weights need"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lookup_takes_the_longest_match_and_repeats_one_that_overlaps),
        cmocka_unit_test(lookup_goes_on_after_a_changed_token_and_finds_its_way_after_an_added_one),
        cmocka_unit_test(lookup_is_linear_in_a_text_of_two_tokens),
        cmocka_unit_test(lengths_come_close_to_the_best_on_any_machine),
        cmocka_unit_test(one_reply_gains_only_where_the_others_lose_less),
        cmocka_unit_test(lengths_keep_within_their_limits),
        cmocka_unit_test(the_two_models_share_what_memory_there_is),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
