/* The cost of rows is a rising chain of straight segments, since the first few may be nearly free
 * (while a step waits for memory) or the dearest (when each wakes more experts).
 *
 * Each slope is tracked by a Kalman filter. What is not measured drifts back to a hopeful guess, so
 * a cost that once looked too high is tried again some thousands of steps later. */
#include "worker/speculate/costs.h"

#include <math.h>

#include "base/check.h"

static const struct bh_estimate hoped_row = {0.08, 0.08 * 0.08};
static const struct bh_estimate hoped_guess = {-2.5, 1};
static const double drift = 1.0 / 4000; /* in each step */
static const double noise = 0.1 * 0.1;  /* the variance of the logarithm of two steps' ratio */
static const double cheapest_row = 0.002;

static size_t crowd_of(uint32_t replies)
{
    size_t crowd = 0;
    while (crowd + 1 < BH_COST_CROWDS && replies > 1u << crowd)
        crowd++;
    return crowd;
}

/* Other replies' rows make a plain step longer, and one more row a smaller share of it. */
static struct bh_estimate hoped_row_of(size_t crowd)
{
    double plain = 1 + hoped_row.mean * ((1 << crowd) - 1);
    return (struct bh_estimate){hoped_row.mean / plain, hoped_row.variance / (plain * plain)};
}

void bh_costs_init(struct bh_costs *costs)
{
    *costs = (struct bh_costs){0};
    for (size_t crowd = 0; crowd < BH_COST_CROWDS; crowd++) {
        costs->crowds[crowd].guess = hoped_guess;
        for (size_t segment = 0; segment < BH_COST_SEGMENTS; segment++)
            costs->crowds[crowd].rows[segment] = hoped_row_of(crowd);
    }
}

static double rows_in(size_t segment, double extra_rows)
{
    double start = (1 << segment) / 2;
    double end = segment + 1 < BH_COST_SEGMENTS ? 1 << segment : INFINITY;
    return BH_MAX(BH_MIN(extra_rows, end) - start, 0);
}

double bh_costs_of_step(const struct bh_costs *costs, uint32_t replies, double extra_rows)
{
    const struct bh_estimate *rows = costs->crowds[crowd_of(replies)].rows;
    double cost = 1;
    for (size_t segment = 0; segment < BH_COST_SEGMENTS; segment++)
        cost += rows[segment].mean * rows_in(segment, extra_rows);
    return cost;
}

double bh_costs_of_guess(const struct bh_costs *costs, uint32_t replies)
{
    return exp(costs->crowds[crowd_of(replies)].guess.mean);
}

static void relax(struct bh_estimate *estimate, struct bh_estimate hope)
{
    estimate->mean += drift * (hope.mean - estimate->mean);
    estimate->variance += 2 * drift * (hope.variance - estimate->variance);
}

/* Takes in a measurement that exceeds what was expected by `surprise`, and that changes by
 * `effects` with each estimate. A step that was interrupted can be out by any amount, so surprises
 * are capped. */
static void correct(struct bh_estimate *estimates, const double *effects, size_t count,
                    double surprise)
{
    double variance = noise;
    for (size_t at = 0; at < count; at++)
        variance += effects[at] * effects[at] * estimates[at].variance;
    double limit = 2 * sqrt(variance);
    surprise = BH_MAX(BH_MIN(surprise, limit), -limit);
    for (size_t at = 0; at < count; at++) {
        double gain = estimates[at].variance * effects[at] / variance;
        estimates[at].mean += gain * surprise;
        estimates[at].variance *= 1 - gain * effects[at];
    }
}

static bool follows(const struct bh_costs *costs, struct bh_company company, double seconds)
{
    return company.key && company.key == costs->company && seconds > 0 && costs->seconds > 0;
}

void bh_costs_note_step(struct bh_costs *costs, struct bh_company company, uint32_t extra_rows,
                        double seconds)
{
    if (follows(costs, company, seconds)) {
        size_t crowd = crowd_of(company.replies);
        struct bh_estimate *rows = costs->crowds[crowd].rows;
        double now = bh_costs_of_step(costs, company.replies, extra_rows);
        double before = bh_costs_of_step(costs, company.replies, costs->extra_rows);
        double effects[BH_COST_SEGMENTS];
        for (size_t at = 0; at < BH_COST_SEGMENTS; at++)
            effects[at] = rows_in(at, extra_rows) / now - rows_in(at, costs->extra_rows) / before;
        correct(rows, effects, BH_COST_SEGMENTS, log(seconds / costs->seconds * before / now));
        for (size_t at = 0; at < BH_COST_SEGMENTS; at++) {
            rows[at].mean = BH_MAX(rows[at].mean, cheapest_row);
            relax(&rows[at], hoped_row_of(crowd));
        }
        relax(&costs->crowds[crowd].guess, hoped_guess);
    }
    costs->company = company.key;
    costs->extra_rows = extra_rows;
    costs->seconds = seconds;
}

void bh_costs_note_guess(struct bh_costs *costs, struct bh_company company, double seconds)
{
    if (!follows(costs, company, seconds))
        return;
    struct bh_estimate *guess = &costs->crowds[crowd_of(company.replies)].guess;
    double plain = costs->seconds / bh_costs_of_step(costs, company.replies, costs->extra_rows);
    correct(guess, &(double){1}, 1, log(seconds / plain) - guess->mean);
}
