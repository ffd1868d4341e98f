// A thread for each element.
#version 460
#define ARGUMENTS bh_join_arguments
#include "shaders/common.glsl"

void main()
{
    uint row = item_number();
    uint column = take_digit(row, op.result.width);
    if (row >= op.count)
        return;
    uint head = column;
    uint at = take_digit(head, op.a.width + op.b.width);
    store(op.result, row, column,
          at < op.a.width ? load(op.a, row, head * op.a_step + at)
                          : load(op.b, row, head * op.b_step + at - op.a.width));
}
