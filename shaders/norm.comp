// A workgroup for each head of each row.
#version 460
#define ARGUMENTS bh_norm_arguments
#include "shaders/common.glsl"

#include "shaders/activation.glsl"
#include "shaders/reduce.glsl"

#include "shaders/norm.glsl"

void main()
{
    uint row = group_number();
    uint first = take_digit(row, op.heads) * op.width;
    measure(row, first);
    for (uint at = thread_number(); at < op.width; at += THREADS) {
        float value = normalized(at);
        if (op.gate.address != 0)
            value *= silu(load(op.gate, row, first + at));
        store(op.result, row, first + at, value + load_or(op.residual, row, first + at, 0));
    }
}
