/* Makes the drafts of one step, by lookup or with the draft model, and learns what they cost. */
#pragma once

#include "worker/speculate/lengths.h"
#include "worker/speculate/ngrams.h"

/* What is known for drafting one reply, while its tokens only grow. Start from all zeros, with the
 * first two members set. */
struct bh_guesser {
    struct bh_job *job;
    uint32_t index;
    struct bh_draft draft;
    struct bh_ngrams ngrams;
};

struct bh_speculator {
    struct bh_costs costs;
    BH_LIST(struct bh_draft *) drafts;
};

void bh_speculator_init(struct bh_speculator *speculator);
void bh_speculator_release(struct bh_speculator *speculator);
void bh_guesser_release(struct bh_guesser *guesser);

/* Fills in each guesser's draft, whose wishes and stakes are set. False if the device is lost. */
BH_MUST_USE bool bh_speculator_draft(struct bh_speculator *speculator, struct bh_offer offer,
                                     struct bh_guesser *const *guessers, size_t count,
                                     struct bh_error *error);
