// Sums what a row's experts gave, in the route's order. A thread for each element.
#version 460
#define ARGUMENTS bh_combine_arguments
#include "shaders/common.glsl"

void main()
{
    uint row = item_number();
    uint column = take_digit(row, op.result.width);
    if (row >= op.count)
        return;
    uint used = op.route.width / 2;
    float sum = load_or(op.residual, row, column, 0);
    for (uint place = 0; place < used; place++)
        sum += load(op.route, row, used + place) * load(op.pairs, row * used + place, column);
    store(op.result, row, column, sum);
}
