/* A scheduler with a real cache and the fakes, and as much of a broker as it takes to crash it. */
#pragma once

#include "tests/unit/worker/fake_gpu.h"
#include "worker/budget.h"
#include "worker/schedule/scheduler.h"

/* Zero leaves a usual value. */
struct rig_options {
    const struct fake_family *family;
    uint32_t context;
    uint32_t parallel;
    uint32_t max_rows;
    uint32_t max_logits;
    int64_t cache_ram; /* negative: none */
    size_t gpu_pages;  /* 0: no GPU */
    uint32_t gpu_lag;
    const struct fake_family *draft_family; /* NULL: no draft model */
    uint32_t draft_context;
};

struct rig {
    struct bh_engine engine;
    struct bh_budget budget;
    int descriptor;
    struct bh_cache *cache;
    struct bh_scheduler *scheduler;
    struct bh_status status;
    BH_LIST(struct bh_job *) jobs; /* the id is the index + 1 */
    size_t cleared_count;
    uint32_t gpu_lag;
    struct fake_gpu_counts gpu_counts;
    struct bh_engine draft_engine;
    struct bh_budget draft_budget;
    struct bh_drafter_options draft;
    int draft_descriptor;
};

struct rig *rig_create(struct rig_options options);
void rig_destroy(struct rig *rig);

/* A text that is the same for the same seed. Release with free(). */
int32_t *rig_text(uint64_t seed, uint32_t count);

struct bh_job *rig_submit(struct rig *rig, struct fake_request request);
void rig_cancel(struct rig *rig, struct bh_job *job);
void rig_credit(struct rig *rig, struct bh_job *job, int64_t credits);

/* One step, after which all accounts are checked. False if nothing could run. */
bool rig_step(struct rig *rig);
/* Steps until nothing can run. */
void rig_drain(struct rig *rig);
/* Submits a request, and steps until it has ended well. */
struct bh_job *rig_run(struct rig *rig, struct fake_request request);

/* Ends the worker within a step, which writes wrong values. With `blame`, the requests in that
 * step become suspects. Until rig_restart(), the cache may be damaged. */
void rig_crash(struct rig *rig, bool blame);
void rig_restart(struct rig *rig);
