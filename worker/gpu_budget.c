/* Every GPU has its part of each page and state, so the fullest one sets the limits. */
#include "worker/gpu_budget.h"

#include "base/check.h"
#include "base/log.h"

enum {
    FEWEST_USUAL_PARALLEL = 4,
    /* A checkpoint waits in one of these until it has been copied. */
    COPY_STATES = 3,
    EXTRA_STATES = COPY_STATES + BH_MOST_SPARE_STATES,
};

uint32_t bh_gpu_budget_least_states(uint32_t parallel, bool parallel_is_explicit)
{
    return (parallel_is_explicit ? parallel : FEWEST_USUAL_PARALLEL) + EXTRA_STATES;
}

static struct bh_gpu_pools pools_for(const struct bh_engine_facts *facts,
                                     const struct bh_budget_request *request, size_t tokens,
                                     uint32_t parallel)
{
    struct bh_gpu_pools pools = bh_pools_for(facts, tokens, parallel, request->max_rows);
    pools.states = parallel + EXTRA_STATES;
    return pools;
}

/* A GPU that cannot hold the pools, or NULL. */
static const struct bh_gpu_facts *find_full(const struct bh_engine_facts *facts,
                                            struct bh_gpu_pools pools)
{
    for (const struct bh_gpu_facts *gpu = facts->gpus; gpu < facts->gpus + facts->gpu_count; gpu++)
        if (bh_gpu_needs_total(&gpu->needs, &pools) > gpu->memory)
            return gpu;
    return NULL;
}

static bool refuse(const struct bh_gpu_facts *gpu, struct bh_gpu_pools pools, uint32_t context,
                   const char *remedy, struct bh_error *error)
{
    const struct bh_gpu_needs *needs = &gpu->needs;
    size_t total = bh_gpu_needs_total(needs, &pools);
    return bh_fail(error, BH_ERROR_MEMORY,
                   "%s has %s to give, but needs %s: %s of weights, %s to compute in, and %s for a "
                   "context of %u tokens%s; %s",
                   gpu->name, bh_size_text(gpu->memory).text, bh_size_text(total).text,
                   bh_size_text(needs->weight_bytes).text, bh_size_text(needs->scratch_bytes).text,
                   bh_size_text(total - needs->weight_bytes - needs->scratch_bytes).text, context,
                   needs->state_bytes ? " and the recurrent states of -np" : "", remedy);
}

bool bh_gpu_budget_fit(const struct bh_engine_facts *facts, const struct bh_budget_request *request,
                       struct bh_budget *budget, struct bh_error *error)
{
    bool has_state = false;
    for (size_t at = 0; at < facts->gpu_count; at++)
        has_state |= facts->gpus[at].needs.state_bytes > 0;
    budget->copy_states = has_state ? COPY_STATES : 0;
    uint32_t least = request->context_is_explicit ? budget->context
                                                  : BH_MIN(budget->context, BH_LEAST_GPU_CONTEXT);
    while (has_state && !request->parallel_is_explicit &&
           budget->parallel > FEWEST_USUAL_PARALLEL &&
           find_full(facts, pools_for(facts, request, least, budget->parallel)))
        budget->parallel--;

    struct bh_gpu_pools wanted = pools_for(facts, request, budget->context, budget->parallel);
    const struct bh_gpu_facts *short_of_context = find_full(facts, wanted);
    const struct bh_gpu_facts *full = short_of_context;
    struct bh_gpu_pools pools = wanted;
    while (full && bh_budget_lower_context(budget)) {
        pools = pools_for(facts, request, budget->context, budget->parallel);
        full = find_full(facts, pools);
    }
    if (full)
        return refuse(full, pools, budget->context,
                      facts->vision ? "lower -ngl, -ub or --image-max-tokens, or use --cpu-moe or "
                                      "--no-mmproj-offload"
                                    : "lower -ngl or -ub, or use --cpu-moe",
                      error);
    if (!short_of_context || !request->context_is_explicit)
        return true;
    char *remedy = bh_format("use -c %u or less, -ctk q8_0 -ctv q8_0, a lower -ngl or "
                             "--no-kv-offload",
                             budget->context);
    refuse(short_of_context, wanted, facts->context, remedy, error);
    free(remedy);
    return false;
}

struct bh_gpu_pools bh_gpu_budget_pools(const struct bh_engine_facts *facts,
                                        const struct bh_budget_request *request,
                                        const struct bh_budget *budget, size_t host_bytes)
{
    size_t tokens = budget->context;
    for (size_t more = (size_t)1 << 26; more >= BH_PAGE_TOKENS; more /= 2) {
        struct bh_gpu_pools pools = pools_for(facts, request, tokens + more, budget->parallel);
        if (!find_full(facts, pools) && bh_budget_pool_bytes(facts, pools) <= host_bytes)
            tokens += more;
    }
    struct bh_gpu_pools pools = pools_for(facts, request, tokens, budget->parallel);
    for (int group = 0; group < BH_PAGE_GROUPS; group++) {
        bool is_used = false;
        for (size_t at = 0; at < facts->gpu_count; at++)
            is_used |= facts->gpus[at].needs.page_bytes[group] > 0;
        pools.pages[group] *= is_used;
    }
    return pools;
}
