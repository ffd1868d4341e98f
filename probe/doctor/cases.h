/* The doctor's checks of a device: small plans with random weights, which between them use every
 * op, every type of weights and of the cache, and end with a tiny model. */
#pragma once

#include "engine/plan/builder.h"

enum {
    BH_CASE_VOCABULARY = 97,
    BH_CASE_ROWS = 140, /* of a step, at most */
    BH_CASE_GIVEN_WIDTH = 24,
};

struct bh_case_builder;

struct bh_case {
    const char *op;
    const char *variant; /* may be empty */
    struct bh_value (*build)(struct bh_case_builder *builder);
    uint32_t kinds;    /* a bit for each kind of op that is on trial; the CPU runs the others */
    enum bh_type type; /* of the weights, or in attention of the cache */
    bool has_type;
    double tolerance; /* as a share of the largest number in a row */
    bool is_extra;    /* other cases have its op, and its type */
};

size_t bh_case_count(void);
struct bh_case bh_case_at(size_t index);

/* The same plan each time, but that with `decodes` its weights are floats of the same values. It
 * must be all zeros before; release it afterwards. */
void bh_case_build(const struct bh_case *test, bool decodes, struct bh_plan *plan);
