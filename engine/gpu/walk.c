/* Runs a step. A short one is a few runs of ops, each queued at once on its device. A long one goes
 * op by op, in slices that are sized by the speed of the last, so that the worker shows progress,
 * streams go on beside a picture, and no driver's watchdog fires. */
#include <math.h>

#include "base/check.h"
#include "base/clock.h"
#include "engine/gpu/state.h"

enum {
    WORK_PER_FLOAT = 32, /* multiply-adds that take as long as a small op does for one output */
    PIECE_ROWS = 64,
    PIECE_TILES = 2, /* which keeps their table aligned */
};

static const double step_slice_seconds = 0.25;

static size_t rows_of(const struct bh_runner *runner, const struct bh_op *op)
{
    return bh_plan_rows(&runner->plan->buffers.items[op->output.buffer], runner->batch);
}

/* `seen` counts the tokens that all rows could attend to. */
static double work_of(const struct bh_op *op, double rows, double seen)
{
    if (op->kind == BH_OP_ATTENTION)
        return seen * (op->inputs[0].width + op->output.width);
    double work = (double)op->output.width * WORK_PER_FLOAT + (double)bh_op_state(op).count;
    const struct bh_matrix *matrices[BH_MATMUL_MATRICES];
    for (size_t at = bh_op_matrices(op, matrices); at-- > 0;)
        work += bh_op_use_of_weights(op) *
                (double)(matrices[at]->count * matrices[at]->rows * matrices[at]->columns);
    return rows * work;
}

static bool may_select_best(const struct bh_runner *runner)
{
    const struct bh_plan *plan = runner->plan;
    const struct bh_batch *batch = runner->batch;
    bool wanted = false;
    for (uint32_t at = 0; at < batch->sequence_count; at++)
        wanted |= batch->sequences[at].best_suffice && batch->sequences[at].logit_count > 0;
    /* Op n writes buffer n + 1. */
    return wanted && plan->logits.width > BH_MOST_BEST &&
           plan->logits.buffer != plan->hidden.buffer &&
           runner->devices[plan->logits.buffer - 1] > 0;
}

void bh_runner_start(struct bh_backend *backend, const struct bh_batch *batch)
{
    struct bh_runner *runner = (struct bh_runner *)backend;
    const struct bh_runner_options *options = &runner->options;
    runner->cpu->start(runner->cpu, batch);
    runner->batch = batch;
    runner->op_index = runner->unit = 0;
    bh_runner_find_places(runner);
    double seen = 0;
    for (uint32_t at = 0; at < batch->sequence_count; at++) {
        const struct bh_sequence *sequence = &batch->sequences[at];
        seen += (double)sequence->row_count * (sequence->start + sequence->row_count);
    }
    for (size_t index = 0; index < runner->plan->ops.count; index++) {
        const struct bh_op *op = &runner->plan->ops.items[index];
        double rows = (double)rows_of(runner, op);
        uint8_t device = options->backend.op_devices[index];
        if (device == 0 && rows >= bh_op_rows_to_use(op, options->streaming_rows))
            device = options->streaming_device;
        runner->devices[index] = device;
        runner->works[index] = work_of(op, rows, seen);
        runner->holders[op->output.buffer] = 1U << device;
    }
    runner->selects_best = may_select_best(runner);
    for (size_t at = 0; at < options->card_count; at++) {
        runner->shares[at].has_tables = false;
        runner->shares[at].recorded = NULL;
        runner->shares[at].shape.selects_best = runner->selects_best;
    }
}

static bool is_streamed(const struct bh_runner *runner, size_t index)
{
    return runner->devices[index] != runner->options.backend.op_devices[index];
}

/* Gets the device of some ops ready for them. Returns its share, or NULL for the CPU. */
static struct bh_share *get_ready(struct bh_runner *runner, size_t first, size_t end,
                                  bool may_record)
{
    uint8_t device = runner->devices[first];
    for (size_t index = first; index < end; index++)
        for (int at = 0; at < BH_OP_INPUTS; at++)
            bh_runner_bring(runner, runner->plan->ops.items[index].inputs[at].buffer, device);
    if (device == 0)
        return NULL;
    struct bh_share *share = &runner->shares[device - 1];
    if (!share->has_tables) {
        bh_share_send_tables(share, runner->batch, runner->places.items);
        if (may_record)
            bh_share_recall_shape(share);
    }
    if (is_streamed(runner, first))
        bh_share_stream(share, first);
    return share;
}

/* After a loss the inputs are not sound, and no op may see them: routes are indexes. */
static bool run_on_cpu(struct bh_runner *runner, size_t first, size_t end, struct bh_error *error)
{
    if (!bh_runner_finish(runner, error))
        return false;
    for (size_t index = first; index < end; index++)
        runner->cpu->run_op(runner->cpu, index);
    return true;
}

static bool run_whole(struct bh_runner *runner, struct bh_error *error)
{
    size_t count = runner->plan->ops.count;
    for (size_t first = 0, end = 0; first < count; first = end) {
        end = first + 1;
        while (end < count && runner->devices[end] == runner->devices[first] &&
               !is_streamed(runner, first) && !is_streamed(runner, end))
            end++;
        struct bh_share *share = get_ready(runner, first, end, true);
        if (share)
            bh_share_launch_run(share, runner->batch, first, end);
        else if (!run_on_cpu(runner, first, end, error))
            return false;
    }
    runner->op_index = count;
    return true;
}

/* Runs the current op, or as much of it as `most` work allows, and adds that work to *done. */
static bool run_piece(struct bh_runner *runner, double most, double *done, struct bh_error *error)
{
    size_t index = runner->op_index;
    const struct bh_op *op = &runner->plan->ops.items[index];
    size_t rows = rows_of(runner, op);
    if (rows > 0 && runner->unit == 0)
        get_ready(runner, index, index + 1, false);
    if (rows == 0 || runner->devices[index] == 0) {
        runner->op_index++;
        *done += runner->works[index];
        return rows == 0 || run_on_cpu(runner, index, index + 1, error);
    }

    struct bh_share *share = &runner->shares[runner->devices[index] - 1];
    size_t total = bh_share_units(share, index, rows);
    double unit_work = runner->works[index] / (double)total;
    size_t units = total - runner->unit;
    if (bh_op_can_be_cut(op) && (double)units * unit_work > most) {
        size_t step = op->kind == BH_OP_ATTENTION ? PIECE_TILES : PIECE_ROWS;
        size_t allowed = BH_MAX((size_t)(most / unit_work) / step, 1) * step;
        units = BH_MIN(units, allowed);
    }
    bh_share_launch(share, index, rows, runner->unit, units);
    *done += (double)units * unit_work;
    runner->unit += units;
    if (runner->unit < total)
        return true;
    if (op->output.buffer == runner->plan->logits.buffer && runner->selects_best)
        bh_share_select_best(share);
    runner->op_index++;
    runner->unit = 0;
    return true;
}

bool bh_runner_advance(struct bh_backend *backend, double work, float **logits,
                       struct bh_error *error)
{
    struct bh_runner *runner = (struct bh_runner *)backend;
    size_t count = runner->plan->ops.count;
    double began = bh_now();
    double done = 0;
    for (size_t index = 0; index < count; index++)
        done += runner->works[index];
    if (runner->op_index > 0 || runner->unit > 0 || done > work)
        done = 0;
    else if (!run_whole(runner, error))
        return false;
    while (runner->op_index < count && (done == 0 || done + runner->works[runner->op_index] < work))
        if (!run_piece(runner, work, &done, error))
            return false;

    bool ends = runner->op_index == count;
    *logits = ends ? bh_runner_collect(runner, error) : NULL;
    if (ends ? !*logits : !bh_runner_finish(runner, error))
        return false;
    /* Little work says little of the speed, unless it was slow. */
    double seconds = bh_now() - began;
    if (done > work / 4 || seconds > step_slice_seconds)
        backend->work_per_second = done / seconds;
    return true;
}

static float *step_with_profile(struct bh_runner *runner, double *op_seconds,
                                struct bh_error *error)
{
    for (size_t index = 0; index < runner->plan->ops.count; index++) {
        double began = bh_now();
        double done = 0;
        if (!run_piece(runner, INFINITY, &done, error) || !bh_runner_finish(runner, error))
            return NULL;
        op_seconds[index] += bh_now() - began;
    }
    return bh_runner_collect(runner, error);
}

float *bh_runner_step(struct bh_backend *backend, const struct bh_batch *batch, double *op_seconds,
                      struct bh_error *error)
{
    struct bh_runner *runner = (struct bh_runner *)backend;
    const struct bh_backend_options *options = &runner->options.backend;
    bh_runner_start(backend, batch);
    if (op_seconds)
        return step_with_profile(runner, op_seconds, error);
    float *logits = NULL;
    while (!logits) {
        if (!bh_runner_advance(backend, step_slice_seconds * backend->work_per_second, &logits,
                               error))
            return NULL;
        if (options->report_progress)
            options->report_progress(options->progress_context);
    }
    return logits;
}
