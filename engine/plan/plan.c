/* Lays a plan's buffers out in its arena. */
#include "engine/plan/plan.h"

#include <string.h>

#include "base/check.h"

enum {
    ALIGNMENT_FLOATS = 16
};

struct tenant {
    size_t start;
    size_t end;
    size_t last_reader;
};

typedef BH_LIST(struct tenant) tenant_list; /* sorted by start */

const char *bh_op_name(enum bh_op_kind kind)
{
    static const char *const names[BH_OP_KINDS] = {
        [BH_OP_EMBED] = "embed",         [BH_OP_SELECT] = "select",
        [BH_OP_NORM] = "norm",           [BH_OP_MATMUL] = "matmul",
        [BH_OP_ANGLES] = "angles",       [BH_OP_ROPE] = "rope",
        [BH_OP_ATTENTION] = "attention", [BH_OP_ROUTE] = "route",
        [BH_OP_EXPERTS] = "experts",     [BH_OP_CONV] = "conv",
        [BH_OP_SCAN] = "scan",           [BH_OP_DELTA] = "delta",
        [BH_OP_JOIN] = "join",           [BH_OP_ELEMENTWISE] = "elementwise",
        [BH_OP_GIVEN] = "given",         [BH_OP_POOL] = "pool",
        [BH_OP_MERGE] = "merge",
    };
    return names[kind];
}

size_t bh_plan_most_rows(const struct bh_plan *plan, const struct bh_plan_buffer *buffer)
{
    if (!buffer->logit_rows)
        return plan->max_rows;
    return (size_t)plan->max_logits + (buffer->hidden_rows ? plan->max_rows : 0);
}

size_t bh_plan_rows(const struct bh_plan_buffer *buffer, const struct bh_batch *batch)
{
    if (!buffer->logit_rows)
        return batch->row_count;
    return (size_t)batch->logit_count + (buffer->hidden_rows ? batch->hidden_count : 0);
}

static void evict_before(tenant_list *tenants, size_t op)
{
    size_t kept = 0;
    for (size_t at = 0; at < tenants->count; at++)
        if (tenants->items[at].last_reader >= op)
            tenants->items[kept++] = tenants->items[at];
    tenants->count = kept;
}

/* Takes the first gap that is large enough. */
static size_t move_in(tenant_list *tenants, size_t size, size_t last_reader)
{
    size_t start = 0;
    size_t at = 0;
    for (; at < tenants->count && tenants->items[at].start - start < size; at++)
        start = tenants->items[at].end;
    BH_LIST_RESERVE(tenants, 1);
    memmove(tenants->items + at + 1, tenants->items + at,
            (tenants->count++ - at) * sizeof(struct tenant));
    tenants->items[at] = (struct tenant){start, start + size, last_reader};
    return start;
}

void bh_plan_place_buffers(struct bh_plan *plan, uint32_t max_rows, uint32_t max_logits)
{
    plan->max_rows = max_rows;
    plan->max_logits = max_logits;
    size_t *last_readers = bh_allocate(plan->buffers.count, sizeof *last_readers);
    for (size_t op = 0; op < plan->ops.count; op++)
        for (int input = 0; input < BH_OP_INPUTS; input++)
            last_readers[plan->ops.items[op].inputs[input].buffer] = op;
    last_readers[plan->logits.buffer] = plan->ops.count;
    last_readers[plan->hidden.buffer] = plan->ops.count;

    tenant_list tenants = {0};
    for (size_t op = 0; op < plan->ops.count; op++) {
        evict_before(&tenants, op);
        uint32_t index = plan->ops.items[op].output.buffer;
        struct bh_plan_buffer *buffer = &plan->buffers.items[index];
        buffer->hidden_rows = buffer->logit_rows && index <= plan->hidden.buffer;
        size_t rows = bh_plan_most_rows(plan, buffer);
        size_t size = bh_round_up(rows * buffer->stride, ALIGNMENT_FLOATS);
        buffer->place = move_in(&tenants, size, last_readers[index]);
        plan->arena_floats = BH_MAX(plan->arena_floats, buffer->place + size);
    }
    free(tenants.items);
    free(last_readers);
}

void bh_plan_release(struct bh_plan *plan)
{
    bh_arena_release(&plan->arena);
    free(plan->ops.items);
    free(plan->buffers.items);
    free(plan->matrices.items);
    free(plan->slots.items);
    *plan = (struct bh_plan){0};
}
