/* The tokens that may still be chosen at one step.
 *
 * A set starts as the row of logits itself, where -INFINITY marks a token that is out, with the
 * highest logit of each block beside it. Those peaks let a search for the likeliest tokens skip
 * nearly all blocks. The first cut turns the set into a short sorted list, and it stays one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/memory.h"
#include "engine/sample/blocks.h"

struct bh_candidate {
    float logit;
    int32_t id;
};

struct bh_candidates {
    float *logits; /* [size], borrowed */
    size_t size;
    float peak; /* the highest logit in the set; -INFINITY if the set is empty */

    bool listed; /* the set is list[0, count); otherwise the list only holds what was last ranked */
    struct bh_candidate *list; /* by falling logit, then by rising id */
    size_t count;

    /* Scratch. */
    size_t capacity;
    float *peaks;               /* [blocks] */
    float *heap;                /* [blocks] */
    double *masses;             /* [blocks], as bh_candidates_mass() last found them */
    struct bh_candidate *spare; /* [size] */
    float *saved;               /* [size], for callers that need the row as it was */
    uint32_t *marks;            /* [size], all zero between uses */
    BH_LIST(uint32_t) matches;
};

/* Returns the calling thread's one set, now holding all `size` tokens, or NULL if a logit is not
 * finite. Only a thread's first call allocates. The set's functions may change the logits. */
struct bh_candidates *bh_candidates_open(float *logits, size_t size);
/* The same for a row in which all logits but one may be -INFINITY. */
struct bh_candidates *bh_candidates_open_best(float *logits, size_t size);

/* Changes to a few logits go between these two calls. A token that is out must stay out. */
void bh_candidates_begin_changes(struct bh_candidates *set);
void bh_candidates_change(struct bh_candidates *set, int32_t token, float logit);
void bh_candidates_end_changes(struct bh_candidates *set);
/* Call after writing to the row directly, which is allowed until the set is listed. */
void bh_candidates_rescan(struct bh_candidates *set);
void bh_candidates_scale(struct bh_candidates *set, float factor);

/* These put at the list's start the tokens at or above `floor`, or the `count` likeliest, and
 * return how many there are. They leave the set as it is. */
size_t bh_candidates_rank_above(struct bh_candidates *set, float floor);
size_t bh_candidates_rank_best(struct bh_candidates *set, size_t count);
/* Cuts the set down to list[start, end), which was just ranked. */
void bh_candidates_keep(struct bh_candidates *set, size_t start, size_t end);
/* Takes out list[0, count), which was just ranked. */
void bh_candidates_drop(struct bh_candidates *set, size_t count);

/* These need a set that is not empty. */
struct bh_mass bh_candidates_mass(struct bh_candidates *set);
struct bh_moments bh_candidates_moments(const struct bh_candidates *set);
/* Chooses by probability. `uniform` is in [0, 1). */
struct bh_candidate bh_candidates_draw(struct bh_candidates *set, double uniform);
/* What to subtract from a logit for its log-probability within the set. */
double bh_candidates_normalizer(struct bh_candidates *set);
