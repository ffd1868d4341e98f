/* The stand-in's cuBLAS: one product, of a transposed matrix with a plain one, into floats. */
#pragma once

#include <cuda_runtime.h>

#define CUBLAS_VER_MAJOR 13

using cublasHandle_t = struct cublasContext *;

enum cublasStatus_t {
    CUBLAS_STATUS_SUCCESS,
    CUBLAS_STATUS_ALLOC_FAILED,
    CUBLAS_STATUS_EXECUTION_FAILED,
};

enum cublasOperation_t {
    CUBLAS_OP_N,
    CUBLAS_OP_T,
};

enum cudaDataType {
    CUDA_R_32F,
    CUDA_R_16F,
};

enum cublasComputeType_t {
    CUBLAS_COMPUTE_32F,
};

enum cublasGemmAlgo_t {
    CUBLAS_GEMM_DEFAULT,
};

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle);
cublasStatus_t cublasDestroy_v2(cublasHandle_t handle);
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream);
cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace, size_t bytes);
const char *cublasGetStatusString(cublasStatus_t status);
cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation,
                            cublasOperation_t b_operation, int m, int n, int k, const void *alpha,
                            const void *a, cudaDataType a_type, int a_pitch, const void *b,
                            cudaDataType b_type, int b_pitch, const void *beta, void *c,
                            cudaDataType c_type, int c_pitch, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm);
