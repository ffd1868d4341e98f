// What every shader starts with. Define ARGUMENTS first, as a structure of arguments.h.
#ifndef COMMON_GLSL
#define COMMON_GLSL

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int32 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_shuffle : require

#include "engine/vulkan/arguments.h"

#define DECLARE_CONSTANT(id, name, host_name) layout(constant_id = id) const uint name = 1;
#define DECLARE_ENUMERATOR(name, value) const uint name = value;
BH_FOR_EACH_CONSTANT(DECLARE_CONSTANT)
BH_FOR_EACH_ENUMERATOR(DECLARE_ENUMERATOR)

layout(local_size_x_id = 0) in; // THREADS

layout(push_constant) uniform Pushed {
    uint first_group;
    ARGUMENTS op;
};

// As in gpu_step.h.
struct Row {
    int token;
    uint sequence;
    uint index;
    uint is_second_part;
    int positions[4];
    uint span_start;
    uint span_end;
    uint unused[2];
};

struct Sequence {
    uint64_t state;
    uint first_row;
    uint row_count;
    uint start;
    uint first_logit;
    uint logit_count;
    uint page_table[3];
};

// Pointers, as in Floats(address).at[index].
#define POINTER(access, name, type, alignment)                                   \
    layout(buffer_reference, std430, buffer_reference_align = alignment) access \
    buffer name { type at[]; };

POINTER(readonly restrict, Floats, float, 4)
POINTER(readonly restrict, Floats4, vec4, 16)
POINTER(readonly restrict, Shorts, uint16_t, 2)
POINTER(readonly restrict, Words, uint, 4)
POINTER(readonly restrict, Words2, uvec2, 8)
POINTER(readonly restrict, Words4, uvec4, 16)
POINTER(readonly restrict, Addresses, uint64_t, 8)
POINTER(readonly restrict, Rows, Row, 16)
POINTER(readonly restrict, Sequences, Sequence, 8)
POINTER(, OutFloats, float, 4)
POINTER(writeonly, OutShorts, uint16_t, 2)
POINTER(writeonly, OutWords, uint, 4)
POINTER(writeonly, OutWords2, uvec2, 8)
POINTER(writeonly, OutWords4, uvec4, 16)

uint group_number()
{
    return first_group + gl_WorkGroupID.x;
}

// For shaders whose threads work alone.
uint item_number()
{
    return group_number() * THREADS + gl_LocalInvocationID.x;
}

// Splits off the lowest digit of a number that has several.
uint take_digit(inout uint number, uint base)
{
    uint digit = number % base;
    number /= base;
    return digit;
}

uint divide_up(uint value, uint unit)
{
    return (value + unit - 1) / unit;
}

// A value lies in one allocation, so its offsets fit 32 bits.
float load(bh_rows value, uint row, uint column)
{
    return Floats(value.address).at[row * value.stride + column];
}

float load_or(bh_rows value, uint row, uint column, float absent)
{
    return value.address != 0 ? load(value, row, column) : absent;
}

float load_or(uint64_t vector, uint index, float absent)
{
    return vector != 0 ? Floats(vector).at[index] : absent;
}

void store(bh_rows value, uint row, uint column, float element)
{
    OutFloats(value.address).at[row * value.stride + column] = element;
}

// Byte `index` of each word.
vec4 signed_bytes(uvec4 words, uint index)
{
    return vec4(bitfieldExtract(ivec4(words), int(8 * index), 8));
}

vec4 signed_bytes(uint word)
{
    return vec4(ivec4(uvec4(word) << uvec4(24, 16, 8, 0)) >> 24);
}

uint pack_bytes(ivec4 bytes)
{
    uvec4 placed = (uvec4(bytes) & 255) << uvec4(0, 8, 16, 24);
    return placed.x | placed.y | placed.z | placed.w;
}

vec4 unpack_halves(uvec2 words)
{
    return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
}

// To the nearest, where packHalf2x16 alone may cut off, as it does on AMD.
uvec2 pack_halves(vec4 values)
{
    uvec4 bits = floatBitsToUint(values);
    vec4 rounded = mix(uintBitsToFloat((bits + 0x1000u) & ~0x1FFFu), values,
                       greaterThan(bits << 1, uvec4(0xFF000000u)));
    return uvec2(packHalf2x16(rounded.xy), packHalf2x16(rounded.zw));
}

// Orders floats as words, with any NaN above all and nothing as low as 0.
uint ordered(float value)
{
    uint bits = floatBitsToUint(value);
    if (bits << 1 > 0xFF000000u)
        return 0xFFFFFFFFu;
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

#endif
