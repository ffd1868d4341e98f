// A thread for each channel of each sequence goes through its rows, with the channel's states in
// registers. If there are more than fit, it goes through them again and adds to the result.
#version 460
#define ARGUMENTS bh_recurrence_arguments
#include "shaders/common.glsl"

#include "shaders/activation.glsl"

const uint X = 0, STEP = 1, WRITE = 2, READ = 3, GATE = 4;
const uint KEPT = 16;

float input_at(uint which, uint row, uint column)
{
    return Floats(op.inputs[which]).at[row * op.strides[which] + column];
}

void scan(Sequence sequence, uint channel, uint first)
{
    OutFloats state = OutFloats(sequence.state + op.state);
    float kept[KEPT];
    float decay[KEPT];
    [[unroll]] for (uint at = 0; at < KEPT; at++) {
        uint place = min(first + at, op.states - 1) * op.result.width + channel;
        kept[at] = sequence.start > 0 ? state.at[place] : 0;
        decay[at] = Floats(op.decay).at[place];
    }
    for (uint row = sequence.first_row; row < sequence.first_row + sequence.row_count; row++) {
        float x = input_at(X, row, channel);
        float step = softplus(input_at(STEP, row, channel));
        float sum = first == 0 ? Floats(op.skip).at[channel] * x
                               : OutFloats(op.result.address).at[row * op.result.stride + channel];
        [[unroll]] for (uint at = 0; at < KEPT; at++) {
            uint index = min(first + at, op.states - 1);
            kept[at] = exp(step * decay[at]) * kept[at] + step * x * input_at(WRITE, row, index);
            float share = kept[at] * input_at(READ, row, index);
            sum += first + at < op.states ? share : 0;
        }
        store(op.result, row, channel,
              first + KEPT < op.states ? sum : sum * silu(input_at(GATE, row, channel)));
    }
    [[unroll]] for (uint at = 0; at < KEPT; at++)
        if (first + at < op.states)
            state.at[(first + at) * op.result.width + channel] = kept[at];
}

void main()
{
    uint number = group_number();
    uint channel =
        take_digit(number, divide_up(op.result.width, THREADS)) * THREADS + gl_LocalInvocationID.x;
    for (uint first = 0; first < op.states && channel < op.result.width; first += KEPT)
        scan(Sequences(op.sequences).at[number], channel, first);
}
