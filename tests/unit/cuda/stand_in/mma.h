/* The stand-in's wmma, for 16 x 16 x 16 in F16 with float sums.
 *
 * No call waits for the other lanes, so none hides a missing barrier. The first lane to load an
 * operand reads all of it, and the others must ask for the same. A lane's share of an accumulator
 * is shuffled, so that a kernel which assumes a layout goes wrong. */
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

namespace stand_in
{

/* Returns the operand's number among its warp's. */
uint32_t load_operand(const __half *first, uint32_t pitch, bool is_transposed);
void load_sums(float (&sums)[8], const float *first, uint32_t pitch);
void store_sums(const float (&sums)[8], float *first, uint32_t pitch);
void multiply_operands(float (&sums)[8], uint32_t left, uint32_t right);

} // namespace stand_in

namespace nvcuda::wmma
{

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;

enum layout_t {
    mem_row_major,
};

template <typename Use, int M, int N, int K, typename T, typename Layout = void> struct fragment;

template <typename Use, typename Layout> struct fragment<Use, 16, 16, 16, __half, Layout> {
    uint32_t number;
};

template <> struct fragment<accumulator, 16, 16, 16, float> {
    static constexpr int num_elements = 8;
    float x[num_elements];
};

template <typename Use, typename Layout> using operand = fragment<Use, 16, 16, 16, __half, Layout>;
using sums = fragment<accumulator, 16, 16, 16, float>;

template <typename Use, typename Layout>
void load_matrix_sync(operand<Use, Layout> &loaded, const __half *first, unsigned pitch)
{
    loaded.number = stand_in::load_operand(first, pitch, __is_same(Layout, col_major));
}

inline void load_matrix_sync(sums &loaded, const float *first, unsigned pitch, layout_t)
{
    stand_in::load_sums(loaded.x, first, pitch);
}

inline void store_matrix_sync(float *first, const sums &stored, unsigned pitch, layout_t)
{
    stand_in::store_sums(stored.x, first, pitch);
}

inline void fill_fragment(sums &filled, float value)
{
    for (float &element : filled.x)
        element = value;
}

template <typename Left, typename Right>
void mma_sync(sums &result, const operand<matrix_a, Left> &left,
              const operand<matrix_b, Right> &right, const sums &before)
{
    result = before;
    stand_in::multiply_operands(result.x, left.number, right.number);
}

} // namespace nvcuda::wmma
