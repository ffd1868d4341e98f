/* The stand-in's tensor cores and cuBLAS. */
#include <cublas_v2.h>
#include <mma.h>

#include "tests/unit/cuda/stand_in/internals.h"

namespace stand_in
{
namespace
{

constexpr uint32_t SIDE = 16;
/* As many as a lane may load before the warp's other lanes get their turn. */
constexpr uint32_t KEPT_OPERANDS = 256;

using Four = float __attribute__((vector_size(16), aligned(4), may_alias));

struct Operand {
    uint32_t number;
    const __half *first;
    uint32_t pitch;
    float elements[SIDE][SIDE];
};

Operand operands[MOST_THREADS / WARP][KEPT_OPERANDS];
uint32_t warp_loads[MOST_THREADS / WARP];
uint32_t thread_loads[MOST_THREADS];

void check_matrix(const void *first, size_t pitch_bytes)
{
    count_collective_call();
    if (settings.capability < 70)
        fault("sm_%ld has no tensor cores", settings.capability);
    if (reinterpret_cast<uintptr_t>(first) % 32 != 0 || pitch_bytes % 16 != 0)
        fault("wmma needs an address that 32 divides and a pitch that 16 does, not %p and %zu",
              first, pitch_bytes);
}

__attribute__((no_sanitize("address", "undefined"))) const Operand &operand_of(uint32_t number)
{
    const Operand &operand = operands[threadIdx.x / WARP][number % KEPT_OPERANDS];
    if (operand.number != number)
        fault("an operand of wmma was not loaded, or too long ago");
    return operand;
}

/* A lane has half a row of an accumulator. */
uint32_t own_row()
{
    return (threadIdx.x * 5 + 3) % SIDE;
}

uint32_t own_column()
{
    return threadIdx.x / SIDE % 2 ? 0 : SIDE / 2;
}

} // namespace

void forget_operands(uint32_t threads)
{
    memset(warp_loads, 0, sizeof warp_loads);
    memset(thread_loads, 0, threads * sizeof *thread_loads);
}

uint32_t load_operand(const __half *first, uint32_t pitch, bool is_transposed)
{
    check_matrix(first, pitch * sizeof *first);
    uint32_t warp = threadIdx.x / WARP;
    uint32_t number = ++thread_loads[threadIdx.x];
    if (number <= warp_loads[warp]) {
        const Operand &loaded = operand_of(number);
        if (loaded.first != first || loaded.pitch != pitch)
            fault("the lanes of a warp load different operands");
        return number;
    }
    Operand &operand = operands[warp][number % KEPT_OPERANDS];
    operand.number = warp_loads[warp] = number;
    operand.first = first;
    operand.pitch = pitch;
    for (uint32_t line = 0; line < SIDE; line++)
        for (uint32_t at = 0; at < SIDE; at++)
            (is_transposed ? operand.elements[at][line] : operand.elements[line][at]) =
                __half2float(first[line * pitch + at]);
    return number;
}

void load_sums(float (&sums)[8], const float *first, uint32_t pitch)
{
    check_matrix(first, pitch * sizeof *first);
    memcpy(sums, first + own_row() * pitch + own_column(), sizeof sums);
}

void store_sums(const float (&sums)[8], float *first, uint32_t pitch)
{
    check_matrix(first, pitch * sizeof *first);
    memcpy(first + own_row() * pitch + own_column(), sums, sizeof sums);
}

__attribute__((no_sanitize("address", "undefined"), optimize("O2"))) void
multiply_operands(float (&sums)[8], uint32_t left, uint32_t right)
{
    count_collective_call();
    const float *row = operand_of(left).elements[own_row()];
    const Four *columns =
        reinterpret_cast<const Four *>(operand_of(right).elements[0] + own_column());
    Four *halves = reinterpret_cast<Four *>(sums);
    Four low = halves[0];
    Four high = halves[1];
    for (uint32_t at = 0; at < SIDE; at++, columns += SIDE / 4) {
        low += row[at] * columns[0];
        high += row[at] * columns[1];
    }
    halves[0] = low;
    halves[1] = high;
}

namespace
{

struct Rows {
    const void *first;
    cudaDataType type;
    int count;
    int width;
    int pitch;

    void check(int device, const char *what) const
    {
        size_t size = type == CUDA_R_16F ? sizeof(__half) : sizeof(float);
        if (count <= 0 || width <= 0 || pitch < width || reinterpret_cast<uintptr_t>(first) % size)
            fault("%s has %d rows of %d, %d apart, at %p", what, count, width, pitch, first);
        check_device_range(device, first, ((size_t)(count - 1) * pitch + width) * size, what);
    }

    /* Padded with zeros to `padded`. */
    std::vector<float> floats(size_t padded) const
    {
        std::vector<float> all(count * padded);
        for (size_t row = 0; row < (size_t)count; row++)
            for (size_t at = 0, from = row * pitch; at < (size_t)width; at++, from++)
                all[row * padded + at] =
                    type == CUDA_R_16F ? __half2float(static_cast<const __half *>(first)[from])
                                       : static_cast<const float *>(first)[from];
        return all;
    }
};

__attribute__((no_sanitize("address", "undefined"), noinline)) float
dot(const float *a, const float *b, size_t count)
{
    Four sums[2] = {};
    for (size_t at = 0; at < count; at += 8) {
        sums[0] +=
            *reinterpret_cast<const Four *>(a + at) * *reinterpret_cast<const Four *>(b + at);
        sums[1] += *reinterpret_cast<const Four *>(a + at + 4) *
                   *reinterpret_cast<const Four *>(b + at + 4);
    }
    sums[0] += sums[1];
    return sums[0][0] + sums[0][1] + sums[0][2] + sums[0][3];
}

void multiply(Rows a, Rows b, float *sums, size_t pitch)
{
    size_t padded = ((size_t)a.width + 7) / 8 * 8;
    std::vector<float> left = a.floats(padded);
    std::vector<float> right = b.floats(padded);
    for (size_t row = 0; row < (size_t)b.count; row++)
        for (size_t at = 0; at < (size_t)a.count; at++)
            sums[row * pitch + at] = dot(&left[at * padded], &right[row * padded], padded);
}

cublasStatus_t status_of(const Call &call)
{
    return call.status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

} // namespace
} // namespace stand_in

using namespace stand_in;

__half2_raw __floats2half2_rn(float low, float high)
{
    return {bh_half_from_float(low), bh_half_from_float(high)};
}

struct cublasContext {
    int device;
    cudaStream_t stream;
    bool has_workspace;
};

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle)
{
    Call call;
    if (call.status == cudaSuccess)
        *handle = new cublasContext{call.device};
    return status_of(call);
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle)
{
    delete handle;
    return status_of(Call());
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream)
{
    *handle = {handle->device, stream};
    return status_of(Call());
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace, size_t bytes)
{
    Call call;
    check_device_range(handle->device, workspace, bytes, "cuBLAS's workspace");
    handle->has_workspace = true;
    return status_of(call);
}

const char *cublasGetStatusString(cublasStatus_t status)
{
    return status == CUBLAS_STATUS_ALLOC_FAILED ? "the resource allocation failed"
                                                : "the function failed to launch on the GPU";
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation,
                            cublasOperation_t b_operation, int m, int n, int k, const void *alpha,
                            const void *a, cudaDataType a_type, int a_pitch, const void *b,
                            cudaDataType b_type, int b_pitch, const void *beta, void *c,
                            cudaDataType c_type, int c_pitch, cublasComputeType_t, cublasGemmAlgo_t)
{
    Call call;
    if (handle->device != call.device || device_of(handle->stream) != call.device ||
        !handle->has_workspace)
        fault("cuBLAS's handle is for another device, or has no workspace");
    if (a_operation != CUBLAS_OP_T || b_operation != CUBLAS_OP_N || a_type != b_type ||
        c_type != CUDA_R_32F || *static_cast<const float *>(alpha) != 1 ||
        *static_cast<const float *>(beta) != 0)
        fault("this kind of product is not emulated");
    Rows left = {a, a_type, m, k, a_pitch};
    Rows right = {b, b_type, n, k, b_pitch};
    left.check(call.device, "cuBLAS's A");
    right.check(call.device, "cuBLAS's B");
    Rows{c, c_type, n, m, c_pitch}.check(call.device, "cuBLAS's C");
    if (call.status == cudaSuccess)
        enqueue(handle->stream, [=] { multiply(left, right, static_cast<float *>(c), c_pitch); });
    return status_of(call);
}

/* The linker sends the module's search for the library here. */

extern "C" void *__wrap_dlopen(const char *name, int)
{
    return strcmp(name, "libcublas.so.13") == 0 && !settings.lacks_blas ? &settings : nullptr;
}

extern "C" const char *__wrap_dlerror()
{
    return "libcublas.so.13: cannot open shared object file";
}

extern "C" void *__wrap_dlsym(void *, const char *name)
{
#define FUNCTION(function)                              \
    {                                                   \
#function, reinterpret_cast < void *>(function) \
    }
    const std::pair<const char *, void *> functions[] = {
        FUNCTION(cublasCreate_v2),       FUNCTION(cublasDestroy_v2),
        FUNCTION(cublasSetStream_v2),    FUNCTION(cublasSetWorkspace_v2),
        FUNCTION(cublasGetStatusString), FUNCTION(cublasGemmEx),
    };
    for (const auto &[known, function] : functions)
        if (strcmp(known, name) == 0)
            return function;
    return nullptr;
}
