/* The arithmetic of the memory budget, and its errors. */
#include "worker/budget.h"

#include <string.h>

#include "base/check.h"
#include "base/log.h"
#include "worker/gpu_budget.h"

enum {
    /* A default context is lowered in these steps, and no further than one. */
    CONTEXT_STEP = 256,
    KEPT_PICTURES = 4, /* of the largest size */
};

static const size_t program_bytes = (size_t)64 << 20; /* code, tokenizer, requests */
static const size_t usual_cache_ram = (size_t)8 << 30;
static const size_t most_cache_ram = (size_t)1 << 40;

size_t bh_budget_pool_bytes(const struct bh_engine_facts *facts, struct bh_gpu_pools pools)
{
    return pools.pages[BH_PAGES_FULL] * bh_region_stride(facts->page_bytes[BH_PAGES_FULL]) +
           pools.pages[BH_PAGES_WINDOW] * bh_region_stride(facts->page_bytes[BH_PAGES_WINDOW]);
}

static size_t working_bytes(const struct bh_engine_facts *facts, size_t tokens, uint32_t parallel,
                            uint32_t max_rows)
{
    return bh_budget_pool_bytes(facts, bh_pools_for(facts, tokens, parallel, max_rows));
}

bool bh_budget_lower_context(struct bh_budget *budget)
{
    if (budget->context <= CONTEXT_STEP)
        return false;
    budget->context = (budget->context - 1) / CONTEXT_STEP * CONTEXT_STEP;
    return true;
}

size_t bh_budget_kept_pictures(const struct bh_engine_facts *facts)
{
    if (!facts->vision)
        return 0;
    size_t largest = (size_t)facts->vision->settings.max_tokens * facts->width * sizeof(float);
    return KEPT_PICTURES * largest;
}

static bool fit_model(const struct bh_engine_facts *facts, const struct bh_budget_request *request,
                      size_t *left, struct bh_error *error)
{
    size_t weights = facts->packed_bytes / request->sharers;
    size_t scratch = facts->scratch_bytes + program_bytes + bh_budget_kept_pictures(facts);
    if (facts->vision)
        scratch += (size_t)request->max_rows * facts->width * sizeof(float);
    if (scratch > request->memory)
        return bh_fail(error, BH_ERROR_MEMORY,
                       "a worker needs %s to compute in, but has %s of memory; lower %s-ub, -c or "
                       "--workers, or free some memory",
                       bh_size_text(scratch).text, bh_size_text(request->memory).text,
                       facts->vision ? "--image-max-tokens, " : "");
    *left = request->memory - scratch;
    if (weights > *left)
        return bh_fail(error, BH_ERROR_MEMORY,
                       "the weights need %s, but %s of memory is free for them; use --no-repack to "
                       "run them from the file, or a smaller model",
                       bh_size_text(facts->packed_bytes).text,
                       bh_size_text(*left * request->sharers).text);
    *left -= weights;
    return true;
}

static bool fit_states(const struct bh_engine_facts *facts, const struct bh_budget_request *request,
                       struct bh_budget *budget, size_t *left, struct bh_error *error)
{
    while (!request->parallel_is_explicit && budget->parallel > 1 &&
           budget->parallel * facts->state_bytes > *left / 4)
        budget->parallel--;
    budget->states = (budget->parallel + budget->copy_states) * facts->state_bytes;
    if (budget->states > *left)
        return bh_fail(error, BH_ERROR_MEMORY,
                       "the recurrent states of -np %u need %s, but %s of memory is left beside "
                       "the weights; lower -np, or use --no-repack",
                       budget->parallel, bh_size_text(budget->states).text,
                       bh_size_text(*left).text);
    *left -= budget->states;
    /* Drafts are a luxury, and pay only while few replies run. */
    while (facts->state_bytes &&
           budget->spare_states < BH_MIN(budget->parallel, BH_MOST_SPARE_STATES) &&
           facts->state_bytes <= *left / 8) {
        budget->spare_states++;
        budget->states += facts->state_bytes;
        *left -= facts->state_bytes;
    }
    return true;
}

static bool fit_context(const struct bh_engine_facts *facts,
                        const struct bh_budget_request *request, struct bh_budget *budget,
                        size_t left, struct bh_error *error)
{
    budget->wanted = working_bytes(facts, facts->context, budget->parallel, request->max_rows);
    do
        budget->working =
            working_bytes(facts, budget->context, budget->parallel, request->max_rows);
    while (budget->working > left && bh_budget_lower_context(budget));
    if (budget->working > left)
        return bh_fail(error, BH_ERROR_MEMORY,
                       "even a context of %u tokens needs %s, but %s of memory is left beside the "
                       "weights; use --no-repack to run them from the file, or a smaller model",
                       budget->context, bh_size_text(budget->working).text,
                       bh_size_text(left).text);
    if (budget->context < facts->context && request->context_is_explicit)
        return bh_fail(error, BH_ERROR_MEMORY,
                       "a context of %u tokens needs %s, but %s of memory is left beside the "
                       "weights; use -c %u or less",
                       facts->context, bh_size_text(budget->wanted).text, bh_size_text(left).text,
                       budget->context);
    return true;
}

static size_t choose_cache_ram(const struct bh_engine_facts *facts,
                               const struct bh_budget_request *request, size_t left)
{
    if (request->cache_ram >= 0) {
        size_t asked = BH_MIN((size_t)request->cache_ram, most_cache_ram);
        return request->cache_is_file ? asked : BH_MIN(asked, left);
    }
    /* Weights that are read from their file could be dropped by the kernel, but should not be. */
    left -= BH_MIN(left, facts->mapped_bytes / request->sharers);
    if (request->cache_ram == BH_CACHE_RAM_ALL)
        return left;
    return BH_MIN(left, BH_MIN(usual_cache_ram, request->memory / 4));
}

/* Each page on a GPU has its place in the cache too. So where -np asks for many replies at once,
 * the cache grows to what the GPUs can hold of them. */
static void size_gpu_pools(const struct bh_engine_facts *facts,
                           const struct bh_budget_request *request, struct bh_budget *budget,
                           size_t left)
{
    size_t pool = budget->working + budget->cache_ram;
    size_t allowed = pool;
    if (request->parallel_is_explicit && request->cache_ram == BH_CACHE_RAM_DEFAULT)
        allowed = BH_MAX(pool, BH_MIN(left / 2, budget->parallel * budget->working));
    budget->gpu_pools = bh_gpu_budget_pools(facts, request, budget, allowed);
    budget->gpu_pools.states = facts->state_bytes ? budget->states / facts->state_bytes : 0;
    budget->cache_ram =
        BH_MAX(pool, bh_budget_pool_bytes(facts, budget->gpu_pools)) - budget->working;
}

/* Not in a file: a full disk must be found while the cache can still do without the item. */
static void choose_late_commits(const struct bh_engine_facts *facts,
                                const struct bh_budget_request *request, struct bh_budget *budget)
{
    if (request->cache_is_file)
        return;
    for (int group = 0; group < BH_PAGE_GROUPS; group++) {
        size_t on_gpus = 0;
        for (size_t at = 0; at < facts->gpu_count; at++)
            on_gpus += facts->gpus[at].needs.page_bytes[group];
        budget->commits_late[group] = on_gpus > 0 && on_gpus == facts->page_bytes[group];
    }
    budget->commits_late[BH_ITEM_STATE] = budget->copy_states > 0;
}

bool bh_budget_divide(const struct bh_engine_facts *facts, const struct bh_budget_request *request,
                      struct bh_budget *budget, struct bh_error *error)
{
    *budget = (struct bh_budget){
        .context = facts->context,
        .parallel = request->parallel,
        .item_bytes = {[BH_ITEM_PAGE] = facts->page_bytes[BH_PAGES_FULL],
                       [BH_ITEM_WINDOW] = facts->page_bytes[BH_PAGES_WINDOW],
                       [BH_ITEM_STATE] = facts->state_bytes},
    };
    size_t left = 0;
    if (!bh_gpu_budget_fit(facts, request, budget, error) ||
        !fit_model(facts, request, &left, error) ||
        !fit_states(facts, request, budget, &left, error) ||
        !fit_context(facts, request, budget, left, error))
        return false;
    budget->cache_ram = choose_cache_ram(facts, request, left - budget->working);
    if (facts->gpu_count > 0)
        size_gpu_pools(facts, request, budget, left);
    choose_late_commits(facts, request, budget);
    return true;
}

struct bh_mirror_options bh_budget_mirror(const struct bh_budget *budget)
{
    const struct bh_gpu_pools *pools = &budget->gpu_pools;
    struct bh_mirror_options options = {
        .room = {pools->pages[BH_PAGES_FULL], pools->pages[BH_PAGES_WINDOW], budget->copy_states},
        .first_spare = (uint32_t)pools->states - budget->copy_states,
    };
    memcpy(options.commits_late, budget->commits_late, sizeof options.commits_late);
    return options;
}
