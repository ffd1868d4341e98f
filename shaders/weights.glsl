// The one decoder of all weight types, from panels (engine/format/panel.h).
//
// Its unit is a chunk: 32 columns of a quad, which is four neighbouring rows. A component of each
// vector is a row, so a line's share is one load of 16 bytes. Call load_tables() first.
//
// Define POINTS_ARE_SHARED where a grid's lookups are not spread over many tokens.

#include "engine/format/grids.h"

const bool IS_QUANTIZED = BLOCK_SIZE > 1;
const uint LINE_BYTES = 64;

#ifdef POINTS_ARE_SHARED
const uint TABLE_WORDS = GRID != 0 ? uint(BH_GRID_POINTS(GRID)) : HAS_CODEBOOK * 16;
#define BH_GRID_POINT(row, first, index) \
    uvec4(table[(index).x], table[(index).y], table[(index).z], table[(index).w])
#else
const uint TABLE_WORDS = HAS_CODEBOOK * 16;
#define BH_GRID_POINT(row, first, index) read_points(uint(first) + (index))
#endif

shared uint table[TABLE_WORDS + 1];

uvec4 read_points(uvec4 index)
{
    Words points = Words(op.tables);
    return uvec4(points.at[index.x], points.at[index.y], points.at[index.z], points.at[index.w]);
}

uvec4 read_line(uint64_t lines, uint line)
{
    return Words4(lines).at[line * (LINE_BYTES / 16)];
}

#define BH_GRID_FUNCTION
#define BH_GRID_OUT out
#define BH_GRID_WORD uvec4
#define BH_GRID_ROW uint64_t
#define BH_GRID_LOAD(row, word) read_line(row, uint(word))
#define BH_GRID_UNROLL [[unroll]]
#include "engine/format/grid_decoder.h"

void load_tables()
{
    if (TABLE_WORDS == 0)
        return;
    uint first = GRID != 0 ? uint(BH_GRID_FIRST(GRID)) : BH_GRID_TABLE_WORDS + 16 * TYPE;
    for (uint at = gl_LocalInvocationID.x; at < TABLE_WORDS; at += THREADS)
        table[at] = Words(op.tables).at[first + at];
    barrier();
}

// Weight (row r, column c) is scales[c / 16][r] * byte c % 4 of codes[c / 4][r], which is signed,
// less minimums[c / 16][r].
struct Chunk {
    uvec4 codes[8];
    vec4 scales[2];
    vec4 minimums[2];
};

uint64_t find_panel(uint64_t panels, uint panel, uint columns)
{
    return panels + uint64_t(panel) * (columns / BLOCK_SIZE * BLOCK_BYTES);
}

uvec4 look_up(uvec4 index)
{
    return uvec4(table[index.x], table[index.y], table[index.z], table[index.w]);
}

uvec4 to_signed(uvec4 codes)
{
    if (HAS_CODEBOOK != 0)
        return look_up(codes & 15) | look_up(codes >> 8 & 15) << 8 |
               look_up(codes >> 16 & 15) << 16 | look_up(codes >> 24) << 24;
    if (CODE_BITS == 8)
        return codes ^ (CODE_FLIP ^ 0x80808080u);
    return ZERO == 0 ? codes : (codes + (128 - ZERO) * 0x01010101u) ^ 0x80808080u;
}

// A chunk has as many lines as a code has bits.
void read_codes(uint64_t first_line, out uvec4 codes[8])
{
    uvec4 lines[8];
    [[unroll]] for (uint line = 0; line < 8; line++)
        lines[line] = line < CODE_BITS ? read_line(first_line, line) : uvec4(0);

    const uint FIELD = CODE_BITS & 6;
    [[unroll]] for (uint step = 0; step < 8; step++) {
        uint three = step / 4 * 3;
        uvec4 code;
        if (CODE_BITS == 8) {
            code = lines[step];
        } else if (CODE_BITS == 6 && step % 4 < 3) {
            code = lines[three + step % 4] & 0x3F3F3F3Fu;
        } else if (CODE_BITS == 6) {
            code = (lines[three] >> 6 & 0x03030303u) | (lines[three + 1] >> 4 & 0x0C0C0C0Cu) |
                   (lines[three + 2] >> 2 & 0x30303030u);
        } else {
            code = lines[step * FIELD / 8] >> step * FIELD % 8 & ((1u << FIELD) - 1) * 0x01010101u;
            if (CODE_BITS > FIELD)
                code |= (lines[FIELD] >> step & 0x01010101u) << FIELD;
        }
        codes[step] = to_signed(code);
    }
}

uvec4 unsigned_bytes(uint word)
{
    return uvec4(word) >> uvec4(0, 8, 16, 24) & 255;
}

vec4 read_block_scales(uint64_t block, uint quad)
{
    if (GROUPING == BH_FLOAT_GROUPS)
        return Floats4(block).at[0];
    if (SCALE_IS_EXPONENT == 0)
        return unpack_halves(Words2(block).at[quad]);
    uvec4 exponents = unsigned_bytes(Words(block).at[quad]);
    return uintBitsToFloat((max(exponents, 1) - 1) << 23); // the two subnormal ones become 0
}

void read_group(uint64_t block, uint quad, uint group, out vec4 scales, out vec4 minimums)
{
    scales = minimums = vec4(1);
    if (BLOCK_SIZE == GROUP_SIZE)
        return;
    if (HAS_MINIMUM != 0) {
        uvec2 pairs = Words2(block + GROUP_MINIMUMS_AT).at[group / 2 * 4 + quad] >> group % 2 * 8;
        uvec4 bytes = pairs.xxyy >> uvec4(0, 16, 0, 16) & 255;
        minimums = vec4(GROUPING == BH_NIBBLE_GROUPS ? bytes >> 4 : bytes);
        scales = vec4(bytes & 15);
    }
    if (GROUPING == BH_NIBBLE_GROUPS)
        return;
    uint word = Words(block + GROUP_SCALES_AT).at[group * 4 + quad];
    scales = signed_bytes(word);
    if (GROUPING == BH_FLOAT_GROUPS) {
        // As the F16 with these bits, but by hand, since a GPU may flush subnormal halves.
        uvec4 bytes = unsigned_bytes(word);
        scales = mix(uintBitsToFloat((bytes << 20) + (112u << 23)), vec4(bytes) * exp2(-17.0),
                     lessThan(bytes, uvec4(8)));
    }
}

// `chunk` counts from the panel's start.
Chunk read_chunk(uint64_t panel, uint quad, uint chunk)
{
    uint part = take_digit(chunk, max(BLOCK_SIZE / 32, 1));
    uint64_t block = panel + chunk * BLOCK_BYTES;
    uint64_t lines = block + (CODES_AT + 16 * quad);
    vec4 scales = read_block_scales(block, quad);
    vec4 minimums = vec4(0);
    if (HAS_MINIMUM != 0)
        minimums = unpack_halves(Words2(block + MINIMUMS_AT).at[quad]);

    Chunk read;
    if (GRID != 0) {
        uvec4 group_scales[2];
        bh_grid_decode(int(GRID), lines, int(part), read.codes, group_scales);
        [[unroll]] for (uint side = 0; side < 2; side++) {
            read.scales[side] = scales * BH_GRID_UNIT(GRID) * vec4(group_scales[side]);
            read.minimums[side] = vec4(0);
        }
        return read;
    }
    read_codes(lines + part * CODE_BITS * LINE_BYTES, read.codes);
    vec4 group_scales, group_minimums;
    [[unroll]] for (uint side = 0; side < 2; side++) {
        if (side == 0 || GROUP_SIZE == 16)
            read_group(block, quad, (32 * part + 16 * side) / GROUP_SIZE, group_scales,
                       group_minimums);
        read.scales[side] = scales * group_scales;
        read.minimums[side] = HAS_MINIMUM != 0 ? minimums * group_minimums : vec4(0);
    }
    return read;
}

// Four columns, each with the quad's rows.
mat4 step_of(Chunk chunk, uint step)
{
    mat4 weights;
    [[unroll]] for (uint column = 0; column < 4; column++)
        weights[column] = signed_bytes(chunk.codes[step], column) * chunk.scales[step / 4] -
                          chunk.minimums[step / 4];
    return weights;
}

// Likewise, from a panel of floats. Columns past the last repeat it.
mat4 read_float_step(uint64_t panel, uint quad, uint step, uint columns)
{
    mat4 weights;
    [[unroll]] for (uint column = 0; column < 4; column++) {
        uint at = min(4 * step + column, columns - 1) * 4 + quad;
        if (TYPE == BH_TYPE_F32) {
            weights[column] = Floats4(panel).at[at];
        } else {
            uvec2 words = Words2(panel).at[at];
            weights[column] =
                TYPE == BH_TYPE_F16
                    ? unpack_halves(words)
                    : uintBitsToFloat(words.xxyy << uvec4(16, 0, 16, 0) & 0xFFFF0000u);
        }
    }
    return weights;
}
