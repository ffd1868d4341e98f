/* A guess at a reply's next tokens, which one step checks all at once. */
#pragma once

#include "worker/request/job.h"

struct bh_draft {
    struct bh_draft_wishes wishes; /* with `most` as low as this step needs it */
    uint32_t count;
    int32_t tokens[BH_MOST_DRAFTED];
    float chances[BH_MOST_DRAFTED]; /* that a token is right if all before it are */
    /* For a recurrent model, the rows before the draft's, which a rejection would undo. */
    uint32_t rows_at_stake;
    uint32_t chosen; /* the leading tokens that are worth their rows */
};
