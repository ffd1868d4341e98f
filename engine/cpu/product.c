/* Cuts products into tasks of some panels by some tokens, and finishes each task's sums. */
#include "engine/cpu/product.h"

#include <string.h>

#include "base/check.h"
#include "engine/cpu/tiling.h"

enum {
    STREAMS = BH_MOST_TILE_PANELS,
    /* A chunk of this many prepared rows stays in the second-level cache while panels pass by. */
    MOST_TASK_TOKENS = 128,
    MOST_TASK_PANELS = 64,
    MOST_TASK_SUMS = 8 * MOST_TASK_TOKENS, /* panels times tokens */
    TASKS_PER_THREAD = 8,
    /* Longer tasks would leave the other threads idle for longer at the end. */
    MOST_TASK_BYTES = 128 << 10,
    /* Keeps the rows of sums from all falling into the same cache sets. */
    SUMS_PADDING = BH_PANEL_ROWS,
};

struct scratch {
    float *sums[2];
    uint8_t *unpacked;
    uint8_t *panels; /* for a matrix that is not packed */
};

static struct scratch carve_scratch(struct bh_carver *carver)
{
    struct scratch scratch;
    for (int factor = 0; factor < 2; factor++)
        scratch.sums[factor] =
            bh_carve(carver, MOST_TASK_SUMS * BH_PANEL_ROWS + MOST_TASK_TOKENS * SUMS_PADDING,
                     sizeof(float));
    scratch.unpacked = bh_carve(carver, 1, BH_UNPACKED_BYTES);
    scratch.panels = bh_carve(carver, 0, 0);
    return scratch;
}

void bh_product_reserve(const struct bh_cpu *cpu, const struct bh_matrix *matrix,
                        struct bh_carver *each_thread)
{
    const struct bh_cpu_matrix *kept = &cpu->matrices[matrix->index];
    struct bh_carver needed = {0};
    carve_scratch(&needed);
    bh_carve(&needed, kept->is_packed ? 0 : STREAMS, kept->panel_bytes);
    bh_carve(&needed, matrix->columns, sizeof(float)); /* a normalized row, at another time */
    each_thread->used = BH_MAX(each_thread->used, needed.used);
}

static const struct bh_multiplier *multiplier_of(const struct bh_cpu *cpu,
                                                 const struct bh_matrix *matrix)
{
    return &cpu->kernels.multipliers[cpu->matrices[matrix->index].packing.packed];
}

struct bh_prepared bh_prepared_carve(const struct bh_cpu *cpu, const struct bh_matrix *matrix,
                                     size_t count, struct bh_carver *carver)
{
    const struct bh_multiplier *multiplier = multiplier_of(cpu, matrix);
    size_t bytes = matrix->columns / multiplier->block_size * multiplier->input_block_bytes;
    size_t stride = (bh_divide_up(bytes, BH_LINE_BYTES) | 1) * BH_LINE_BYTES; /* see SUMS_PADDING */
    return (struct bh_prepared){multiplier, matrix->columns, bh_carve(carver, count, stride),
                                stride};
}

bool bh_prepared_serves(const struct bh_cpu *cpu, const struct bh_prepared *prepared,
                        const struct bh_matrix *matrix)
{
    return prepared->multiplier->prepare == multiplier_of(cpu, matrix)->prepare;
}

static void prepare_row(const struct bh_cpu *cpu, const void *context, size_t index, int thread)
{
    const struct bh_preparation *work = context;
    const float *row =
        work->rows + index % work->count * work->stride + index / work->count * work->head_stride;
    if (work->norm && work->norm->kind != BH_NORM_NONE) {
        float *normalized = (float *)bh_cpu_thread_carver(cpu, thread).memory;
        bh_cpu_normalize(cpu, work->norm, row, normalized, work->norm->width);
        row = normalized;
    }
    for (size_t at = 0; at < work->target_count; at++) {
        const struct bh_prepared *target = &work->targets[at];
        target->multiplier->prepare(row, target->columns, target->rows + index * target->stride);
    }
}

void bh_cpu_prepare(const struct bh_cpu *cpu, const struct bh_preparation *preparation)
{
    bh_cpu_for_rows(cpu, preparation->count * BH_MAX(preparation->heads, 1),
                    preparation->targets[0].columns, prepare_row, preparation);
}

struct work {
    const struct bh_cpu *cpu;
    const struct bh_product *products;
    size_t count;
};

struct task {
    const struct bh_product *product;
    size_t first_token;
    size_t token_count;
    size_t panel_count;
    size_t panels[MOST_TASK_PANELS + 1]; /* and the first of the next task */
    size_t sums_stride;
};

/* Tiles of several panels take them in turn from each quarter of the matrix. So a thread reads four
 * long streams, which memory delivers a third faster than one. Other tiles take them in order, so
 * that a task's outputs lie together. */
static size_t panel_in_turn(size_t turn, size_t panel_count, bool streams)
{
    size_t quarter = streams ? panel_count / STREAMS : 0;
    return turn < quarter * STREAMS ? turn % STREAMS * quarter + turn / STREAMS : turn;
}

static void find_task(const struct work *work, size_t index, struct task *task)
{
    size_t low = 0;
    for (size_t high = work->count; high - low > 1;) {
        size_t middle = (low + high) / 2;
        *(work->products[middle].first_task <= index ? &low : &high) = middle;
    }
    const struct bh_product *product = task->product = &work->products[low];
    size_t panel_count = work->cpu->matrices[product->factors[0].matrix->index].panel_count;
    size_t tasks_across = bh_divide_up(panel_count, product->task_panels);
    index -= product->first_task;

    task->first_token = index / tasks_across * product->task_tokens;
    task->token_count = BH_MIN(product->task_tokens, product->count - task->first_token);
    size_t first_turn = index % tasks_across * product->task_panels;
    task->panel_count = BH_MIN(product->task_panels, panel_count - first_turn);
    const struct bh_multiplier *multiplier = multiplier_of(work->cpu, product->factors[0].matrix);
    bool streams =
        product->count <= multiplier->most_tokens && multiplier->tiles[product->count].panels > 1;
    for (size_t at = 0; at <= task->panel_count; at++)
        task->panels[at] =
            panel_in_turn(BH_MIN(first_turn + at, panel_count - 1), panel_count, streams);
    task->sums_stride = bh_round_up(task->panel_count, STREAMS) * BH_PANEL_ROWS + SUMS_PADDING;
}

/* What the thread reads after this factor, if that is known. */
static const uint8_t *next_panel(const struct bh_cpu *cpu, const struct task *task, int factor)
{
    const struct bh_product *product = task->product;
    if (factor == 0 && product->factors[1].matrix)
        return bh_cpu_panel(cpu, product->factors[1].matrix, product->part, task->panels[0], NULL);
    return bh_cpu_panel(cpu, product->factors[0].matrix, product->part,
                        task->panels[task->panel_count], NULL);
}

static void sum_factor(const struct bh_cpu *cpu, const struct task *task, int factor,
                       const struct scratch *scratch)
{
    const struct bh_product *product = task->product;
    const struct bh_matrix *matrix = product->factors[factor].matrix;
    const struct bh_prepared *input = product->factors[factor].input;
    const struct bh_cpu_matrix *kept = &cpu->matrices[matrix->index];

    const uint8_t *inputs[MOST_TASK_TOKENS];
    for (size_t at = 0; at < task->token_count; at++) {
        size_t token = task->first_token + at;
        size_t row =
            product->input_rows ? product->input_rows[token] : product->first_input + token;
        inputs[at] = input->rows + row * input->stride;
    }
    const uint8_t *panels[MOST_TASK_PANELS];
    for (size_t at = 0; at < bh_round_up(task->panel_count, STREAMS); at++) {
        uint8_t *room = kept->is_packed ? NULL : scratch->panels + at * kept->panel_bytes;
        panels[at] = at > 0 && at >= task->panel_count
                         ? panels[at - 1]
                         : bh_cpu_panel(cpu, matrix, product->part, task->panels[at], room);
    }

    memset(scratch->sums[factor], 0, task->token_count * task->sums_stride * sizeof(float));
    bh_tiling_run(&(struct bh_tiling){
        .multiplier = multiplier_of(cpu, matrix),
        .panels = panels,
        .panel_count = task->panel_count,
        .inputs = inputs,
        .token_count = task->token_count,
        .columns = matrix->columns,
        .sums = scratch->sums[factor],
        .sums_stride = task->sums_stride,
        .next_panel = kept->is_packed ? next_panel(cpu, task, factor) : scratch->panels,
        .unpacked = scratch->unpacked,
    });
}

/* output = a + b, for one panel's rows; b may be NULL. The usual count is a constant here, so the
 * compiler makes a few vector instructions of it. */
static inline void add_rows(float *output, const float *a, const float *b, size_t count)
{
    float sums[BH_PANEL_ROWS];
    if (count < BH_PANEL_ROWS) {
        for (size_t at = 0; at < count; at++)
            output[at] = b ? a[at] + b[at] : a[at];
        return;
    }
    memcpy(sums, a, sizeof sums);
    for (size_t at = 0; b && at < BH_PANEL_ROWS; at++)
        sums[at] += b[at];
    memcpy(output, sums, sizeof sums);
}

static void finish_token(const struct bh_cpu *cpu, const struct task *task, size_t token,
                         const struct scratch *scratch)
{
    const struct bh_product *product = task->product;
    size_t rows = product->factors[0].matrix->rows;
    float *sums[2] = {NULL, NULL};
    for (int factor = 0; factor < 2; factor++) {
        const struct bh_matrix *matrix = product->factors[factor].matrix;
        if (!matrix)
            break;
        sums[factor] = scratch->sums[factor] + token * task->sums_stride;
        for (size_t at = 0; matrix->bias && at < task->panel_count; at++) {
            size_t row = task->panels[at] * BH_PANEL_ROWS;
            float *panel = sums[factor] + at * BH_PANEL_ROWS;
            add_rows(panel, panel, matrix->bias + product->part * rows + row, rows - row);
        }
    }
    if (sums[1] || product->activation != BH_IDENTITY)
        cpu->kernels.activate(product->activation, sums[0], sums[1], sums[0],
                              task->panel_count * BH_PANEL_ROWS);

    token += task->first_token;
    for (size_t at = 0; at < task->panel_count; at++) {
        size_t row = task->panels[at] * BH_PANEL_ROWS;
        const float *residual =
            product->residual ? product->residual + token * product->residual_stride + row : NULL;
        add_rows(product->output + token * product->output_stride + row,
                 sums[0] + at * BH_PANEL_ROWS, residual, rows - row);
    }
}

static void run_task(void *context, size_t index, int thread)
{
    const struct work *work = context;
    struct task task;
    find_task(work, index, &task);
    struct bh_carver carver = bh_cpu_thread_carver(work->cpu, thread);
    struct scratch scratch = carve_scratch(&carver);
    for (int factor = 0; factor < 2 && task.product->factors[factor].matrix; factor++)
        sum_factor(work->cpu, &task, factor, &scratch);
    for (size_t token = 0; token < task.token_count; token++)
        finish_token(work->cpu, &task, token, &scratch);
}

void bh_cpu_multiply(const struct bh_cpu *cpu, struct bh_product *products, size_t count)
{
    size_t tasks_wanted = bh_divide_up((size_t)cpu->options.threads * TASKS_PER_THREAD, count);
    size_t tasks = 0;
    for (struct bh_product *product = products; product < products + count; product++) {
        const struct bh_cpu_matrix *kept = &cpu->matrices[product->factors[0].matrix->index];
        size_t tasks_down = bh_divide_up(product->count, MOST_TASK_TOKENS);
        product->task_tokens = bh_round_up(bh_divide_up(product->count, tasks_down), 4);

        size_t panels = kept->panel_count * tasks_down / tasks_wanted;
        panels = BH_MIN(panels, BH_MIN(MOST_TASK_SUMS / product->task_tokens, MOST_TASK_PANELS));
        /* With many tokens, each panel more means fewer passes over the prepared rows. */
        if (product->count < MOST_TASK_TOKENS / 4)
            panels = BH_MIN(panels, MOST_TASK_BYTES / kept->panel_bytes);
        product->task_panels =
            panels < STREAMS || !kept->is_packed ? STREAMS : panels / STREAMS * STREAMS;

        product->first_task = tasks;
        tasks += bh_divide_up(product->count, product->task_tokens) *
                 bh_divide_up(kept->panel_count, product->task_panels);
    }
    bh_pool_run(cpu->pool, tasks, run_task, &(struct work){cpu, products, count});
}
