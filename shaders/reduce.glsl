// Sums and maxima over threads. The whole workgroup calls each together.
#include "shaders/subgroup.glsl"

vec4 combine(vec4 one, vec4 other, bool is_max)
{
    return is_max ? max(one, other) : one + other;
}

// Over the threads whose numbers differ only in the bits from `apart` up to below `span`.
vec4 reduce_in_subgroup(vec4 value, uint apart, uint span, bool is_max)
{
    [[unroll]] for (uint bit = apart; bit < min(span, SUBGROUP); bit *= 2)
        value = combine(value, uintBitsToFloat(exchange(floatBitsToUint(value), bit)), is_max);
    return value;
}

shared vec4 reduced[THREADS / SUBGROUP * 4];

// Likewise, with any span. `apart` is at most 4.
vec4 reduce(vec4 value, uint apart, uint span, bool is_max)
{
    value = reduce_in_subgroup(value, apart, span, is_max);
    if (span <= SUBGROUP)
        return value;
    uint thread = thread_number();
    barrier();
    if (thread % SUBGROUP < apart)
        reduced[thread / SUBGROUP * apart + thread % apart] = value;
    barrier();
    uint first = thread / span * (span / SUBGROUP) * apart + thread % apart;
    value = reduced[first];
    [[dont_unroll]] for (uint other = 1; other < span / SUBGROUP; other++)
        value = combine(value, reduced[first + other * apart], is_max);
    return value;
}

float sum_of_all(float value)
{
    return reduce(vec4(value), 1, THREADS, false).x;
}

float max_of_all(float value)
{
    return reduce(vec4(value), 1, THREADS, true).x;
}

// Of the 32 values of four neighbouring threads, the one of the largest magnitude. Compared as
// bits, a NaN is the largest, so it reaches a block's scale and is noticed.
float extreme_of_block(vec4 low, vec4 high)
{
    uvec4 keys = max(floatBitsToUint(low) << 1 | floatBitsToUint(low) >> 31,
                     floatBitsToUint(high) << 1 | floatBitsToUint(high) >> 31);
    uint key = max(max(keys.x, keys.y), max(keys.z, keys.w));
    key = max(key, exchange(uvec4(key), 1).x);
    key = max(key, exchange(uvec4(key), 2).x);
    return uintBitsToFloat(key >> 1 | key << 31);
}

float inverse_of_scale(float scale)
{
    return abs(scale) > 1e-30 ? 1 / scale : 0;
}
