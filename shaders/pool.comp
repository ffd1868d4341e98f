// A thread for each column of each sequence.
#version 460
#define ARGUMENTS bh_gather_arguments
#include "shaders/common.glsl"

void main()
{
    uint number = item_number();
    uint column = take_digit(number, op.result.width);
    if (number >= op.list_count)
        return;
    Sequence sequence = Sequences(op.list).at[number];
    if (sequence.logit_count == 0)
        return;
    uint first = sequence.first_row + (op.pool_kind == BH_POOL_LAST ? sequence.row_count - 1 : 0);
    uint count = op.pool_kind == BH_POOL_MEAN ? sequence.row_count : 1;
    float sum = 0;
    for (uint row = first; row < first + count; row++)
        sum += load(op.x, row, column);
    store(op.result, sequence.first_logit, column, sum / count);
}
