/* Why a worker ended, and what follows for each request that it had. Pure functions. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "ipc/status.h"

enum {
    BH_MOST_STRIKES = 2,
    BH_MOST_FRUITLESS_RESTARTS = 10,
};

/* What the broker saw for itself. */
enum bh_ending {
    BH_ENDING_REAPED,
    BH_ENDING_OUT_OF_MEMORY, /* reaped after SIGKILL, and the OOM killer has struck since it began
                              */
    BH_ENDING_HUNG_IN_STEP,
    BH_ENDING_HUNG_IN_INTAKE,
    BH_ENDING_SILENT, /* no thread says that it is busy, and none moves */
    BH_ENDING_STOPPED,
    BH_ENDING_GARBLED, /* it broke the protocol */
};

struct bh_verdict {
    bool own_fault; /* false: it was done to the worker from outside */
    bool blames_step;
    bool blames_intake;
    char cause[400]; /* UTF-8; completes "The worker ..." */
    /* A device is also lost through a reset, heat or another program, so that convicts nobody. */
    bool lost_device;
};

/* `status` is a private copy of the region, which may hold anything. It is NULL for the gateway.
 * `wait_status` counts only if the process was reaped. */
struct bh_verdict bh_blame_judge(enum bh_ending ending, int wait_status, pid_t pid,
                                 const struct bh_status *status);

/* The request's entry in the last step, or NULL. */
const struct bh_status_work *bh_blame_find(const struct bh_status *status, uint64_t id);
bool bh_blame_is_suspect(const struct bh_verdict *verdict, const struct bh_status *status,
                         uint64_t id);

/* A request's history with dying workers. All zeros is a clean one. */
struct bh_standing {
    uint64_t work_done;
    bool progressed; /* since it last lost a worker */
    bool suspect;
    bool only_lost_devices; /* since it became a suspect */
    uint64_t suspect_until;
    int strikes;   /* workers that it has killed alone without getting past that point */
    int fruitless; /* workers lost in a row with no progress */
};

void bh_standing_note_work(struct bh_standing *standing, uint64_t work_done);
void bh_standing_clear(struct bh_standing *standing);

/* A worker's death, as far as it is the same for all its requests. */
struct bh_death {
    const struct bh_verdict *verdict;
    const struct bh_status *status;
    size_t suspect_count;
    bool worker_progressed; /* for any request */
};

enum bh_fate {
    BH_FATE_RESUME,
    BH_FATE_GUILTY,
    BH_FATE_FRUITLESS,
};

enum bh_fate bh_standing_survive(struct bh_standing *standing, uint64_t id,
                                 const struct bh_death *death);
