// A thread for each element. That of a sequence's first row also does the other rows that reach
// back into the state, and then moves the state on, so that no two threads touch it.
#version 460
#define ARGUMENTS bh_conv_arguments
#include "shaders/common.glsl"

#include "shaders/activation.glsl"

// The input at `place`, which counts from the oldest row in the state.
float history(Sequence sequence, uint place, uint channel)
{
    if (place >= op.taps - 1)
        return load(op.x, sequence.first_row + place - (op.taps - 1), channel);
    return sequence.start == 0
               ? 0
               : OutFloats(sequence.state + op.state).at[place * op.x.width + channel];
}

void main()
{
    uint row = item_number();
    uint channel = take_digit(row, op.x.width);
    if (row >= op.count)
        return;
    Sequence sequence = Sequences(op.sequences).at[Rows(op.rows).at[row].sequence];
    uint first = row - sequence.first_row;
    if (first > 0 && first < op.taps - 1)
        return;
    uint end = first > 0 ? first + 1 : clamp(op.taps - 1, 1, sequence.row_count);
    for (uint at = first; at < end; at++) {
        float sum = load_or(op.bias, channel, 0);
        for (uint tap = 0; tap < op.taps; tap++)
            sum += Floats(op.weight).at[tap * op.x.width + channel] *
                   history(sequence, at + tap, channel);
        store(op.result, sequence.first_row + at, channel, silu(sum));
    }
    for (uint place = 0; first == 0 && place < op.taps - 1; place++)
        OutFloats(sequence.state + op.state).at[place * op.x.width + channel] =
            history(sequence, sequence.row_count + place, channel);
}
