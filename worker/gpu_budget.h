/* The GPUs' side of a worker's budget. Without GPUs, each of these changes nothing. */
#pragma once

#include "worker/budget.h"

/* The recurrent states that placement should leave room for. */
uint32_t bh_gpu_budget_least_states(uint32_t parallel, bool parallel_is_explicit);

/* Lowers a default `parallel` and `context` until the GPUs can hold them. */
BH_MUST_USE bool bh_gpu_budget_fit(const struct bh_engine_facts *facts,
                                   const struct bh_budget_request *request,
                                   struct bh_budget *budget, struct bh_error *error);

/* The pools for the most tokens, from one context on, that the GPUs hold and that take no more than
 * `host_bytes` of the cache. */
struct bh_gpu_pools bh_gpu_budget_pools(const struct bh_engine_facts *facts,
                                        const struct bh_budget_request *request,
                                        const struct bh_budget *budget, size_t host_bytes);
