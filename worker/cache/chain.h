/* One token sequence's hold on the cache: its pages, their names and its checkpoints.
 *
 * A page's name is a hash of its tokens, their pictures and the name before it. A sequence can
 * start after page n if the cache has full pages 0 to n, the window pages that the next token sees,
 * and the recurrent state named as page n, each as far as the model has them. The last two make a
 * checkpoint. */
#pragma once

#include "base/memory.h"
#include "engine/engine.h"
#include "worker/cache/cache.h"
#include "worker/request/job.h"

enum {
    BH_TRAIL_LENGTH = 1 << 16
};

/* What all chains of a worker share. */
struct bh_chain_store {
    struct bh_cache *cache;
    const struct bh_engine_facts *facts;
    struct bh_progress progress;
    /* Names that were computed lately, each overwriting another. They show where a prompt parts
     * from earlier ones, even in a model that has no pages. */
    uint64_t trail[BH_TRAIL_LENGTH];
};

struct bh_chain_page {
    struct bh_name name;
    struct bh_item *items[BH_PAGE_GROUPS]; /* held, or NULL */
    enum bh_rank checkpoint;               /* at its end; BH_RANK_PASSING if none is due */
};

typedef BH_LIST(uint32_t) bh_page_tables;

/* All zeros but for the first two is an empty chain. Others only read it. */
struct bh_chain {
    struct bh_chain_store *store;
    uint64_t owner;
    BH_LIST(struct bh_chain_page) pages;
    uint32_t named;        /* pages whose tokens are all known */
    uint32_t length;       /* tokens that are in its pages and its state */
    uint32_t reached;      /* the greatest length that these tokens have had */
    uint32_t inherited;    /* the length that they had in an earlier worker; the owner sets it */
    uint32_t reusable;     /* pages that may come from the cache */
    uint32_t vouched;      /* pages that came from the cache, or have led to sound logits */
    uint32_t window_start; /* it holds no window page before this one */
    uint32_t last_state;   /* pages before its newest checkpoint of state, or 0 */
    uint32_t last_turn;    /* pages before its first checkpoint of BH_RANK_END */
    uint32_t held[BH_PAGE_GROUPS];
    bool planned;
    bool use_cache;
};

/* Takes note of the choice's new tokens. Call before all else, and after each advance. */
void bh_chain_update(struct bh_chain *chain, const struct bh_choice *choice);

/* The leading pages that have the same names in both. */
uint32_t bh_chain_common(const struct bh_chain *a, const struct bh_chain *b);
/* Asks for a checkpoint after so many pages, where another sequence parts from this one. */
void bh_chain_mark_fork(struct bh_chain *chain, uint32_t pages);
/* Adds the pages that it must still get to hold `tokens`, if others bring `shared` pages. */
void bh_chain_add_need(const struct bh_chain *chain, uint32_t tokens, uint32_t shared,
                       size_t need[BH_PAGE_GROUPS]);

/* Moves ahead as far as the cache allows, and returns the tokens gained. `state` is the
 * sequence's working state. */
uint32_t bh_chain_take_cached(struct bh_chain *chain, void *state);
/* Allocates pages for a step that should reach `end`. Returns where the step can end: earlier if a
 * checkpoint is due or the pool is full. */
uint32_t bh_chain_reserve(struct bh_chain *chain, uint32_t end);
/* Appends the tables that reach the sequence's last row, and points it to them. */
void bh_chain_list_pages(const struct bh_chain *chain, struct bh_sequence *sequence,
                         bh_page_tables *tables);
/* After that step, publishes what it completed. `vouched` says that it gave sound logits. */
void bh_chain_extend(struct bh_chain *chain, uint32_t end, const void *state, bool vouched);

/* Forgets what was computed since the last sound logits. */
void bh_chain_distrust(struct bh_chain *chain);
/* Lets go of all pages; the length is 0 afterwards. */
void bh_chain_release(struct bh_chain *chain);
/* The same, when only the first `unchanged` tokens stay as they were. */
void bh_chain_rewind(struct bh_chain *chain, uint32_t unchanged);
/* The same for good. Its last checkpoints stay for the conversation's next turn. */
void bh_chain_finish(struct bh_chain *chain);
