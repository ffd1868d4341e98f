/* Runs the draft model. It follows a few replies, each with a chain of pages in a cache of its own,
 * so that it need not read a conversation again at each turn. Only a reply's real tokens count as
 * part of a chain: guesses lie beyond its end, and in a copy of a recurrent state. */
#pragma once

#include "worker/cache/chain.h"
#include "worker/speculate/draft.h"

enum {
    BH_MOST_FOLLOWERS = 8
};

struct bh_drafter_options {
    struct bh_engine *engine; /* attached to the cache's pages and to `states` */
    struct bh_cache *cache;
    struct bh_engine_array states;
    uint32_t slots; /* from 2 to BH_MOST_FOLLOWERS; a recurrent model needs two for a reply */
    uint32_t context;
};

/* One reply, as the draft model knows it. Start from all zeros, with the first three set. */
struct bh_follower {
    struct bh_job *job;
    uint32_t index;
    struct bh_draft *draft;

    struct bh_drafter *drafter; /* NULL until it has joined */
    struct bh_chain chain;
    uint32_t slot;
    /* Of the last step. A follower that is still catching up makes no guess. */
    bool has_guessed;
    struct bh_guess guess;
};

/* `width` is that of the model's own rows of logits. */
struct bh_drafter *bh_drafter_create(const struct bh_drafter_options *options, uint32_t width,
                                     struct bh_progress progress);
void bh_drafter_destroy(struct bh_drafter *drafter);

/* False if there is no place for it, or if the token after its draft lies beyond the context. */
bool bh_follower_join(struct bh_follower *follower, struct bh_drafter *drafter);
void bh_follower_leave(struct bh_follower *follower);

/* Guesses the token after each follower's draft, which must be empty or hold its own guesses.
 * *is_typical says that no time went into catching up. False if the device is lost. */
BH_MUST_USE bool bh_drafter_step(struct bh_drafter *drafter, struct bh_follower *const *followers,
                                 size_t count, bool *is_typical, struct bh_error *error);
