/* Lays a share out in its card's memory. The same walk runs twice: to measure, and to upload. */
#include "engine/gpu/share.h"

#include <string.h>

#include "base/check.h"
#include "base/log.h"

enum {
    TOKEN_ALIGNMENT = 16
};

static bh_address take(struct bh_share *share, struct bh_heap *heap, size_t bytes)
{
    share->largest_piece = BH_MAX(share->largest_piece, bytes);
    return bh_heap_take(heap, bytes);
}

static bh_address put(struct bh_share *share, const void *bytes, size_t size)
{
    bh_address address = take(share, &share->heap, bytes ? size : 0);
    if (address && share->cpu)
        bh_card_write(share->card, address, bytes, size);
    return address;
}

static bh_address put_floats(struct bh_share *share, const float *floats, size_t count)
{
    return put(share, floats, count * sizeof *floats);
}

struct part {
    const struct bh_share *share;
    const struct bh_matrix *matrix;
    const struct bh_gpu_matrix *kept;
    size_t index;
};

static void pack_panel(const void *context, size_t panel, uint8_t *bytes)
{
    const struct part *part = context;
    bh_matrix_pack_panel(part->matrix, &part->kept->packing, part->index, panel, bytes);
}

static void copy_panel(const void *context, size_t panel, uint8_t *bytes)
{
    const struct part *part = context;
    struct bh_backend *cpu = part->share->cpu;
    const uint8_t *packed = cpu->panel(cpu, part->matrix, part->index, panel, bytes);
    if (packed != bytes)
        memcpy(bytes, packed, part->kept->panel_bytes);
}

static struct bh_gpu_matrix put_matrix(struct bh_share *share, const struct bh_matrix *matrix,
                                       bool is_streamed, const struct bh_source *source)
{
    struct bh_gpu_matrix kept = {
        .bias = put_floats(share, matrix->bias, matrix->count * matrix->rows),
        .packing = is_streamed && share->cpu
                       ? *share->cpu->packing(share->cpu, matrix)
                       : bh_matrix_packing(matrix, share->options->backend.quantize),
        .rows = (uint32_t)matrix->rows,
        .count = (uint32_t)matrix->count,
        .exact = matrix->exact,
    };
    kept.panel_bytes = bh_panel_bytes(kept.packing.packed, matrix->columns);
    share->largest_panel = BH_MAX(share->largest_panel, kept.panel_bytes);
    size_t panels = bh_matrix_panels(matrix);
    bh_address *parts = bh_allocate(matrix->count, sizeof *parts);
    for (struct part part = {share, matrix, &kept}; part.index < matrix->count; part.index++) {
        parts[part.index] =
            take(share, is_streamed ? &share->streamed : &share->heap, panels * kept.panel_bytes);
        if (is_streamed || !share->cpu)
            continue;
        bh_card_write_units(share->card, parts[part.index], panels, kept.panel_bytes, pack_panel,
                            &part);
        if (source)
            bh_source_evict(source, bh_matrix_row(matrix, part.index, 0),
                            matrix->rows * bh_type_bytes(matrix->type, matrix->columns));
    }
    kept.panels = parts[0];
    kept.parts = put(share, parts, matrix->count * sizeof *parts);
    free(parts);
    return kept;
}

void bh_share_stream(struct bh_share *share, size_t index)
{
    const struct bh_matrix *matrices[BH_MATMUL_MATRICES];
    size_t count = bh_op_matrices(share->ops[index].op, matrices);
    bh_heap_rewind(&share->streamed);
    for (size_t at = 0; at < count; at++) {
        struct part part = {share, matrices[at], &share->ops[index].matrices[at]};
        size_t panels = bh_matrix_panels(part.matrix);
        for (; part.index < part.matrix->count; part.index++)
            bh_card_write_units(share->card,
                                bh_heap_take(&share->streamed, panels * part.kept->panel_bytes),
                                panels, part.kept->panel_bytes, copy_panel, &part);
    }
}

static void put_matrices(struct bh_share *share, struct bh_gpu_op *op, bool is_streamed,
                         const struct bh_source *source)
{
    const struct bh_matrix *matrices[BH_MATMUL_MATRICES];
    size_t count = bh_op_matrices(op->op, matrices);
    bh_heap_rewind(&share->streamed);
    for (size_t at = 0; at < count; at++) {
        struct bh_gpu_matrix *kept = &share->matrices[matrices[at]->index];
        if (!is_streamed && kept->count == 0)
            *kept = put_matrix(share, matrices[at], false, source);
        op->matrices[at] = is_streamed ? put_matrix(share, matrices[at], true, NULL) : *kept;
    }
}

static bh_address put_axes(struct bh_share *share, const struct bh_angles *angles)
{
    if (!angles->axes)
        return 0;
    uint32_t *axes = bh_allocate(angles->count, sizeof *axes);
    for (size_t at = 0; at < angles->count; at++)
        axes[at] = angles->axes[at];
    bh_address address = put(share, axes, angles->count * sizeof *axes);
    free(axes);
    return address;
}

struct vector {
    const float *floats;
    size_t count;
};

struct vectors {
    struct vector both[2];
};

static struct vectors vectors_of(const struct bh_op *op)
{
    size_t width = op->inputs[0].width;
    switch (op->kind) {
    case BH_OP_NORM:
        return (struct vectors){
            {{op->norm.weight, op->norm.width}, {op->norm.bias, op->norm.width}}};
    case BH_OP_MATMUL:
        return (struct vectors){{{op->matmul.norm.weight, width}, {op->matmul.norm.bias, width}}};
    case BH_OP_ANGLES:
        return (struct vectors){{{op->angles.frequencies, op->angles.count}}};
    case BH_OP_ATTENTION:
        width /= op->attention.slot->key_width;
        return (struct vectors){{{op->attention.sinks, width}, {op->attention.slopes, width}}};
    case BH_OP_ROUTE:
        return (struct vectors){{{op->route.bias, width}, {op->route.expert_scales, width}}};
    case BH_OP_CONV:
        return (struct vectors){{{op->conv.weight, op->conv.taps * width}, {op->conv.bias, width}}};
    case BH_OP_SCAN:
        return (struct vectors){
            {{op->scan.decay, op->inputs[2].width * width}, {op->scan.skip, width}}};
    case BH_OP_DELTA:
        return (struct vectors){{{op->delta.decay, op->inputs[3].width}}};
    default:
        return (struct vectors){0};
    }
}

static struct bh_gpu_tokens lay_out_tokens(enum bh_type type, size_t width, uint32_t *head_bytes)
{
    size_t bits = type == BH_TYPE_F16 ? 16 : bh_form_of(type).code_bits;
    struct bh_gpu_tokens tokens = {type, (uint32_t)width,
                                   (uint32_t)bh_round_up(width * bits / 8, TOKEN_ALIGNMENT),
                                   *head_bytes};
    *head_bytes += BH_PAGE_TOKENS * tokens.token_bytes;
    if (type != BH_TYPE_F16) {
        tokens.scales = *head_bytes;
        *head_bytes += BH_PAGE_TOKENS * (width / BH_CACHE_BLOCK) * sizeof(uint16_t);
    }
    return tokens;
}

static struct bh_gpu_slot lay_out_slot(struct bh_share *share, const struct bh_cache_slot *slot)
{
    const struct bh_backend_options *options = &share->options->backend;
    struct bh_gpu_slot laid = {
        .table = slot->transient ? BH_GPU_TRANSIENT_TABLE : slot->group,
        .window = slot->group == BH_PAGES_WINDOW && !slot->transient ? share->plan->window : 0,
        .heads = (uint32_t)slot->heads,
    };
    laid.values = laid.keys = lay_out_tokens(slot->transient ? BH_TYPE_F16 : options->key_type,
                                             slot->key_width, &laid.head_bytes);
    laid.values.width = (uint32_t)slot->value_width;
    if (!slot->value_in_key)
        laid.values = lay_out_tokens(slot->transient ? BH_TYPE_F16 : options->value_type,
                                     slot->value_width, &laid.head_bytes);
    size_t bytes = slot->heads * laid.head_bytes;
    if (slot->transient) {
        share->transient_bytes = BH_MAX(share->transient_bytes, bytes);
    } else {
        laid.offset = share->needs.page_bytes[slot->group];
        share->needs.page_bytes[slot->group] += bytes;
    }
    return laid;
}

void bh_state_pieces_add(bh_state_pieces *pieces, struct bh_state_range range, size_t own_offset)
{
    struct bh_state_piece piece = {range.first * sizeof(float), own_offset,
                                   range.count * sizeof(float)};
    struct bh_state_piece *last = pieces->count ? &pieces->items[pieces->count - 1] : NULL;
    if (last && last->offset + last->bytes == piece.offset)
        last->bytes += piece.bytes;
    else if (piece.bytes > 0)
        BH_LIST_PUSH(pieces, piece);
}

static struct bh_gpu_value value_of(const struct bh_share *share, struct bh_value value)
{
    if (!value.buffer)
        return (struct bh_gpu_value){0};
    return (struct bh_gpu_value){bh_share_buffer(share, value.buffer) +
                                     value.offset * sizeof(float),
                                 share->plan->buffers.items[value.buffer].stride, value.width};
}

/* Weights that no step is long enough for get no room: a layer of experts can be gigabytes. */
static bool is_streamed(const struct bh_share *share, size_t index)
{
    const struct bh_op *op = &share->plan->ops.items[index];
    size_t rows = bh_plan_most_rows(share->plan, &share->plan->buffers.items[op->output.buffer]);
    return share->device == share->options->streaming_device &&
           share->options->backend.op_devices[index] == 0 &&
           (double)rows >= bh_op_rows_to_use(op, share->options->streaming_rows);
}

/* Chooses the share's ops, and lays out its part of pages and states. */
static bool choose_ops(struct bh_share *share)
{
    bool any = false;
    for (size_t index = 0; index < share->plan->ops.count; index++) {
        if (share->options->backend.op_devices[index] != share->device &&
            !is_streamed(share, index))
            continue;
        any = true;
        const struct bh_op *op = &share->plan->ops.items[index];
        struct bh_gpu_op *own = &share->ops[index];
        own->op = op;
        own->rows = (uint32_t)bh_plan_most_rows(share->plan,
                                                &share->plan->buffers.items[op->output.buffer]);
        const struct bh_cache_slot *slot = bh_op_slot(op);
        if (slot && share->slots[slot->index].heads == 0)
            share->slots[slot->index] = lay_out_slot(share, slot);
        if (slot)
            own->slot = share->slots[slot->index];
        struct bh_state_range state = bh_op_state(op);
        own->state = share->needs.state_bytes;
        bh_state_pieces_add(&share->state_pieces, state, own->state);
        share->needs.state_bytes += state.count * sizeof(float);
    }
    return any;
}

static void lay_out(struct bh_share *share, const struct bh_source *source)
{
    const struct bh_plan *plan = share->plan;
    struct bh_heap *heap = &share->heap;
    share->arena = take(share, heap, plan->arena_floats * sizeof(float));
    memset(share->matrices, 0, plan->matrices.count * sizeof *share->matrices);
    for (size_t index = 0; index < plan->ops.count; index++) {
        struct bh_gpu_op *own = &share->ops[index];
        if (!own->op)
            continue;
        own->output = value_of(share, own->op->output);
        for (int at = 0; at < BH_OP_INPUTS; at++)
            own->inputs[at] = value_of(share, own->op->inputs[at]);
        put_matrices(share, own, is_streamed(share, index), source);
        struct vectors vectors = vectors_of(own->op);
        for (int at = 0; at < 2; at++)
            own->vectors[at] = put_floats(share, vectors.both[at].floats, vectors.both[at].count);
        if (own->op->kind == BH_OP_ANGLES)
            own->vectors[1] = put_axes(share, &own->op->angles);
    }
    if (!share->cpu)
        share->needs.weight_bytes = bh_heap_bytes(heap) - plan->arena_floats * sizeof(float);

    share->tables = take(share, heap, bh_share_bound_tables(share));
    share->given =
        take(share, heap, (size_t)plan->max_rows * share->largest.given_stride * sizeof(float));
    share->candidates = take(
        share, heap, (size_t)plan->max_logits * BH_MOST_BEST * sizeof(struct bh_gpu_candidate));
    for (size_t at = 0; at < bh_share_transient_pages(plan); at++)
        share->transient_pages[at] = take(share, heap, share->transient_bytes);

    struct bh_gpu *gpu = share->card->gpu;
    size_t bytes = BH_GPU_ALIGNMENT;
    for (size_t index = 0; index < plan->ops.count; index++) {
        const struct bh_gpu_op *own = &share->ops[index];
        size_t wanted = own->op ? gpu->scratch_bytes(gpu, own, &share->largest) : 0;
        bytes = BH_MAX(bytes, wanted);
    }
    bh_address scratch = take(share, heap, bytes);
    for (size_t index = 0; index < plan->ops.count; index++)
        share->ops[index].scratch = scratch;
}

bool bh_share_measure(struct bh_share *share, const struct bh_plan *plan,
                      const struct bh_runner_options *options, uint8_t device,
                      struct bh_error *error)
{
    struct bh_card *card = options->cards[device - 1];
    *share = (struct bh_share){
        .plan = plan,
        .options = options,
        .card = card,
        .device = device,
        .ops = bh_allocate(plan->ops.count, sizeof *share->ops),
        .matrices = bh_allocate(plan->matrices.count, sizeof *share->matrices),
        .slots = bh_allocate(plan->slots.count, sizeof *share->slots),
        .transient_pages = bh_allocate(bh_share_transient_pages(plan), sizeof(bh_address)),
        .heap.gpu = card->gpu,
        .streamed.gpu = card->gpu,
    };
    for (size_t at = 0; at < plan->slots.count; at++)
        if (!plan->slots.items[at]->transient &&
            !bh_slot_check_types(plan->slots.items[at], options->backend.key_type,
                                 options->backend.value_type, error))
            return false;
    if (!choose_ops(share))
        return true;
    lay_out(share, NULL);
    share->needs.scratch_bytes =
        bh_heap_bytes(&share->heap) + bh_heap_bytes(&share->streamed) - share->needs.weight_bytes;
    if (share->largest_piece <= card->gpu->largest_allocation)
        return true;
    return bh_fail(error, BH_ERROR_MEMORY,
                   "%s allocates at most %s at once, but a matrix or a step needs %s; lower -ub or "
                   "--image-max-tokens, or keep that matrix on the CPU with -ot and "
                   "--no-op-offload",
                   card->name, bh_size_text(card->gpu->largest_allocation).text,
                   bh_size_text(share->largest_piece).text);
}

/* Gives the address of each of `count` items, or NULL if they do not fit. */
static bh_address *allocate_pool(struct bh_gpu *gpu, size_t count, size_t item_bytes)
{
    struct bh_heap heap = {gpu};
    for (size_t at = 0; at < count; at++)
        bh_heap_take(&heap, item_bytes);
    bh_address *items = bh_heap_allocate(&heap) ? bh_allocate(count, sizeof *items) : NULL;
    for (size_t at = 0; items && at < count; at++)
        items[at] = bh_heap_take(&heap, item_bytes);
    bh_heap_release(&heap);
    return items;
}

static bool allocate(struct bh_share *share, const struct bh_gpu_pools *pools,
                     struct bh_error *error)
{
    struct bh_gpu *gpu = share->card->gpu;
    const struct bh_gpu_needs *needs = &share->needs;
    bool fits = bh_heap_allocate(&share->heap) && bh_heap_allocate(&share->streamed) &&
                (share->states = allocate_pool(gpu, pools->states, needs->state_bytes));
    for (int group = 0; group < BH_PAGE_GROUPS && fits; group++)
        fits = (share->pages[group] =
                    allocate_pool(gpu, pools->pages[group], needs->page_bytes[group]));
    return fits || bh_fail(error, BH_ERROR_MEMORY,
                           "%s has not the %s that were planned for it (%s of them weights), "
                           "perhaps because another program has taken some; stop that, or lower "
                           "-ngl or -c",
                           share->card->name, bh_size_text(bh_gpu_needs_total(needs, pools)).text,
                           bh_size_text(needs->weight_bytes).text);
}

bool bh_share_load(struct bh_share *share, struct bh_backend *cpu, const struct bh_gpu_pools *pools,
                   const struct bh_source *source, struct bh_error *error)
{
    if (!share->arena)
        return true;
    const struct bh_backend_options *options = &share->options->backend;
    struct bh_progress progress = {options->report_progress, options->progress_context};
    size_t given_row = share->largest.given_stride * sizeof(float);
    if (!bh_card_begin(share->card, BH_MAX(share->largest_panel, given_row), cpu, progress,
                       error) ||
        !allocate(share, pools, error))
        return false;
    share->cpu = cpu;
    share->host_tables = bh_allocate_aligned(bh_share_bound_tables(share));
    lay_out(share, source);
    struct bh_gpu *gpu = bh_card_queue(share->card);
    for (size_t index = 0; index < share->plan->ops.count && gpu->prepare; index++) {
        if (share->ops[index].op && !gpu->prepare(gpu, &share->ops[index], &share->largest, error))
            return bh_error_prefix(error, "%s", share->card->name);
        if (progress.report)
            progress.report(progress.context);
    }
    return bh_card_finish(share->card, error);
}

void bh_share_release(struct bh_share *share)
{
    if (!share->card)
        return;
    bh_share_drop_recordings(share);
    bh_heap_release(&share->heap);
    bh_heap_release(&share->streamed);
    free(share->ops);
    free(share->matrices);
    free(share->slots);
    free(share->state_pieces.items);
    free(share->transient_pages);
    for (int group = 0; group < BH_PAGE_GROUPS; group++)
        free(share->pages[group]);
    free(share->states);
    free(share->host_tables);
}
