/* Builds and runs the draft model's batches. A long prompt is read a step's worth at a time,
 * between the steps of its reply, which so never waits for all of it. */
#include "worker/speculate/drafter.h"

#include <math.h>

#include "base/check.h"

enum {
    MOST_TYPICAL_ROWS = 8 /* of one sequence: the tokens that the last step gave it */
};

struct bh_drafter {
    struct bh_drafter_options options;
    const struct bh_engine_facts *facts;
    uint32_t places;
    bool is_taken[BH_MOST_FOLLOWERS];

    struct bh_batch batch;
    struct bh_sequence sequences[BH_MOST_FOLLOWERS];
    struct bh_follower *members[BH_MOST_FOLLOWERS]; /* of the batch */
    int32_t *tokens;                                /* [max_rows] */
    bh_page_tables page_tables;
    float *wide_row; /* as wide as the model's, if the draft model's are narrower */
    struct bh_chain_store store;
};

struct bh_drafter *bh_drafter_create(const struct bh_drafter_options *options, uint32_t width,
                                     struct bh_progress progress)
{
    BH_ASSERT(options->slots >= 2 && options->slots <= BH_MOST_FOLLOWERS);
    struct bh_drafter *drafter = bh_allocate(1, sizeof *drafter);
    const struct bh_engine_facts *facts = drafter->facts = bh_engine_facts(options->engine);
    drafter->options = *options;
    drafter->places = BH_MIN(options->slots / (facts->state_bytes ? 2 : 1), facts->max_logits);
    drafter->tokens = bh_allocate(facts->max_rows, sizeof *drafter->tokens);
    if (facts->vocabulary_size < width)
        drafter->wide_row = bh_allocate(width, sizeof(float));
    for (uint32_t token = facts->vocabulary_size; token < width; token++)
        drafter->wide_row[token] = -INFINITY;
    drafter->store.cache = options->cache;
    drafter->store.facts = facts;
    drafter->store.progress = progress;
    return drafter;
}

void bh_drafter_destroy(struct bh_drafter *drafter)
{
    if (!drafter)
        return;
    free(drafter->tokens);
    free(drafter->page_tables.items);
    free(drafter->wide_row);
    free(drafter);
}

static const struct bh_choice *choice_of(const struct bh_follower *follower)
{
    return bh_job_choice(follower->job, follower->index);
}

bool bh_follower_join(struct bh_follower *follower, struct bh_drafter *drafter)
{
    if (choice_of(follower)->count + follower->draft->count > drafter->options.context) {
        if (follower->draft->count == 0)
            bh_follower_leave(follower);
        return false;
    }
    for (uint32_t slot = 0; !follower->drafter && slot < drafter->places; slot++) {
        if (drafter->is_taken[slot])
            continue;
        drafter->is_taken[slot] = true;
        follower->drafter = drafter;
        follower->slot = slot;
        follower->chain = (struct bh_chain){.store = &drafter->store};
    }
    return follower->drafter != NULL;
}

void bh_follower_leave(struct bh_follower *follower)
{
    if (!follower->drafter)
        return;
    bh_chain_finish(&follower->chain);
    follower->drafter->is_taken[follower->slot] = false;
    follower->drafter = NULL;
}

static void *state_of(const struct bh_follower *follower)
{
    const struct bh_engine_array *states = &follower->drafter->options.states;
    return states->base ? (char *)states->base + follower->slot * states->stride : NULL;
}

static void add_sequence(struct bh_follower *follower, const int32_t *tokens,
                         struct bh_sequence sequence)
{
    struct bh_drafter *drafter = follower->drafter;
    struct bh_batch *batch = &drafter->batch;
    sequence.first_row = batch->row_count;
    sequence.first_logit = batch->logit_count;
    sequence.best_suffice = sequence.logit_count > 0; /* at worst, a guess is wrong */
    bh_chain_list_pages(&follower->chain, &sequence, &drafter->page_tables);
    for (uint32_t row = 0; row < sequence.row_count; row++) {
        bool is_unknown =
            drafter->wide_row && (uint32_t)tokens[row] >= drafter->facts->vocabulary_size;
        drafter->tokens[batch->row_count++] = is_unknown ? 0 : tokens[row];
    }
    batch->logit_count += sequence.logit_count;
    drafter->members[batch->sequence_count] = follower;
    drafter->sequences[batch->sequence_count++] = sequence;
}

static void add_real_tokens(struct bh_follower *follower, uint32_t most_rows)
{
    const struct bh_choice *choice = choice_of(follower);
    struct bh_chain *chain = &follower->chain;
    bh_chain_update(chain, choice);
    bh_chain_take_cached(chain, state_of(follower));
    uint32_t end = bh_chain_reserve(chain, BH_MIN(choice->count, chain->length + most_rows));
    if (end > chain->length)
        add_sequence(follower, choice->tokens + chain->length,
                     (struct bh_sequence){.row_count = end - chain->length,
                                          .start = chain->length,
                                          .state_slot = follower->slot,
                                          .logit_count = end == choice->count});
}

/* A draft lies in the page of its reply's last token, which the chain holds. */
static void add_last_guess(struct bh_follower *follower)
{
    const struct bh_drafter *drafter = follower->drafter;
    uint32_t last = follower->draft->count - 1;
    uint32_t slot = follower->slot + (drafter->facts->state_bytes ? drafter->places : 0);
    if (last == 0 && slot != follower->slot)
        bh_engine_copy_state(drafter->options.engine, slot, follower->slot);
    add_sequence(follower, &follower->draft->tokens[last],
                 (struct bh_sequence){.row_count = 1,
                                      .start = follower->chain.length + last,
                                      .state_slot = slot,
                                      .logit_count = 1});
}

static void conclude(struct bh_follower *follower, const struct bh_sequence *sequence,
                     float *logits)
{
    const struct bh_drafter *drafter = follower->drafter;
    const struct bh_draft *draft = follower->draft;
    if (draft->count == 0)
        bh_chain_extend(&follower->chain, sequence->start + sequence->row_count, state_of(follower),
                        true);
    if (sequence->logit_count == 0)
        return;
    size_t width = drafter->facts->vocabulary_size;
    float *row = logits + sequence->first_logit * width;
    if (drafter->wide_row)
        row = memcpy(drafter->wide_row, row, width * sizeof *row);
    follower->guess =
        bh_job_guess(follower->job, follower->index, draft->tokens, draft->count, row);
    follower->has_guessed = true;
}

bool bh_drafter_step(struct bh_drafter *drafter, struct bh_follower *const *followers, size_t count,
                     bool *is_typical, struct bh_error *error)
{
    struct bh_batch *batch = &drafter->batch;
    *batch = (struct bh_batch){.sequences = drafter->sequences, .tokens = drafter->tokens};
    drafter->page_tables.count = 0;
    for (size_t at = 0; at < count; at++) {
        followers[at]->has_guessed = false;
        uint32_t share = (drafter->facts->max_rows - batch->row_count) / (uint32_t)(count - at);
        if (followers[at]->draft->count > 0)
            add_last_guess(followers[at]);
        else
            add_real_tokens(followers[at], share);
    }
    batch->page_tables = drafter->page_tables.items;
    batch->page_table_count = (uint32_t)drafter->page_tables.count;
    *is_typical = batch->logit_count == count && batch->row_count <= count * MOST_TYPICAL_ROWS;
    if (batch->row_count == 0)
        return true;

    float *logits = bh_engine_step(drafter->options.engine, batch, error);
    for (uint32_t at = 0; logits && at < batch->sequence_count; at++)
        conclude(drafter->members[at], &drafter->sequences[at], logits);
    return logits != NULL;
}
