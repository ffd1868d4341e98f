/* Runs an op's host function, dry or for real. */
#include "engine/cuda/ops.cuh"

#include <stdio.h>
#include <string.h>

namespace bh
{
namespace
{

/* In the order of bh_op_kind. */
void (*const ops[])(Job &job) = {
    run_embed,  run_given,  run_select, run_pool,      run_merge,       run_norm,
    run_matmul, run_angles, run_rope,   run_attention, run_route,       run_experts,
    run_conv,   run_scan,   run_delta,  run_join,      run_elementwise,
};
static_assert(sizeof ops / sizeof ops[0] == BH_OP_KINDS, "an op has no kernel");

} // namespace

void Needs::add_kernel(const char *name)
{
    size_t length = strlen(kernels);
    if (!strstr(kernels, name))
        snprintf(kernels + length, sizeof kernels - length, "%s%s", length ? ", " : "", name);
}

Needs rehearse_op(Device &device, bh_gpu_op op, const bh_gpu_step &largest)
{
    Needs needs = {};
    for (; op.rows > 0; op.rows = op.rows > MOST_SPLIT_ROWS ? MOST_SPLIT_ROWS : op.rows - 1) {
        Job job = {device, op, largest, &needs};
        ops[op.op->kind](job);
    }
    return needs;
}

void run_op(Device &device, const bh_gpu_op &op, const bh_gpu_step &step)
{
    Job job = {device, op, step};
    ops[op.op->kind](job);
}

} // namespace bh
