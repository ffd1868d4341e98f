/* cuBLAS, which is loaded when a device is opened: listing devices does not need it. */
#pragma once

#include "engine/cuda/device.cuh"

namespace bh
{

/* sums[token][row] = inputs[token] . weights[row], accumulated in float32. */
struct BlasProduct {
    bool is_half; /* both operands are F16, rather than F32 */
    const void *weights;
    const void *inputs;
    uint32_t columns; /* of both, and the distance between their rows */
    uint32_t rows;
    uint32_t tokens;
    float *sums;
    size_t sums_stride;
};

/* For the current device, on its queue of steps. */
bool open_blas(Device &device, bh_error *error);
void close_blas(Device &device);
void multiply_with_blas(Job &job, const BlasProduct &product);

} // namespace bh
