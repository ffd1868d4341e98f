/* Divides a worker's memory, the host's and the GPUs', between a model and its draft model. */
#pragma once

#include "worker/budget.h"

struct bh_claimant {
    const struct bh_engine_facts *facts;
    struct bh_budget_request request;
    struct bh_budget *budget;
};

/* What the model's placement has to leave of the named GPU. */
size_t bh_shares_reserve(const struct bh_claimant *draft, const char *gpu);

/* The model's request has all the host's memory, and its facts have the GPUs' less those reserves.
 * The draft model's context is lowered until the model's is no shorter, unless it is explicit. */
BH_MUST_USE bool bh_shares_divide(const struct bh_claimant *model, const struct bh_claimant *draft,
                                  struct bh_error *error);
