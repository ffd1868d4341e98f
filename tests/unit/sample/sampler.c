/* The samplers against plain double-precision arithmetic that sorts the whole vocabulary. */
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/check.h"
#include "engine/sample/sampler.h"

enum {
    SIZE = 1301, /* ten blocks and a part */
    HISTORY = 48,
    BREAKER = 5,
};

struct entry {
    int32_t id;
    double logit;
    double probability;
    double rank; /* entries are sorted by this */
};

struct reference {
    struct entry entries[SIZE];
    size_t count;
};

static uint32_t draws;

static double uniform(void)
{
    return bh_random_uniform((struct bh_random_key){1}, draws++);
}

static void fill(float *logits, double spread)
{
    for (size_t id = 0; id < SIZE; id++)
        logits[id] = (float)(spread * sqrt(-2 * log(1 - uniform())) * cos(2 * M_PI * uniform()));
}

static int by_rank(const void *left, const void *right)
{
    const struct entry *a = left;
    const struct entry *b = right;
    return a->rank != b->rank ? (a->rank < b->rank ? -1 : 1) : a->id - b->id;
}

/* Sorts by probability, and returns the entropy. */
static double softmax(struct reference *set)
{
    struct entry *end = set->entries + set->count;
    for (struct entry *entry = set->entries; entry < end; entry++)
        entry->rank = -entry->logit;
    qsort(set->entries, set->count, sizeof *end, by_rank);
    double total = 0;
    double entropy = 0;
    for (struct entry *entry = set->entries; entry < end; entry++)
        total += exp(entry->logit - set->entries[0].logit);
    for (struct entry *entry = set->entries; entry < end; entry++) {
        entry->probability = exp(entry->logit - set->entries[0].logit) / total;
        entropy -= entry->probability > 0 ? entry->probability * log(entry->probability) : 0;
    }
    return entropy;
}

static void keep_mass(struct reference *set, double wanted, size_t least)
{
    size_t count = 0;
    for (double mass = 0; count < set->count && (mass < wanted || count < least); count++)
        mass += set->entries[count].probability;
    set->count = count;
}

static size_t count_from(const struct reference *set, double probability)
{
    size_t count = 0;
    while (count < set->count && set->entries[count].probability >= probability)
        count++;
    return count;
}

static double repeat_penalized(const struct bh_sampler *sampler, const int32_t *history,
                               struct entry entry)
{
    int count = 0;
    for (int64_t at = HISTORY - sampler->repeat_last_n; at < HISTORY; at++)
        count += history[at] == entry.id;
    if (!count)
        return entry.logit;
    return entry.logit * pow(sampler->repeat_penalty, entry.logit > 0 ? -1 : 1) -
           count * sampler->frequency_penalty - sampler->presence_penalty;
}

static double dry_penalty(const struct bh_sampler *sampler, const int32_t *history, int32_t id)
{
    int longest = 0;
    for (int at = 1; at < HISTORY && id != BREAKER; at++) {
        int length = 0;
        while (history[at] == id && length < at && history[at - 1 - length] != BREAKER &&
               history[at - 1 - length] == history[HISTORY - 1 - length])
            length++;
        longest = BH_MAX(longest, length);
    }
    double excess = (double)(longest - sampler->dry_allowed_length);
    return excess < 0 ? 0 : sampler->dry_multiplier * pow(sampler->dry_base, excess);
}

static void keep_sigmas(struct reference *set, double sigmas)
{
    double mean = 0;
    double variance = 0;
    for (size_t at = 0; at < set->count; at++)
        mean += set->entries[at].logit / (double)set->count;
    for (size_t at = 0; at < set->count; at++)
        variance += pow(set->entries[at].logit - mean, 2) / (double)set->count;
    while (set->entries[set->count - 1].logit < set->entries[0].logit - sigmas * sqrt(variance))
        set->count--;
}

static void apply(struct reference *set, const struct bh_sampler *sampler, enum bh_stage stage,
                  const int32_t *history)
{
    double entropy = softmax(set);
    size_t least = BH_MIN((size_t)BH_MAX(sampler->min_keep, 1), set->count);
    double share = pow(entropy / log((double)set->count), sampler->dynatemp_exponent);
    double temperature = sampler->temperature + sampler->dynatemp_range * (2 * share - 1);
    for (struct entry *entry = set->entries; entry < set->entries + set->count; entry++) {
        entry->rank = fabs(-log(entry->probability) - entropy);
        if (stage == BH_STAGE_PENALTIES)
            entry->logit = repeat_penalized(sampler, history, *entry);
        if (stage == BH_STAGE_DRY)
            entry->logit -= dry_penalty(sampler, history, entry->id);
        if (stage == BH_STAGE_TEMPERATURE)
            entry->logit /= set->count > 1            ? temperature
                            : sampler->dynatemp_range ? 1
                                                      : sampler->temperature;
    }
    size_t likely = count_from(set, sampler->xtc_threshold);
    switch (stage) {
    case BH_STAGE_TOP_N_SIGMA:
        keep_sigmas(set, sampler->top_n_sigma);
        break;
    case BH_STAGE_TOP_K:
        set->count = BH_MIN(set->count, (size_t)sampler->top_k);
        break;
    case BH_STAGE_TYPICAL:
        qsort(set->entries, set->count, sizeof *set->entries, by_rank);
        keep_mass(set, sampler->typical_p, least);
        break;
    case BH_STAGE_TOP_P:
        keep_mass(set, sampler->top_p, least);
        break;
    case BH_STAGE_MIN_P:
        set->count = BH_MAX(count_from(set, sampler->min_p * set->entries[0].probability), least);
        break;
    case BH_STAGE_XTC:
        if (likely >= 2 && set->count - (likely - 1) >= (size_t)sampler->min_keep) {
            set->count -= likely - 1;
            memmove(set->entries, set->entries + likely - 1, set->count * sizeof *set->entries);
        }
        break;
    default:
        break;
    }
}

static void load(struct reference *set, const float *logits)
{
    set->count = SIZE;
    for (int32_t id = 0; id < SIZE; id++)
        set->entries[id] = (struct entry){id, logits[id]};
}

static void assert_same(struct reference *expected, struct bh_candidates *set, int round)
{
    softmax(expected);
    double normalizer = bh_candidates_normalizer(set);
    size_t count = bh_candidates_rank_above(set, -INFINITY);
    if (count != expected->count)
        fail_msg("round %d: %zu candidates, not %zu", round, count, expected->count);
    double found[SIZE] = {0};
    for (size_t at = 0; at < count; at++) {
        found[set->list[at].id] = exp(set->list[at].logit - normalizer);
        assert_true(at == 0 || set->list[at].logit <= set->list[at - 1].logit);
    }
    for (const struct entry *entry = expected->entries; entry < expected->entries + count; entry++)
        if (fabs(found[entry->id] - entry->probability) > 1e-4 * entry->probability + 1e-12)
            fail_msg("round %d: token %d has %g, not %g", round, entry->id, found[entry->id],
                     entry->probability);
}

static struct bh_slice piece_of(const void *context, int32_t token)
{
    (void)context;
    static const char *const pieces[] = {"a", "b", "c", "d", "e", [BREAKER] = "x:y"};
    return bh_slice_of(token <= BREAKER ? pieces[token] : "z");
}

static struct bh_sampler random_sampler(void)
{
    static const struct bh_slice colon = {":", 1};
    struct bh_sampler sampler = {.breakers = &colon, .breaker_count = 1, .piece = piece_of};
    sampler.temperature = 0.7 + uniform();
    sampler.dynatemp_range = uniform() < 0.5 ? 0 : uniform() / 2;
    sampler.dynatemp_exponent = 0.5 + uniform();
    sampler.top_k = (int64_t)pow(SIZE, uniform());
    sampler.top_p = uniform();
    sampler.min_p = pow(uniform(), 4);
    sampler.min_keep = uniform() < 0.7 ? 0 : (int64_t)(uniform() * 30);
    sampler.typical_p = uniform();
    sampler.top_n_sigma = 0.1 + 4 * uniform();
    sampler.xtc_probability = 1;
    sampler.xtc_threshold = pow(uniform(), 3) / 5;
    sampler.repeat_penalty = 0.5 + uniform();
    sampler.repeat_last_n = (int64_t)(uniform() * HISTORY);
    sampler.presence_penalty = uniform() - 0.5;
    sampler.frequency_penalty = uniform() - 0.5;
    sampler.dry_multiplier = uniform();
    sampler.dry_base = 1 + uniform() / 4;
    sampler.dry_allowed_length = 1 + (int64_t)(uniform() * 3);
    sampler.dry_penalty_last_n = -1;
    return sampler;
}

/* The first stage meets the whole row, and later ones a list. */
static void stages_in_any_order_match_the_reference(void **state)
{
    (void)state;
    draws = 0;
    for (int round = 0; round < 900; round++) {
        float logits[SIZE];
        int32_t history[HISTORY];
        fill(logits, 0.5 + 4 * uniform());
        for (size_t at = 0; at < HISTORY; at++) {
            history[at] = (int32_t)(pow(uniform(), 3) * (BREAKER + 1));
            logits[history[at]] += 0.25f;
        }
        struct bh_sampler sampler = random_sampler();
        sampler.stages[sampler.stage_count++] = round % BH_STAGE_COUNT;
        while (sampler.stage_count <= (size_t)round / BH_STAGE_COUNT % 4)
            sampler.stages[sampler.stage_count++] = (enum bh_stage)(uniform() * BH_STAGE_COUNT);

        struct reference expected;
        load(&expected, logits);
        for (size_t at = 0; at < sampler.stage_count; at++)
            apply(&expected, &sampler, sampler.stages[at], history);
        struct bh_candidates *set = bh_candidates_open(logits, SIZE);
        struct bh_candidate chosen;
        assert_true(
            bh_sampler_choose(&sampler, &(struct bh_sampler_step){history, HISTORY}, set, &chosen));
        assert_same(&expected, set, round);
    }
}

static size_t mirostat_count(const struct reference *set, int version, double mu)
{
    if (version == 2)
        return BH_MAX(count_from(set, pow(2, -mu)), 1);
    double products = 0;
    double squares = 0;
    for (int at = 0; at < 99; at++) {
        double t = log((at + 2.0) / (at + 1.0));
        products += t * log(set->entries[at].probability / set->entries[at + 1].probability);
        squares += t * t;
    }
    double s = products / squares;
    return (size_t)fmax(fmin(pow((s - 1) * pow(2, mu) / (1 - pow(SIZE, 1 - s)), 1 / s), SIZE), 1);
}

static void mirostat_follows_its_paper_and_holds_its_target(void **state)
{
    (void)state;
    draws = 0;
    for (int version = 1; version <= 2; version++) {
        struct bh_sampler sampler = {
            .temperature = 1, .mirostat = version, .mirostat_tau = 3, .mirostat_eta = 0.1};
        struct bh_sampler_step step = {.mu = 6};
        double mean_surprise = 0;
        for (int round = 0; round < 200; round++, step.key.token++) {
            float logits[SIZE];
            struct reference expected;
            fill(logits, 2);
            load(&expected, logits);
            softmax(&expected);
            double mu = step.mu;
            expected.count = mirostat_count(&expected, version, mu);
            struct bh_candidates *set = bh_candidates_open(logits, SIZE);
            struct bh_candidate chosen;
            assert_true(bh_sampler_choose(&sampler, &step, set, &chosen));
            assert_same(&expected, set, round);
            const struct entry *entry = expected.entries;
            while (entry->id != chosen.id)
                entry++;
            double surprise = -log2(entry->probability);
            assert_float_equal(step.mu, mu - 0.1 * (surprise - 3), 1e-4);
            mean_surprise += surprise / 200;
        }
        assert_float_equal(mean_surprise, 3, 0.2);
    }
}

static int32_t choose(const struct bh_sampler *sampler, struct bh_sampler_step step,
                      const float *model, size_t size)
{
    float logits[SIZE];
    memcpy(logits, model, size * sizeof *logits);
    struct bh_candidate chosen;
    bool found = bh_sampler_choose(sampler, &step, bh_candidates_open(logits, size), &chosen);
    return found ? chosen.id : -1;
}

/* Whichever part of the key changes, and from the row as from a list. */
static void draws_follow_the_distribution(void **state)
{
    (void)state;
    enum {
        ROW = 300,
        ROUNDS = 6000
    };
    static const int32_t ids[] = {0, 127, 128, 200, 299};
    static const double shares[] = {0.1, 0.4, 0.05, 0.2, 0.25};
    float model[ROW];
    for (size_t id = 0; id < ROW; id++)
        model[id] = -60;
    for (size_t at = 0; at < BH_COUNT(ids); at++)
        model[ids[at]] = (float)log(shares[at]);
    for (int variant = 0; variant < 6; variant++) {
        struct bh_sampler sampler = {{BH_STAGE_TOP_K}, 1, .top_k = variant < 3 ? 0 : 5};
        double counts[ROW] = {0};
        for (uint32_t round = 0; round < ROUNDS; round++) {
            struct bh_random_key keys[] = {{.seed = round}, {.choice = round}, {.token = round}};
            counts[choose(&sampler, (struct bh_sampler_step){.key = keys[variant % 3]}, model,
                          ROW)]++;
        }
        double chi_square = 0;
        double total = 0;
        for (size_t at = 0; at < BH_COUNT(ids); at++) {
            chi_square += pow(counts[ids[at]] - ROUNDS * shares[at], 2) / (ROUNDS * shares[at]);
            total += counts[ids[at]];
        }
        assert_true(total == ROUNDS);
        assert_true(chi_square < 18.5); /* p = 0.001 at four degrees of freedom */
    }
}

static void xtc_acts_as_often_as_asked(void **state)
{
    (void)state;
    struct bh_sampler sampler = {
        {BH_STAGE_XTC, BH_STAGE_TEMPERATURE}, 2, .xtc_probability = 0.3, .xtc_threshold = 0.1};
    int acted = 0;
    for (uint32_t round = 0; round < 2000; round++)
        acted += choose(&sampler, (struct bh_sampler_step){.key.token = round},
                        (const float[]){1, 0, -9}, 3);
    assert_in_range(acted, 540, 660);
}

static void ties_go_to_the_lowest_id(void **state)
{
    (void)state;
    float logits[SIZE] = {-1, -0.0f};
    struct bh_sampler greedy = {{BH_STAGE_TEMPERATURE}, 1};
    assert_int_equal(choose(&greedy, (struct bh_sampler_step){0}, logits, SIZE), 1);
    struct bh_candidates *set = bh_candidates_open(logits, SIZE);
    assert_int_equal(bh_candidates_rank_best(set, 300), 300);
    for (int32_t at = 0; at < 300; at++)
        assert_int_equal(set->list[at].id, at + 1);

    /* A likelier token is still found once enough ties have been seen. */
    logits[SIZE - 1] = 1;
    set = bh_candidates_open(logits, SIZE);
    assert_int_equal(bh_candidates_rank_best(set, 3), 3);
    for (int32_t at = 0; at < 3; at++)
        assert_int_equal(set->list[at].id, at == 0 ? SIZE - 1 : at);
}

static void a_logit_that_is_no_number_is_found_anywhere(void **state)
{
    (void)state;
    static const float faults[] = {NAN, -NAN, INFINITY, -INFINITY};
    float logits[SIZE] = {0};
    for (size_t id = 0; id < SIZE; id++) {
        logits[id] = faults[id % BH_COUNT(faults)];
        assert_null(bh_candidates_open(logits, SIZE));
        assert_true(id == 0 || bh_candidates_open(logits, id));
        logits[id] = 0;
    }
}

static void bans_hold_under_extreme_settings(void **state)
{
    (void)state;
    static const float model[] = {3e38f, -3e38f, 0, 1e-40f, 3e38f};
    static const int32_t history[] = {0, 1, 0, 1, 2, 3, 4, 0, 1};
    static const struct bh_bias biases[] = {
        {0, -INFINITY}, {2, -INFINITY}, {1, -INFINITY}, {3, -INFINITY}, {4, -INFINITY}};
    static const double extremes[] = {0, 2e-6, 1e6};
    for (uint32_t round = 0; round < 3000; round++) {
        struct bh_sampler sampler = random_sampler();
        double *numbers[] = {&sampler.temperature,    &sampler.dynatemp_range,
                             &sampler.dry_base,       &sampler.dynatemp_exponent,
                             &sampler.dry_multiplier, &sampler.frequency_penalty,
                             &sampler.top_n_sigma,    &sampler.mirostat_eta};
        for (size_t at = 0; at < BH_COUNT(numbers); at++)
            *numbers[at] = extremes[(int)(uniform() * 3)];
        sampler.mirostat = round % 8 < 3 ? round % 8 : 0;
        while (sampler.stage_count < 6)
            sampler.stages[sampler.stage_count++] = (enum bh_stage)(uniform() * BH_STAGE_COUNT);
        sampler.biases = biases;
        sampler.bias_count = 2;
        struct bh_sampler_step step = {history, BH_COUNT(history), {round}, (float)round - 1500};
        int32_t id = choose(&sampler, step, model, BH_COUNT(model));
        assert_true(id == 1 || id == 3 || id == 4);
        sampler.bias_count = BH_COUNT(biases);
        assert_int_equal(choose(&sampler, step, model, BH_COUNT(model)), -1);
    }
}

static void a_breaker_may_span_tokens(void **state)
{
    (void)state;
    static const int32_t history[] = {0, 1, 2, 3, 0, 1, 2};
    static const float model[] = {0, 0, 0, 1, 0.5f};
    struct bh_slice breaker = bh_slice_of("ab");
    struct bh_sampler sampler = {
        .stages = {BH_STAGE_DRY, BH_STAGE_TEMPERATURE},
        .stage_count = 2,
        .dry_multiplier = 1,
        .dry_base = 2,
        .dry_allowed_length = 2,
        .dry_penalty_last_n = -1,
        .breakers = &breaker,
        .breaker_count = 1,
        .piece = piece_of,
    };
    struct bh_sampler_step step = {history, BH_COUNT(history)};
    assert_int_equal(choose(&sampler, step, model, BH_COUNT(model)), 3);
    breaker = bh_slice_of("eb");
    assert_int_equal(choose(&sampler, step, model, BH_COUNT(model)), 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stages_in_any_order_match_the_reference),
        cmocka_unit_test(mirostat_follows_its_paper_and_holds_its_target),
        cmocka_unit_test(draws_follow_the_distribution),
        cmocka_unit_test(xtc_acts_as_often_as_asked),
        cmocka_unit_test(ties_go_to_the_lowest_id),
        cmocka_unit_test(a_logit_that_is_no_number_is_found_anywhere),
        cmocka_unit_test(bans_hold_under_extreme_settings),
        cmocka_unit_test(a_breaker_may_span_tokens),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
