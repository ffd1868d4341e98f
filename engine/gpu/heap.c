/* Fills one chunk after another. */
#include "engine/gpu/heap.h"

#include "base/check.h"

/* Drivers place allocations of this size more easily than one of all their memory. */
static const size_t usual_chunk_bytes = (size_t)1 << 30;

bh_address bh_heap_take(struct bh_heap *heap, size_t bytes)
{
    if (bytes == 0)
        return 0;
    bytes = bh_round_up(bytes, BH_GPU_ALIGNMENT);
    if (heap->used > 0 &&
        heap->used + bytes > BH_MIN(usual_chunk_bytes, heap->gpu->largest_allocation)) {
        heap->current++;
        heap->used = 0;
    }
    if (heap->current == heap->chunks.count)
        BH_LIST_PUSH(&heap->chunks, (struct bh_chunk){0, BH_GPU_ALIGNMENT});
    struct bh_chunk *chunk = &heap->chunks.items[heap->current];
    heap->used += bytes;
    chunk->bytes = BH_MAX(chunk->bytes, heap->used);
    return chunk->address + heap->used - bytes;
}

void bh_heap_rewind(struct bh_heap *heap)
{
    heap->current = heap->used = 0;
}

size_t bh_heap_bytes(const struct bh_heap *heap)
{
    size_t bytes = 0;
    for (size_t at = 0; at < heap->chunks.count; at++)
        bytes += heap->chunks.items[at].bytes;
    return bytes;
}

bool bh_heap_allocate(struct bh_heap *heap)
{
    bh_heap_rewind(heap);
    for (size_t at = 0; at < heap->chunks.count; at++) {
        struct bh_chunk *chunk = &heap->chunks.items[at];
        chunk->address = heap->gpu->allocate(heap->gpu, chunk->bytes);
        if (!chunk->address)
            return false;
    }
    return true;
}

void bh_heap_release(struct bh_heap *heap)
{
    free(heap->chunks.items);
}
