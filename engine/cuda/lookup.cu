/* Rows of a matrix as floats: embeddings, and weights whose product must not be rounded. */
#include "engine/cuda/product.cuh"

namespace bh
{
namespace
{

constexpr uint32_t THREADS = 64;

struct Lookup {
    Matrix table;
    Step step; /* without rows, the table's are taken in order */
    bh_lookup by;
    uint32_t first_row;
    float scale;
    Value output;

    BH_DEVICE uint32_t table_row(uint32_t row) const
    {
        if (!step.rows)
            return first_row + row;
        const bh_gpu_row &own = step.rows[row];
        if (by == BH_BY_TOKEN)
            return (uint32_t)own.token;
        return by == BH_BY_INDEX ? first_row + own.index : own.is_second_part && table.rows > 1;
    }
};

/* A thread for each run. It decodes its row's whole quad, and keeps a quarter. */
__global__ void __launch_bounds__(THREADS) look_up_rows(Lookup op)
{
    uint32_t columns = op.table.columns;
    uint32_t row = blockIdx.x;
    uint32_t run = take_digit(row, divide_up(columns, THREADS * RUN)) * THREADS + threadIdx.x;
    if (run * RUN >= columns)
        return;
    float *output = op.output.row(row);
    if (op.step.rows && op.by == BH_BY_TOKEN && op.step.rows[row].token < 0) {
        for (uint32_t column = run * RUN; column < least((run + 1) * RUN, columns); column++)
            output[column] = op.step.given.row(row)[column];
        return;
    }
    uint32_t wanted = op.table_row(row);
    decode_run(op.table, op.table.panel(0, wanted / BH_PANEL_ROWS), run, wanted / 4 % QUADS,
               [&](int in_quad, int piece, const float(&weights)[8]) {
                   if (in_quad != (int)wanted % 4)
                       return;
                   BH_UNROLLED (at, 8)
                       if (run * RUN + 8 * piece + at < columns)
                           output[run * RUN + 8 * piece + at] = weights[at] * op.scale;
               });
}

void look_up(Job &job, const Lookup &op, uint32_t rows)
{
    launch(job, "look_up_rows", look_up_rows,
           {(size_t)rows * divide_up(op.table.columns, THREADS * RUN), THREADS, 0}, op);
}

} // namespace

void run_embed(Job &job)
{
    const bh_gpu_op &op = job.op;
    const bh_embed &embed = op.op->embed;
    look_up(job,
            {view(op.matrices[0], job.device), view(job.step), embed.lookup,
             (uint32_t)embed.first_row, embed.scale, view(op.output)},
            op.rows);
}

void decode_floats(Job &job, const Matrix &matrix, uint32_t first_row, uint32_t rows, float *floats)
{
    look_up(job, {matrix, {}, BH_BY_INDEX, first_row, 1, {floats, matrix.columns, matrix.columns}},
            rows);
}

} // namespace bh
