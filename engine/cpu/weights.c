/* Where the CPU keeps each matrix. One that is multiplied is packed into panels, once, or with
 * `no_repack` for each use; both give the same bits. A table that is only looked up stays in the
 * file, so that its unused rows take no memory. */
#include "base/check.h"
#include "engine/cpu/ops.h"
#include "engine/plan/uses.h"

enum {
    PACKED_BETWEEN_EVICTIONS = 32 << 20
};

static void plan_matrix(struct bh_cpu *cpu, const struct bh_matrix *matrix)
{
    struct bh_packing packing = bh_matrix_packing(matrix, cpu->options.quantize);
    packing.code_flip = cpu->kernels.multipliers[packing.packed].code_flip;
    struct bh_cpu_matrix *kept = &cpu->matrices[matrix->index];
    *kept = (struct bh_cpu_matrix){
        .packing = packing,
        .panel_bytes = bh_panel_bytes(packing.packed, matrix->columns),
        .panel_count = bh_matrix_panels(matrix),
        .is_packed = !cpu->options.no_repack,
        .offset = cpu->backend.packed_bytes,
    };
    if (kept->is_packed)
        cpu->backend.packed_bytes +=
            bh_round_up(matrix->count * kept->panel_count * kept->panel_bytes, BH_LINE_BYTES);
    else
        cpu->backend.mapped_bytes +=
            matrix->count * matrix->rows * bh_type_bytes(matrix->type, matrix->columns);
}

void bh_cpu_plan_weights(struct bh_cpu *cpu)
{
    for (size_t index = 0; index < cpu->plan->ops.count; index++) {
        const struct bh_op *op = &cpu->plan->ops.items[index];
        if (op->kind == BH_OP_EMBED || !bh_cpu_runs(cpu, index))
            continue;
        const struct bh_matrix *matrices[BH_MATMUL_MATRICES];
        size_t count = bh_op_matrices(op, matrices);
        for (size_t at = 0; at < count; at++)
            if (cpu->matrices[matrices[at]->index].panel_count == 0)
                plan_matrix(cpu, matrices[at]);
    }
}

const uint8_t *bh_cpu_panel(const struct bh_cpu *cpu, const struct bh_matrix *matrix, size_t part,
                            size_t panel, uint8_t *scratch)
{
    const struct bh_cpu_matrix *kept = &cpu->matrices[matrix->index];
    if (!kept->is_packed) {
        bh_matrix_pack_panel(matrix, &kept->packing, part, panel, scratch);
        return scratch;
    }
    return (const uint8_t *)cpu->memory.packed + kept->offset +
           (part * kept->panel_count + panel) * kept->panel_bytes;
}

struct packing_work {
    const struct bh_matrix *matrix;
    const struct bh_cpu_matrix *kept;
    uint8_t *packed;
    size_t first; /* counts panels through all parts */
};

static void pack_task(void *context, size_t index, int thread)
{
    (void)thread;
    const struct packing_work *work = context;
    const struct bh_cpu_matrix *kept = work->kept;
    index += work->first;
    bh_matrix_pack_panel(work->matrix, &kept->packing, index / kept->panel_count,
                         index % kept->panel_count,
                         work->packed + kept->offset + index * kept->panel_bytes);
}

static void evict(const struct bh_source *source, const struct bh_matrix *matrix)
{
    size_t bytes = matrix->rows * bh_type_bytes(matrix->type, matrix->columns);
    for (size_t part = 0; part < matrix->count; part++)
        bh_source_evict(source, bh_matrix_row(matrix, part, 0), bytes);
}

/* The file's pages are let go as it proceeds, so the weights are never in memory twice. */
void bh_cpu_pack_weights(const struct bh_cpu *cpu, uint8_t *packed, const struct bh_source *source)
{
    for (size_t index = 0; index < cpu->plan->matrices.count; index++) {
        struct packing_work work = {cpu->plan->matrices.items[index], &cpu->matrices[index],
                                    packed};
        const struct bh_matrix *matrix = work.matrix;
        if (!work.kept->is_packed)
            continue;
        size_t total = matrix->count * work.kept->panel_count;
        size_t portion = bh_divide_up(PACKED_BETWEEN_EVICTIONS, work.kept->panel_bytes);
        for (; work.first < total; work.first += portion) {
            bh_pool_run(cpu->pool, BH_MIN(portion, total - work.first), pack_task, &work);
            if (source)
                evict(source, matrix);
        }
    }
}

static size_t table_row(const struct bh_cpu *cpu, const struct bh_embed *embed, size_t row)
{
    if (embed->lookup == BH_BY_TOKEN)
        return (size_t)cpu->batch->tokens[row];
    size_t index = 0;
    size_t second_part = bh_cpu_sequence_of(cpu, row, &index)->second_part;
    if (embed->lookup == BH_BY_INDEX)
        return embed->first_row + index;
    return embed->table->rows > 1 && second_part > 0 && index >= second_part;
}

static void embed_row(const struct bh_cpu *cpu, const void *context, size_t row, int thread)
{
    const struct bh_op *op = context;
    const struct bh_matrix *table = op->embed.table;
    float *output = bh_cpu_row(cpu, op->output, row);
    if (op->embed.lookup == BH_BY_TOKEN &&
        bh_cpu_read_given(cpu, row, (struct bh_given){0, table->columns}, output))
        return;
    size_t token = table_row(cpu, &op->embed, row);
    BH_ASSERT(token < table->rows);
    if (cpu->matrices[table->index].panel_count > 0) {
        const uint8_t *panel = bh_cpu_panel(cpu, table, 0, token / BH_PANEL_ROWS,
                                            bh_cpu_thread_carver(cpu, thread).memory);
        bh_panel_read_row(&cpu->matrices[table->index].packing, panel, token % BH_PANEL_ROWS,
                          output);
    } else {
        bh_type_to_floats(table->type, bh_matrix_row(table, 0, token), output, table->columns);
    }
    cpu->kernels.scale(output, op->embed.scale, NULL, output, table->columns);
}

static void reserve_embed(const struct bh_cpu *cpu, const struct bh_op *op,
                          struct bh_carver *shared, struct bh_carver *each_thread)
{
    (void)shared;
    bh_carve(each_thread, 1, cpu->matrices[op->embed.table->index].panel_bytes);
}

const struct bh_cpu_op bh_cpu_embed = {.run_row = embed_row, .reserve = reserve_embed};
