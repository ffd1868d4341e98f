/* Drafts from a sequence's own text: finds where its last tokens came before, and proposes what
 * followed there. Time and memory for each token are bounded, whatever the text. */
#pragma once

#include "base/memory.h"
#include "worker/speculate/draft.h"
#include "worker/speculate/odds.h"

enum {
    BH_MATCH_CLASSES = 10
};

/* All zeros has seen no text. */
struct bh_ngrams {
    /* A place is the index of the token after a pair. Those whose pairs hash alike are chained from
     * the latest to the first, and 0 ends a chain. */
    uint32_t *latest;  /* [capacity], by hash */
    uint32_t *earlier; /* [capacity], by place */
    uint32_t capacity;
    uint32_t count; /* of the text that it has seen */

    uint32_t source; /* the place that the next token is expected from */
    uint32_t length; /* tokens before it that equal the text's last; 0 without a source */
    bool is_bridge;  /* but for the very last, which is taken to have replaced the source's */
    struct bh_odds odds[BH_MATCH_CLASSES];
    /* Over all classes, so that each learns from the others whether this reply copies. */
    float misses;
    float expected_misses;
};

void bh_ngrams_release(struct bh_ngrams *ngrams);

/* The text may only have grown since the last call. Each new token is compared with what would have
 * been proposed for it, so the odds are measured even while nothing is drafted. */
void bh_ngrams_follow(struct bh_ngrams *ngrams, const int32_t *text, uint32_t count);
/* Fills the draft's tokens and chances, for the text that was last followed. */
void bh_ngrams_propose(const struct bh_ngrams *ngrams, const int32_t *text, struct bh_draft *draft);
