/* What all kernels share: views of their arguments, reductions, activations and norms.
 *
 * Kernels keep to what the tests' stand-in for CUDA can check. Shared memory is dynamic, a block is
 * whole warps, and every thread of a warp or a block reaches each of its shuffles or barriers. */
#pragma once

#include <cuda_fp16.h>
#include <math.h>

#include "engine/cuda/ops.cuh"

#define BH_DEVICE __device__ __forceinline__
#define BH_ANYWHERE __host__ __device__ __forceinline__
/* An array stays in registers only if every index into it is a constant. */
#define BH_UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

/* Kernels that use tensor cores are empty in a build for a GPU without them, and never launched. */
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 700
#define BH_TENSOR_CORES 1
#endif

extern __shared__ __align__(128) uint8_t bh_shared_memory[];

namespace bh
{

constexpr uint32_t WARP = 32;
constexpr uint32_t ALL_LANES = 0xFFFFFFFF;

template <typename T> BH_DEVICE T *shared_at(uint32_t offset)
{
    return reinterpret_cast<T *>(bh_shared_memory + offset);
}

template <typename T> BH_ANYWHERE T *at_address(bh_address address)
{
    return reinterpret_cast<T *>(address);
}

/* Of memory that no thread of this launch writes. */
template <typename T> BH_DEVICE T load(const void *address)
{
    return __ldg(static_cast<const T *>(address));
}

BH_DEVICE void prefetch([[maybe_unused]] const void *address)
{
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

BH_ANYWHERE uint32_t least(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

BH_ANYWHERE uint32_t most(uint32_t a, uint32_t b)
{
    return a > b ? a : b;
}

BH_ANYWHERE uint32_t divide_up(uint32_t value, uint32_t unit)
{
    return (value + unit - 1) / unit;
}

BH_ANYWHERE uint32_t round_up(uint32_t value, uint32_t unit)
{
    return divide_up(value, unit) * unit;
}

/* Takes the lowest digit off an index that counts through several axes. */
BH_DEVICE uint32_t take_digit(uint32_t &index, uint32_t base)
{
    uint32_t digit = index % base;
    index /= base;
    return digit;
}

struct Value {
    float *data; /* NULL if it is absent */
    uint32_t stride;
    uint32_t width;

    BH_ANYWHERE float *row(size_t index) const
    {
        return data + index * stride;
    }

    BH_DEVICE float get(size_t index, uint32_t column, float absent) const
    {
        return data ? row(index)[column] : absent;
    }
};

inline Value view(bh_gpu_value value)
{
    return {at_address<float>(value.address), value.stride, value.width};
}

struct Step {
    const bh_gpu_row *rows;
    const bh_gpu_sequence *sequences;
    const bh_address *pages;
    Value given;
};

inline Step view(const bh_gpu_step &step)
{
    return {at_address<bh_gpu_row>(step.rows),
            at_address<bh_gpu_sequence>(step.sequences),
            at_address<bh_address>(step.pages),
            {at_address<float>(step.given), step.given_stride, step.given_stride}};
}

/* Elements `first` to `first` + 3, with zeros from `width` on. A slice may start anywhere. */
BH_DEVICE void load_four(const float *row, uint32_t first, uint32_t width, float (&four)[4])
{
    if (first + 4 <= width && reinterpret_cast<uintptr_t>(row + first) % sizeof(float4) == 0) {
        float4 loaded = load<float4>(row + first);
        four[0] = loaded.x;
        four[1] = loaded.y;
        four[2] = loaded.z;
        four[3] = loaded.w;
        return;
    }
    BH_UNROLLED (at, 4)
        four[at] = first + at < width ? load<float>(row + first + at) : 0;
}

BH_DEVICE float float_from_half(uint32_t bits)
{
    return __half2float(__ushort_as_half((unsigned short)bits));
}

/* Eight floats as F16. */
BH_DEVICE uint4 pack_halves(const float (&floats)[8])
{
    uint32_t words[4];
    BH_UNROLLED (at, 4) {
        __half2_raw pair = __floats2half2_rn(floats[2 * at], floats[2 * at + 1]);
        words[at] = pair.x | (uint32_t)pair.y << 16;
    }
    return make_uint4(words[0], words[1], words[2], words[3]);
}

/* Compared as integers, magnitudes keep their order and a NaN is the largest, so it is not lost. */
BH_DEVICE uint32_t magnitude_bits(float value)
{
    return __float_as_uint(value) & 0x7FFFFFFF;
}

/* Above 0, in the floats' order, with NaNs on top. */
BH_DEVICE uint32_t ordered_bits(float value)
{
    uint32_t magnitude = magnitude_bits(value);
    if (magnitude > 0x7F800000)
        return 0xFFFFFFFF;
    return value < 0 ? 0x80000000 - magnitude : 0x80000000 + magnitude;
}

struct Sum {
    BH_DEVICE float operator()(float a, float b) const
    {
        return a + b;
    }
};

struct Largest {
    BH_DEVICE float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }

    BH_DEVICE uint32_t operator()(uint32_t a, uint32_t b) const
    {
        return most(a, b);
    }
};

/* Over each run of `lanes` lanes, a power of two. */
template <typename Combine, typename T> BH_DEVICE T reduce_lanes(T value, uint32_t lanes = WARP)
{
    for (uint32_t apart = lanes / 2; apart > 0; apart /= 2)
        value = Combine()(value, __shfl_xor_sync(ALL_LANES, value, apart));
    return value;
}

/* Sums each of the values over COUNT lanes that lie APART from each other, with fewer shuffles than
 * one at a time would take. The nth of those lanes gets the nth sum. */
template <uint32_t APART = 1, int COUNT> BH_DEVICE float scatter_sums(const float (&values)[COUNT])
{
    if constexpr (COUNT == 1) {
        return values[0];
    } else {
        constexpr int HALF = COUNT / 2;
        bool is_upper = threadIdx.x & HALF * APART;
        float kept[HALF];
        BH_UNROLLED (at, HALF)
            kept[at] =
                (is_upper ? values[HALF + at] : values[at]) +
                __shfl_xor_sync(ALL_LANES, is_upper ? values[at] : values[HALF + at], HALF * APART);
        return scatter_sums<APART>(kept);
    }
}

/* Consecutive warps that work on one row. All teams of a block reduce together. */
struct Team {
    static constexpr uint32_t SHARED_BYTES = WARP * sizeof(float); /* the block's first */

    uint32_t size;

    BH_DEVICE uint32_t member() const
    {
        return threadIdx.x % size;
    }

    template <typename Combine> BH_DEVICE float reduce(float value) const
    {
        value = reduce_lanes<Combine>(value);
        if (size == WARP)
            return value;
        float *of_warps = shared_at<float>(0);
        if (threadIdx.x % WARP == 0)
            of_warps[threadIdx.x / WARP] = value;
        __syncthreads();
        of_warps += (threadIdx.x - member()) / WARP;
        value = of_warps[0];
        for (uint32_t warp = 1; warp < size / WARP; warp++)
            value = Combine()(value, of_warps[warp]);
        __syncthreads();
        return value;
    }
};

BH_DEVICE float sigmoid(float x)
{
    return 1 / (1 + expf(-x));
}

BH_DEVICE float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

/* activation(x) * up. */
BH_DEVICE float activate(bh_activation activation, float x, float up)
{
    switch (activation) {
    case BH_IDENTITY:
        break;
    case BH_SILU:
        return x * sigmoid(x) * up;
    case BH_GELU: /* (1 + tanh(u)) / 2 is sigmoid(2 u) */
        return x * sigmoid(1.5957691216F * (x + 0.044715F * x * x * x)) * up;
    case BH_EXACT_GELU:
        return x / 2 * (1 + erff(x * 0.70710678119F)) * up;
    case BH_QUICK_GELU:
        return x * sigmoid(1.702F * x) * up;
    case BH_SIGMOID:
        return sigmoid(x) * up;
    case BH_TANH:
        return tanhf(x) * up;
    case BH_SOFTPLUS:
        return softplus(x) * up;
    case BH_CLAMPED_SILU: /* by comparisons, since fminf() would drop a NaN */
        x = x > 7 ? 7 : x;
        return x * sigmoid(1.702F * x) * ((up > 7 ? 7 : up < -7 ? -7 : up) + 1);
    }
    return x * up;
}

struct Norm {
    bh_norm_kind kind;
    float epsilon;
    const float *weight;
    const float *bias;
};

inline Norm view(const bh_norm &norm, const bh_gpu_op &op)
{
    return {norm.kind, norm.epsilon, at_address<float>(op.vectors[0]),
            at_address<float>(op.vectors[1])};
}

/* A row as it is after a norm, which may be none. */
struct NormedRow {
    const float *x;
    uint32_t width;
    Norm norm;
    float mean;
    float factor;

    /* The whole block makes its rows together. */
    BH_DEVICE NormedRow(const float *row, uint32_t row_width, const Norm &row_norm, Team team)
        : x(row), width(row_width), norm(row_norm), mean(0), factor(1)
    {
        if (norm.kind == BH_NORM_NONE)
            return;
        if (norm.kind == BH_NORM_LAYER)
            mean = team.reduce<Sum>(own_sum(team, false)) / (float)width;
        float squares = team.reduce<Sum>(own_sum(team, true));
        factor = 1 / sqrtf(squares / (norm.kind == BH_NORM_L2 ? 1 : (float)width) + norm.epsilon);
    }

    BH_DEVICE float own_sum(Team team, bool of_squares) const
    {
        float sum = 0;
        for (uint32_t first = 4 * team.member(); first < width; first += 4 * team.size) {
            float four[4];
            load_four(x, first, width, four);
            BH_UNROLLED (at, 4) {
                float centred = first + at < width ? four[at] - mean : 0;
                sum += of_squares ? centred * centred : centred;
            }
        }
        return sum;
    }

    /* As load_four(). */
    BH_DEVICE void get_four(uint32_t first, float (&four)[4]) const
    {
        load_four(x, first, width, four);
        if (norm.kind == BH_NORM_NONE)
            return;
        float weights[4] = {1, 1, 1, 1};
        float biases[4] = {};
        if (norm.weight)
            load_four(norm.weight, first, width, weights);
        if (norm.bias)
            load_four(norm.bias, first, width, biases);
        BH_UNROLLED (at, 4)
            four[at] =
                first + at < width ? (four[at] - mean) * factor * weights[at] + biases[at] : 0;
    }
};

/* A block for each row: enough warps for four elements a thread, up to a limit. */
inline uint32_t threads_for_row(uint32_t width)
{
    return least(round_up(divide_up(width, 4), WARP), 512);
}

constexpr uint32_t ELEMENT_THREADS = 256;

template <typename Visitor> struct Elements {
    Visitor visit;
    uint32_t width;
};

template <typename Visitor> __global__ void visit_elements(Elements<Visitor> elements)
{
    uint32_t row = blockIdx.x;
    uint32_t column =
        take_digit(row, divide_up(elements.width, blockDim.x)) * blockDim.x + threadIdx.x;
    if (column < elements.width)
        elements.visit(row, column);
}

/* Calls visit(row, column), with a thread for each. */
template <typename Visitor>
void for_each_element(Job &job, uint32_t rows, uint32_t width, const Visitor &visit)
{
    uint32_t threads = least(round_up(width, WARP), ELEMENT_THREADS);
    launch(job, "visit_elements", visit_elements<Visitor>,
           {(size_t)rows * divide_up(width, threads), threads, 0}, Elements<Visitor>{visit, width});
}

} // namespace bh
