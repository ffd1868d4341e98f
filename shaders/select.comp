// A thread for each element.
#version 460
#define ARGUMENTS bh_gather_arguments
#include "shaders/common.glsl"

void main()
{
    uint row = item_number();
    uint column = take_digit(row, op.result.width);
    if (row >= op.count)
        return;
    store(op.result, row, column, load(op.x, Words(op.list).at[row], column));
}
