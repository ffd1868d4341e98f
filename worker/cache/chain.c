/* Names a sequence's pages, plans its checkpoints, and moves both in and out of the cache. */
#include "worker/cache/chain.h"

#include <string.h>

#include <xxhash.h>

#include "base/check.h"

/* In pages. */
enum {
    PROMPT_INTERVAL = 1024 / BH_PAGE_TOKENS,
    REPLY_INTERVAL = 256 / BH_PAGE_TOKENS,
    MESSAGE_INTERVAL = 256 / BH_PAGE_TOKENS, /* each checkpoint ends a step, so they keep apart */
    EDIT_MARGIN = 64 / BH_PAGE_TOKENS,       /* room for a change to a prompt's last words */
    RECENT_MESSAGES = 3,
};

static bool has_group(const struct bh_chain *chain, int group)
{
    return chain->store->facts->page_bytes[group] > 0;
}

static bool has_state(const struct bh_chain *chain)
{
    return chain->store->facts->state_bytes > 0;
}

/* The first window page that a token after `pages` pages sees. */
static uint32_t window_start(const struct bh_chain *chain, uint32_t pages)
{
    if (!has_group(chain, BH_PAGES_WINDOW))
        return pages;
    uint32_t seen = (uint32_t)bh_divide_up(chain->store->facts->window - 1, BH_PAGE_TOKENS);
    return pages - BH_MIN(pages, seen);
}

static struct bh_item *find(const struct bh_chain *chain, enum bh_item_kind kind, uint32_t page)
{
    return bh_cache_find(chain->store->cache, kind, chain->pages.items[page].name);
}

static uint64_t *trail_of(const struct bh_chain *chain, uint32_t page)
{
    return &chain->store->trail[chain->pages.items[page].name.low % BH_TRAIL_LENGTH];
}

static void mark(struct bh_chain *chain, uint32_t pages, enum bh_rank rank)
{
    if (pages == 0 || pages > chain->named)
        return;
    struct bh_chain_page *page = &chain->pages.items[pages - 1];
    page->checkpoint = BH_MAX(page->checkpoint, rank);
}

void bh_chain_mark_fork(struct bh_chain *chain, uint32_t pages)
{
    mark(chain, pages, BH_RANK_FORK);
}

/* Every second regular checkpoint ranks higher than its neighbours, and so on, so that eviction
 * thins them evenly. */
static enum bh_rank regular_rank(uint32_t pages, uint32_t prompt_count)
{
    if (pages % PROMPT_INTERVAL == 0)
        return BH_MIN(BH_RANK_SPARE + __builtin_ctz(pages / PROMPT_INTERVAL), BH_RANK_FORK - 1);
    bool in_reply = pages * BH_PAGE_TOKENS > prompt_count;
    return in_reply && pages % REPLY_INTERVAL == 0 ? BH_RANK_SPARE : BH_RANK_PASSING;
}

static void plan_checkpoints(struct bh_chain *chain, const struct bh_choice *choice)
{
    uint32_t previous = 0;
    for (uint32_t at = 0; at < choice->boundary_count; at++) {
        uint32_t pages = choice->boundaries[at] / BH_PAGE_TOKENS;
        if (previous == 0 || pages >= previous + MESSAGE_INTERVAL ||
            at + RECENT_MESSAGES >= choice->boundary_count) {
            mark(chain, pages, BH_RANK_MESSAGE);
            previous = pages;
        }
    }
    /* To regenerate, the last token must be computed again. The next turn parts from this one
     * either at the reply's end or, where the template rewrites replies, at the last boundary. */
    uint32_t end = (BH_MAX(choice->prompt_count, 1) - 1) / BH_PAGE_TOKENS;
    chain->last_turn = choice->boundary_count ? BH_MIN(previous, end) : end;
    mark(chain, end, BH_RANK_END);
    mark(chain, chain->last_turn, BH_RANK_END);
    mark(chain, end - BH_MIN(end, EDIT_MARGIN), BH_RANK_MESSAGE);

    uint32_t known = BH_MIN(end, chain->named);
    while (known > 0 && *trail_of(chain, known - 1) != chain->pages.items[known - 1].name.high)
        known--;
    mark(chain, known, BH_RANK_FORK);
}

static struct bh_name next_name(struct bh_name previous, const int32_t *tokens)
{
    struct {
        struct bh_name previous;
        int32_t tokens[BH_PAGE_TOKENS];
    } link = {.previous = previous};
    memcpy(link.tokens, tokens, sizeof link.tokens);
    XXH128_hash_t hash = XXH3_128bits(&link, sizeof link);
    return (struct bh_name){hash.low64, hash.high64};
}

/* The tokens of all pictures are the same, so their pixels and places count too. */
static struct bh_name add_pictures(struct bh_name name, const struct bh_choice *choice,
                                   uint32_t page)
{
    for (uint32_t at = 0; at < choice->picture_count; at++) {
        const struct bh_placed_picture *place = &choice->pictures[at];
        if (place->start >= (page + 1) * BH_PAGE_TOKENS || place->end <= page * BH_PAGE_TOKENS)
            continue;
        uint64_t link[] = {name.low, name.high, place->picture->hash[0], place->picture->hash[1],
                           place->start};
        XXH128_hash_t hash = XXH3_128bits(link, sizeof link);
        name = (struct bh_name){hash.low64, hash.high64};
    }
    return name;
}

void bh_chain_update(struct bh_chain *chain, const struct bh_choice *choice)
{
    while (chain->pages.count * BH_PAGE_TOKENS < choice->count)
        BH_LIST_PUSH(&chain->pages, (struct bh_chain_page){0});
    const uint64_t *numerics = chain->store->facts->numerics;
    for (; chain->named < choice->count / BH_PAGE_TOKENS; chain->named++) {
        struct bh_chain_page *page = &chain->pages.items[chain->named];
        struct bh_name previous =
            chain->named ? page[-1].name : (struct bh_name){numerics[0], numerics[1]};
        page->name = next_name(previous, choice->tokens + (size_t)chain->named * BH_PAGE_TOKENS);
        page->name = add_pictures(page->name, choice, chain->named);
        page->checkpoint = regular_rank(chain->named + 1, choice->prompt_count);
    }
    if (!chain->planned)
        plan_checkpoints(chain, choice);
    chain->planned = true;

    /* Even without the cache, a sequence may have its own work back after preemption or a crash. */
    chain->use_cache = choice->use_cache;
    uint32_t own = BH_MAX(chain->reached, chain->inherited);
    uint32_t limit = choice->use_cache ? choice->wanted : BH_MIN(choice->wanted, own);
    chain->reusable = limit / BH_PAGE_TOKENS;
}

uint32_t bh_chain_common(const struct bh_chain *a, const struct bh_chain *b)
{
    uint32_t same = 0;
    uint32_t most = BH_MIN(a->named, b->named);
    while (same < most) {
        uint32_t middle = same + (most - same) / 2;
        if (bh_name_equal(a->pages.items[middle].name, b->pages.items[middle].name))
            same = middle + 1;
        else
            most = middle;
    }
    return same;
}

void bh_chain_add_need(const struct bh_chain *chain, uint32_t tokens, uint32_t shared,
                       size_t need[BH_PAGE_GROUPS])
{
    uint32_t pages = (uint32_t)bh_divide_up(tokens, BH_PAGE_TOKENS);
    uint32_t wanted[BH_PAGE_GROUPS] = {pages, pages - window_start(chain, pages - 1)};
    for (int group = 0; group < BH_PAGE_GROUPS; group++) {
        uint32_t present = BH_MAX(chain->held[group], group == BH_PAGES_FULL ? shared : 0);
        need[group] += wanted[group] - BH_MIN(wanted[group], present);
    }
}

/* Puts a held item, or NULL, in the place of the one that the page has. */
static void replace(struct bh_chain *chain, int group, uint32_t page, struct bh_item *item)
{
    struct bh_item **place = &chain->pages.items[page].items[group];
    chain->held[group] += (item != NULL) - (*place != NULL);
    if (*place)
        bh_cache_release(chain->store->cache, *place);
    *place = item;
}

/* Its own page goes first, so that the exchange needs no room. */
static void adopt(struct bh_chain *chain, int group, uint32_t page, struct bh_item *item)
{
    replace(chain, group, page, NULL);
    bh_cache_hold(chain->store->cache, item);
    replace(chain, group, page, item);
}

static void promote(const struct bh_chain *chain, struct bh_item *item, enum bh_rank rank)
{
    if (item)
        bh_cache_set_rank(chain->store->cache, item, BH_MAX(item->label.rank, rank));
}

/* Gives a rank to the checkpoint after `pages` pages, as far as it exists. */
static void promote_checkpoint(const struct bh_chain *chain, uint32_t pages, enum bh_rank rank)
{
    if (pages > 0 && has_state(chain))
        promote(chain, find(chain, BH_ITEM_STATE, pages - 1), rank);
    for (uint32_t page = window_start(chain, pages); page < pages; page++)
        promote(chain, find(chain, BH_ITEM_WINDOW, page), rank);
}

/* Lets go of the window pages that no later token sees. Only a checkpoint keeps them. */
static void slide_window(struct bh_chain *chain, uint32_t pages)
{
    for (; chain->window_start < window_start(chain, pages); chain->window_start++) {
        struct bh_item *item = chain->pages.items[chain->window_start].items[BH_PAGES_WINDOW];
        if (item && item->holders == 1 && item->label.rank == BH_RANK_PASSING)
            bh_cache_forget(chain->store->cache, item);
        replace(chain, BH_PAGES_WINDOW, chain->window_start, NULL);
    }
}

static bool is_present(const struct bh_chain *chain, enum bh_item_kind kind, uint32_t page)
{
    struct bh_item *item = find(chain, kind, page);
    if (item && !item->checked)
        chain->store->progress.report(chain->store->progress.context);
    return item && bh_cache_check(chain->store->cache, item);
}

/* The most pages after which the sequence could start; those that it has, if no more. */
static uint32_t furthest_start(const struct bh_chain *chain)
{
    uint32_t own = chain->length / BH_PAGE_TOKENS;
    uint32_t pages = has_group(chain, BH_PAGES_FULL) ? own : chain->reusable;
    while (pages < chain->reusable && is_present(chain, BH_ITEM_PAGE, pages))
        pages++;
    while (pages > own) {
        if (has_state(chain) && !is_present(chain, BH_ITEM_STATE, pages - 1)) {
            pages--;
            continue;
        }
        uint32_t first = BH_MAX(window_start(chain, pages), own);
        while (first < pages && is_present(chain, BH_ITEM_WINDOW, first))
            first++;
        if (first == pages)
            break;
        pages = first;
    }
    return BH_MAX(pages, own);
}

static bool can_hold(const struct bh_chain *chain, const uint32_t first[BH_PAGE_GROUPS],
                     uint32_t end)
{
    size_t unheld[BH_PAGE_GROUPS] = {0};
    for (int group = 0; group < BH_PAGE_GROUPS; group++)
        for (uint32_t page = first[group]; page < end && has_group(chain, group); page++)
            unheld[group] += find(chain, (enum bh_item_kind)group, page)->holders == 0 &&
                             !chain->pages.items[page].items[group];
    return bh_cache_can_hold(chain->store->cache, unheld);
}

uint32_t bh_chain_take_cached(struct bh_chain *chain, void *state)
{
    uint32_t own = chain->length / BH_PAGE_TOKENS;
    uint32_t pages = furthest_start(chain);
    if (pages == own)
        return 0;

    uint32_t first[BH_PAGE_GROUPS] = {own, BH_MAX(window_start(chain, pages), own)};
    if (!can_hold(chain, first, pages))
        return 0;
    for (int group = 0; group < BH_PAGE_GROUPS; group++)
        for (uint32_t page = first[group]; page < pages && has_group(chain, group); page++)
            adopt(chain, group, page, find(chain, (enum bh_item_kind)group, page));
    slide_window(chain, pages);
    if (has_state(chain)) {
        bh_cache_load_state(chain->store->cache, find(chain, BH_ITEM_STATE, pages - 1), state);
        chain->last_state = pages;
    }
    promote_checkpoint(chain, pages, chain->pages.items[pages - 1].checkpoint);

    uint32_t gained = pages * BH_PAGE_TOKENS - chain->length;
    chain->length += gained;
    chain->reached = BH_MAX(chain->reached, chain->length);
    if (chain->vouched == own)
        chain->vouched = pages;
    return gained;
}

uint32_t bh_chain_reserve(struct bh_chain *chain, uint32_t end)
{
    for (uint32_t page = chain->length / BH_PAGE_TOKENS; page * BH_PAGE_TOKENS < end; page++) {
        for (int group = 0; group < BH_PAGE_GROUPS; group++) {
            if (!has_group(chain, group) || chain->pages.items[page].items[group])
                continue;
            struct bh_item *item = bh_cache_allocate(chain->store->cache, (enum bh_item_kind)group);
            if (!item)
                return BH_MAX(page * BH_PAGE_TOKENS, chain->length);
            replace(chain, group, page, item);
        }
        if (has_state(chain) && chain->pages.items[page].checkpoint != BH_RANK_PASSING)
            return BH_MIN((page + 1) * BH_PAGE_TOKENS, end);
    }
    return end;
}

void bh_chain_list_pages(const struct bh_chain *chain, struct bh_sequence *sequence,
                         bh_page_tables *tables)
{
    size_t count = bh_divide_up(sequence->start + sequence->row_count, BH_PAGE_TOKENS);
    for (int group = 0; group < BH_PAGE_GROUPS; group++) {
        if (!has_group(chain, group))
            continue;
        sequence->page_table[group] = (uint32_t)tables->count;
        BH_LIST_RESERVE(tables, count);
        for (size_t page = 0; page < count; page++) {
            const struct bh_item *item = chain->pages.items[page].items[group];
            tables->items[tables->count++] = item ? item->slot : 0;
        }
    }
}

static struct bh_label label_of(const struct bh_chain *chain, uint32_t page, enum bh_rank rank)
{
    return (struct bh_label){chain->pages.items[page].name, chain->owner, page, rank};
}

/* An item of that name that is as good as a new one, or NULL. */
static struct bh_item *find_twin(const struct bh_chain *chain, enum bh_item_kind kind,
                                 uint32_t page)
{
    struct bh_item *twin = find(chain, kind, page);
    return twin && twin->checked && chain->use_cache ? twin : NULL;
}

static void publish_page(struct bh_chain *chain, uint32_t page)
{
    static const enum bh_rank ranks[BH_PAGE_GROUPS] = {BH_RANK_END, BH_RANK_PASSING};
    for (int group = 0; group < BH_PAGE_GROUPS; group++) {
        if (!has_group(chain, group))
            continue;
        struct bh_item *twin = find_twin(chain, (enum bh_item_kind)group, page);
        if (twin)
            adopt(chain, group, page, twin);
        else
            bh_cache_publish(chain->store->cache, chain->pages.items[page].items[group],
                             label_of(chain, page, ranks[group]));
    }
    *trail_of(chain, page) = chain->pages.items[page].name.high;
}

/* Nobody knows where a reply will end or a worker die, so the state is saved at each page's end
 * that a step stops at. It replaces the one before, unless that was due for another reason. */
static void save_state(struct bh_chain *chain, uint32_t pages, const void *state)
{
    struct bh_cache *cache = chain->store->cache;
    if (chain->pages.items[pages - 1].checkpoint == BH_RANK_PASSING &&
        !bh_cache_is_ready_for_state(cache))
        return;
    struct bh_item *last =
        chain->last_state ? find(chain, BH_ITEM_STATE, chain->last_state - 1) : NULL;
    if (last && last->label.rank == BH_RANK_PASSING)
        bh_cache_forget(cache, last);
    chain->last_state = pages;
    if (!find_twin(chain, BH_ITEM_STATE, pages - 1))
        bh_cache_save_state(cache, state, label_of(chain, pages - 1, BH_RANK_PASSING));
}

void bh_chain_extend(struct bh_chain *chain, uint32_t end, const void *state, bool vouched)
{
    for (uint32_t pages = chain->length / BH_PAGE_TOKENS + 1; pages <= end / BH_PAGE_TOKENS;
         pages++) {
        publish_page(chain, pages - 1);
        slide_window(chain, pages);
        if (has_state(chain) && pages * BH_PAGE_TOKENS == end)
            save_state(chain, pages, state);
        if (chain->pages.items[pages - 1].checkpoint != BH_RANK_PASSING)
            promote_checkpoint(chain, pages, chain->pages.items[pages - 1].checkpoint);
    }
    chain->length = end;
    chain->reached = BH_MAX(chain->reached, end);
    if (vouched)
        chain->vouched = end / BH_PAGE_TOKENS;
}

void bh_chain_distrust(struct bh_chain *chain)
{
    for (uint32_t page = chain->vouched; page < chain->reached / BH_PAGE_TOKENS; page++) {
        for (int kind = 0; kind < BH_ITEM_KINDS; kind++) {
            struct bh_item *item = find(chain, kind, page);
            if (item)
                bh_cache_forget(chain->store->cache, item);
        }
    }
}

void bh_chain_release(struct bh_chain *chain)
{
    /* From the tail, because a page is of no use without those before it. */
    for (size_t page = chain->pages.count; page-- > 0;)
        for (int group = 0; group < BH_PAGE_GROUPS; group++)
            replace(chain, group, (uint32_t)page, NULL);
    chain->length = 0;
    chain->window_start = 0;
    chain->last_state = 0;
}

void bh_chain_rewind(struct bh_chain *chain, uint32_t unchanged)
{
    bh_chain_release(chain);
    chain->named = BH_MIN(chain->named, unchanged / BH_PAGE_TOKENS);
    chain->pages.count = chain->named;
    chain->vouched = BH_MIN(chain->vouched, chain->named);
    chain->reached = BH_MIN(chain->reached, unchanged);
    chain->inherited = 0;
    chain->planned = false;
}

/* Only a conversation's last turn is worth as much as its pages. */
static void demote_earlier_turns(const struct bh_chain *chain)
{
    uint32_t ends[BH_ITEM_KINDS] = {
        [BH_ITEM_WINDOW] =
            has_group(chain, BH_PAGES_WINDOW) * window_start(chain, chain->last_turn),
        [BH_ITEM_STATE] = has_state(chain) * (BH_MAX(chain->last_turn, 1) - 1),
    };
    for (int kind = 0; kind < BH_ITEM_KINDS; kind++) {
        for (uint32_t page = 0; page < ends[kind]; page++) {
            struct bh_item *item = find(chain, kind, page);
            if (item && item->label.rank == BH_RANK_END)
                bh_cache_set_rank(chain->store->cache, item, BH_RANK_MESSAGE);
        }
    }
}

void bh_chain_finish(struct bh_chain *chain)
{
    uint32_t own = chain->length / BH_PAGE_TOKENS;
    if (own >= chain->last_turn)
        demote_earlier_turns(chain);
    promote_checkpoint(chain, has_state(chain) ? chain->last_state : own, BH_RANK_END);
    bh_chain_release(chain);
    /* These have aged during the reply, while the pages that they belong with were held. */
    for (uint32_t pages = own; pages > 0 && pages >= chain->last_turn; pages--)
        if (chain->pages.items[pages - 1].checkpoint == BH_RANK_END)
            promote_checkpoint(chain, pages, BH_RANK_END);
    free(chain->pages.items);
    *chain = (struct bh_chain){.store = chain->store, .owner = chain->owner};
}
