/* The draft model gets what one context needs and the model the rest, but for the cache, which they
 * share in the proportion in which they fill it. */
#include "worker/speculate/shares.h"

#include "base/check.h"
#include "worker/gpu_budget.h"

enum {
    SHORTEST_CONTEXT = 256,
    TYPICAL_TOKENS = 4096, /* of a conversation in the cache, */
    TYPICAL_CHECKPOINTS = 4,
};

static size_t need_of(const struct bh_claimant *draft, const char *name, uint32_t context)
{
    const struct bh_engine_facts *facts = draft->facts;
    struct bh_gpu_pools pools =
        bh_pools_for(facts, context, draft->request.parallel, draft->request.max_rows);
    pools.states = bh_gpu_budget_least_states(draft->request.parallel, true);
    for (const struct bh_gpu_facts *gpu = facts->gpus; gpu < facts->gpus + facts->gpu_count; gpu++)
        if (strcmp(gpu->name, name) == 0)
            return BH_MIN(bh_gpu_needs_total(&gpu->needs, &pools), gpu->memory);
    return 0;
}

size_t bh_shares_reserve(const struct bh_claimant *draft, const char *gpu)
{
    uint32_t context = draft->facts->context;
    return need_of(draft, gpu,
                   draft->request.context_is_explicit ? context
                                                      : BH_MIN(context, BH_LEAST_GPU_CONTEXT));
}

static bool try_context(const struct bh_claimant *model, const struct bh_claimant *draft,
                        uint32_t context, struct bh_error *error)
{
    struct bh_engine_facts facts = *draft->facts;
    struct bh_budget_request request = draft->request;
    facts.context = context;
    for (size_t at = 0; at < facts.gpu_count; at++)
        facts.gpus[at].memory = need_of(draft, facts.gpus[at].name, context);
    request.memory = model->request.memory;
    request.cache_ram = 0;
    if (!bh_budget_divide(&facts, &request, draft->budget, error))
        return bh_error_prefix(error, "the draft model");
    size_t taken = facts.packed_bytes / request.sharers + facts.scratch_bytes +
                   draft->budget->states + draft->budget->working + draft->budget->cache_ram;

    facts = *model->facts;
    request = model->request;
    for (struct bh_gpu_facts *gpu = facts.gpus; gpu < facts.gpus + facts.gpu_count; gpu++) {
        gpu->memory += bh_shares_reserve(draft, gpu->name);
        gpu->memory -= BH_MIN(need_of(draft, gpu->name, context), gpu->memory);
    }
    request.memory -= BH_MIN(taken, request.memory);
    return bh_budget_divide(&facts, &request, model->budget, error) ||
           bh_error_prefix(error, "beside the draft model");
}

static double appetite(const struct bh_engine_facts *facts)
{
    return (double)(bh_budget_pool_bytes(facts, bh_pools_for(facts, TYPICAL_TOKENS, 1, 0)) +
                    TYPICAL_CHECKPOINTS * facts->state_bytes);
}

/* A cache in a file is not the host's memory, and the GPUs' pages keep their places. */
static void share_cache(const struct bh_claimant *model, const struct bh_claimant *draft)
{
    struct bh_budget *budget = model->budget;
    if (model->request.cache_is_file)
        return;
    double share = appetite(draft->facts) / (appetite(draft->facts) + appetite(model->facts));
    size_t mirrored =
        BH_MAX(bh_budget_pool_bytes(model->facts, budget->gpu_pools), budget->working);
    size_t bytes = BH_MIN((size_t)(share * (double)budget->cache_ram),
                          budget->working + budget->cache_ram - mirrored);
    budget->cache_ram -= bytes;
    draft->budget->cache_ram += bytes;
}

bool bh_shares_divide(const struct bh_claimant *model, const struct bh_claimant *draft,
                      struct bh_error *error)
{
    for (uint32_t context = BH_MIN(draft->facts->context, model->facts->context);;
         context = BH_MAX(context / 8 * 7 / SHORTEST_CONTEXT, 1) * SHORTEST_CONTEXT) {
        bool is_last = context <= SHORTEST_CONTEXT || draft->request.context_is_explicit;
        bool fits = try_context(model, draft, context, error);
        if (fits && (is_last || model->budget->context >= context))
            break;
        if (is_last)
            return false;
    }
    share_cache(model, draft);
    return true;
}
