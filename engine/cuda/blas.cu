/* Finds cuBLAS's few functions that are used, and keeps a handle for each device. */
#include "engine/cuda/blas.cuh"

#include <cublas_v2.h>
#include <dlfcn.h>
#include <stdio.h>

namespace bh
{

struct Blas {
    decltype(&cublasCreate_v2) create;
    decltype(&cublasDestroy_v2) destroy;
    decltype(&cublasSetStream_v2) set_stream;
    decltype(&cublasSetWorkspace_v2) set_workspace;
    decltype(&cublasGetStatusString) describe;
    /* Spelled out, since C++ sees an overload of it. */
    cublasStatus_t (*multiply)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                               const void *, const void *, cudaDataType, int, const void *,
                               cudaDataType, int, const void *, void *, cudaDataType, int,
                               cublasComputeType_t, cublasGemmAlgo_t);
    cublasHandle_t handle;
};

namespace
{

/* What NVIDIA recommends for Hopper. With a workspace of its own, cuBLAS allocates nothing during a
 * step or a recording. */
constexpr size_t WORKSPACE_BYTES = 32 << 20;

template <typename Function> bool find(void *library, const char *name, Function *&function)
{
    function = reinterpret_cast<Function *>(dlsym(library, name));
    return function;
}

bool load(Blas &blas, bh_error *error)
{
    char name[32];
    snprintf(name, sizeof name, "libcublas.so.%d", CUBLAS_VER_MAJOR);
    void *library = dlopen(name, RTLD_LAZY);
    if (library && find(library, "cublasCreate_v2", blas.create) &&
        find(library, "cublasDestroy_v2", blas.destroy) &&
        find(library, "cublasSetStream_v2", blas.set_stream) &&
        find(library, "cublasSetWorkspace_v2", blas.set_workspace) &&
        find(library, "cublasGetStatusString", blas.describe) &&
        find(library, "cublasGemmEx", blas.multiply))
        return true;
    return bh_fail(error, BH_ERROR_SYSTEM,
                   "cannot load cuBLAS (%s); install that of CUDA %d, or add its folder to "
                   "LD_LIBRARY_PATH",
                   dlerror(), CUBLAS_VER_MAJOR);
}

} // namespace

bool open_blas(Device &device, bh_error *error)
{
    Blas &blas = *(device.blas = static_cast<Blas *>(bh_allocate(1, sizeof(Blas))));
    if (!load(blas, error))
        return false;
    void *workspace = reinterpret_cast<void *>(device.allocate(&device, WORKSPACE_BYTES));
    cublasStatus_t status = workspace ? blas.create(&blas.handle) : CUBLAS_STATUS_ALLOC_FAILED;
    /* In this order, since setting the stream takes the workspace away. */
    if (status == CUBLAS_STATUS_SUCCESS)
        status = blas.set_stream(blas.handle, device.streams[BH_GPU_STEPS]);
    if (status == CUBLAS_STATUS_SUCCESS)
        status = blas.set_workspace(blas.handle, workspace, WORKSPACE_BYTES);
    if (status == CUBLAS_STATUS_SUCCESS)
        return true;
    return bh_fail(error, status == CUBLAS_STATUS_ALLOC_FAILED ? BH_ERROR_MEMORY : BH_ERROR_SYSTEM,
                   "cannot start cuBLAS: %s; see with nvidia-smi whether other programs fill the "
                   "GPU, or choose another with -dev",
                   blas.describe(status));
}

void close_blas(Device &device)
{
    if (device.blas && device.blas->handle)
        device.blas->destroy(device.blas->handle);
    free(device.blas);
}

void multiply_with_blas(Job &job, const BlasProduct &product)
{
    if (job.is_dry())
        job.needs->add_kernel("cuBLAS");
    if (job.is_dry() || job.device.is_lost)
        return;
    const Blas &blas = *job.device.blas;
    const float one = 1;
    const float zero = 0;
    cudaDataType type = product.is_half ? CUDA_R_16F : CUDA_R_32F;
    int columns = (int)product.columns;
    /* Our rows are its columns. */
    cublasStatus_t status = blas.multiply(
        blas.handle, CUBLAS_OP_T, CUBLAS_OP_N, (int)product.rows, (int)product.tokens, columns,
        &one, product.weights, type, columns, product.inputs, type, columns, &zero, product.sums,
        CUDA_R_32F, (int)product.sums_stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (status != CUBLAS_STATUS_SUCCESS)
        job.device.lose("multiplying with cuBLAS", blas.describe(status));
}

} // namespace bh
