// A matrix times a few rows. A workgroup takes one panel: four neighbouring threads take its
// quads, and so read whole lines, and the others take other columns. Gate, activation, bias,
// residual and, for one row, an RMS norm are fused.
#version 460
#define ARGUMENTS bh_product_arguments
#define POINTS_ARE_SHARED
#include "shaders/common.glsl"

#include "shaders/activation.glsl"
#include "shaders/parts.glsl"
#include "shaders/reduce.glsl"
#include "shaders/weights.glsl"

const uint SUMS = (1 + GATED) * TOKENS;
const uint SUBGROUPS = THREADS / SUBGROUP;

vec4 sums[SUMS];
uint offsets[TOKENS];
shared float partial_sums[SUBGROUPS * SUMS * 16];
shared float partial_squares[SUBGROUPS];

uvec4 read_input(uint token, uint index)
{
    uvec4 x = Words4(op.x + offsets[token]).at[index];
    return NORMED != 0 ? floatBitsToUint(uintBitsToFloat(x) * Floats4(op.norm_weight).at[index])
                       : x;
}

#include "shaders/multiply.glsl"

void multiply(uint part, uint panel_number, uint thread)
{
    uint quad = thread % 4;
    uint64_t panel = find_panel(find_part(op.weights, part), panel_number, op.columns);
    uint64_t up = GATED != 0 ? find_panel(find_part(op.up_weights, part), panel_number, op.columns)
                             : panel;
    [[unroll]] for (uint at = 0; at < SUMS; at++)
        sums[at] = vec4(0);
    uint units = divide_up(op.columns, IS_QUANTIZED ? 32 : 4);
    for (uint unit = thread / 4; unit < units; unit += THREADS / 4) {
        [[unroll]] for (uint first = 0; first < SUMS; first += TOKENS) {
            if (IS_QUANTIZED)
                multiply_chunk(first, read_chunk(first == 0 ? panel : up, quad, unit), unit);
#ifndef INTEGER_DOT
            else
                multiply_step(first,
                              read_float_step(first == 0 ? panel : up, quad, unit, op.columns),
                              unit);
#endif
        }
    }
}

void share_sums(uint thread)
{
    [[unroll]] for (uint at = 0; at < SUMS; at++) {
        vec4 sum = reduce_in_subgroup(sums[at], 4, SUBGROUP, false);
        if (thread % SUBGROUP < 4)
            [[unroll]] for (uint row = 0; row < 4; row++)
                partial_sums[(thread / SUBGROUP * SUMS + at) * 16 + thread % 4 * 4 + row] =
                    sum[row];
    }
    if (NORMED != 0) {
        float squares = 0;
        for (uint at = thread; at < op.columns / 4; at += THREADS) {
            vec4 x = Floats4(op.x + offsets[0]).at[at];
            squares += dot(x, x);
        }
        squares = reduce_in_subgroup(vec4(squares), 1, SUBGROUP, false).x;
        if (thread % SUBGROUP == 0)
            partial_squares[thread / SUBGROUP] = squares;
    }
    barrier();
}

float total(uint sum, uint row)
{
    float value = 0;
    float squares = 0;
    [[unroll]] for (uint subgroup = 0; subgroup < SUBGROUPS; subgroup++) {
        value += partial_sums[(subgroup * SUMS + sum) * 16 + row];
        squares += NORMED != 0 ? partial_squares[subgroup] : 0;
    }
    return NORMED != 0 ? value * inversesqrt(squares / op.columns + op.epsilon) : value;
}

void main()
{
    load_tables();
    // Groups that read the same panel are neighbours, so that all but one find it in the cache.
    // Routed tokens share none.
    uint part = group_number();
    uint first_token = IS_ROUTED ? 0 : TOKENS * take_digit(part, divide_up(op.count, TOKENS));
    uint panel = take_digit(part, divide_up(op.rows, 16));
    if (IS_ROUTED) {
        first_token = part;
        part = uint(Floats(op.route + part / op.used * op.part_bytes).at[part % op.used]);
    }
    [[unroll]] for (uint token = 0; token < TOKENS; token++)
        offsets[token] = input_offset(min(first_token + token, op.count - 1), part);

    uint thread = thread_number();
    multiply(part, panel, thread);
    share_sums(thread);

    for (uint at = thread; at < 16 * min(TOKENS, op.count - first_token); at += THREADS) {
        uint row = 16 * panel + at % 16;
        if (row >= op.rows)
            continue;
        float value = with_bias(total(at / 16, at % 16), op.bias, part, row);
        float up =
            GATED != 0 ? with_bias(total(TOKENS + at / 16, at % 16), op.up_bias, part, row) : 1;
        store_result(first_token + at / 16, part, row, activate(op.activation, value, up));
    }
}
