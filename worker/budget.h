/* Divides a worker's share of memory among weights, scratch, recurrent states and the pool. The
 * result depends on its arguments alone, so a restart arrives at the same sizes. */
#pragma once

#include "base/error.h"
#include "engine/engine.h"
#include "worker/cache/mirror.h"

enum {
    BH_CACHE_RAM_DEFAULT = -2,
    BH_CACHE_RAM_ALL = -1,
    BH_MOST_SPARE_STATES = 2, /* for drafts */
};

struct bh_budget_request {
    size_t memory;
    uint32_t sharers; /* workers that use the same weights */
    bool context_is_explicit;
    uint32_t parallel;
    bool parallel_is_explicit;
    uint32_t max_rows;
    int64_t cache_ram;
    bool cache_is_file;
};

struct bh_budget {
    uint32_t context;
    uint32_t parallel;
    uint32_t spare_states; /* slots after those, to go back to when a draft is rejected */
    size_t item_bytes[BH_ITEM_KINDS];
    size_t states;    /* of running sequences, and the spares */
    size_t working;   /* pages that one full context needs */
    size_t cache_ram; /* the rest of the pool */
    size_t wanted;    /* what the context that was asked for would have needed */

    uint32_t copy_states; /* the last slots, where checkpoints wait to be copied from the GPUs */
    struct bh_gpu_pools gpu_pools;
    bool commits_late[BH_ITEM_KINDS]; /* as in the mirror's options */
};

BH_MUST_USE bool bh_budget_divide(const struct bh_engine_facts *facts,
                                  const struct bh_budget_request *request, struct bh_budget *budget,
                                  struct bh_error *error);

/* The mirror's sizes; the rest of its options are left at zero. */
struct bh_mirror_options bh_budget_mirror(const struct bh_budget *budget);
/* What so many pages take of the cache. */
size_t bh_budget_pool_bytes(const struct bh_engine_facts *facts, struct bh_gpu_pools pools);
/* Lowers the context by a step. False if it is as low as it may be. */
bool bh_budget_lower_context(struct bh_budget *budget);

/* The bytes of encodings that a worker keeps; 0 without a projector. */
size_t bh_budget_kept_pictures(const struct bh_engine_facts *facts);
