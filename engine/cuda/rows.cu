/* The ops that only move or combine the elements of rows, and norms. */
#include "engine/cuda/kernel.cuh"

namespace bh
{
namespace
{

struct Given {
    Step step;
    Value output;
    uint32_t first;

    BH_DEVICE void operator()(uint32_t row, uint32_t column) const
    {
        output.row(row)[column] =
            step.rows[row].token < 0 ? step.given.row(row)[first + column] : 0;
    }
};

struct Select {
    const uint32_t *selected;
    Value input;
    Value output;

    BH_DEVICE void operator()(uint32_t row, uint32_t column) const
    {
        output.row(row)[column] = input.row(selected[row])[column];
    }
};

struct Pool {
    const bh_gpu_sequence *sequences;
    Value input;
    Value output;
    bh_pool_kind kind;

    BH_DEVICE void operator()(uint32_t index, uint32_t column) const
    {
        const bh_gpu_sequence &sequence = sequences[index];
        if (sequence.logit_count == 0)
            return;
        uint32_t first = sequence.first_row + (kind == BH_POOL_LAST ? sequence.row_count - 1 : 0);
        uint32_t count = kind == BH_POOL_MEAN ? sequence.row_count : 1;
        float sum = 0;
        for (uint32_t row = first; row < first + count; row++)
            sum += input.row(row)[column];
        output.row(sequence.first_logit)[column] = sum / (float)count;
    }
};

/* Visits the input's elements. */
struct Merge {
    Step step;
    Value input;
    Value output;
    uint32_t rows;

    BH_DEVICE void operator()(uint32_t row, uint32_t column) const
    {
        const bh_gpu_sequence &sequence = step.sequences[step.rows[row].sequence];
        uint32_t index = row - sequence.first_row;
        if (index / rows < sequence.logit_count)
            output.row(sequence.first_logit + index / rows)[index % rows * input.width + column] =
                input.row(row)[column];
    }
};

struct Angles {
    const bh_gpu_row *rows;
    const float *frequencies;
    const uint32_t *axes;
    Value output;
    float magnitude;

    BH_DEVICE void operator()(uint32_t row, uint32_t pair) const
    {
        /* The product is rounded to a float, as it was when the models were trained. */
        float angle = (float)rows[row].positions[axes ? axes[pair] : 0] * frequencies[pair];
        output.row(row)[pair] = cosf(angle) * magnitude;
        output.row(row)[output.width / 2 + pair] = sinf(angle) * magnitude;
    }
};

struct Join {
    struct Part {
        Value input;
        uint32_t first;
        uint32_t stride;
        uint32_t width;

        BH_DEVICE float get(uint32_t row, uint32_t head, uint32_t at) const
        {
            return input.row(row)[first + head * stride + at];
        }
    };

    Part a;
    Part b;
    Value output;

    BH_DEVICE void operator()(uint32_t row, uint32_t column) const
    {
        uint32_t head = column;
        uint32_t at = take_digit(head, a.width + b.width);
        output.row(row)[column] =
            at < a.width ? a.get(row, head, at) : b.get(row, head, at - a.width);
    }
};

struct Elementwise {
    Value a;
    Value b;
    Value c;
    Value output;
    bh_elementwise op;

    BH_DEVICE void operator()(uint32_t row, uint32_t column) const
    {
        float x = a.row(row)[a.width == 1 ? 0 : column] * op.input_scale;
        output.row(row)[column] =
            (activate(op.activation, x, b.get(row, column, 1)) + c.get(row, column, 0)) *
            op.output_scale;
    }
};

struct Normalization {
    Value input;
    Value gate;
    Value residual;
    Value output;
    Norm norm;
    uint32_t width;
};

/* A block for each group of each row. */
__global__ void __launch_bounds__(512) normalize(Normalization op)
{
    uint32_t row = blockIdx.x;
    uint32_t start = take_digit(row, op.input.width / op.width) * op.width;
    NormedRow x(op.input.row(row) + start, op.width, op.norm, {blockDim.x});
    for (uint32_t first = 4 * threadIdx.x; first < op.width; first += 4 * blockDim.x) {
        float four[4];
        x.get_four(first, four);
        BH_UNROLLED (at, 4) {
            uint32_t column = start + first + at;
            if (first + at >= op.width)
                continue;
            if (op.gate.data)
                four[at] = activate(BH_SILU, op.gate.row(row)[column], four[at]);
            op.output.row(row)[column] = four[at] + op.residual.get(row, column, 0);
        }
    }
}

template <typename Visitor> void fill_output(Job &job, const Visitor &visit)
{
    for_each_element(job, job.op.rows, job.op.output.width, visit);
}

Join::Part join_part(const bh_gpu_op &op, int index)
{
    const auto &part = op.op->join.parts[index];
    return {view(op.inputs[index]), (uint32_t)part.first, (uint32_t)part.stride,
            (uint32_t)part.width};
}

} // namespace

void run_given(Job &job)
{
    fill_output(job, Given{view(job.step), view(job.op.output), (uint32_t)job.op.op->given.first});
}

void run_select(Job &job)
{
    fill_output(job, Select{at_address<uint32_t>(job.step.selected), view(job.op.inputs[0]),
                            view(job.op.output)});
}

void run_pool(Job &job)
{
    const bh_gpu_op &op = job.op;
    for_each_element(
        job, job.step.sequence_count, op.output.width,
        Pool{view(job.step).sequences, view(op.inputs[0]), view(op.output), op.op->pool});
}

void run_merge(Job &job)
{
    const bh_gpu_op &op = job.op;
    for_each_element(
        job, job.step.row_count, op.inputs[0].width,
        Merge{view(job.step), view(op.inputs[0]), view(op.output), (uint32_t)op.op->merge.rows});
}

void run_angles(Job &job)
{
    const bh_gpu_op &op = job.op;
    for_each_element(job, op.rows, op.output.width / 2,
                     Angles{view(job.step).rows, at_address<float>(op.vectors[0]),
                            at_address<uint32_t>(op.vectors[1]), view(op.output),
                            op.op->angles.magnitude});
}

void run_join(Job &job)
{
    fill_output(job, Join{join_part(job.op, 0), join_part(job.op, 1), view(job.op.output)});
}

void run_elementwise(Job &job)
{
    const bh_gpu_op &op = job.op;
    fill_output(job, Elementwise{view(op.inputs[0]), view(op.inputs[1]), view(op.inputs[2]),
                                 view(op.output), op.op->elementwise});
}

void run_norm(Job &job)
{
    const bh_gpu_op &op = job.op;
    uint32_t width = (uint32_t)op.op->norm.width;
    launch(
        job, "normalize", normalize,
        {(size_t)op.rows * (op.output.width / width), threads_for_row(width), Team::SHARED_BYTES},
        Normalization{view(op.inputs[0]), view(op.inputs[1]), view(op.inputs[2]), view(op.output),
                      view(op.op->norm, op), width});
}

} // namespace bh
