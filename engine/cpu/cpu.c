/* The CPU back end's life: budgets its memory at load, and runs a plan's ops in a step. */
#include "engine/cpu/cpu.h"

#include <math.h>
#include <sys/mman.h>

#include "base/check.h"
#include "base/clock.h"
#include "base/log.h"
#include "engine/cpu/ops.h"
#include "engine/plan/uses.h"

enum {
    NUMERICS_VERSION = 1,
    FLOATS_PER_TASK = 8192, /* a few microseconds: less is not worth handing to another thread */
    WORK_PER_FLOAT = 32,    /* multiply-adds that take as long as a small op does for one output */
    SLICE_ROWS = 48,        /* fills the tiles of every product */
};

static const double work_per_thread = 5e10; /* multiply-adds a second */

static const struct bh_cpu_op *const ops[BH_OP_KINDS] = {
    [BH_OP_EMBED] = &bh_cpu_embed,         [BH_OP_SELECT] = &bh_cpu_select,
    [BH_OP_NORM] = &bh_cpu_norm,           [BH_OP_MATMUL] = &bh_cpu_matmul,
    [BH_OP_ANGLES] = &bh_cpu_angles,       [BH_OP_ROPE] = &bh_cpu_rope,
    [BH_OP_ATTENTION] = &bh_cpu_attention, [BH_OP_ROUTE] = &bh_cpu_route,
    [BH_OP_EXPERTS] = &bh_cpu_experts,     [BH_OP_CONV] = &bh_cpu_conv,
    [BH_OP_SCAN] = &bh_cpu_scan,           [BH_OP_DELTA] = &bh_cpu_delta,
    [BH_OP_JOIN] = &bh_cpu_join,           [BH_OP_ELEMENTWISE] = &bh_cpu_elementwise,
    [BH_OP_GIVEN] = &bh_cpu_given,         [BH_OP_POOL] = &bh_cpu_pool,
    [BH_OP_MERGE] = &bh_cpu_merge,
};

void *bh_carve(struct bh_carver *carver, size_t count, size_t size)
{
    void *piece = carver->memory ? carver->memory + carver->used : NULL;
    carver->used += bh_round_up(count * size, BH_LINE_BYTES);
    return piece;
}

struct row_work {
    const struct bh_cpu *cpu;
    bh_row_task *run;
    const void *context;
    size_t first;
    size_t end;
    size_t rows_per_task;
};

static void run_rows(void *context, size_t index, int thread)
{
    const struct row_work *work = context;
    size_t first = work->first + index * work->rows_per_task;
    for (size_t row = first; row < BH_MIN(first + work->rows_per_task, work->end); row++)
        work->run(work->cpu, work->context, row, thread);
}

static void share_rows(struct row_work work, size_t width)
{
    work.rows_per_task = bh_divide_up(FLOATS_PER_TASK, width);
    bh_pool_run(work.cpu->pool, bh_divide_up(work.end - work.first, work.rows_per_task), run_rows,
                &work);
}

void bh_cpu_for_rows(const struct bh_cpu *cpu, size_t count, size_t width, bh_row_task *run,
                     const void *context)
{
    share_rows((struct row_work){cpu, run, context, 0, count}, width);
}

/* Notes the sequence's last `count` rows, from `first` on in a list of `limit`. */
static void select_rows(const struct bh_sequence *sequence, uint32_t first, uint32_t count,
                        uint32_t *list, uint32_t limit)
{
    BH_ASSERT(count == 0 || (count <= sequence->row_count && first + count <= limit));
    for (uint32_t at = 0; at < count; at++)
        list[first + at] = sequence->first_row + sequence->row_count - count + at;
}

static void assign_transient_pages(struct bh_cpu *cpu)
{
    BH_ASSERT(cpu->batch->sequence_count <= BH_MOST_WHOLE_SEQUENCES);
    uint32_t page = 0;
    for (uint32_t index = 0; index < cpu->batch->sequence_count; index++) {
        const struct bh_sequence *sequence = &cpu->batch->sequences[index];
        BH_ASSERT(sequence->start == 0);
        cpu->first_transient_pages[index] = page;
        page += (uint32_t)bh_divide_up(sequence->row_count, BH_PAGE_TOKENS);
    }
}

static void start(struct bh_backend *backend, const struct bh_batch *batch)
{
    struct bh_cpu *cpu = (struct bh_cpu *)backend;
    const struct bh_plan *plan = cpu->plan;
    BH_ASSERT(batch->row_count <= plan->max_rows && batch->logit_count <= plan->max_logits &&
              batch->hidden_count <= (plan->hidden.buffer ? batch->row_count : 0));
    cpu->batch = batch;
    cpu->logit_count = batch->logit_count;
    cpu->op_index = cpu->end_row = cpu->longest = 0;
    uint32_t row = 0;
    for (uint32_t index = 0; index < batch->sequence_count; index++) {
        const struct bh_sequence *sequence = &batch->sequences[index];
        BH_ASSERT(sequence->first_row == row && sequence->row_count <= batch->row_count - row);
        for (; row < sequence->first_row + sequence->row_count; row++)
            cpu->row_sequences[row] = index;
        select_rows(sequence, sequence->first_logit, sequence->logit_count, cpu->logit_rows,
                    batch->logit_count);
        select_rows(sequence, sequence->first_hidden, sequence->hidden_count,
                    cpu->logit_rows + batch->logit_count, batch->hidden_count);
        cpu->longest = BH_MAX(cpu->longest, (size_t)sequence->start + sequence->row_count);
    }
    BH_ASSERT(row == batch->row_count);
    if (cpu->transient_pages.stride)
        assign_transient_pages(cpu);
}

/* Runs the current op for its next rows, and moves on after its last. */
static void run_op(struct bh_cpu *cpu, size_t rows)
{
    const struct bh_op *op = &cpu->plan->ops.items[cpu->op_index];
    const struct bh_cpu_op *code = ops[op->kind];
    cpu->first_row = cpu->end_row;
    cpu->end_row += rows;
    if (rows > 0 && code->run)
        code->run(cpu, op);
    else if (rows > 0)
        share_rows((struct row_work){cpu, code->run_row, op, cpu->first_row, cpu->end_row},
                   op->output.width);
    if (cpu->end_row == bh_cpu_row_count(cpu, op)) {
        cpu->op_index++;
        cpu->end_row = 0;
    }
}

static float *step(struct bh_backend *backend, const struct bh_batch *batch, double *op_seconds,
                   struct bh_error *error)
{
    (void)error; /* a CPU is never lost */
    struct bh_cpu *cpu = (struct bh_cpu *)backend;
    start(backend, batch);
    for (size_t index = 0; index < cpu->plan->ops.count; index++) {
        double began = op_seconds ? bh_now() : 0;
        run_op(cpu, bh_cpu_row_count(cpu, &cpu->plan->ops.items[index]));
        if (op_seconds)
            op_seconds[index] += bh_now() - began;
    }
    return bh_cpu_row(cpu, cpu->plan->logits, 0);
}

/* An op is cut only if it is too much for a slice of its own. */
static bool advance(struct bh_backend *backend, double work, float **logits, struct bh_error *error)
{
    (void)error;
    struct bh_cpu *cpu = (struct bh_cpu *)backend;
    *logits = NULL;
    for (double done = 0; cpu->op_index < cpu->plan->ops.count;) {
        const struct bh_op *op = &cpu->plan->ops.items[cpu->op_index];
        const struct bh_cpu_op *code = ops[op->kind];
        double row_work = code->row_work ? (double)code->row_work(cpu, op)
                                         : (double)op->output.width * WORK_PER_FLOAT;
        size_t rows = bh_cpu_row_count(cpu, op) - cpu->end_row;
        if (rows > 0 && done + (double)rows * row_work > work) {
            if (done > 0)
                return true;
            if (code->run_row || code->row_work) {
                rows = (size_t)fmax(work / row_work, 1);
                rows -= rows > SLICE_ROWS ? rows % SLICE_ROWS : 0;
            }
        }
        run_op(cpu, rows);
        done += (double)rows * row_work;
    }
    *logits = bh_cpu_row(cpu, cpu->plan->logits, 0);
    return true;
}

static void run_whole_op(struct bh_backend *backend, size_t index)
{
    struct bh_cpu *cpu = (struct bh_cpu *)backend;
    cpu->op_index = index;
    run_op(cpu, bh_cpu_row_count(cpu, &cpu->plan->ops.items[index]));
}

static const struct bh_packing *packing(struct bh_backend *backend, const struct bh_matrix *matrix)
{
    return &((struct bh_cpu *)backend)->matrices[matrix->index].packing;
}

static const uint8_t *panel(struct bh_backend *backend, const struct bh_matrix *matrix, size_t part,
                            size_t index, uint8_t *scratch)
{
    return bh_cpu_panel((struct bh_cpu *)backend, matrix, part, index, scratch);
}

static float *hidden(struct bh_backend *backend)
{
    const struct bh_cpu *cpu = (struct bh_cpu *)backend;
    return bh_cpu_row(cpu, cpu->plan->hidden, cpu->logit_count);
}

static void pack(struct bh_backend *backend, void *packed, const struct bh_source *source)
{
    bh_cpu_pack_weights((struct bh_cpu *)backend, packed, source);
}

static void attach(struct bh_backend *backend, const struct bh_engine_memory *memory)
{
    ((struct bh_cpu *)backend)->memory = *memory;
}

struct foreign_work {
    void (*task)(void *context, size_t index);
    void *context;
};

static void run_foreign_task(void *context, size_t index, int thread)
{
    (void)thread;
    const struct foreign_work *work = context;
    work->task(work->context, index);
}

static void parallel(struct bh_backend *backend, size_t count,
                     void (*task)(void *context, size_t index), void *context)
{
    struct foreign_work work = {task, context};
    bh_pool_run(((struct bh_cpu *)backend)->pool, count, run_foreign_task, &work);
}

static void destroy(struct bh_backend *backend)
{
    struct bh_cpu *cpu = (struct bh_cpu *)backend;
    if (!cpu->options.sibling)
        bh_pool_destroy(cpu->pool);
    if (cpu->arena)
        munmap(cpu->arena, backend->scratch_bytes);
    free(cpu->matrices);
    free(cpu->slots);
    free(cpu->row_sequences);
    free(cpu->logit_rows);
    free(cpu);
}

static bool lay_out_pages(struct bh_cpu *cpu, struct bh_error *error)
{
    for (size_t index = 0; index < cpu->plan->ops.count; index++) {
        const struct bh_cache_slot *slot = bh_op_slot(&cpu->plan->ops.items[index]);
        if (!slot || cpu->slots[slot->index].slot || !bh_cpu_runs(cpu, index))
            continue;
        struct bh_slot_layout *layout = &cpu->slots[slot->index];
        enum bh_type key_type = slot->transient ? BH_TYPE_F16 : cpu->options.key_type;
        enum bh_type value_type = slot->transient ? BH_TYPE_F16 : cpu->options.value_type;
        if (!bh_slot_layout_init(layout, slot, key_type, value_type, error))
            return false;
        if (slot->transient) {
            cpu->transient_pages.stride =
                BH_MAX(cpu->transient_pages.stride, slot->heads * layout->head_bytes);
            continue;
        }
        layout->offset = cpu->backend.page_bytes[slot->group];
        cpu->backend.page_bytes[slot->group] += slot->heads * layout->head_bytes;
    }
    return true;
}

static bool map_scratch(struct bh_cpu *cpu, struct bh_error *error)
{
    size_t shared_bytes = 0;
    for (size_t index = 0; index < cpu->plan->ops.count; index++) {
        const struct bh_op *op = &cpu->plan->ops.items[index];
        struct bh_carver shared = {0};
        struct bh_carver each_thread = {0};
        if (ops[op->kind]->reserve && bh_cpu_runs(cpu, index))
            ops[op->kind]->reserve(cpu, op, &shared, &each_thread);
        shared_bytes = BH_MAX(shared_bytes, shared.used);
        cpu->thread_scratch_bytes = BH_MAX(cpu->thread_scratch_bytes, each_thread.used);
    }

    size_t arena_bytes = cpu->plan->arena_floats * sizeof(float);
    size_t threads_bytes = (size_t)cpu->options.threads * cpu->thread_scratch_bytes;
    /* Each sequence starts a page, so that no sum's order depends on its neighbours. */
    size_t transient_pages =
        cpu->plan->max_rows / BH_PAGE_TOKENS + BH_MIN(cpu->plan->max_rows, BH_MOST_WHOLE_SEQUENCES);
    size_t bytes =
        arena_bytes + shared_bytes + threads_bytes + transient_pages * cpu->transient_pages.stride;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return bh_fail(error, BH_ERROR_MEMORY, "steps of %u tokens need %s of memory; lower %s",
                       cpu->plan->max_rows, bh_size_text(bytes).text,
                       cpu->transient_pages.stride ? "-c and -ub" : "-ub");
    madvise(memory, bytes, MADV_HUGEPAGE);
    cpu->backend.scratch_bytes = bytes;
    cpu->arena = cpu->backend.arena = memory;
    cpu->shared_scratch = (uint8_t *)memory + arena_bytes;
    cpu->thread_scratch = cpu->shared_scratch + shared_bytes;
    cpu->transient_pages.base = cpu->thread_scratch + threads_bytes;
    return true;
}

struct bh_backend *bh_cpu_create(const struct bh_plan *plan,
                                 const struct bh_backend_options *options,
                                 const struct bh_kernels *kernels, struct bh_error *error)
{
    struct bh_cpu *cpu = bh_allocate(1, sizeof *cpu);
    cpu->backend = (struct bh_backend){
        .kernels = kernels->name,
        .numerics_version = NUMERICS_VERSION,
        .work_per_second = work_per_thread * options->threads,
        .pack = pack,
        .attach = attach,
        .step = step,
        .start = start,
        .advance = advance,
        .hidden = hidden,
        .parallel = parallel,
        .destroy = destroy,
        .run_op = run_whole_op,
        .packing = packing,
        .panel = panel,
    };
    cpu->plan = plan;
    cpu->options = *options;
    cpu->kernels = *kernels;
    cpu->matrices = bh_allocate(plan->matrices.count, sizeof *cpu->matrices);
    cpu->slots = bh_allocate(plan->slots.count, sizeof *cpu->slots);
    cpu->row_sequences = bh_allocate(plan->max_rows, sizeof *cpu->row_sequences);
    cpu->logit_rows =
        bh_allocate((size_t)plan->max_logits + plan->max_rows, sizeof *cpu->logit_rows);
    bh_cpu_plan_weights(cpu);

    if (lay_out_pages(cpu, error) && map_scratch(cpu, error))
        cpu->pool = options->sibling ? ((struct bh_cpu *)options->sibling)->pool
                                     : bh_pool_create(options->threads, options->report_progress,
                                                      options->progress_context, error);
    if (!cpu->pool) {
        destroy(&cpu->backend);
        return NULL;
    }
    return &cpu->backend;
}
