/* Makes the drafts of one step, by lookup or with the draft model, and learns what they cost. */
#pragma once

#include "worker/speculate/drafter.h"
#include "worker/speculate/lengths.h"
#include "worker/speculate/ngrams.h"

enum {
    BH_CONFIDENCE_CLASSES = 5
};

/* What is known for drafting one reply, for as long as its tokens only grow. */
struct bh_guesser {
    struct bh_draft draft;
    struct bh_ngrams ngrams;
    struct bh_draft looked_up; /* while the draft model has its turn */

    struct bh_follower follower;
    /* The draft model's last guesses, which are the draft's tokens from index `guessed_from` of
     * the reply on. They are scored even if no step checked them. */
    uint32_t guessed_from;
    uint32_t guess_count;
    uint8_t classes[BH_MOST_DRAFTED];
    struct bh_odds by_class[BH_CONFIDENCE_CLASSES];
    struct bh_odds overall;
};

struct bh_speculator {
    struct bh_costs costs;
    struct bh_drafter *drafter; /* may be NULL */
    BH_LIST(struct bh_draft *) drafts;
};

/* Takes over the drafter. */
void bh_speculator_init(struct bh_speculator *speculator, struct bh_drafter *drafter);
void bh_speculator_release(struct bh_speculator *speculator);

struct bh_guesser *bh_guesser_create(struct bh_job *job, uint32_t index);
void bh_guesser_destroy(struct bh_guesser *guesser);

/* Fills in each guesser's draft, whose wishes and stakes are set. False if the device is lost. */
BH_MUST_USE bool bh_speculator_draft(struct bh_speculator *speculator, struct bh_offer offer,
                                     struct bh_guesser *const *guessers, size_t count,
                                     struct bh_error *error);
