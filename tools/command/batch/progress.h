/* Tells how far a batch is, on stderr: in one line that is drawn again on a terminal, and in lines
 * of the log elsewhere. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct bh_batch_progress {
    uint64_t answered; /* these two count the earlier runs' too */
    uint64_t failed;
    uint64_t earlier;
    uint64_t tokens; /* that this run has had computed or generated */

    double interval; /* 0: only the summary */
    bool is_terminal;
    bool is_drawn;
    double started;
    double last_shown;
};

/* `interval` is in seconds; a negative one suits it to where stderr leads. */
void bh_batch_progress_start(struct bh_batch_progress *progress, double interval);
/* If it is time. `total` is 0 while nothing is known of it. */
void bh_batch_progress_show(struct bh_batch_progress *progress, double total, bool is_estimate);
/* Before anything else is written to stderr. */
void bh_batch_progress_hide(struct bh_batch_progress *progress);
void bh_batch_progress_summarize(struct bh_batch_progress *progress);
