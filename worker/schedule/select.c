/* Shares out the rows of one step: one for each reply, and the rest for chunks of prompts. */
#include "base/check.h"
#include "worker/schedule/state.h"

enum {
    /* Prompt rows in a step that has replies. Enough for matrix kernels to reach their speed, and
     * no more, because each stream waits for them. A GPU needs a whole step for that. */
    MIXED_PROMPT_ROWS = 64
};

struct allowance {
    uint32_t rows;
    uint32_t logits;
};

static uint32_t remaining(const struct bh_task *task)
{
    return task->choice->count - task->chain.length;
}

/* One suspect request, or all others. The two take turns. */
static void choose_cohort(struct bh_scheduler *scheduler)
{
    const struct bh_open_request *suspect = NULL;
    bool others = false;
    for (size_t at = 0; at < scheduler->running.count; at++) {
        const struct bh_task *task = scheduler->running.items[at];
        if (bh_task_is_paused(task))
            continue;
        if (!task->request->suspect)
            others = true;
        else if (!suspect || task->request->last_step < suspect->last_step)
            suspect = task->request;
    }
    scheduler->suspects_turn = suspect && (!others || !scheduler->suspects_turn);

    scheduler->cohort.count = 0;
    for (size_t at = 0; at < scheduler->running.count; at++) {
        struct bh_task *task = scheduler->running.items[at];
        task->rows = task->drafted = 0;
        if (!bh_task_is_paused(task) &&
            (scheduler->suspects_turn ? task->request == suspect : !task->request->suspect))
            BH_LIST_PUSH(&scheduler->cohort, task);
    }
}

/* Whether a task that is further on will compute this one's next page. If so, it is asked for a
 * checkpoint where the two part. The furthest of any such group waits for nobody. */
static bool awaits_another(const struct bh_scheduler *scheduler, const struct bh_task *task)
{
    const struct bh_chain *chain = &task->chain;
    uint32_t own = chain->length / BH_PAGE_TOKENS;
    bool awaits = false;
    for (size_t at = 0; own < chain->reusable && at < scheduler->cohort.count; at++) {
        struct bh_task *other = scheduler->cohort.items[at];
        if (other->chain.length < chain->length ||
            (other->chain.length == chain->length && other->admitted_at >= task->admitted_at))
            continue;
        uint32_t fork = bh_chain_common(chain, &other->chain);
        fork = BH_MIN(fork, chain->reusable);
        if (fork > own && other->chain.length < fork * BH_PAGE_TOKENS) {
            bh_chain_mark_fork(&other->chain, fork);
            awaits = true;
        }
    }
    return awaits;
}

static int compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static int by_longest_wait(const void *left, const void *right)
{
    const struct bh_task *a = *(struct bh_task *const *)left;
    const struct bh_task *b = *(struct bh_task *const *)right;
    return compare(a->last_step, b->last_step) ?: compare(a->admitted_at, b->admitted_at);
}

static int by_priority(const struct bh_task *a, const struct bh_task *b)
{
    return (a->request->priority < b->request->priority) -
           (a->request->priority > b->request->priority);
}

static int by_admission(const void *left, const void *right)
{
    const struct bh_task *a = *(struct bh_task *const *)left;
    const struct bh_task *b = *(struct bh_task *const *)right;
    return by_priority(a, b) ?: compare(a->admitted_at, b->admitted_at);
}

static int by_shortest(const void *left, const void *right)
{
    const struct bh_task *a = *(struct bh_task *const *)left;
    const struct bh_task *b = *(struct bh_task *const *)right;
    return by_priority(a, b) ?: compare(remaining(a), remaining(b)) ?: by_admission(left, right);
}

static void sort_cohort(struct bh_scheduler *scheduler)
{
    for (size_t at = 0; at < scheduler->cohort.count; at++) {
        struct bh_task *task = scheduler->cohort.items[at];
        task->unreported += bh_chain_take_cached(&task->chain, bh_task_state(scheduler, task));
    }
    scheduler->replies.count = 0;
    scheduler->prompts.count = 0;
    scheduler->blocked.count = 0;
    for (size_t at = 0; at < scheduler->cohort.count; at++) {
        struct bh_task *task = scheduler->cohort.items[at];
        uint32_t length = task->chain.length;
        task->awaits_another = remaining(task) > 1 && awaits_another(scheduler, task);
        if (task->awaits_another)
            continue;
        if (bh_pictures_reach(scheduler, task, length + 1) == length)
            BH_LIST_PUSH(&scheduler->blocked, task);
        else if (bh_task_is_reply(task))
            BH_LIST_PUSH(&scheduler->replies, task);
        else
            BH_LIST_PUSH(&scheduler->prompts, task);
    }
}

/* Returns where the task's rows end, which is its length if it was preempted or has failed. */
static uint32_t reserve(struct bh_scheduler *scheduler, struct bh_task *task, uint32_t end)
{
    while (task->running) {
        uint32_t reserved = bh_chain_reserve(&task->chain, end);
        if (reserved > task->chain.length)
            return reserved;
        if (!bh_admit_make_room(scheduler)) {
            struct bh_error error;
            bh_fail(&error, BH_ERROR_MEMORY,
                    "the cache cannot grow to hold %u tokens, because memory or the disk of "
                    "--cache-file is full; free some, or lower -c",
                    task->choice->count);
            bh_open_request_fail(scheduler, task->request, &error);
            break;
        }
    }
    return task->chain.length;
}

static void give_rows(struct bh_scheduler *scheduler, const bh_task_list *tasks, uint32_t most,
                      struct allowance *left)
{
    for (size_t at = 0; at < tasks->count; at++) {
        struct bh_task *task = tasks->items[at];
        uint32_t end = task->chain.length + BH_MIN(BH_MIN(most, left->rows), remaining(task));
        if (!task->choice->embeds)
            end = BH_MIN(end, task->choice->wanted + left->logits);
        end = bh_pictures_reach(scheduler, task, end);
        if (!task->running || end <= task->chain.length)
            continue;
        end = reserve(scheduler, task, end);
        task->rows = end - task->chain.length;
        most -= task->rows;
        left->rows -= task->rows;
        left->logits -= task->choice->embeds ? 0 : bh_task_results(task, end);
    }
}

bool bh_select_rows(struct bh_scheduler *scheduler)
{
    choose_cohort(scheduler);
    if (scheduler->cohort.count == 0)
        return false;
    sort_cohort(scheduler);

    bh_task_list *replies = &scheduler->replies;
    bh_task_list *prompts = &scheduler->prompts;
    struct allowance left = {scheduler->options.max_rows, scheduler->options.max_logits};
    /* Where replies alone could fill each step, they rotate, and prompts lead every second one. */
    bool crowded = replies->count >= BH_MIN(left.rows, left.logits);
    if (crowded) {
        qsort(replies->items, replies->count, sizeof *replies->items, by_longest_wait);
        scheduler->prompts_turn = !scheduler->prompts_turn;
    }
    bool prompts_lead = crowded && scheduler->prompts_turn;
    /* The oldest prompt and the shortest take turns: neither a long one nor many short ones can
     * hold up the rest. */
    if (prompts->count > 1 && (!crowded || prompts_lead)) {
        scheduler->shortest_turn = !scheduler->shortest_turn;
        qsort(prompts->items, prompts->count, sizeof *prompts->items,
              scheduler->shortest_turn ? by_shortest : by_admission);
    }

    uint32_t prompt_rows =
        replies->count > 0 && scheduler->facts->gpu_count == 0 ? MIXED_PROMPT_ROWS : left.rows;
    if (prompts_lead)
        give_rows(scheduler, prompts, prompt_rows, &left);
    give_rows(scheduler, replies, left.rows, &left);
    if (!prompts_lead)
        give_rows(scheduler, prompts, prompt_rows, &left);
    return true;
}
