// A thread takes an octet of one head of q, k or v. Heads are padded to blocks of 32, whose four
// threads agree on a scale where the cache is quantized.
#version 460
#define ARGUMENTS bh_rope_arguments
#include "shaders/common.glsl"

#include "shaders/reduce.glsl"

#include "shaders/cache.glsl"

const uint QUERY_HEADS = HEADS * SHARING;

float rotated(Floats head, uint element, uint row, uint pairs)
{
    uint turned = element - op.first;
    if (turned >= 2 * pairs)
        return head.at[element];
    bool is_second = op.interleaved != 0 ? turned % 2 == 1 : turned >= pairs;
    uint pair = op.interleaved != 0 ? turned / 2 : turned - (is_second ? pairs : 0);
    uint apart = op.interleaved != 0 ? 1 : pairs;
    Floats angles = Floats(op.angles + 4 * row * op.angles_stride);
    float other = head.at[is_second ? element - apart : element + apart];
    return head.at[element] * angles.at[pair] +
           (is_second ? other : -other) * angles.at[pairs + pair];
}

void main()
{
    uint row = group_number() * THREADS + thread_number();
    uint octet = take_digit(row, divide_up(max(KEY_WIDTH, VALUE_WIDTH), 32) * 4);
    uint head = take_digit(row, QUERY_HEADS + (op.k != 0 ? HEADS : 0) + (op.v != 0 ? HEADS : 0));
    bool is_query = head < QUERY_HEADS;
    bool is_value = head >= QUERY_HEADS + HEADS;
    head -= is_query ? 0 : QUERY_HEADS + (is_value ? HEADS : 0);
    uint width = row >= op.count ? 0 : is_value ? VALUE_WIDTH : KEY_WIDTH;
    uint stride = is_query ? op.q_stride : is_value ? op.v_stride : op.k_stride;
    Floats source =
        Floats((is_query ? op.q : is_value ? op.v : op.k) + 4 * (row * stride + head * width));

    mat2x4 values = mat2x4(0);
    [[unroll]] for (uint at = 0; at < 8; at++) {
        uint element = 8 * octet + at;
        if (element >= width)
            continue;
        values[at / 4][at % 4] = rotated(source, element, row, is_value ? 0 : op.pairs);
        if (is_query)
            OutFloats(op.result).at[row * op.result_stride + head * KEY_WIDTH + element] =
                values[at / 4][at % 4];
    }
    float extreme = 0;
    if (KEY_TYPE != BH_TYPE_F16 || VALUE_TYPE != BH_TYPE_F16)
        extreme = extreme_of_block(values[0], values[1]);
    if (is_query || 8 * octet >= width)
        return;

    uint token = Rows(op.rows).at[row].index;
    uint table = Sequences(op.sequences).at[Rows(op.rows).at[row].sequence].page_table[TABLE];
    if (is_value)
        write_octet(VALUES, find_head(table, token, head), token, octet, values, extreme);
    else
        write_octet(KEYS, find_head(table, token, head), token, octet, values, extreme);
}
