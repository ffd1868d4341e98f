// A thread for each angle. Vulkan promises sin() and cos() only within a half turn, and to eleven
// bits, while these angles reach a million.
#version 460
#define ARGUMENTS bh_angles_arguments
#include "shaders/common.glsl"

// What is left over whole turns, in units of 2^-32 turns.
uint phase_of(float angle)
{
    const uint64_t TURNS_IN_A_RADIAN = 0x28BE60DB94ul; // times 2^40
    uint bits = floatBitsToUint(angle);
    uint64_t product = ((bits & 0x7FFFFFu) | 0x800000u) * TURNS_IN_A_RADIAN;
    int shift = 127 + 23 + 40 - 32 - int(bits >> 23 & 255);
    uint phase = shift < 64 ? uint(product >> max(shift, 0)) : 0;
    return angle < 0 ? -phase : phase;
}

vec2 cosine_and_sine(uint phase)
{
    uint quarter = (phase + (1u << 29)) >> 30;
    float x = float(int(phase - (quarter << 30))) * (6.283185307179586 / 4294967296.0);
    vec2 series = vec2(1);
    [[unroll]] for (int power = 8; power > 0; power -= 2)
        series = 1 - series * (x * x) * (1.0 / vec2(power * (power - 1), power * (power + 1)));
    series.y *= x;
    series = quarter % 2 == 1 ? vec2(-series.y, series.x) : series;
    return quarter >= 2 ? -series : series;
}

void main()
{
    uint row = item_number();
    uint at = take_digit(row, op.result.width / 2);
    if (row >= op.count)
        return;
    uint axis = op.axes != 0 ? Words(op.axes).at[at] : 0;
    // The product is rounded to a float, as on the CPU.
    float angle = float(Rows(op.rows).at[row].positions[axis]) * Floats(op.frequencies).at[at];
    vec2 both = cosine_and_sine(phase_of(angle)) * op.magnitude;
    store(op.result, row, at, both.x);
    store(op.result, row, op.result.width / 2 + at, both.y);
}
