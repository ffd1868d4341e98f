// Brings a product's input into the form STAGED, after its norm. A workgroup takes one head of one
// row, and a thread eight columns at a time.
#version 460
#define ARGUMENTS bh_norm_arguments
#include "shaders/common.glsl"

#include "shaders/reduce.glsl"

#include "shaders/norm.glsl"

vec4 four_from(uint first)
{
    vec4 values;
    [[unroll]] for (uint at = 0; at < 4; at++)
        values[at] = first + at < op.width ? normalized(min(first + at, op.width - 1)) : 0;
    return values;
}

// Writes a power of two that leaves the largest magnitude just under 2^14, and gives its inverse.
float scale_row(uint64_t staged)
{
    float largest = 0;
    for (uint at = thread_number(); at < op.width; at += THREADS)
        largest = max(largest, abs(normalized(at)));
    uint exponent = clamp(floatBitsToUint(max_of_all(largest)) >> 23, 20, 254) - 13;
    if (thread_number() == 0)
        OutWords(staged).at[0] = exponent << 23;
    return uintBitsToFloat((254 - exponent) << 23);
}

void write_bytes(uint64_t staged, uint octet, vec4 low, vec4 high, bool is_wanted)
{
    float scale = abs(extreme_of_block(low, high)) / 127;
    low = roundEven(low * inverse_of_scale(scale));
    high = roundEven(high * inverse_of_scale(scale));
    float sum = reduce_in_subgroup(vec4(dot(low + high, vec4(scale))), 1, 2, false).x;
    if (!is_wanted)
        return;
    uint64_t chunk = staged + octet / 4 * 48;
    OutWords2(chunk).at[octet % 4] = uvec2(pack_bytes(ivec4(low)), pack_bytes(ivec4(high)));
    if (octet % 4 < 3)
        OutFloats(chunk).at[8 + octet % 4] = octet % 4 == 0 ? scale : sum;
}

void main()
{
    uint row = group_number();
    uint head = take_digit(row, op.heads);
    measure(row, head * op.head_stride);
    uint64_t staged = op.result.address + group_number() * op.result.stride;
    float factor = STAGED == BH_AS_HALVES ? scale_row(staged) : 1;

    uint octets = 4 * divide_up(op.width, 32);
    for (uint first = 0; first < octets; first += THREADS) {
        uint octet = first + thread_number();
        vec4 low = four_from(8 * octet) * factor;
        vec4 high = four_from(8 * octet + 4) * factor;
        if (STAGED == BH_AS_BYTES) {
            write_bytes(staged, octet, low, high, octet < octets);
        } else if (STAGED == BH_AS_HALVES && octet < octets) {
            OutWords4(staged).at[1 + octet] = uvec4(pack_halves(low), pack_halves(high));
        } else if (octet < octets) {
            OutWords4(staged).at[2 * octet] = floatBitsToUint(low);
            OutWords4(staged).at[2 * octet + 1] = floatBitsToUint(high);
        }
    }
}
