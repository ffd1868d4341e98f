/* A GPU for the fake engine. Its steps use pages of their own, which only the engine's calls for
 * GPUs move, and its copies to the cache lag behind them. */
#pragma once

#include "tests/unit/worker/fakes.h"
#include "worker/budget.h"
#include "worker/cache/cache.h"

struct fake_gpu_counts {
    uint64_t uploads;
    uint64_t saves;
};

/* Gives the engine's facts a GPU with room for so many pages of each group. */
void fake_gpu_describe(struct bh_engine_facts *facts, size_t pages);
/* With empty memory. `lag` is the most microseconds that a copy takes. */
struct fake_gpu *fake_gpu_start(struct bh_engine *engine, struct bh_cache *cache,
                                const struct bh_budget *budget, uint32_t lag,
                                struct fake_gpu_counts *counts);
/* After the cache is destroyed. */
void fake_gpu_stop(struct fake_gpu *gpu);
/* Of a page that must be held. */
void *fake_gpu_page(const struct fake_gpu *gpu, int group, uint32_t slot);
