/* Moves a step's values between devices. Every device has the whole arena, laid out alike, and a
 * buffer goes from card to card by way of the CPU's. */
#include <math.h>

#include "base/check.h"
#include "engine/gpu/state.h"

static float *on_host(const struct bh_runner *runner, uint32_t buffer)
{
    return runner->cpu->arena + runner->plan->buffers.items[buffer].place;
}

static struct bh_share *holder_of(const struct bh_runner *runner, uint32_t buffer)
{
    return &runner->shares[__builtin_ctz(runner->holders[buffer]) - 1];
}

bool bh_runner_finish(struct bh_runner *runner, struct bh_error *error)
{
    for (size_t at = 0; at < runner->options.card_count; at++)
        if (!bh_card_finish(runner->options.cards[at], error))
            return false;
    return true;
}

void bh_runner_bring(struct bh_runner *runner, uint32_t buffer, uint8_t device)
{
    uint32_t *holders = &runner->holders[buffer];
    const struct bh_plan_buffer *layout = &runner->plan->buffers.items[buffer];
    size_t bytes = bh_plan_rows(layout, runner->batch) * layout->stride * sizeof(float);
    if (!buffer || bytes == 0 || *holders & 1U << device)
        return;
    if (!(*holders & 1)) {
        struct bh_share *from = holder_of(runner, buffer);
        bh_card_read(from->card, on_host(runner, buffer), bh_share_buffer(from, buffer), bytes);
        if (device > 0)
            bh_card_finish(from->card, NULL);
    }
    if (device > 0) {
        struct bh_share *to = &runner->shares[device - 1];
        bh_card_write(to->card, bh_share_buffer(to, buffer), on_host(runner, buffer), bytes);
    }
    *holders |= 1U | 1U << device;
}

static void spread_best(void *context, size_t index)
{
    const struct bh_runner *runner = context;
    const struct bh_sequence *sequence = &runner->batch->sequences[index];
    size_t width = runner->plan->logits.width;
    for (size_t at = 0; sequence->best_suffice && at < sequence->logit_count; at++) {
        size_t row = sequence->first_logit + at;
        float *logits = on_host(runner, runner->plan->logits.buffer) + row * width;
        for (size_t token = 0; token < width; token++)
            logits[token] = -INFINITY;
        const struct bh_gpu_candidate *best = runner->candidates + row * BH_MOST_BEST;
        for (size_t rank = 0; rank < BH_MOST_BEST; rank++) {
            BH_ASSERT((size_t)best[rank].token < width);
            logits[best[rank].token] = best[rank].logit;
        }
    }
}

static void read_best(struct bh_runner *runner)
{
    const struct bh_batch *batch = runner->batch;
    struct bh_value logits = runner->plan->logits;
    struct bh_share *share = holder_of(runner, logits.buffer);
    bh_card_read(share->card, runner->candidates, share->candidates,
                 (size_t)batch->logit_count * BH_MOST_BEST * sizeof *runner->candidates);
    for (uint32_t at = 0; at < batch->sequence_count; at++) {
        const struct bh_sequence *sequence = &batch->sequences[at];
        size_t first = (size_t)sequence->first_logit * logits.width;
        if (!sequence->best_suffice)
            bh_card_read(share->card, on_host(runner, logits.buffer) + first,
                         bh_share_buffer(share, logits.buffer) + first * sizeof(float),
                         (size_t)sequence->logit_count * logits.width * sizeof(float));
    }
}

float *bh_runner_collect(struct bh_runner *runner, struct bh_error *error)
{
    const struct bh_plan *plan = runner->plan;
    if (runner->selects_best)
        read_best(runner);
    else
        bh_runner_bring(runner, plan->logits.buffer, 0);
    if (runner->batch->hidden_count > 0)
        bh_runner_bring(runner, plan->hidden.buffer, 0);
    if (!bh_runner_finish(runner, error))
        return NULL;
    if (runner->selects_best)
        runner->cpu->parallel(runner->cpu, runner->batch->sequence_count, spread_best, runner);
    return on_host(runner, plan->logits.buffer);
}
