// Joins the splits of attention. A workgroup takes one query.
#version 460
#define ARGUMENTS bh_attention_arguments
#include "shaders/common.glsl"

#include "shaders/reduce.glsl"

shared float factors[BH_MOST_SPLITS]; // no more than THREADS

void main()
{
    uint number = group_number();
    uint query = take_digit(number, op.queries);
    uint head = take_digit(number, HEADS) * SHARING + query % SHARING;
    uvec2 tile = Words2(op.tiles).at[number];
    if (query >= tile.y * SHARING)
        return;
    const uint STRIDE = 2 + VALUE_WIDTH;
    Floats partials = Floats(op.partials + 4 * group_number() * op.splits * STRIDE);

    uint thread = thread_number();
    uint split = min(thread, op.splits - 1);
    float highest = partials.at[split * STRIDE];
    float factor = exp(highest - max_of_all(highest));
    float total = sum_of_all(thread < op.splits ? factor * partials.at[split * STRIDE + 1] : 0);
    if (thread < op.splits)
        factors[thread] = factor / total;
    barrier();

    for (uint column = thread; column < VALUE_WIDTH; column += THREADS) {
        float sum = 0;
        for (uint first = 0; first < op.splits; first += 4)
            [[unroll]] for (uint at = 0; at < 4; at++)
                sum += factors[first + at] * partials.at[(first + at) * STRIDE + 2 + column];
        store(op.result, tile.x + query / SHARING, head * VALUE_WIDTH + column, sum);
    }
}
