/* `bulkhead batch`. A line is read, skipped if the ledger has its record, prepared, sorted among
 * its neighbours, sent, and recorded. Each stage holds a bounded number of lines and bytes. */
#pragma once

#include <signal.h>

#include "tools/command/batch/ledger.h"
#include "tools/command/batch/line.h"
#include "tools/command/batch/progress.h"
#include "tools/command/target.h"

enum {
    BH_BATCH_MOST_OPEN = 1 << 14
};

struct bh_batch_job {
    struct bh_cutter cutter;
    struct bh_ledger ledger;
    struct bh_target target;
    struct bh_batch_progress progress;

    const struct bh_route *route; /* for lines that name none; may be NULL */
    int32_t priority;
    size_t concurrency; /* 0: by the server's slots */
    bool retries_errors;
    const volatile sig_atomic_t *interrupted;
};

/* Returns once every line has its record, on an interruption, or on a failure that no line is to
 * blame for. Whatever the result, the ledger is in order and has been flushed if it could be. */
BH_MUST_USE bool bh_batch_job_run(struct bh_batch_job *job, struct bh_error *error);
