/* A runner's insides. runner.c is its life, walk.c runs steps, results.c moves their values, and
 * residence.c pages and states. */
#pragma once

#include <sys/queue.h>

#include "engine/gpu/share.h"

/* Room for one page on every card. */
struct bh_place {
    uint32_t slot; /* of the cache's page that it has, or BH_NO_PLACE */
    bool is_held;
    TAILQ_ENTRY(bh_place) link;
};

struct bh_page_pool {
    struct bh_place *places;        /* NULL if no card has a part in this group */
    BH_LIST(uint32_t) slots_places; /* by slot: its place, or BH_NO_PLACE */
    TAILQ_HEAD(, bh_place) unheld;  /* the next to be taken first */
};

struct bh_runner {
    struct bh_backend backend;
    const struct bh_plan *plan;
    struct bh_runner_options options;
    struct bh_backend *cpu;
    struct bh_share *shares; /* [card] */
    char kernels[160];

    struct bh_engine_memory memory;
    struct bh_page_pool pools[BH_PAGE_GROUPS];
    bh_state_pieces cpu_state;

    /* Of the step at hand. */
    const struct bh_batch *batch;
    BH_LIST(uint32_t) places; /* for each entry of its page tables */
    uint8_t *devices;         /* [op], with streaming */
    double *works;            /* [op] */
    uint32_t *holders;        /* [buffer]: a bit for each device that has it */
    struct bh_gpu_candidate *candidates;
    bool selects_best;
    size_t op_index;
    size_t unit; /* of that op, the first that is still to run */
};

/* walk.c: the back end's calls of these names. */
void bh_runner_start(struct bh_backend *backend, const struct bh_batch *batch);
bool bh_runner_advance(struct bh_backend *backend, double work, float **logits,
                       struct bh_error *error);
float *bh_runner_step(struct bh_backend *backend, const struct bh_batch *batch, double *op_seconds,
                      struct bh_error *error);

/* results.c */
bool bh_runner_finish(struct bh_runner *runner, struct bh_error *error);
/* Starts to make sure that a device has a buffer. The CPU has it after the next finish. */
void bh_runner_bring(struct bh_runner *runner, uint32_t buffer, uint8_t device);
/* Brings logits and hidden rows to the CPU's arena, and finishes. NULL if a device is lost. */
float *bh_runner_collect(struct bh_runner *runner, struct bh_error *error);

/* residence.c */
void bh_runner_make_pools(struct bh_runner *runner, const struct bh_gpu_pools *pools);
void bh_runner_find_places(struct bh_runner *runner);
