// A thread for each element.
#version 460
#define ARGUMENTS bh_given_arguments
#include "shaders/common.glsl"

void main()
{
    uint row = item_number();
    uint column = take_digit(row, op.result.width);
    if (row >= op.count)
        return;
    store(op.result, row, column,
          Rows(op.rows).at[row].token < 0 ? load(op.given, row, column) : 0);
}
