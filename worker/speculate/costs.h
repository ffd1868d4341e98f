/* What drafts cost on this machine with this model, learnt from the steps as they run.
 *
 * A step's time depends on its sequences' depth and on the machine's load, which change slowly. So
 * costs are relative to a plain step, in which each reply has one row, and are measured only
 * between neighbouring steps of the same replies. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    BH_COST_CROWDS = 6,  /* 1 reply in the step, 2, up to 4, 8, 16, and more */
    BH_COST_SEGMENTS = 7 /* the first extra row, the second, up to 4, 8, 16, 32, and more */
};

struct bh_crowd_costs {
    double slopes[BH_COST_SEGMENTS]; /* the cost of a row in each */
    double covariances[BH_COST_SEGMENTS][BH_COST_SEGMENTS];
    double noise; /* the variance of a measurement, which depends on how busy the machine is */
    double guess; /* the logarithm of the cost of one step of the draft model */
    double guess_variance;
    uint32_t steps_since_plain;
    uint32_t interval; /* between plain steps, which grows as more is known */
};

struct bh_costs {
    struct bh_crowd_costs crowds[BH_COST_CROWDS];
    /* Of the last step. */
    uint64_t company;
    uint32_t extra_rows;
    double seconds;
};

/* A step that holds replies alone. */
struct bh_company {
    uint32_t replies;
    uint64_t key; /* the same for the same replies; 0 for a step of another kind */
};

void bh_costs_init(struct bh_costs *costs);

/* The time of a step with so many rows beyond one for each reply, where a plain step takes 1. */
double bh_costs_of_step(const struct bh_costs *costs, uint32_t replies, double extra_rows);
/* Likewise, of one step of the draft model. */
double bh_costs_of_guess(const struct bh_costs *costs, uint32_t replies);

/* Drafts of one length, step after step, would never show what they cost. */
bool bh_costs_need_plain_step(const struct bh_costs *costs, uint32_t replies);

/* Call after every step. */
void bh_costs_note_step(struct bh_costs *costs, struct bh_company company, uint32_t extra_rows,
                        double seconds);
void bh_costs_note_guess(struct bh_costs *costs, struct bh_company company, double seconds);
