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
    for (uint at = 0; at < op.list_count; at++) {
        Sequence sequence = Sequences(op.list).at[at];
        uint merged = row - sequence.first_logit;
        if (merged >= sequence.logit_count)
            continue;
        uint first = sequence.first_row + merged * (op.result.width / op.x.width);
        store(op.result, row, column, load(op.x, first + column / op.x.width, column % op.x.width));
        return;
    }
}
