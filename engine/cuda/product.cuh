/* A product of matrices with rows: a matmul, or a layer of experts. There are three ways to it.
 *
 *     gemv.cu    a few rows: dp4a straight from the panels, all in one launch
 *     tiles.cu   tens of rows, and experts: weights decoded into shared memory for tensor cores
 *     cuBLAS     many rows: weights decoded into the scratch
 *
 * The latter two start by staging the inputs, and leave bare sums for a last kernel to finish.
 *
 * Each row has `fan` slots, which are heads or chosen experts. A pair is one slot of one row. It is
 * multiplied by one part of the matrices, and a group is some pairs that share that part. */
#pragma once

#include "engine/cuda/weights.cuh"

namespace bh
{

constexpr uint32_t TILE_PAIRS = 64;
constexpr uint32_t GEMV_PAIRS = 4;
/* F16 rows are padded to whole spans of columns. Within one, the eight columns that are piece p
 * of run r lie at 8 (4 p + r), so that lanes which decode neighbouring runs write side by side.
 * Weights and inputs are shuffled alike, which leaves their products as they are. */
constexpr uint32_t SPAN = 4 * RUN;

BH_DEVICE uint32_t place_in_span(uint32_t run, uint32_t piece)
{
    return 8 * (4 * piece + run);
}

struct Group {
    uint32_t part;
    uint32_t first;
    uint32_t count; /* may be 0 */
};

struct Pairs {
    uint32_t rows;
    uint32_t fan;
    uint32_t group_size; /* at most */
    uint32_t group_count;
    uint32_t parts;
    Value route; /* each pair's part; if it is absent, that is its slot */
    /* For routed groups of several: they, and the pairs in their order. */
    const Group *groups;
    const uint32_t *order;

    BH_ANYWHERE uint32_t count() const
    {
        return rows * fan;
    }

    BH_DEVICE uint32_t part_of(uint32_t pair) const
    {
        /* A row that nothing wrote must not send a kernel astray. */
        return route.data ? least(__float2uint_rz(route.row(pair / fan)[pair % fan]), parts - 1)
                          : pair % fan;
    }

    BH_DEVICE Group group(uint32_t index) const
    {
        if (groups)
            return groups[index];
        if (route.data)
            return {part_of(index), index, 1};
        uint32_t first = index / fan * group_size;
        return {index % fan, first, least(rows - first, group_size)};
    }

    BH_DEVICE uint32_t pair(Group group, uint32_t member) const
    {
        if (order)
            return order[group.first + member];
        return route.data ? group.first : (group.first + member) * fan + group.part;
    }
};

struct Product {
    Pairs pairs;
    Value input;
    uint32_t slot_stride; /* from one slot's input to the next */
    uint32_t columns;
    Norm norm;
    Matrix matrices[BH_MATMUL_MATRICES];
    uint32_t first_columns[BH_MATMUL_MATRICES]; /* of each matrix's output */
    uint32_t matrix_count;
    bh_activation activation;
    bool is_gated;
    Value residual;
    Value output;

    void add(const Matrix &matrix, uint32_t first_column)
    {
        matrices[matrix_count] = matrix;
        first_columns[matrix_count++] = first_column;
    }

    BH_DEVICE const float *input_of(uint32_t pair) const
    {
        return input.row(pair / pairs.fan) + pair % pairs.fan * slot_stride;
    }

    BH_DEVICE float biased(uint32_t index, uint32_t part, uint32_t row, float sum) const
    {
        const Matrix &matrix = matrices[index];
        return matrix.bias ? sum + matrix.bias[(size_t)part * matrix.rows + row] : sum;
    }

    /* Writes the result for one row of a matrix. `up` is the second's sum, where the first gates.
     */
    BH_DEVICE void emit(uint32_t index, uint32_t pair, uint32_t part, uint32_t row, float sum,
                        float up) const
    {
        uint32_t column = first_columns[index] + pair % pairs.fan * matrices[index].rows + row;
        float result = activate(activation, biased(index, part, row, sum),
                                is_gated ? biased(1, part, row, up) : 1);
        output.row(pair / pairs.fan)[column] = result + residual.get(pair / pairs.fan, column, 0);
    }

    /* Counts the matrices' rows in units of `size`, and finds the matrix that has unit number
     * `unit`, which becomes a number within it. */
    BH_DEVICE uint32_t find_matrix(uint32_t &unit, uint32_t size) const
    {
        uint32_t index = 0;
        for (; index + 1 < matrix_count && unit >= divide_up(matrices[index].rows, size); index++)
            unit -= divide_up(matrices[index].rows, size);
        return index;
    }

    uint32_t count_units(uint32_t size) const
    {
        uint32_t units = 0;
        for (uint32_t index = 0; index < matrix_count; index++)
            units += divide_up(matrices[index].rows, size);
        return units;
    }
};

/* The inputs after their norm. As F16, each row is scaled to fit, since a model's may not. */
struct Staged {
    void *rows; /* F16 in spans, or plain floats */
    float *scales;
    uint32_t pitch;
    uint32_t pairs_per_row; /* slots that have the same input share a row */
};

/* A matrix's bare sums. They are in the output's own place where they can be. */
struct Sums {
    float *data;
    size_t split_stride;
    uint32_t row_stride;
    uint32_t slot_stride;

    BH_DEVICE float *of(uint32_t pair, uint32_t fan) const
    {
        return data + (size_t)(pair / fan) * row_stride + pair % fan * slot_stride;
    }
};

struct StagedProduct {
    Product product;
    Staged staged;
    Sums sums[BH_MATMUL_MATRICES];
    uint32_t splits; /* of the columns */
};

enum class Way {
    GEMV,
    TILES,
    BLAS_HALVES,
    BLAS_FLOATS,
};

/* product.cu */
bool needs_floats(const bh_gpu_matrix &matrix);
/* The pairs are grouped already, in groups that suit the way. */
void multiply(Job &job, const Product &product, Way way);

/* gemv.cu */
void multiply_directly(Job &job, const Product &product);

/* tiles.cu */
uint32_t count_tile_splits(const Device &device, const Product &product);
void multiply_tiles(Job &job, const StagedProduct &product);
/* `rows` from `first_row` on, which starts a panel, as F16 in spans. It fills whole panels. */
void decode_halves(Job &job, const Matrix &matrix, uint32_t first_row, uint32_t rows,
                   __half *halves);

/* lookup.cu */
void decode_floats(Job &job, const Matrix &matrix, uint32_t first_row, uint32_t rows,
                   float *floats);

} // namespace bh
