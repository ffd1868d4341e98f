/* It checks engine.h's contracts for pages. States stay where the fake engine has them. */
#include "tests/unit/worker/fake_gpu.h"

#include <unistd.h>

#include "worker/cache/mirror.h"

struct place {
    uint32_t slot;
    bool has_page;
    bool is_held;
    uint64_t words[BH_PAGE_TOKENS];
};

struct fake_gpu {
    struct place *places[BH_PAGE_GROUPS];
    struct bh_gpu_pools pools;
    size_t next;
    uint32_t lag;
    struct fake_gpu_counts *counts;
};

void fake_gpu_describe(struct bh_engine_facts *facts, size_t pages)
{
    struct bh_gpu_facts *gpu = &facts->gpus[facts->gpu_count++];
    *gpu = (struct bh_gpu_facts){"Fake0", .needs.state_bytes = facts->state_bytes > 0};
    memcpy(gpu->needs.page_bytes, facts->page_bytes, sizeof facts->page_bytes);
    gpu->memory = bh_gpu_needs_total(&gpu->needs, &(struct bh_gpu_pools){{pages, pages}, 32});
}

static struct place *find(const struct fake_gpu *gpu, int group, uint32_t slot)
{
    for (size_t at = 0; at < gpu->pools.pages[group]; at++)
        if (gpu->places[group][at].has_page && gpu->places[group][at].slot == slot)
            return &gpu->places[group][at];
    return NULL;
}

void *fake_gpu_page(const struct fake_gpu *gpu, int group, uint32_t slot)
{
    struct place *place = find(gpu, group, slot);
    BH_ASSERT(place && place->is_held);
    return place->words;
}

static uint32_t hold_page(struct bh_engine *engine, enum bh_page_group group, uint32_t slot,
                          bool is_new)
{
    struct fake_gpu *gpu = engine->gpu;
    struct place *place = find(gpu, group, slot);
    bool is_there = place != NULL;
    for (size_t tries = 0; !place || (!is_there && place->is_held); tries++) {
        BH_ASSERT(tries < gpu->pools.pages[group]);
        place = &gpu->places[group][gpu->next++ % gpu->pools.pages[group]];
    }
    BH_ASSERT(!place->is_held);
    place->slot = slot;
    place->has_page = place->is_held = true;
    const struct bh_engine_array *pages = &engine->memory.pages[group];
    if (is_new) {
        memset(place->words, 0xdd, sizeof place->words);
    } else if (!is_there) {
        memcpy(place->words, (char *)pages->base + slot * pages->stride, sizeof place->words);
        gpu->counts->uploads++;
    }
    return (uint32_t)(place - gpu->places[group]);
}

static void release_page(struct bh_engine *engine, enum bh_page_group group, uint32_t slot,
                         bool is_kept)
{
    struct place *place = find(engine->gpu, group, slot);
    BH_ASSERT(place && place->is_held);
    place->is_held = false;
    place->has_page = is_kept;
}

static bool save(struct fake_gpu *gpu, void *to, const void *from, size_t bytes)
{
    uint32_t lag = (uint32_t)(fake_mix(gpu->counts->saves++) % (gpu->lag + 1));
    if (lag > 0)
        usleep(lag);
    memcpy(to, from, bytes);
    return true;
}

static bool save_page(struct bh_engine *engine, enum bh_page_group group, uint32_t place,
                      void *bytes)
{
    const struct place *own = &engine->gpu->places[group][place];
    return save(engine->gpu, bytes, own->words, sizeof own->words);
}

static void *state_of(const struct bh_engine *engine, uint32_t slot)
{
    BH_ASSERT(slot < engine->gpu->pools.states);
    return (char *)engine->memory.states.base + slot * engine->memory.states.stride;
}

static void load_state(struct bh_engine *engine, uint32_t slot, const void *bytes)
{
    memcpy(state_of(engine, slot), bytes, engine->facts.state_bytes);
}

static void copy_state(struct bh_engine *engine, uint32_t to, uint32_t from)
{
    load_state(engine, to, state_of(engine, from));
}

static bool save_state(struct bh_engine *engine, uint32_t slot, void *bytes)
{
    return save(engine->gpu, bytes, state_of(engine, slot), engine->facts.state_bytes);
}

struct fake_gpu *fake_gpu_start(struct bh_engine *engine, struct bh_cache *cache,
                                const struct bh_budget *budget, uint32_t lag,
                                struct fake_gpu_counts *counts)
{
    struct fake_gpu *gpu = bh_allocate(1, sizeof *gpu);
    *gpu = (struct fake_gpu){.pools = budget->gpu_pools, .lag = lag, .counts = counts};
    for (int group = 0; group < BH_PAGE_GROUPS; group++)
        gpu->places[group] = bh_allocate(gpu->pools.pages[group], sizeof(struct place));
    struct bh_mirror_options options = bh_budget_mirror(budget);
    options.engine = engine;
    options.calls = (struct bh_mirror_calls){hold_page,  release_page, save_page,
                                             copy_state, load_state,   save_state};
    options.states = engine->memory.states;
    struct bh_error error;
    assert_true(bh_cache_mirror(cache, &options, &error));
    return gpu;
}

void fake_gpu_stop(struct fake_gpu *gpu)
{
    for (int group = 0; gpu && group < BH_PAGE_GROUPS; group++)
        free(gpu->places[group]);
    free(gpu);
}
