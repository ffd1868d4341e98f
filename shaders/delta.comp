// KEY_LANES threads keep one column of a head's state in registers, and go through the sequence's
// rows. So that they read it side by side, a head's state lies as [value width][key width].
#version 460
#define ARGUMENTS bh_recurrence_arguments
#include "shaders/common.glsl"

#include "shaders/activation.glsl"
#include "shaders/reduce.glsl"

const uint Q = 0, K = 1, V = 2, ALPHA = 3, BETA = 4;
const uint KEPT = (KEY_WIDTH + KEY_LANES - 1) / KEY_LANES;
const uint COLUMNS = THREADS / KEY_LANES;

float input_at(uint which, uint row, uint column)
{
    return Floats(op.inputs[which]).at[row * op.strides[which] + column];
}

void main()
{
    uint number = group_number();
    uint lane = thread_number() % KEY_LANES;
    uint wanted = take_digit(number, divide_up(VALUE_WIDTH, COLUMNS)) * COLUMNS +
                  thread_number() / KEY_LANES;
    uint head = take_digit(number, op.result.width / VALUE_WIDTH);
    uint column = head * VALUE_WIDTH + min(wanted, VALUE_WIDTH - 1);
    uint first_key = head % op.states * KEY_WIDTH;
    Sequence sequence = Sequences(op.sequences).at[number];
    OutFloats state = OutFloats(sequence.state + op.state + 4ul * KEY_WIDTH * column);
    bool has_state = sequence.start > 0 && wanted < VALUE_WIDTH;

    float kept[KEPT];
    [[unroll]] for (uint at = 0; at < KEPT; at++) {
        uint element = at * KEY_LANES + lane;
        kept[at] = has_state && element < KEY_WIDTH ? state.at[element] : 0;
    }
    for (uint row = sequence.first_row; row < sequence.first_row + sequence.row_count; row++) {
        float decay = exp(Floats(op.decay).at[head] * softplus(input_at(ALPHA, row, head)));
        // The new state times q is the old one's plus the change times k . q, so one sum will do.
        float keys[KEPT];
        vec4 sums = vec4(0);
        [[unroll]] for (uint at = 0; at < KEPT; at++) {
            uint element = at * KEY_LANES + lane;
            keys[at] = element < KEY_WIDTH ? input_at(K, row, first_key + element) : 0;
            float query = element < KEY_WIDTH ? input_at(Q, row, first_key + element) : 0;
            kept[at] *= decay;
            sums.xyz += vec3(kept[at] * keys[at], kept[at] * query, keys[at] * query);
        }
        sums = reduce(sums, 1, KEY_LANES, false);
        float change = sigmoid(input_at(BETA, row, head)) * (input_at(V, row, column) - sums.x);
        [[unroll]] for (uint at = 0; at < KEPT; at++)
            kept[at] += change * keys[at];
        if (lane == 0 && wanted < VALUE_WIDTH)
            store(op.result, row, column, op.scale * (sums.y + change * sums.z));
    }
    [[unroll]] for (uint at = 0; at < KEPT; at++)
        if (at * KEY_LANES + lane < KEY_WIDTH && wanted < VALUE_WIDTH)
            state.at[at * KEY_LANES + lane] = kept[at];
}
