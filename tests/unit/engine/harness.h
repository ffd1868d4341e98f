/* Runs a small plan on every back end that this machine has, and holds it to two promises: the
 * result is the reference's, and it has the same bits however the steps are cut, whatever else is
 * in them, in slices or not, and on any number of threads. Cache and state start out full of NaNs.
 */
#pragma once

#include "engine/plan/backend.h"
#include "engine/plan/builder.h"

enum {
    HARNESS_VOCABULARY = 61
};

struct trial {
    size_t length;    /* of the longest sequence */
    double tolerance; /* of each logit, as a share of the largest in its row */
    bool with_positions;
    struct bh_backend_options options; /* a cache type of 0 stands for F16 */
    size_t given_width;                /* if not 0, every other row or so is given */
    bool uncut; /* a GPU gets its largest steps in one piece, rather than in slices */
};

/* With a GPU's name among a test program's arguments, plans run on that instead: whole, and with
 * their ops dealt at random to it, the other GPUs named and the CPU, whose weights are streamed.
 * Results are held to the reference alone. An argument with a * chooses tests by name. */
void harness_read_arguments(int count, char **arguments);

/* Finishes and releases the builder's plan. */
void harness_check(struct bh_builder *builder, struct bh_value result, struct trial trial);
