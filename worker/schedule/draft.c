/* Adds drafts to a step that has rows to spare.
 *
 * A draft never reaches past the page that its reply is in. So it needs no memory, preempts nobody,
 * and leaves every checkpoint where it would have been. Rejected rows leave keys and values in
 * places that nothing reads before they are written again. A recurrent state cannot forget, so it
 * is copied beforehand; after a rejection the copy takes its place, and the next step feeds it the
 * accepted tokens. */
#include "base/check.h"
#include "worker/schedule/state.h"

/* The step's replies, unless it holds anything else or somebody was left short. A suspect must not
 * be blamed for tokens that are not its own. */
static struct bh_company company_of(const struct bh_scheduler *scheduler)
{
    struct bh_company company = {0};
    for (size_t at = 0; at < scheduler->cohort.count; at++) {
        const struct bh_task *task = scheduler->cohort.items[at];
        if (!bh_task_is_reply(task) || task->chain.length + task->rows < task->choice->count ||
            task->choice->embeds || task->request->suspect)
            return (struct bh_company){0};
        company.replies++;
        company.key += task->admitted_at;
    }
    return company;
}

/* Lists the task's guesser, if it can have a draft in this step. */
static void prepare(struct bh_scheduler *scheduler, struct bh_task *task, uint32_t rows)
{
    struct bh_draft_wishes wishes = bh_job_draft_wishes(task->request->job, task->index);
    uint32_t page_end = (task->chain.length / BH_PAGE_TOKENS + 1) * BH_PAGE_TOKENS;
    wishes.most = BH_MIN(BH_MIN(wishes.most, rows), page_end - task->choice->count);
    wishes.least = BH_MIN(wishes.least, wishes.most);
    if (wishes.most == 0)
        return;
    if (!task->guesser)
        task->guesser = bh_guesser_create(task->request->job, task->index);
    task->guesser->draft.wishes = wishes;
    task->guesser->draft.rows_at_stake = scheduler->facts->state_bytes ? task->rows : 0;
    BH_LIST_PUSH(&scheduler->guessers, task->guesser);
}

bool bh_drafts_make(struct bh_scheduler *scheduler, struct bh_error *error)
{
    const struct bh_scheduler_options *options = &scheduler->options;
    struct bh_company company = scheduler->company = company_of(scheduler);
    if (company.replies == 0)
        return true;
    uint32_t rows = 0;
    for (size_t at = 0; at < scheduler->cohort.count; at++)
        rows += scheduler->cohort.items[at]->rows;
    struct bh_offer offer = {
        .costs = &scheduler->speculator.costs,
        .company = company,
        .extra_rows = rows - company.replies,
        .rows = BH_MIN(options->max_rows - rows, options->max_logits - company.replies),
        .drafts = scheduler->facts->state_bytes ? options->spare_states : company.replies,
    };

    scheduler->guessers.count = 0;
    for (size_t at = 0; at < scheduler->cohort.count; at++) {
        struct bh_task *task = scheduler->cohort.items[at];
        if (task->guesser)
            task->guesser->draft.chosen = 0;
        prepare(scheduler, task, offer.drafts ? offer.rows : 0);
    }
    if (!bh_speculator_draft(&scheduler->speculator, offer, scheduler->guessers.items,
                             scheduler->guessers.count, error))
        return false;
    for (size_t at = 0; at < scheduler->cohort.count; at++) {
        struct bh_task *task = scheduler->cohort.items[at];
        task->drafted = task->guesser ? task->guesser->draft.chosen : 0;
    }
    return true;
}

void bh_drafts_save_states(struct bh_scheduler *scheduler)
{
    uint32_t *spare = scheduler->spare_slots;
    for (size_t at = 0; scheduler->facts->state_bytes && at < scheduler->cohort.count; at++) {
        struct bh_task *task = scheduler->cohort.items[at];
        if (task->drafted == 0)
            continue;
        task->saved_slot = spare++;
        bh_engine_copy_state(scheduler->options.engine, *task->saved_slot, task->slot);
    }
}

uint32_t bh_draft_settle(struct bh_scheduler *scheduler, struct bh_task *task, uint32_t accepted)
{
    uint32_t end = task->chain.length + task->rows + accepted;
    /* The page that they may complete is named by them. */
    bh_chain_update(&task->chain, task->choice);
    if (accepted == task->drafted || !scheduler->facts->state_bytes)
        return end;

    uint32_t spoiled = task->slot;
    task->slot = *task->saved_slot;
    *task->saved_slot = spoiled;
    task->is_behind = true;
    task->chain.reached = BH_MAX(task->chain.reached, end);
    return task->chain.length;
}

void bh_draft_forget(struct bh_task *task)
{
    bh_guesser_destroy(task->guesser);
    task->guesser = NULL;
    task->is_behind = false;
}
