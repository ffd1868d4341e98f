/* Keeps copies of the cache's pages on the cards, and moves recurrent states. A page that nobody
 * holds keeps its place until another needs it, so a conversation's next turn uploads nothing. */
#include <string.h>

#include "base/check.h"
#include "engine/gpu/state.h"

static const uint32_t none = (uint32_t)BH_NO_PLACE;

#define EACH_SHARE(runner, share)                      \
    for (struct bh_share * (share) = (runner)->shares; \
         (share) < (runner)->shares + (runner)->options.card_count; (share)++)

void bh_runner_make_pools(struct bh_runner *runner, const struct bh_gpu_pools *pools)
{
    for (int group = 0; group < BH_PAGE_GROUPS; group++) {
        if (runner->backend.page_bytes[group] == runner->cpu->page_bytes[group])
            continue;
        struct bh_page_pool *pool = &runner->pools[group];
        TAILQ_INIT(&pool->unheld);
        pool->places = bh_allocate(pools->pages[group], sizeof *pool->places);
        for (size_t at = 0; at < pools->pages[group]; at++) {
            pool->places[at].slot = none;
            TAILQ_INSERT_TAIL(&pool->unheld, &pool->places[at], link);
        }
    }
}

static void upload_page(struct bh_runner *runner, enum bh_page_group group, uint32_t slot,
                        uint32_t place)
{
    struct bh_engine_array pages = runner->memory.pages[group];
    const uint8_t *bytes = (const uint8_t *)pages.base + slot * pages.stride;
    EACH_SHARE (runner, share)
        if (share->needs.page_bytes[group])
            bh_card_write(share->card, share->pages[group][place],
                          bytes + share->page_offsets[group], share->needs.page_bytes[group]);
}

uint32_t bh_runner_hold_page(struct bh_backend *backend, enum bh_page_group group, uint32_t slot,
                             bool is_new)
{
    struct bh_runner *runner = (struct bh_runner *)backend;
    struct bh_page_pool *pool = &runner->pools[group];
    if (!pool->places)
        return none;
    while (pool->slots_places.count <= slot)
        BH_LIST_PUSH(&pool->slots_places, none);
    uint32_t *own = &pool->slots_places.items[slot];
    if (*own == none) {
        struct bh_place *taken = TAILQ_FIRST(&pool->unheld);
        BH_ASSERT(taken);
        if (taken->slot != none)
            pool->slots_places.items[taken->slot] = none;
        taken->slot = slot;
        *own = (uint32_t)(taken - pool->places);
        if (!is_new)
            upload_page(runner, group, slot, *own);
    }
    struct bh_place *place = &pool->places[*own];
    if (!place->is_held)
        TAILQ_REMOVE(&pool->unheld, place, link);
    place->is_held = true;
    return *own;
}

void bh_runner_release_page(struct bh_backend *backend, enum bh_page_group group, uint32_t slot,
                            bool is_kept)
{
    struct bh_page_pool *pool = &((struct bh_runner *)backend)->pools[group];
    if (!pool->places)
        return;
    struct bh_place *place = &pool->places[pool->slots_places.items[slot]];
    place->is_held = false;
    if (is_kept) {
        TAILQ_INSERT_TAIL(&pool->unheld, place, link);
        return;
    }
    place->slot = pool->slots_places.items[slot] = none;
    TAILQ_INSERT_HEAD(&pool->unheld, place, link);
}

bool bh_runner_save_page(struct bh_backend *backend, enum bh_page_group group, uint32_t place,
                         void *bytes)
{
    struct bh_runner *runner = (struct bh_runner *)backend;
    EACH_SHARE (runner, share)
        if (share->needs.page_bytes[group] &&
            !bh_card_read_in_background(share->card, (uint8_t *)bytes + share->page_offsets[group],
                                        share->pages[group][place], share->needs.page_bytes[group]))
            return false;
    return true;
}

void bh_runner_find_places(struct bh_runner *runner)
{
    const struct bh_batch *batch = runner->batch;
    BH_LIST_RESERVE(&runner->places, batch->page_table_count);
    for (uint32_t at = 0; at < batch->sequence_count; at++) {
        const struct bh_sequence *sequence = &batch->sequences[at];
        size_t count = bh_divide_up(sequence->start + sequence->row_count, BH_PAGE_TOKENS);
        size_t unseen = sequence->start + 1 - BH_MIN(sequence->start + 1, runner->plan->window);
        for (int group = 0; group < BH_PAGE_GROUPS; group++) {
            size_t first = group == BH_PAGES_WINDOW ? unseen / BH_PAGE_TOKENS : 0;
            for (size_t page = 0; page < count && runner->pools[group].places; page++) {
                size_t entry = sequence->page_table[group] + page;
                runner->places.items[entry] =
                    page < first ? none
                                 : bh_runner_hold_page(&runner->backend, (enum bh_page_group)group,
                                                       batch->page_tables[entry], true);
            }
        }
    }
}

static uint8_t *host_state(const struct bh_runner *runner, uint32_t slot)
{
    return (uint8_t *)runner->memory.states.base + slot * runner->memory.states.stride;
}

static void copy_cpu_state(const struct bh_runner *runner, uint8_t *to, const uint8_t *from)
{
    for (size_t at = 0; at < runner->cpu_state.count; at++) {
        const struct bh_state_piece *piece = &runner->cpu_state.items[at];
        memcpy(to + piece->offset, from + piece->offset, piece->bytes);
    }
}

void bh_runner_copy_state(struct bh_backend *backend, uint32_t to, uint32_t from)
{
    struct bh_runner *runner = (struct bh_runner *)backend;
    copy_cpu_state(runner, host_state(runner, to), host_state(runner, from));
    EACH_SHARE (runner, share) {
        if (!share->needs.state_bytes)
            continue;
        struct bh_gpu *gpu = bh_card_queue(share->card);
        gpu->copy(gpu, share->states[to], share->states[from], share->needs.state_bytes);
    }
    bh_runner_finish(runner, NULL); /* since another thread may save the copy */
}

void bh_runner_load_state(struct bh_backend *backend, uint32_t slot, const void *bytes)
{
    struct bh_runner *runner = (struct bh_runner *)backend;
    copy_cpu_state(runner, host_state(runner, slot), bytes);
    EACH_SHARE (runner, share) {
        for (size_t at = 0; at < share->state_pieces.count; at++) {
            const struct bh_state_piece *piece = &share->state_pieces.items[at];
            bh_card_write(share->card, share->states[slot] + piece->own_offset,
                          (const uint8_t *)bytes + piece->offset, piece->bytes);
        }
    }
}

bool bh_runner_save_state(struct bh_backend *backend, uint32_t slot, void *bytes)
{
    struct bh_runner *runner = (struct bh_runner *)backend;
    copy_cpu_state(runner, bytes, host_state(runner, slot));
    EACH_SHARE (runner, share) {
        for (size_t at = 0; at < share->state_pieces.count; at++) {
            const struct bh_state_piece *piece = &share->state_pieces.items[at];
            if (!bh_card_read_in_background(share->card, (uint8_t *)bytes + piece->offset,
                                            share->states[slot] + piece->own_offset, piece->bytes))
                return false;
        }
    }
    return true;
}
