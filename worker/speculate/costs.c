/* The cost of rows is a rising chain of straight segments, since the first few may be nearly free
 * (while a step waits for memory) or the dearest (when each wakes more experts).
 *
 * A Kalman filter tracks the slopes. Decisions take a cost to be lower the less is known of it, and
 * what is not measured grows less certain, so a cost that once looked too high is tried again. */
#include "worker/speculate/costs.h"

#include <math.h>

#include "base/check.h"

enum {
    SHORTEST_INTERVAL = 8, /* but for the first few */
    LONGEST_INTERVAL = 48,
};

/* Before any measurement: a row's cost, and how far all slopes together, and each, may be off. */
static const double usual_row = 0.2;
static const double common_deviation = 0.15;
static const double own_deviation = 0.1;
static const double cheapest_row = 0.002;
static const double least_doubted = 0.04; /* even a row that seems free may come to cost */
static const double usual_guess = -2;     /* a logarithm, with a variance of 1 */

/* Variances of logarithms: of the ratio of two like steps, */
static const double usual_noise = 0.1 * 0.1;
static const double least_noise = 0.06 * 0.06;
static const double drift = 0.04 / 1000;   /* and of a cost, for each step: 20% in a thousand */
static const double hope = 0.7;            /* deviations that are taken off a cost */
static const double greatest_surprise = 2; /* in deviations; a step may have been interrupted */

static size_t crowd_of(uint32_t replies)
{
    size_t crowd = 0;
    while (crowd + 1 < BH_COST_CROWDS && replies > 1u << crowd)
        crowd++;
    return crowd;
}

void bh_costs_init(struct bh_costs *costs)
{
    *costs = (struct bh_costs){0};
    for (size_t index = 0; index < BH_COST_CROWDS; index++) {
        struct bh_crowd_costs *crowd = &costs->crowds[index];
        /* Other replies make a plain step longer, and one more row a smaller share of it. */
        double plain = 1 + usual_row * ((1 << index) - 1);
        for (size_t at = 0; at < BH_COST_SEGMENTS; at++) {
            crowd->slopes[at] = usual_row / plain;
            for (size_t other = 0; other < BH_COST_SEGMENTS; other++)
                crowd->covariances[at][other] = pow(common_deviation / plain, 2);
            crowd->covariances[at][at] += pow(own_deviation / plain, 2);
        }
        crowd->noise = usual_noise;
        crowd->guess = usual_guess;
        crowd->guess_variance = 1;
    }
}

static double rows_in(size_t segment, double extra_rows)
{
    double start = (1u << segment) >> 1;
    double end = segment + 1 < BH_COST_SEGMENTS ? (double)(1u << segment) : INFINITY;
    return BH_MAX(BH_MIN(extra_rows, end) - start, 0);
}

static double expected_cost(const struct bh_crowd_costs *crowd, double extra_rows)
{
    double cost = 1;
    for (size_t at = 0; at < BH_COST_SEGMENTS; at++)
        cost += crowd->slopes[at] * rows_in(at, extra_rows);
    return cost;
}

double bh_costs_of_step(const struct bh_costs *costs, uint32_t replies, double extra_rows)
{
    const struct bh_crowd_costs *crowd = &costs->crowds[crowd_of(replies)];
    double cost = 1;
    for (size_t at = 0; at < BH_COST_SEGMENTS; at++) {
        double slope = crowd->slopes[at] - hope * sqrt(crowd->covariances[at][at]);
        cost += BH_MAX(slope, cheapest_row) * rows_in(at, extra_rows);
    }
    return cost;
}

double bh_costs_of_guess(const struct bh_costs *costs, uint32_t replies)
{
    const struct bh_crowd_costs *crowd = &costs->crowds[crowd_of(replies)];
    return exp(crowd->guess - hope * sqrt(crowd->guess_variance));
}

bool bh_costs_need_plain_step(const struct bh_costs *costs, uint32_t replies)
{
    const struct bh_crowd_costs *crowd = &costs->crowds[crowd_of(replies)];
    return crowd->steps_since_plain > crowd->interval;
}

/* Widens the variance so that no surprise moves an estimate further than the greatest would. */
static double allow_for(double surprise, double variance)
{
    return BH_MAX(variance, fabs(surprise) * sqrt(variance) / greatest_surprise);
}

static void compare_steps(struct bh_crowd_costs *crowd, uint32_t extra_rows, uint32_t former_rows,
                          double ratio)
{
    double now = expected_cost(crowd, extra_rows);
    double before = expected_cost(crowd, former_rows);
    double surprise = log(ratio * before / now);
    double gains[BH_COST_SEGMENTS] = {0};
    double effects[BH_COST_SEGMENTS]; /* of each slope on that logarithm */
    for (size_t at = 0; at < BH_COST_SEGMENTS; at++)
        effects[at] = rows_in(at, extra_rows) / now - rows_in(at, former_rows) / before;
    double variance = crowd->noise;
    for (size_t at = 0; at < BH_COST_SEGMENTS; at++) {
        for (size_t other = 0; other < BH_COST_SEGMENTS; other++)
            gains[at] += crowd->covariances[at][other] * effects[other];
        variance += gains[at] * effects[at];
    }
    /* Between steps of about one size, a surprise is noise. */
    if (4 * BH_MIN(extra_rows, former_rows) >= 3 * BH_MAX(extra_rows, former_rows)) {
        double square = BH_MIN(surprise * surprise, 9 * crowd->noise);
        crowd->noise = BH_MAX(crowd->noise + (square - crowd->noise) / 16, least_noise);
    }
    /* Either a step was interrupted or the filter is wrong. Only more measurements can tell. */
    bool is_doubtful = allow_for(surprise, variance) > variance;
    if (is_doubtful && (extra_rows == 0) != (former_rows == 0))
        crowd->interval = BH_MAX(crowd->interval / 2, BH_MIN(crowd->interval, SHORTEST_INTERVAL));
    variance = allow_for(surprise, variance);
    for (size_t at = 0; at < BH_COST_SEGMENTS; at++) {
        double slope = crowd->slopes[at] + gains[at] * surprise / variance;
        crowd->slopes[at] = BH_MAX(slope, cheapest_row);
        for (size_t other = 0; other < BH_COST_SEGMENTS && !is_doubtful; other++)
            crowd->covariances[at][other] -= gains[at] * gains[other] / variance;
    }
}

static void age(struct bh_crowd_costs *crowd, uint32_t extra_rows)
{
    for (size_t at = 0; at < BH_COST_SEGMENTS; at++) {
        double square = pow(crowd->slopes[at] + least_doubted, 2);
        if (crowd->covariances[at][at] < square)
            crowd->covariances[at][at] += drift * square;
    }
    crowd->guess_variance = BH_MIN(crowd->guess_variance + drift, 1);
    if (extra_rows == 0 && crowd->steps_since_plain > crowd->interval)
        crowd->interval = BH_MIN(crowd->interval + crowd->interval / 2 + 1, LONGEST_INTERVAL);
    crowd->steps_since_plain = extra_rows ? crowd->steps_since_plain + 1 : 0;
}

static bool follows(const struct bh_costs *costs, struct bh_company company, double seconds)
{
    return company.key && company.key == costs->company && seconds > 0 && costs->seconds > 0;
}

void bh_costs_note_step(struct bh_costs *costs, struct bh_company company, uint32_t extra_rows,
                        double seconds)
{
    if (follows(costs, company, seconds)) {
        struct bh_crowd_costs *crowd = &costs->crowds[crowd_of(company.replies)];
        compare_steps(crowd, extra_rows, costs->extra_rows, seconds / costs->seconds);
        age(crowd, extra_rows);
    }
    costs->company = company.key;
    costs->extra_rows = extra_rows;
    costs->seconds = seconds;
}

void bh_costs_note_guess(struct bh_costs *costs, struct bh_company company, double seconds)
{
    if (!follows(costs, company, seconds))
        return;
    struct bh_crowd_costs *crowd = &costs->crowds[crowd_of(company.replies)];
    double plain = costs->seconds / expected_cost(crowd, costs->extra_rows);
    double surprise = log(seconds / plain) - crowd->guess;
    /* The plain step is itself an estimate, so this is noisier. */
    double variance = allow_for(surprise, crowd->guess_variance + 10 * usual_noise);
    crowd->guess += crowd->guess_variance / variance * surprise;
    crowd->guess_variance *= 1 - crowd->guess_variance / variance;
}
