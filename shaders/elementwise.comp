// A thread for each element. It also finishes a GEMM, where the result is `a` itself.
#version 460
#define ARGUMENTS bh_elementwise_arguments
#include "shaders/common.glsl"

#include "shaders/activation.glsl"

void main()
{
    uint row = item_number();
    uint column = take_digit(row, op.result.width);
    if (row >= op.count)
        return;
    float a = load(op.a, row, op.a.width == 1 ? 0 : column) * op.input_scale;
    float value = activate(op.activation, a, load_or(op.b, row, column, 1));
    store(op.result, row, column, (value + load_or(op.c, row, column, 0)) * op.output_scale);
}
