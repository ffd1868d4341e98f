/* Runs one case on a device and on the CPU, in the same steps, and compares the results. */
#pragma once

#include "engine/gpu/card.h"
#include "probe/doctor/cases.h"

struct bh_finding {
    char kernels[200]; /* those that the case uses; written before any of them is made or run */
    struct bh_error error;
};

/* Without a card, the CPU's best kernels are held against its plain ones. */
BH_MUST_USE bool bh_compare(const struct bh_case *test, struct bh_card *card,
                            struct bh_finding *finding);
