/* Decides how much of each draft a step checks. */
#pragma once

#include "worker/speculate/costs.h"
#include "worker/speculate/draft.h"

/* What a step has to offer. */
struct bh_offer {
    const struct bh_costs *costs;
    struct bh_company company; /* all its replies, with a draft or without */
    uint32_t extra_rows;       /* that they have already, beyond one each */
    uint32_t rows;             /* for all drafts together */
    uint32_t drafts;           /* the most replies that may have one */
    double spent;              /* on drafting, as a cost */
};

/* Sets each draft's `chosen`. Returns the sum, over the replies, of the logarithm of the speed that
 * each can expect, where a plain step's is 1. */
double bh_lengths_choose(const struct bh_offer *offer, struct bh_draft *const *drafts,
                         size_t count);
