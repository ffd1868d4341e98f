/* A GPU's memory, in few allocations and none larger than the device allows. */
#pragma once

#include "base/memory.h"
#include "engine/plan/gpu.h"

struct bh_chunk {
    size_t bytes;
    bh_address address;
};

/* Pieces are taken twice, in the same order: to measure, which gives addresses that are only not 0,
 * and after bh_heap_allocate() for use. All zeros but for `gpu` is an empty heap. */
struct bh_heap {
    struct bh_gpu *gpu;
    BH_LIST(struct bh_chunk) chunks;
    size_t current;
    size_t used; /* of the current chunk */
};

/* Aligned to BH_GPU_ALIGNMENT; 0 for 0 bytes. */
bh_address bh_heap_take(struct bh_heap *heap, size_t bytes);
/* Later pieces lie over the earlier ones. */
void bh_heap_rewind(struct bh_heap *heap);
size_t bh_heap_bytes(const struct bh_heap *heap);
/* Also rewinds. The memory lasts as long as the device is open. */
BH_MUST_USE bool bh_heap_allocate(struct bh_heap *heap);
void bh_heap_release(struct bh_heap *heap);
