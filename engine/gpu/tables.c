/* Turns a batch into the tables of gpu_step.h. They go up in one piece, in which each table's place
 * follows from the step's counts: only the pages, which come last, vary in number beyond those. */
#include <string.h>

#include "base/check.h"
#include "engine/gpu/share.h"

enum {
    TABLE_ALIGNMENT = 16,
    SHORTEST_HINT = 256,
};

size_t bh_share_transient_pages(const struct bh_plan *plan)
{
    return plan->max_rows / BH_PAGE_TOKENS + BH_MIN(plan->max_rows, BH_MOST_WHOLE_SEQUENCES);
}

static uint32_t most_tokens(const struct bh_share *share)
{
    return BH_MAX(share->options->context, share->plan->max_rows);
}

static uint32_t hint_for(size_t longest)
{
    uint32_t hint = SHORTEST_HINT;
    while (hint < longest && hint <= UINT32_MAX / 2)
        hint *= 2;
    return hint;
}

static bh_address after(bh_address table, size_t count, size_t size)
{
    return table + bh_round_up(count * size, TABLE_ALIGNMENT);
}

static void place_tables(const struct bh_share *share, struct bh_gpu_step *step)
{
    step->rows = share->tables;
    step->sequences = after(step->rows, step->row_count, sizeof(struct bh_gpu_row));
    step->selected = after(step->sequences, step->sequence_count, sizeof(struct bh_gpu_sequence));
    step->tiles = after(step->selected, step->selected_count, sizeof(uint32_t));
    step->pages = after(step->tiles, step->tile_count, sizeof(struct bh_gpu_tile));
    step->given = share->given;
}

static uint32_t given_stride(const struct bh_share *share)
{
    size_t width = 0;
    for (size_t index = 0; index < share->plan->ops.count; index++) {
        const struct bh_op *op = share->ops[index].op;
        if (op && op->kind == BH_OP_GIVEN)
            width = BH_MAX(width, op->given.first + op->given.width);
        if (op && op->kind == BH_OP_EMBED && op->embed.lookup == BH_BY_TOKEN)
            width = BH_MAX(width, op->embed.table->columns);
    }
    return (uint32_t)width;
}

size_t bh_share_bound_tables(struct bh_share *share)
{
    const struct bh_plan *plan = share->plan;
    uint32_t sequences = BH_MIN(share->options->max_sequences, plan->max_rows);
    uint32_t tile_rows = share->card->gpu->tile_rows;
    struct bh_gpu_step *step = &share->largest;
    *step = (struct bh_gpu_step){
        .row_count = plan->max_rows,
        .sequence_count = sequences,
        .selected_count = plan->max_logits + (plan->hidden.buffer ? plan->max_rows : 0),
        .tile_count = sequences + (plan->max_rows - sequences) / tile_rows,
        .largest_tile = BH_MIN(tile_rows, plan->max_rows),
        .longest = hint_for(most_tokens(share)),
        .given_stride = given_stride(share),
    };
    place_tables(share, step);
    size_t pages = share->transient_bytes ? bh_share_transient_pages(plan) : 0;
    for (int group = 0; group < BH_PAGE_GROUPS; group++)
        if (share->needs.page_bytes[group])
            pages += sequences * bh_divide_up(most_tokens(share), BH_PAGE_TOKENS);
    return after(step->pages, pages, sizeof(bh_address)) - step->rows;
}

static struct bh_gpu_step count_step(const struct bh_share *share, const struct bh_batch *batch)
{
    struct bh_gpu_step step = {
        .row_count = batch->row_count,
        .sequence_count = batch->sequence_count,
        .selected_count = batch->logit_count + batch->hidden_count,
        .given_stride = share->largest.given_stride,
    };
    uint32_t tile_rows = share->card->gpu->tile_rows;
    uint32_t longest = 0;
    for (uint32_t at = 0; at < batch->sequence_count; at++) {
        const struct bh_sequence *sequence = &batch->sequences[at];
        step.tile_count += (uint32_t)bh_divide_up(sequence->row_count, tile_rows);
        step.largest_tile = BH_MAX(step.largest_tile, BH_MIN(sequence->row_count, tile_rows));
        longest = BH_MAX(longest, sequence->start + sequence->row_count);
    }
    BH_ASSERT(step.sequence_count <= share->largest.sequence_count &&
              longest <= most_tokens(share));
    step.longest = hint_for(longest);
    place_tables(share, &step);
    return step;
}

/* The tables in the host's memory, and how far they are filled. */
struct writer {
    struct bh_gpu_row *rows;
    uint32_t *selected;
    struct bh_gpu_tile *tiles;
    bh_address *pages;
    uint32_t page_count;
    uint32_t transient_count;
};

static void write_rows(struct writer *writer, const struct bh_batch *batch, uint32_t number,
                       uint32_t tile_rows)
{
    const struct bh_sequence *sequence = &batch->sequences[number];
    uint32_t end = sequence->first_row + sequence->row_count;
    for (uint32_t row = sequence->first_row; row < end; row++) {
        uint32_t index = sequence->start + row - sequence->first_row;
        struct bh_gpu_row *written = &writer->rows[row];
        *written = (struct bh_gpu_row){
            .token = batch->tokens[row],
            .sequence = number,
            .index = index,
            .is_second_part = sequence->second_part > 0 && index >= sequence->second_part,
            .span = batch->spans ? batch->spans[row] : (struct bh_span){0},
        };
        for (size_t axis = 0; axis < BH_POSITION_AXES; axis++)
            written->positions[axis] = batch->positions
                                           ? batch->positions[(size_t)row * BH_POSITION_AXES + axis]
                                           : (int32_t)index;
    }
    for (uint32_t row = sequence->first_row; row < end; row += tile_rows)
        *writer->tiles++ = (struct bh_gpu_tile){row, BH_MIN(tile_rows, end - row)};
    for (uint32_t at = 0; at < sequence->logit_count; at++)
        writer->selected[sequence->first_logit + at] = end - sequence->logit_count + at;
    for (uint32_t at = 0; at < sequence->hidden_count; at++)
        writer->selected[batch->logit_count + sequence->first_hidden + at] =
            end - sequence->hidden_count + at;
}

static struct bh_gpu_sequence write_pages(struct writer *writer, const struct bh_share *share,
                                          const struct bh_sequence *sequence,
                                          const uint32_t *places)
{
    struct bh_gpu_sequence written = {
        share->needs.state_bytes ? share->states[sequence->state_slot] : 0,
        sequence->first_row,
        sequence->row_count,
        sequence->start,
        sequence->first_logit,
        sequence->logit_count,
    };
    size_t count = bh_divide_up(sequence->start + sequence->row_count, BH_PAGE_TOKENS);
    for (int group = 0; group < BH_PAGE_GROUPS; group++) {
        written.page_table[group] = writer->page_count;
        for (size_t page = 0; page < count && share->needs.page_bytes[group]; page++) {
            uint32_t place = places[sequence->page_table[group] + page];
            writer->pages[writer->page_count++] =
                place == (uint32_t)BH_NO_PLACE ? 0 : share->pages[group][place];
        }
    }
    written.page_table[BH_GPU_TRANSIENT_TABLE] = writer->page_count;
    for (size_t page = 0; page < count && share->transient_bytes; page++)
        writer->pages[writer->page_count++] = share->transient_pages[writer->transient_count++];
    return written;
}

struct given_run {
    const struct bh_batch *batch;
    size_t first_row;
    size_t stride;
};

static void copy_given_row(const void *context, size_t unit, uint8_t *bytes)
{
    const struct given_run *run = context;
    const struct bh_batch *batch = run->batch;
    size_t number = (size_t)(-1 - batch->tokens[run->first_row + unit]);
    size_t width = BH_MIN(run->stride, batch->given_width);
    memcpy(bytes, batch->given + number * batch->given_width, width * sizeof(float));
    memset(bytes + width * sizeof(float), 0, (run->stride - width) * sizeof(float));
}

static void send_given(struct bh_share *share, const struct bh_batch *batch)
{
    struct given_run run = {batch, 0, share->largest.given_stride};
    size_t row_bytes = run.stride * sizeof(float);
    for (size_t end = 0; row_bytes > 0 && end < batch->row_count; run.first_row = ++end) {
        while (end < batch->row_count && batch->tokens[end] < 0)
            end++;
        bh_card_write_units(share->card, share->given + run.first_row * row_bytes,
                            end - run.first_row, row_bytes, copy_given_row, &run);
    }
}

static void *on_host(const struct bh_share *share, bh_address table)
{
    return share->host_tables + (table - share->tables);
}

void bh_share_send_tables(struct bh_share *share, const struct bh_batch *batch,
                          const uint32_t *places)
{
    struct bh_gpu_step step = count_step(share, batch);
    struct writer writer = {on_host(share, step.rows), on_host(share, step.selected),
                            on_host(share, step.tiles), on_host(share, step.pages)};
    struct bh_gpu_sequence *sequences = on_host(share, step.sequences);
    for (uint32_t at = 0; at < batch->sequence_count; at++) {
        write_rows(&writer, batch, at, share->card->gpu->tile_rows);
        sequences[at] = write_pages(&writer, share, &batch->sequences[at], places);
    }
    bh_card_write(share->card, share->tables, share->host_tables,
                  step.pages - step.rows + writer.page_count * sizeof(bh_address));
    send_given(share, batch);
    share->shape.step = step;
    share->shape.logit_count = batch->logit_count;
    share->has_tables = true;
}
