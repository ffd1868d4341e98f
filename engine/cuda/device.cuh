/* An open GPU, and how an op's host code launches kernels on it.
 *
 * Each op is one function of a Job. The same function first runs dry, with no launch and no
 * address, which tells how much scratch it takes and whether the GPU can run it at all. */
#pragma once

#include <atomic>
#include <cuda_runtime.h>

/* C has a keyword for it. */
#define _Noreturn [[noreturn]]
extern "C" {
#include "engine/plan/gpu.h"
}

namespace bh
{

struct Blas;

struct Device : bh_gpu {
    int index;
    uint32_t processors;
    uint32_t shared_bytes; /* the most that a block can have */
    bool has_tensor_cores;
    cudaStream_t streams[BH_GPU_QUEUES];
    Blas *blas;
    bh_address grid_points; /* bh_grid_points */
    BH_LIST(void *) allocations;
    BH_LIST(void *) stagings;
    char kernels_name[32];

    /* Both queues' threads may fail at once. The first to claim the text writes it. */
    std::atomic<bool> is_lost;
    std::atomic<bool> has_failure;
    char failure[256];

    /* Keeps the first failure. */
    void lose(const char *action, const char *reason);
    bool check(cudaError_t status, const char *action);
};

/* What dry runs of an op have found. */
struct Needs {
    size_t scratch_bytes;
    const char *obstacle; /* why this GPU cannot run it, or NULL */
    char kernels[128];

    void add_kernel(const char *name);
};

struct Job {
    Device &device;
    const bh_gpu_op &op;
    const bh_gpu_step &step;
    Needs *needs; /* in a dry run alone */
    size_t scratch_used;

    bool is_dry() const
    {
        return needs;
    }

    template <typename T> T *take_scratch(size_t count)
    {
        /* Not 0 even in a dry run, where a null pointer would stand for something absent. */
        bh_address address = (needs ? bh_address{BH_GPU_ALIGNMENT} : op.scratch) + scratch_used;
        scratch_used += (count * sizeof(T) + BH_GPU_ALIGNMENT - 1) & ~size_t{BH_GPU_ALIGNMENT - 1};
        if (needs && scratch_used > needs->scratch_bytes)
            needs->scratch_bytes = scratch_used;
        return reinterpret_cast<T *>(address);
    }
};

/* Grids have one axis, since only the first is long enough for every shape. */
struct Grid {
    size_t blocks;
    uint32_t threads;
    size_t shared_bytes;
};

constexpr uint32_t ORDINARY_SHARED_BYTES = 48 << 10; /* a kernel must ask for more than this */

template <typename Arguments>
void launch(Device &device, void (*kernel)(Arguments), Grid grid, Arguments arguments)
{
    if (grid.blocks > INT32_MAX)
        device.lose("launching a kernel", "the step is too large; lower -ub");
    if (device.is_lost || grid.blocks == 0)
        return;
    if (grid.shared_bytes > ORDINARY_SHARED_BYTES)
        device.check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          (int)device.shared_bytes),
                     "enlarging a kernel's shared memory");
    void *list[] = {&arguments};
    device.check(cudaLaunchKernel(kernel, dim3((uint32_t)grid.blocks), dim3(grid.threads), list,
                                  grid.shared_bytes, device.streams[BH_GPU_STEPS]),
                 "launching a kernel");
}

template <typename Arguments>
void launch(Job &job, const char *name, void (*kernel)(Arguments), Grid grid,
            const Arguments &arguments)
{
    if (!job.is_dry()) {
        launch(job.device, kernel, grid, arguments);
        return;
    }
    job.needs->add_kernel(name);
    if (grid.shared_bytes > job.device.shared_bytes)
        job.needs->obstacle = "it needs more shared memory than this GPU has";
}

/* ops.cu */
Needs rehearse_op(Device &device, bh_gpu_op op, const bh_gpu_step &largest);
void run_op(Device &device, const bh_gpu_op &op, const bh_gpu_step &step);

/* select.cu */
void select_best(Device &device, bh_gpu_value logits, uint32_t rows, bh_address candidates);
/* Of one kernel on the current device, which speaks for all. It fails if none was built for it. */
cudaError_t get_kernel_attributes(cudaFuncAttributes *attributes);

} // namespace bh
