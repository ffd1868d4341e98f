/* Attention over pages, flash-style.
 *
 * The tokens are cut into segments at fixed positions. A segment gives a query its largest score,
 * its sum of weights and its weighted sum of values, and these are merged in order. Tokens that a
 * query may not see add exact zeros. So the result has the same bits whether one task walks all of
 * a query's segments, as in a prompt, or several threads share them, as in a reply.
 *
 * A task takes the queries of all heads that share a key head, so each page is read once. */
#include <math.h>
#include <string.h>

#include "base/check.h"
#include "engine/cpu/ops.h"

enum {
    SEGMENT_PAGES = 8,
    SEGMENT_TOKENS = SEGMENT_PAGES * BH_PAGE_TOKENS,
    SCORES_STRIDE = SEGMENT_TOKENS + BH_PANEL_ROWS, /* so that rows fall into other cache sets */
    MOST_QUERIES = 48,
    PARTIAL_FLOATS = 1 << 21, /* for shared segments; beyond it a task walks them all */
    MOST_SHARED_TASKS = 8192,
};

/* Queries are numbered row by row, and within a row by head, among those of one key head. */
struct task {
    const struct bh_sequence *sequence;
    uint32_t head;
    uint32_t first_query;
    uint32_t query_count;
    uint32_t first_segment;
    uint32_t segment_count;
    float *partials; /* [segment][query] parts, for a later merge; NULL to merge at once */
};

/* A part is a weighted sum of values, padded for the tiles, and then these. */
enum {
    LARGEST,
    WEIGHTS,
    PART_TAIL = BH_PANEL_ROWS
};

struct work {
    const struct bh_cpu *cpu;
    const struct bh_op *op;
    const struct bh_slot_layout *layout;
    size_t group; /* query heads for each key head */
    size_t tail;  /* where a part's LARGEST and WEIGHTS start */
    size_t part_floats;

    struct task *tasks;
    size_t task_count;
    struct task *merges; /* the queries whose segments are shared out */
    size_t merge_count;
    float *partials;
    size_t partials_used;
    size_t shared_tasks;
};

struct scratch {
    float *queries; /* [query][key width], scaled */
    float *scores;  /* [query][SCORES_STRIDE] */
    float *parts;   /* [query], of one segment */
    float *totals;  /* [query] parts, merged so far */
    uint16_t *decoded;
};

/* Tokens, counted from the sequence's start or from a segment's. */
struct span {
    size_t start;
    size_t end;
};

static struct work carve_work(const struct bh_cpu *cpu, const struct bh_op *op,
                              struct bh_carver *carver)
{
    const struct bh_cache_slot *slot = op->attention.slot;
    struct work work = {cpu, op, &cpu->slots[slot->index]};
    work.group = op->inputs[0].width / slot->key_width / slot->heads;
    work.tail = bh_round_up(slot->value_width, 2 * BH_PANEL_ROWS);
    work.part_floats = work.tail + PART_TAIL;
    size_t most = cpu->plan->max_rows * slot->heads * bh_divide_up(work.group, MOST_QUERIES);
    work.merges = bh_carve(carver, most, sizeof *work.merges);
    work.tasks = bh_carve(carver, most + MOST_SHARED_TASKS, sizeof *work.tasks);
    work.partials = bh_carve(carver, PARTIAL_FLOATS, sizeof(float));
    return work;
}

static struct scratch carve_scratch(const struct work *work, struct bh_carver *carver)
{
    struct scratch scratch;
    scratch.queries = bh_carve(carver, MOST_QUERIES * work->layout->slot->key_width, sizeof(float));
    scratch.scores = bh_carve(carver, MOST_QUERIES * SCORES_STRIDE, sizeof(float));
    scratch.parts = bh_carve(carver, MOST_QUERIES * work->part_floats, sizeof(float));
    scratch.totals = bh_carve(carver, MOST_QUERIES * work->part_floats, sizeof(float));
    scratch.decoded =
        bh_carve(carver, SEGMENT_PAGES * bh_page_scratch_halves(work->layout), sizeof(uint16_t));
    return scratch;
}

static void reserve(const struct bh_cpu *cpu, const struct bh_op *op, struct bh_carver *shared,
                    struct bh_carver *each_thread)
{
    struct work work = carve_work(cpu, op, shared);
    carve_scratch(&work, each_thread);
}

static size_t token_of(const struct work *work, const struct task *task, size_t query)
{
    return task->sequence->start + (task->first_query + query) / work->group;
}

static struct span seen_by(const struct work *work, const struct task *task, size_t query)
{
    const struct bh_sequence *sequence = task->sequence;
    if (work->op->attention.local) {
        struct bh_span span =
            work->cpu->batch->spans[sequence->first_row + token_of(work, task, query)];
        return (struct span){span.start, span.end};
    }
    if (work->layout->slot->transient)
        return (struct span){0, sequence->row_count};
    size_t end = token_of(work, task, query) + 1;
    size_t window = work->layout->slot->group == BH_PAGES_WINDOW ? work->cpu->plan->window : end;
    return (struct span){end - BH_MIN(window, end), end};
}

static struct span seen_by_any(const struct work *work, const struct task *task)
{
    return (struct span){seen_by(work, task, 0).start,
                         seen_by(work, task, task->query_count - 1).end};
}

static struct span within_segment(struct span span, size_t segment)
{
    size_t first = segment * SEGMENT_TOKENS;
    size_t start = BH_MIN(BH_MAX(span.start, first), first + SEGMENT_TOKENS);
    size_t end = BH_MIN(BH_MAX(span.end, first), first + SEGMENT_TOKENS);
    return (struct span){start - first, end - first};
}

/* A query's row of the batch, and its head among all. */
static size_t row_of(const struct work *work, const struct task *task, size_t query, size_t *head)
{
    query += task->first_query;
    *head = task->head * work->group + query % work->group;
    return task->sequence->first_row + query / work->group;
}

/* One segment of one task. */
struct segment {
    const struct work *work;
    const struct task *task;
    const struct scratch *scratch;
    size_t number;
    size_t start; /* the first token of the first page that any query sees */
    size_t end;
    size_t page_count;
    const uint8_t *heads[SEGMENT_PAGES]; /* where the head lies in each of those pages */
};

static struct segment find_segment(const struct work *work, const struct task *task,
                                   const struct scratch *scratch, size_t number)
{
    struct span span = within_segment(seen_by_any(work, task), number);
    size_t first_page = span.start / BH_PAGE_TOKENS;
    struct segment segment = {work, task, scratch, number, first_page * BH_PAGE_TOKENS, span.end};
    segment.page_count = bh_divide_up(span.end, BH_PAGE_TOKENS) - first_page;
    for (size_t at = 0; at < segment.page_count; at++)
        segment.heads[at] =
            bh_cpu_head_in_page(work->cpu, work->layout, task->sequence,
                                number * SEGMENT_PAGES + first_page + at, task->head);
    return segment;
}

/* Has the product fetch the bytes from `start` to `end` of each of a segment's heads. */
static void prefetch_during(struct bh_page_product *product, const struct segment *segment,
                            size_t start, size_t end)
{
    for (size_t stream = 0; stream < BH_PAGE_STREAMS; stream++) {
        size_t place = stream * segment->page_count;
        product->upcoming[stream] = segment->heads[place / BH_PAGE_STREAMS] + start +
                                    place % BH_PAGE_STREAMS * (end - start) / BH_PAGE_STREAMS;
    }
    product->prefetch_step = (end - start) / product->width;
}

static void score(const struct segment *segment)
{
    const struct bh_kernels *kernels = &segment->work->cpu->kernels;
    const struct bh_slot_layout *layout = segment->work->layout;
    const struct scratch *scratch = segment->scratch;
    const uint16_t *keys[SEGMENT_PAGES];
    for (size_t at = 0; at < segment->page_count; at++)
        keys[at] = bh_page_keys(kernels, layout, segment->heads[at],
                                scratch->decoded + at * bh_page_scratch_halves(layout));
    size_t width = layout->slot->key_width;
    struct bh_page_product product = {
        .pages = keys,
        .tokens = segment->end - segment->start,
        .width = width,
        .query_count = segment->task->query_count,
        .inputs = scratch->queries,
        .input_stride = width,
        .outputs = scratch->scores + segment->start,
        .output_stride = SCORES_STRIDE,
    };
    prefetch_during(&product, segment, layout->values, layout->head_bytes);
    kernels->multiply_keys(&product);
}

static void penalize_distance(const struct segment *segment, size_t query, struct span seen,
                              float *scores)
{
    size_t head = 0;
    row_of(segment->work, segment->task, query, &head);
    float slope = segment->work->op->attention.slopes[head];
    int own =
        (int)token_of(segment->work, segment->task, query) - (int)segment->number * SEGMENT_TOKENS;
    for (int at = (int)seen.start; at < (int)seen.end; at++)
        scores[at] -= slope * fabsf((float)(at - own));
}

/* Turns one query's scores into weights, with zeros for the tokens that it does not see. */
static void weigh(const struct segment *segment, size_t query, float *part)
{
    const struct work *work = segment->work;
    const struct bh_kernels *kernels = &work->cpu->kernels;
    float *scores = segment->scratch->scores + query * SCORES_STRIDE;
    struct span seen = within_segment(seen_by(work, segment->task, query), segment->number);
    float *tail = part + work->tail;
    if (seen.start == seen.end) {
        tail[WEIGHTS] = 0;
        memset(scores, 0, segment->end * sizeof *scores);
        return;
    }
    float cap = work->op->attention.soft_cap;
    if (cap != 0) {
        float *first = scores + seen.start;
        kernels->activate(BH_TANH, first, NULL, first, seen.end - seen.start);
        kernels->scale(first, cap, NULL, first, seen.end - seen.start);
    }
    if (work->op->attention.slopes)
        penalize_distance(segment, query, seen, scores);
    size_t aligned = seen.start / 8 * 8;
    memset(scores, 0, aligned * sizeof *scores);
    for (size_t at = aligned; at < seen.start; at++)
        scores[at] = -INFINITY;
    tail[WEIGHTS] = kernels->exponentiate(scores + aligned, seen.end - aligned, &tail[LARGEST]);
    memset(scores + seen.end, 0, (segment->end - seen.end) * sizeof *scores);
}

static void sum_values(const struct segment *segment, const struct segment *next, float *parts)
{
    const struct bh_kernels *kernels = &segment->work->cpu->kernels;
    const struct bh_slot_layout *layout = segment->work->layout;
    const struct scratch *scratch = segment->scratch;
    const uint16_t *values[SEGMENT_PAGES];
    for (size_t at = 0; at < segment->page_count; at++)
        values[at] = bh_page_values(kernels, layout, segment->heads[at],
                                    scratch->decoded + at * bh_page_scratch_halves(layout));
    struct bh_page_product product = {
        .pages = values,
        .tokens = segment->end - segment->start,
        .width = layout->slot->value_width,
        .query_count = segment->task->query_count,
        .inputs = scratch->scores + segment->start,
        .input_stride = SCORES_STRIDE,
        .outputs = parts,
        .output_stride = segment->work->part_floats,
    };
    prefetch_during(&product, next, 0, layout->values);
    kernels->multiply_values(&product);
}

static void run_segment(const struct work *work, const struct task *task,
                        const struct scratch *scratch, size_t number, float *parts)
{
    struct segment segment = find_segment(work, task, scratch, number);
    score(&segment);
    for (size_t query = 0; query < task->query_count; query++)
        weigh(&segment, query, parts + query * work->part_floats);

    /* This thread will probably take the next task too. */
    if (!task->partials && number + 1 < task->first_segment + task->segment_count)
        number++;
    else if (task + 1 < work->tasks + work->task_count)
        number = (++task)->first_segment;
    struct segment next = find_segment(work, task, scratch, number);
    sum_values(&segment, &next, parts);
}

static void start_totals(const struct work *work, const struct task *task, float *totals)
{
    const float *sinks = work->op->attention.sinks;
    memset(totals, 0, task->query_count * work->part_floats * sizeof *totals);
    for (size_t query = 0; query < task->query_count; query++) {
        size_t head = 0;
        row_of(work, task, query, &head);
        float *tail = totals + query * work->part_floats + work->tail;
        tail[LARGEST] = sinks ? sinks[head] : -INFINITY;
        tail[WEIGHTS] = sinks ? 1 : 0;
    }
}

static void merge(const struct work *work, const struct task *task, const float *part, float *total)
{
    for (size_t query = 0; query < task->query_count; query++) {
        const float *added = part + work->tail;
        float *tail = total + work->tail;
        if (added[WEIGHTS] != 0) { /* at least 1, if the query sees any of the segment */
            float largest = BH_MAX(tail[LARGEST], added[LARGEST]);
            float kept = expf(tail[LARGEST] - largest);
            float gained = expf(added[LARGEST] - largest);
            work->cpu->kernels.mix(total, kept, part, gained, total,
                                   work->layout->slot->value_width);
            tail[WEIGHTS] = tail[WEIGHTS] * kept + added[WEIGHTS] * gained;
            tail[LARGEST] = largest;
        }
        part += work->part_floats;
        total += work->part_floats;
    }
}

static void write_output(const struct work *work, const struct task *task, const float *total)
{
    size_t width = work->layout->slot->value_width;
    for (size_t query = 0; query < task->query_count; query++, total += work->part_floats) {
        size_t head = 0;
        float *row = bh_cpu_row(work->cpu, work->op->output, row_of(work, task, query, &head));
        work->cpu->kernels.scale(total, 1 / total[work->tail + WEIGHTS], NULL, row + head * width,
                                 width);
    }
}

static void run_task(void *context, size_t index, int thread)
{
    const struct work *work = context;
    const struct task *task = &work->tasks[index];
    const struct bh_attention *attention = &work->op->attention;
    struct bh_carver carver = bh_cpu_thread_carver(work->cpu, thread);
    struct scratch scratch = carve_scratch(work, &carver);

    size_t width = attention->slot->key_width;
    float scale =
        attention->soft_cap != 0 ? attention->scale / attention->soft_cap : attention->scale;
    for (size_t query = 0; query < task->query_count; query++) {
        size_t head = 0;
        const float *row =
            bh_cpu_row(work->cpu, work->op->inputs[0], row_of(work, task, query, &head));
        float sharpness = 1;
        if (attention->sharpening != 0) {
            size_t periods = token_of(work, task, query) / attention->sharpening_period;
            sharpness += attention->sharpening * log1pf((float)periods);
        }
        work->cpu->kernels.scale(row + head * width, scale * sharpness, NULL,
                                 scratch.queries + query * width, width);
    }

    if (task->partials) {
        run_segment(work, task, &scratch, task->first_segment, task->partials);
        return;
    }
    start_totals(work, task, scratch.totals);
    for (size_t at = 0; at < task->segment_count; at++) {
        run_segment(work, task, &scratch, task->first_segment + at, scratch.parts);
        merge(work, task, scratch.parts, scratch.totals);
    }
    write_output(work, task, scratch.totals);
}

static void run_merge(void *context, size_t index, int thread)
{
    const struct work *work = context;
    const struct task *task = &work->merges[index];
    struct bh_carver carver = bh_cpu_thread_carver(work->cpu, thread);
    float *totals = carve_scratch(work, &carver).totals;
    start_totals(work, task, totals);
    for (size_t at = 0; at < task->segment_count; at++)
        merge(work, task, task->partials + at * task->query_count * work->part_floats, totals);
    write_output(work, task, totals);
}

/* `alone`: the sequence has too few queries to keep the threads busy. */
static void add_task(struct work *work, struct task task, bool alone)
{
    struct span seen = seen_by_any(work, &task);
    task.first_segment = (uint32_t)(seen.start / SEGMENT_TOKENS);
    task.segment_count = (uint32_t)bh_divide_up(seen.end, SEGMENT_TOKENS) - task.first_segment;
    size_t floats = task.query_count * work->part_floats;
    if (!alone || task.segment_count == 1 || work->cpu->options.threads == 1 ||
        task.segment_count > MOST_SHARED_TASKS - work->shared_tasks ||
        task.segment_count * floats > PARTIAL_FLOATS - work->partials_used) {
        work->tasks[work->task_count++] = task;
        return;
    }
    task.partials = work->partials + work->partials_used;
    work->partials_used += task.segment_count * floats;
    work->shared_tasks += task.segment_count;
    work->merges[work->merge_count++] = task;
    for (size_t left = task.segment_count; left > 0; left--) {
        work->tasks[work->task_count++] = task;
        task.first_segment++;
        task.partials += floats;
    }
}

static void run(const struct bh_cpu *cpu, const struct bh_op *op)
{
    struct work work = carve_work(cpu, op, &(struct bh_carver){cpu->shared_scratch});
    size_t heads = op->attention.slot->heads;
    for (size_t index = 0; index < cpu->batch->sequence_count; index++) {
        const struct bh_sequence *sequence = &cpu->batch->sequences[index];
        size_t first_row = BH_MAX(sequence->first_row, cpu->first_row);
        size_t end_row = BH_MIN(sequence->first_row + sequence->row_count, cpu->end_row);
        if (first_row >= end_row)
            continue;
        size_t start = (first_row - sequence->first_row) * work.group;
        size_t end = (end_row - sequence->first_row) * work.group;
        bool alone =
            heads * bh_divide_up(end - start, MOST_QUERIES) < 4 * (size_t)cpu->options.threads;
        for (size_t head = 0; head < heads; head++) {
            for (size_t first = start; first < end; first += MOST_QUERIES) {
                size_t count = BH_MIN(MOST_QUERIES, end - first);
                add_task(&work,
                         (struct task){sequence, (uint32_t)head, (uint32_t)first, (uint32_t)count},
                         alone);
            }
        }
    }
    bh_pool_run(cpu->pool, work.task_count, run_task, &work);
    bh_pool_run(cpu->pool, work.merge_count, run_merge, &work);
}

static size_t row_work(const struct bh_cpu *cpu, const struct bh_op *op)
{
    return cpu->longest * (op->inputs[0].width + op->output.width);
}

const struct bh_cpu_op bh_cpu_attention = {.run = run, .reserve = reserve, .row_work = row_work};
