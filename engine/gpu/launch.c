/* Queues a share's ops: one by one, in pieces, or from recordings. */
#include <string.h>

#include "base/check.h"
#include "engine/gpu/share.h"

enum {
    /* Beyond this, launches cost little beside the work, and shapes rarely come again. */
    MOST_RECORDED_ROWS = 64
};

bool bh_op_can_be_cut(const struct bh_op *op)
{
    return op->kind == BH_OP_MATMUL || op->kind == BH_OP_EXPERTS || op->kind == BH_OP_ATTENTION;
}

size_t bh_share_units(const struct bh_share *share, size_t index, size_t rows)
{
    return share->ops[index].op->kind == BH_OP_ATTENTION ? share->shape.step.tile_count : rows;
}

static void skip_rows(struct bh_gpu_value *value, size_t rows)
{
    value->address += rows * value->stride * sizeof(float);
}

void bh_share_launch(struct bh_share *share, size_t index, size_t rows, size_t first_unit,
                     size_t units)
{
    struct bh_gpu_op op = share->ops[index];
    struct bh_gpu_step step = share->shape.step;
    if (op.op->kind == BH_OP_ATTENTION) {
        op.rows = (uint32_t)rows;
        step.tiles += first_unit * sizeof(struct bh_gpu_tile);
        step.tile_count = (uint32_t)units;
    } else {
        op.rows = (uint32_t)units;
        skip_rows(&op.output, first_unit);
        for (int at = 0; at < BH_OP_INPUTS; at++)
            skip_rows(&op.inputs[at], first_unit);
    }
    struct bh_gpu *gpu = bh_card_queue(share->card);
    gpu->run(gpu, &op, &step);
}

void bh_share_select_best(struct bh_share *share)
{
    struct bh_value logits = share->plan->logits;
    struct bh_gpu_value value = {bh_share_buffer(share, logits.buffer), logits.width, logits.width};
    struct bh_gpu *gpu = bh_card_queue(share->card);
    gpu->select_best(gpu, value, share->shape.logit_count, share->candidates);
}

static void drop(struct bh_share *share, struct bh_recorded_shape *recorded)
{
    struct bh_gpu *gpu = share->card->gpu;
    for (size_t index = 0; recorded->recordings && index < share->plan->ops.count; index++)
        if (recorded->recordings[index])
            gpu->drop_recording(gpu, recorded->recordings[index]);
    free(recorded->recordings);
    *recorded = (struct bh_recorded_shape){0};
}

void bh_share_drop_recordings(struct bh_share *share)
{
    for (size_t at = 0; at < BH_KEPT_SHAPES; at++)
        drop(share, &share->shapes[at]);
}

void bh_share_recall_shape(struct bh_share *share)
{
    const struct bh_gpu_step *step = &share->shape.step;
    if (step->row_count > MOST_RECORDED_ROWS && step->row_count > step->sequence_count)
        return;
    struct bh_recorded_shape *oldest = share->shapes;
    for (struct bh_recorded_shape *known = share->shapes; known < share->shapes + BH_KEPT_SHAPES;
         known++) {
        if (memcmp(&known->shape, &share->shape, sizeof share->shape) == 0) {
            if (!known->recordings)
                known->recordings = bh_allocate(share->plan->ops.count, sizeof(void *));
            known->last_step = ++share->step_count;
            share->recorded = known;
            return;
        }
        if (known->last_step < oldest->last_step)
            oldest = known;
    }
    drop(share, oldest);
    *oldest = (struct bh_recorded_shape){share->shape, ++share->step_count};
}

static void launch_each(struct bh_share *share, const struct bh_batch *batch, size_t first,
                        size_t end)
{
    const struct bh_plan *plan = share->plan;
    for (size_t index = first; index < end; index++) {
        uint32_t buffer = plan->ops.items[index].output.buffer;
        size_t rows = bh_plan_rows(&plan->buffers.items[buffer], batch);
        if (rows > 0)
            bh_share_launch(share, index, rows, 0, bh_share_units(share, index, rows));
        if (buffer == plan->logits.buffer && share->shape.selects_best)
            bh_share_select_best(share);
    }
}

void bh_share_launch_run(struct bh_share *share, const struct bh_batch *batch, size_t first,
                         size_t end)
{
    if (!share->recorded) {
        launch_each(share, batch, first, end);
        return;
    }
    struct bh_gpu *gpu = bh_card_queue(share->card);
    struct bh_gpu_recording **recording = &share->recorded->recordings[first];
    if (!*recording) {
        gpu->begin_recording(gpu);
        launch_each(share, batch, first, end);
        *recording = gpu->end_recording(gpu);
    }
    if (*recording)
        gpu->replay(gpu, *recording);
}
