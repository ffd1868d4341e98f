// A thread takes four columns. It decodes far more than those, but few rows are ever looked up.
#version 460
#define ARGUMENTS bh_embed_arguments
#include "shaders/common.glsl"

#include "shaders/weights.glsl"

vec4 row_of(mat4 weights, uint row)
{
    return vec4(weights[0][row], weights[1][row], weights[2][row], weights[3][row]);
}

vec4 read_step(uint entry, uint step)
{
    uint64_t panel = find_panel(op.panels, entry / 16, op.result.width);
    uint quad = entry % 16 / 4;
    if (!IS_QUANTIZED)
        return row_of(read_float_step(panel, quad, step, op.result.width), entry % 4);
    Chunk chunk = read_chunk(panel, quad, step / 8);
    uvec4 codes = chunk.codes[0];
    [[unroll]] for (uint at = 1; at < 8; at++)
        codes = step % 8 == at ? chunk.codes[at] : codes;
    vec4 scales = step % 8 < 4 ? chunk.scales[0] : chunk.scales[1];
    vec4 minimums = step % 8 < 4 ? chunk.minimums[0] : chunk.minimums[1];
    return signed_bytes(codes[entry % 4]) * scales[entry % 4] - minimums[entry % 4];
}

void main()
{
    load_tables();
    uint row = item_number();
    uint step = take_digit(row, divide_up(op.result.width, 4));
    if (row >= op.count)
        return;
    Row described = Rows(op.rows).at[row];
    int entry = op.lookup == BH_BY_INDEX  ? int(op.first_row + described.index)
                : op.lookup == BH_BY_TYPE ? int(op.table_rows > 1 && described.is_second_part != 0)
                                          : described.token;
    vec4 weights = read_step(max(entry, 0), step) * op.scale;
    for (uint at = 4 * step; at < min(4 * step + 4, op.result.width); at++)
        store(op.result, row, at,
              entry < 0 ? Floats(op.given).at[row * op.given_stride + at] : weights[at % 4]);
}
