/* Reads weights from their panels (panel.h). This is the one place that knows the types.
 *
 * A thread reads a run: 32 columns of a quad, which is four rows. In a line of a panel those rows
 * lie side by side, so each of its loads is 16 bytes, and four neighbouring lanes read the line. */
#pragma once

#include "engine/cuda/kernel.cuh"

namespace bh
{

struct GridRow {
    const uint4 *lines; /* from the quad's place in the first */
    const uint32_t *points;
    int row;
};

BH_DEVICE uint32_t word_of(uint4 words, int index)
{
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

/* The decoder asks for a word several times, and for each of a quad's rows. Those loads become one
 * here, whereas each __ldg() is kept, and a plain load is cut down to the bytes that are used. */
BH_DEVICE uint4 load_once(const uint4 *address)
{
#ifdef __CUDA_ARCH__
    uint4 words;
    asm("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
        : "l"(address));
    return words;
#else
    return *address;
#endif
}

#define BH_GRID_LOAD(place, word) word_of(load_once((place).lines + (word)*4), (place).row)
#define BH_GRID_POINT(place, first, index) load<uint32_t>((place).points + (first) + (index))
#define BH_GRID_FUNCTION BH_DEVICE
#define BH_GRID_OUT
#define BH_GRID_WORD uint32_t
#define BH_GRID_ROW GridRow
#define BH_GRID_UNROLL _Pragma("unroll")
#include "engine/format/grid_decoder.h"

constexpr uint32_t RUN = 32;
constexpr uint32_t QUADS = BH_PANEL_ROWS / 4;

struct Matrix {
    const uint8_t *panels;
    const bh_address *parts; /* NULL if there is one */
    const float *bias;
    const uint32_t *grid_points;
    bh_type type;
    uint32_t rows;
    uint32_t columns;
    uint32_t panel_bytes;

    /* As in bh_panel_block. */
    uint32_t minimums;
    uint32_t group_scales;
    uint32_t group_minimums;
    uint32_t codes;
    uint32_t block_bytes; /* 0 for floats */
    uint32_t sign_flip;   /* makes 8-bit codes signed bytes */
    uint32_t codebook[4]; /* signed bytes */

    BH_ANYWHERE bool is_quantized() const
    {
        return block_bytes > 0;
    }

    BH_ANYWHERE uint32_t panel_count() const
    {
        return divide_up(rows, BH_PANEL_ROWS);
    }

    BH_DEVICE const uint8_t *panel(uint32_t part, uint32_t index) const
    {
        return (parts ? at_address<uint8_t>(parts[part]) : panels) + (size_t)index * panel_bytes;
    }
};

inline Matrix view(const bh_gpu_matrix &given, const Device &device)
{
    Matrix matrix = {at_address<uint8_t>(given.panels),
                     at_address<bh_address>(given.count > 1 ? given.parts : 0),
                     at_address<float>(given.bias),
                     at_address<uint32_t>(device.grid_points),
                     given.packing.packed,
                     given.rows,
                     (uint32_t)given.packing.columns,
                     (uint32_t)given.panel_bytes};
    bh_form form = bh_form_of(matrix.type);
    if (form.block_size == 0)
        return matrix;
    struct bh_panel_block block = bh_panel_block(form);
    matrix.minimums = (uint32_t)block.minimums;
    matrix.group_scales = (uint32_t)block.group_scales;
    matrix.group_minimums = (uint32_t)block.group_minimums;
    matrix.codes = (uint32_t)block.codes;
    matrix.block_bytes = (uint32_t)block.bytes;
    matrix.sign_flip = given.packing.code_flip ^ 0x80808080;
    for (int at = 0; form.codebook && at < 16; at++)
        matrix.codebook[at / 4] |= (uint32_t)(uint8_t)(form.codebook[at] - form.zero) << at % 4 * 8;
    return matrix;
}

template <bh_type TYPE> inline constexpr bh_form form_of = {};
#define BH_DEFINE_FORM(name, ...) \
    template <> inline constexpr bh_form form_of<BH_TYPE_##name> = {__VA_ARGS__};
BH_FOR_EACH_FORM(BH_DEFINE_FORM)

/* Kernels can read only the constants that are numbers. */
template <bh_type TYPE> struct Form {
    static constexpr int RUNS = form_of<TYPE>.block_size / RUN;   /* in a block */
    static constexpr int GROUPS = RUN / form_of<TYPE>.group_size; /* in a run */
    static constexpr int BITS = form_of<TYPE>.code_bits;
    static constexpr int GRID = form_of<TYPE>.grid;
    static constexpr bh_grouping GROUPING = form_of<TYPE>.grouping;
    static constexpr bool HAS_MINIMUM = form_of<TYPE>.has_minimum;
    static constexpr bool SCALE_IS_EXPONENT = form_of<TYPE>.scale_is_exponent;
    /* Told by their zero, which lies outside the codes' range. */
    static constexpr bool HAS_CODEBOOK = BITS == 4 && form_of<TYPE>.zero >= 16;
    /* What is left to subtract from the codes of a Run. */
    static constexpr int ZERO = GRID || HAS_CODEBOOK || BITS == 8 ? 0 : form_of<TYPE>.zero;
    static constexpr bool HAS_OFFSET = HAS_MINIMUM || ZERO != 0;
};

/* Calls visit(Form<type>()), for a quantized type. */
template <typename Visitor> BH_DEVICE void with_form(bh_type type, Visitor visit)
{
    switch (type) {
#define BH_VISIT_FORM(name, ...) \
    case BH_TYPE_##name:         \
        return visit(Form<BH_TYPE_##name>());
        BH_FOR_EACH_FORM(BH_VISIT_FORM)
    default:
        __builtin_unreachable();
    }
}

/* weight = scale * code - offset, with a scale and an offset for each half of the run. */
struct Run {
    uint32_t codes[8][4]; /* [step][row]: four signed bytes */
    float scales[2][4];
    float offsets[2][4];
};

BH_DEVICE constexpr uint32_t each_byte(uint32_t value)
{
    return value * 0x01010101;
}

/* The codebook's entries for eight nibbles: those for the low ones, and for the high ones. */
BH_DEVICE void look_up(const uint32_t (&book)[4], uint32_t nibbles, uint32_t &low, uint32_t &high)
{
    uint32_t mixed[2];
    BH_UNROLLED (half, 2) {
        uint32_t selector = nibbles >> 16 * half;
        mixed[half] = __byte_perm(__byte_perm(book[0], book[1], selector & 0x7777),
                                  __byte_perm(book[2], book[3], selector & 0x7777),
                                  0x3210 | (selector >> 1 & 0x4444));
    }
    low = __byte_perm(mixed[0], mixed[1], 0x6420);
    high = __byte_perm(mixed[0], mixed[1], 0x7531);
}

/* From one row's word of each of the run's lines. */
template <typename F> BH_DEVICE uint32_t code_of(const uint32_t (&words)[F::BITS], int step)
{
    if constexpr (F::BITS == 6) {
        const uint32_t *three = words + step / 4 * 3;
        return step % 4 < 3 ? three[step % 4] & each_byte(63)
                            : (three[0] >> 6 & each_byte(3)) | (three[1] >> 4 & each_byte(12)) |
                                  (three[2] >> 2 & each_byte(48));
    } else {
        constexpr int LOW = F::BITS / 2 * 2; /* an odd bit has the last line to itself */
        uint32_t code = words[step * LOW / 8] >> step * LOW % 8 & each_byte((1U << LOW) - 1);
        if constexpr (F::BITS > LOW)
            code |= (words[LOW] >> step & each_byte(1)) << LOW;
        return code;
    }
}

template <typename F>
BH_DEVICE void load_codes(const Matrix &matrix, const uint8_t *lines, Run &run)
{
    uint4 loaded[F::BITS];
    BH_UNROLLED (line, F::BITS)
        loaded[line] = load<uint4>(lines + line * BH_LINE_BYTES);
    BH_UNROLLED (row, 4) {
        uint32_t words[F::BITS];
        BH_UNROLLED (line, F::BITS)
            words[line] = word_of(loaded[line], row);
        BH_UNROLLED (step, 8) {
            if constexpr (F::BITS == 8)
                run.codes[step][row] = words[step] ^ matrix.sign_flip;
            else if constexpr (!F::HAS_CODEBOOK)
                run.codes[step][row] = code_of<F>(words, step);
            else if (step % 2 == 0)
                look_up(matrix.codebook, words[step / 2], run.codes[step][row],
                        run.codes[step + 1][row]);
        }
    }
}

BH_DEVICE uint32_t half_of(uint2 words, int index)
{
    return (index < 2 ? words.x : words.y) >> index % 2 * 16 & 0xFFFF;
}

template <typename F>
BH_DEVICE void load_scales(const uint8_t *block, uint32_t quad, float (&scales)[4])
{
    if constexpr (F::SCALE_IS_EXPONENT) {
        uint32_t exponents = load<uint32_t>(block + 4 * quad);
        BH_UNROLLED (row, 4) {
            uint32_t exponent = exponents >> 8 * row & 255;
            scales[row] =
                __uint_as_float(exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23);
        }
    } else if constexpr (F::GROUPING == BH_FLOAT_GROUPS) {
        scales[0] = scales[1] = scales[2] = scales[3] = load<float>(block);
    } else {
        uint2 halves = load<uint2>(block + 8 * quad);
        BH_UNROLLED (row, 4)
            scales[row] = float_from_half(half_of(halves, row));
    }
}

/* Fills in the run's scales and offsets. It is the block's run number `part`. */
template <typename F>
BH_DEVICE void load_groups(const Matrix &matrix, const uint8_t *block, uint32_t part, uint32_t quad,
                           Run &run)
{
    constexpr bool IS_GROUPED = F::RUNS > 1;
    uint32_t first = part * F::GROUPS;
    uint2 minimums = {};
    uint2 group_minimums = {}; /* of two groups, for each row */
    uint32_t group_scales[F::GROUPS] = {};
    if constexpr (F::HAS_MINIMUM)
        minimums = load<uint2>(block + matrix.minimums + 8 * quad);
    if constexpr (F::HAS_MINIMUM && IS_GROUPED)
        group_minimums = load<uint2>(block + matrix.group_minimums + first / 2 * 32 + 8 * quad);
    if constexpr (IS_GROUPED && F::GROUPING != BH_NIBBLE_GROUPS)
        BH_UNROLLED (group, F::GROUPS)
            group_scales[group] =
                load<uint32_t>(block + matrix.group_scales + (first + group) * 16 + 4 * quad);
    float scales[4];
    load_scales<F>(block, quad, scales);

    BH_UNROLLED (half, 2) {
        int group = half % F::GROUPS;
        BH_UNROLLED (row, 4) {
            uint32_t minimum = half_of(group_minimums, row) >> (first + group) % 2 * 8 & 255;
            uint32_t byte = group_scales[group] >> 8 * row & 255;
            float scale = scales[row];
            if constexpr (F::GROUPING == BH_NIBBLE_GROUPS) {
                scale *= (float)(minimum & 15);
                minimum >>= 4;
            } else if constexpr (F::GROUPING == BH_FLOAT_GROUPS) {
                scale *= float_from_half(byte << 7);
            } else if constexpr (IS_GROUPED) {
                scale *= (float)(int8_t)byte;
            }
            float offset = F::ZERO ? scale * F::ZERO : 0;
            if constexpr (F::HAS_MINIMUM)
                offset +=
                    float_from_half(half_of(minimums, row)) * (IS_GROUPED ? (float)minimum : 1);
            run.scales[half][row] = scale;
            run.offsets[half][row] = offset;
        }
    }
}

template <typename F>
BH_DEVICE void load_grid(const Matrix &matrix, const uint8_t *block, uint32_t part, uint32_t quad,
                         Run &run)
{
    float scales[4];
    load_scales<F>(block, quad, scales);
    const uint4 *lines = reinterpret_cast<const uint4 *>(block + matrix.codes) + quad;
    BH_UNROLLED (row, 4) {
        uint32_t codes[8];
        uint32_t group_scales[2];
        bh_grid_decode(F::GRID, {lines, matrix.grid_points, row}, (int)part, codes, group_scales);
        BH_UNROLLED (step, 8)
            run.codes[step][row] = codes[step];
        BH_UNROLLED (half, 2) {
            run.scales[half][row] = scales[row] * BH_GRID_UNIT(F::GRID) * (float)group_scales[half];
            run.offsets[half][row] = 0;
        }
    }
}

template <typename F>
BH_DEVICE void load_run(const Matrix &matrix, const uint8_t *panel, uint32_t index, uint32_t quad,
                        Run &run)
{
    const uint8_t *block = panel + index / F::RUNS * matrix.block_bytes;
    uint32_t part = index % F::RUNS;
    if constexpr (F::GRID != 0) {
        load_grid<F>(matrix, block, part, quad, run);
    } else {
        load_codes<F>(matrix, block + matrix.codes + part * F::BITS * BH_LINE_BYTES + 16 * quad,
                      run);
        load_groups<F>(matrix, block, part, quad, run);
    }
}

/* One column of a quad of floats. */
template <bh_type TYPE>
BH_DEVICE void load_column(const uint8_t *panel, uint32_t column, uint32_t quad,
                           float (&weights)[4])
{
    size_t index = (size_t)column * QUADS + quad;
    if constexpr (TYPE == BH_TYPE_F32) {
        uint4 words = load<uint4>(panel + index * sizeof(uint4));
        BH_UNROLLED (row, 4)
            weights[row] = __uint_as_float(word_of(words, row));
    } else {
        uint2 halves = load<uint2>(panel + index * sizeof(uint2));
        BH_UNROLLED (row, 4)
            weights[row] = TYPE == BH_TYPE_F16 ? float_from_half(half_of(halves, row))
                                               : __uint_as_float(half_of(halves, row) << 16);
    }
}

template <bh_type TYPE> struct Floats {
    static constexpr bh_type type = TYPE;
};

/* Calls visit(Floats<type>()), for a type that is not quantized. */
template <typename Visitor> BH_DEVICE void with_floats(bh_type type, Visitor visit)
{
    if (type == BH_TYPE_F16)
        visit(Floats<BH_TYPE_F16>());
    else if (type == BH_TYPE_BF16)
        visit(Floats<BH_TYPE_BF16>());
    else
        visit(Floats<BH_TYPE_F32>());
}

/* A signed byte of a word. Set into a float's fraction, it needs no conversion, which is slow. */
BH_DEVICE float float_from_byte(uint32_t word, int index)
{
    return __uint_as_float(__byte_perm(word ^ each_byte(128), 0x4B000000, 0x7440 + index)) -
           (8388608.0F + 128);
}

/* Calls put(row, piece, weights) with each eight weights of a run of any type, exactly. Columns
 * beyond the matrix's are zeros. Only the loads are compiled for each form. */
template <typename Put>
BH_DEVICE void decode_run(const Matrix &matrix, const uint8_t *panel, uint32_t index, uint32_t quad,
                          Put put)
{
    if (!matrix.is_quantized() || index * RUN >= matrix.columns) {
#pragma unroll 2
        for (int piece = 0; piece < 4; piece++) {
            float columns[8][4] = {};
            uint32_t first = index * RUN + 8 * piece;
            with_floats(matrix.type, [&](auto floats) {
                BH_UNROLLED (at, 8)
                    if (first + at < matrix.columns)
                        load_column<decltype(floats)::type>(panel, first + at, quad, columns[at]);
            });
            BH_UNROLLED (row, 4) {
                float weights[8];
                BH_UNROLLED (at, 8)
                    weights[at] = columns[at][row];
                put(row, piece, weights);
            }
        }
        return;
    }
    Run run;
    with_form(matrix.type,
              [&](auto form) { load_run<decltype(form)>(matrix, panel, index, quad, run); });
    BH_UNROLLED (row, 4) {
        BH_UNROLLED (piece, 4) {
            float weights[8];
            BH_UNROLLED (at, 8)
                weights[at] = run.scales[piece / 2][row] *
                                  float_from_byte(run.codes[2 * piece + at / 4][row], at % 4) -
                              run.offsets[piece / 2][row];
            put(row, piece, weights);
        }
    }
}

} // namespace bh
