/* What the files of the CPU back end share: its state, and the ops. The thread that calls a step
 * walks the ops, and each op hands its tasks to the pool. */
#pragma once

#include "engine/cpu/kernels.h"
#include "engine/cpu/pages.h"
#include "engine/cpu/pool.h"
#include "engine/plan/backend.h"

struct bh_cpu_matrix {
    struct bh_packing packing;
    size_t panel_bytes;
    size_t panel_count; /* of each of the matrix's parts */
    bool is_packed;     /* if not, each use reads the file's mapping */
    size_t offset;      /* in the packed weights */
};

struct bh_cpu {
    struct bh_backend backend;
    const struct bh_plan *plan;
    struct bh_backend_options options;
    struct bh_kernels kernels;
    struct bh_pool *pool;
    struct bh_cpu_matrix *matrices; /* by the plan's index */
    struct bh_slot_layout *slots;   /* by the plan's index */
    struct bh_engine_memory memory;

    /* One mapping, committed as it is used. */
    float *arena;
    uint8_t *shared_scratch;
    uint8_t *thread_scratch; /* [threads][thread_scratch_bytes] */
    size_t thread_scratch_bytes;
    struct bh_engine_array transient_pages;

    /* Of the current step. */
    const struct bh_batch *batch;
    uint32_t *row_sequences; /* [row] */
    uint32_t *logit_rows;    /* [logit row]: its row of the batch; then the hidden rows' */
    uint32_t first_transient_pages[BH_MOST_WHOLE_SEQUENCES];
    size_t logit_count; /* kept, since the hidden rows are asked for once the batch is gone */
    size_t longest;     /* of the sequences, in tokens */
    size_t op_index;
    /* The rows that the op is run for. They are all of its rows unless it can be sliced. */
    size_t first_row;
    size_t end_row;
};

/* Scratch is carved by the same function twice: at load from NULL, to learn its size, and in each
 * step from the real memory. */
struct bh_carver {
    uint8_t *memory;
    size_t used;
};

void *bh_carve(struct bh_carver *carver, size_t count, size_t size);

static inline struct bh_carver bh_cpu_thread_carver(const struct bh_cpu *cpu, int thread)
{
    return (struct bh_carver){cpu->thread_scratch + (size_t)thread * cpu->thread_scratch_bytes};
}

static inline bool bh_cpu_runs(const struct bh_cpu *cpu, size_t op_index)
{
    return !cpu->options.op_devices || cpu->options.op_devices[op_index] == 0;
}

/* NULL for no value. */
static inline float *bh_cpu_row(const struct bh_cpu *cpu, struct bh_value value, size_t row)
{
    const struct bh_plan_buffer *buffer = &cpu->plan->buffers.items[value.buffer];
    return value.buffer ? cpu->arena + buffer->place + row * buffer->stride + value.offset : NULL;
}

static inline size_t bh_cpu_stride(const struct bh_cpu *cpu, struct bh_value value)
{
    return cpu->plan->buffers.items[value.buffer].stride;
}

static inline size_t bh_cpu_row_count(const struct bh_cpu *cpu, const struct bh_op *op)
{
    return bh_plan_rows(&cpu->plan->buffers.items[op->output.buffer], cpu->batch);
}

static inline size_t bh_cpu_max_rows(const struct bh_cpu *cpu, const struct bh_op *op)
{
    return bh_plan_most_rows(cpu->plan, &cpu->plan->buffers.items[op->output.buffer]);
}

/* A row's sequence, and its token's index there. */
static inline const struct bh_sequence *bh_cpu_sequence_of(const struct bh_cpu *cpu, size_t row,
                                                           size_t *index)
{
    const struct bh_sequence *sequence = &cpu->batch->sequences[cpu->row_sequences[row]];
    *index = sequence->start + row - sequence->first_row;
    return sequence;
}

/* Where one head of a slot lies in a sequence's page number `page`. */
static inline uint8_t *bh_cpu_head_in_page(const struct bh_cpu *cpu,
                                           const struct bh_slot_layout *layout,
                                           const struct bh_sequence *sequence, size_t page,
                                           size_t head)
{
    if (layout->slot->transient) {
        page += cpu->first_transient_pages[sequence - cpu->batch->sequences];
        return (uint8_t *)cpu->transient_pages.base + page * cpu->transient_pages.stride +
               head * layout->head_bytes;
    }
    enum bh_page_group group = layout->slot->group;
    struct bh_engine_array pages = cpu->memory.pages[group];
    size_t number = cpu->batch->page_tables[sequence->page_table[group] + page];
    return (uint8_t *)pages.base + number * pages.stride + layout->offset +
           head * layout->head_bytes;
}

/* Runs `run` for rows 0 to count - 1, on several threads if that pays at `width` floats a row. */
typedef void bh_row_task(const struct bh_cpu *cpu, const void *context, size_t row, int thread);
void bh_cpu_for_rows(const struct bh_cpu *cpu, size_t count, size_t width, bh_row_task *run,
                     const void *context);

/* `x` and `output` are `width` wide, and may be the same. */
void bh_cpu_normalize(const struct bh_cpu *cpu, const struct bh_norm *norm, const float *x,
                      float *output, size_t width);

/* Fills `output` from a row that is given in the batch. False, doing nothing, for a token. */
bool bh_cpu_read_given(const struct bh_cpu *cpu, size_t row, struct bh_given given, float *output);

/* An op runs either whole or as a task for each row, whose context is the op. */
struct bh_cpu_op {
    void (*run)(const struct bh_cpu *cpu, const struct bh_op *op);
    bh_row_task *run_row;
    /* Carves what the op needs at most. May be NULL. */
    void (*reserve)(const struct bh_cpu *cpu, const struct bh_op *op, struct bh_carver *shared,
                    struct bh_carver *each_thread);
    /* For a `run` that keeps to the current rows, so that it can be sliced: about how many
     * multiply-adds a row takes. */
    size_t (*row_work)(const struct bh_cpu *cpu, const struct bh_op *op);
};

extern const struct bh_cpu_op bh_cpu_embed, bh_cpu_given, bh_cpu_select, bh_cpu_pool, bh_cpu_merge,
    bh_cpu_norm, bh_cpu_matmul, bh_cpu_angles, bh_cpu_rope, bh_cpu_attention, bh_cpu_route,
    bh_cpu_experts, bh_cpu_conv, bh_cpu_scan, bh_cpu_delta, bh_cpu_join, bh_cpu_elementwise;

/* Decides how each matrix is kept, and sums up the sizes. */
void bh_cpu_plan_weights(struct bh_cpu *cpu);
void bh_cpu_pack_weights(const struct bh_cpu *cpu, uint8_t *packed, const struct bh_source *source);
/* A panel of one of a matrix's parts. One that is not packed is made in `scratch`. */
const uint8_t *bh_cpu_panel(const struct bh_cpu *cpu, const struct bh_matrix *matrix, size_t part,
                            size_t panel, uint8_t *scratch);
