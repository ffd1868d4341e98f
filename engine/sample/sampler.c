/* The stages of sampling and their order. Each leaves at least one candidate, and ranks no more of
 * the vocabulary than it must. */
#include "engine/sample/sampler.h"

#include <math.h>

#include "base/check.h"
#include "engine/sample/penalties.h"

enum {
    MIROSTAT_ESTIMATE_TOKENS = 100,
};

/* How far below its start a search for probability mass looks, in turn. */
static const float search_depths[] = {3, 6, 9, 12, 15, 20, INFINITY};

struct run {
    const struct bh_sampler *sampler;
    struct bh_sampler_step *step;
    struct bh_candidates *set;
    uint32_t draws; /* made so far; draw 0 is the one that chooses the token */
};

static void keep_best(struct bh_candidates *set, size_t count)
{
    bh_candidates_keep(set, 0, bh_candidates_rank_best(set, count));
}

static size_t fewest(const struct run *run)
{
    return (size_t)BH_MAX(run->sampler->min_keep, 1);
}

static void keep_above(struct bh_candidates *set, double floor, size_t least)
{
    size_t count = bh_candidates_rank_above(set, (float)fmax(floor, -INFINITY));
    if (count >= least)
        bh_candidates_keep(set, 0, count);
    else
        keep_best(set, least);
}

/* In nats. */
static double entropy_of(struct bh_mass mass)
{
    return log(mass.total) - mass.weighted / mass.total;
}

/* Keeps the tokens whose logits are nearest to `centre`, until they weigh `wanted`. */
static void keep_nearest(struct run *run, double centre, double wanted)
{
    struct bh_candidates *set = run->set;
    size_t start = 0;
    size_t end = 0;
    for (size_t attempt = 0; attempt < BH_COUNT(search_depths); attempt++) {
        double depth = set->listed ? INFINITY : search_depths[attempt];
        size_t count = bh_candidates_rank_above(set, (float)(centre - depth));
        const struct bh_candidate *list = set->list;
        for (start = 0; start < count && list[start].logit > centre;)
            start++;
        double mass = 0;
        for (end = start; mass < wanted || end - start < fewest(run);) {
            double above = start > 0 ? list[start - 1].logit - centre : INFINITY;
            double below = end < count ? centre - list[end].logit : INFINITY;
            /* A token that was not ranked may be nearer than any that is left. */
            if (end - start == count || BH_MIN(above, below) > depth)
                break;
            size_t taken = below <= above ? end++ : --start;
            mass += exp((double)list[taken].logit - set->peak);
        }
        if ((mass >= wanted && end - start >= fewest(run)) || depth == INFINITY)
            break;
    }
    bh_candidates_keep(set, start, end);
}

static void run_penalties(struct run *run)
{
    bh_penalize_tokens(run->sampler, run->step, run->set);
}

static void run_dry(struct run *run)
{
    bh_penalize_sequences(run->sampler, run->step, run->set);
}

static void run_top_n_sigma(struct run *run)
{
    if (run->sampler->top_n_sigma <= 0)
        return;
    struct bh_moments moments = bh_candidates_moments(run->set);
    double mean = moments.depths / moments.count;
    double deviation = sqrt(fmax(moments.squares / moments.count - mean * mean, 0));
    keep_above(run->set, run->set->peak - run->sampler->top_n_sigma * deviation, 1);
}

static void run_top_k(struct run *run)
{
    int64_t count = run->sampler->top_k;
    if (count > 0 && (size_t)count < run->set->size)
        keep_best(run->set, (size_t)count);
}

static void run_typical(struct run *run)
{
    if (run->sampler->typical_p >= 1)
        return;
    /* A token's surprise equals the entropy where its logit is the expected one. */
    struct bh_mass mass = bh_candidates_mass(run->set);
    double expected = run->set->peak + mass.weighted / mass.total;
    keep_nearest(run, expected, run->sampler->typical_p * mass.total);
}

static void run_top_p(struct run *run)
{
    double share = run->sampler->top_p;
    if (share < 1)
        keep_nearest(run, run->set->peak, share * bh_candidates_mass(run->set).total);
}

static void run_min_p(struct run *run)
{
    if (run->sampler->min_p > 0)
        keep_above(run->set, run->set->peak + log(run->sampler->min_p), fewest(run));
}

static void run_xtc(struct run *run)
{
    const struct bh_sampler *sampler = run->sampler;
    struct bh_candidates *set = run->set;
    if (sampler->xtc_probability <= 0 || sampler->xtc_threshold > 0.5 ||
        bh_random_uniform(run->step->key, ++run->draws) >= sampler->xtc_probability)
        return;
    double floor = bh_candidates_normalizer(set) + log(sampler->xtc_threshold);
    size_t likely = bh_candidates_rank_above(set, (float)floor);
    if (likely < 2)
        return;
    size_t needed = likely - 1 + fewest(run);
    if (fewest(run) == 1 || bh_candidates_rank_best(set, needed) == needed)
        bh_candidates_drop(set, likely - 1);
}

static void set_temperature(struct bh_candidates *set, double temperature)
{
    if (temperature <= BH_COLDEST)
        keep_best(set, 1);
    else if (temperature != 1)
        bh_candidates_scale(set, (float)(1 / temperature));
}

static void run_temperature(struct run *run)
{
    const struct bh_sampler *sampler = run->sampler;
    double temperature = sampler->temperature;
    if (sampler->dynatemp_range > 0) {
        double count = bh_candidates_moments(run->set).count;
        if (count < 2)
            return;
        double evenness = entropy_of(bh_candidates_mass(run->set)) / log(count);
        double share = pow(fmin(fmax(evenness, 0), 1), sampler->dynatemp_exponent);
        double lowest = fmax(temperature - sampler->dynatemp_range, 0);
        temperature = lowest + (temperature + sampler->dynatemp_range - lowest) * share;
    }
    set_temperature(run->set, temperature);
}

static const struct {
    void (*run)(struct run *run);
    const char *names[7]; /* the usual one first */
} stages[BH_STAGE_COUNT] = {
    [BH_STAGE_PENALTIES] = {run_penalties, {"penalties", "e"}},
    [BH_STAGE_DRY] = {run_dry, {"dry", "d"}},
    [BH_STAGE_TOP_N_SIGMA] = {run_top_n_sigma, {"top_n_sigma", "top-n-sigma", "s"}},
    [BH_STAGE_TOP_K] = {run_top_k, {"top_k", "top-k", "k"}},
    [BH_STAGE_TYPICAL] = {run_typical,
                          {"typ_p", "typ-p", "typ", "typical", "typical_p", "typical-p", "y"}},
    [BH_STAGE_TOP_P] = {run_top_p, {"top_p", "top-p", "nucleus", "p"}},
    [BH_STAGE_MIN_P] = {run_min_p, {"min_p", "min-p", "m"}},
    [BH_STAGE_XTC] = {run_xtc, {"xtc", "x"}},
    [BH_STAGE_TEMPERATURE] = {run_temperature, {"temperature", "temp", "t"}},
};

enum bh_stage bh_stage_from_name(struct bh_slice name)
{
    for (enum bh_stage stage = 0; stage < BH_STAGE_COUNT; stage++)
        for (size_t at = 0; at < BH_COUNT(stages[stage].names) && stages[stage].names[at]; at++)
            if (bh_slice_is(name, stages[stage].names[at]))
                return stage;
    return BH_STAGE_COUNT;
}

/* Mirostat 1 (Basu et al., 2021): fits Zipf's law to the likeliest tokens, and returns how many
 * tokens give the surprise `mu` under it. */
static size_t zipf_count(struct bh_candidates *set, double mu)
{
    size_t count = bh_candidates_rank_best(set, MIROSTAT_ESTIMATE_TOKENS);
    double products = 0;
    double squares = 0;
    for (size_t rank = 1; rank < count; rank++) {
        double rank_gap = log1p(1 / (double)rank);
        products += rank_gap * ((double)set->list[rank - 1].logit - set->list[rank].logit);
        squares += rank_gap * rank_gap;
    }
    double size = (double)set->size;
    double exponent = products / squares;
    double excess = exponent - 1;
    double spread = excess == 0 ? 1 / log(size) : excess / (1 - pow(size, -excess));
    /* fmin() also takes care of a single candidate, for which there is no fit. */
    return (size_t)fmax(fmin(pow(spread * exp2(mu), 1 / exponent), size), 1);
}

static struct bh_candidate choose_by_mirostat(struct run *run)
{
    const struct bh_sampler *sampler = run->sampler;
    struct bh_candidates *set = run->set;
    float mu = run->step->mu;
    set_temperature(set, sampler->temperature);
    if (sampler->mirostat == 1)
        keep_best(set, zipf_count(set, mu));
    else
        keep_above(set, bh_candidates_normalizer(set) - mu * M_LN2, 1);

    struct bh_candidate chosen = bh_candidates_draw(set, bh_random_uniform(run->step->key, 0));
    double surprise = (bh_candidates_normalizer(set) - chosen.logit) / M_LN2;
    run->step->mu = (float)(mu - sampler->mirostat_eta * (surprise - sampler->mirostat_tau));
    return chosen;
}

static void add_biases(const struct bh_sampler *sampler, struct bh_candidates *set)
{
    if (!sampler->bias_count)
        return;
    bh_candidates_begin_changes(set);
    for (size_t at = 0; at < sampler->bias_count; at++) {
        struct bh_bias bias = sampler->biases[at];
        float logit = set->logits[bias.token] + bias.bias;
        bh_candidates_change(set, bias.token, logit > -INFINITY ? bh_logit_limit(logit) : logit);
    }
    bh_candidates_end_changes(set);
}

bool bh_sampler_choose(const struct bh_sampler *sampler, struct bh_sampler_step *step,
                       struct bh_candidates *set, struct bh_candidate *chosen)
{
    struct run run = {sampler, step, set, 0};
    add_biases(sampler, set);
    if (set->peak == -INFINITY)
        return false;
    if (sampler->mirostat) {
        *chosen = choose_by_mirostat(&run);
        return true;
    }
    for (size_t at = 0; at < sampler->stage_count; at++)
        stages[sampler->stages[at]].run(&run);
    *chosen = bh_candidates_draw(set, bh_random_uniform(step->key, 0));
    return true;
}
