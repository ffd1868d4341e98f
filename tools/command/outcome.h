/* The exit statuses of the commands that scripts call (docs/commands.md). */
#pragma once

#include "base/error.h"

enum bh_outcome {
    BH_OUTCOME_DONE = 0,
    BH_OUTCOME_FAILED = 1,
    BH_OUTCOME_MISTAKE = 2, /* in a flag, a file or the request */
    BH_OUTCOME_TRY_LATER = 3,
    BH_OUTCOME_TOO_LONG = 4,
    BH_OUTCOME_PARTIAL = 5,  /* some inputs failed, and the others were answered */
    BH_OUTCOME_SIGNAL = 128, /* plus its number */
};

/* Logs the error, if it has a message, and returns the status for it. */
int bh_outcome_of(const struct bh_error *error);
