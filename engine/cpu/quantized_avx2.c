/* Quantized matrices with AVX2: one template, compiled for each form and tile shape.
 *
 * Codes of up to six bits go through vpmaddubsw, whose int16 results are summed over a run of
 * steps before they are widened. A run is as long as (code - zero) * input cannot overflow. The
 * sum starts at -zero times the inputs, so it may wrap on the way, but it ends in range.
 *
 * 8-bit codes would saturate vpmaddubsw, and moving their signs costs a third multiplier slot. They
 * go through vpmaddwd instead, two to a word, which is low + 256 * high with the low code unsigned.
 * That word times x0, plus high times (x1 - 256 * x0), is the wanted sum; it takes one shift for
 * all tokens. */
#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "engine/cpu/forms.h"
#include "engine/cpu/kernels.h"

enum {
    HALF_LINE = BH_LINE_BYTES / 2, /* a vector: eight rows of a step */
    STREAM_PREFETCH = 768,         /* bytes ahead, for tiles of several panels */
    WIDE_TOKENS = 4,
};

/* Without this the compiler turns a chain of sums into a tree, and runs out of registers. */
#define PIN(vector) __asm__("" : "+x"(vector))

/* Byte offsets within a prepared block, which starts with its float scale. */
struct input_block {
    size_t starts; /* [run] 32 bits: where the run's sum starts, if the form has a zero */
    size_t totals; /* if it has minimums: [group] int16 sums of codes, or one float for one group */
    size_t codes;  /* [column] int8; for 8-bit weights, [2][step][2] int16 as described above */
    size_t bytes;
};

struct shape {
    int panels;
    int tokens;
    bool wide;
};

/* A tile's vectors: [panel][half of the panel][token]. */
typedef __m256i tile_vectors[BH_MOST_TILE_PANELS][2][BH_MOST_TILE_TOKENS];

#define FOR_EACH_VECTOR(shape)          \
    BH_UNROLLED (panel, (shape).panels) \
        BH_UNROLLED (half, 2)
#define FOR_EACH_TOKEN(shape) BH_UNROLLED (token, (shape).tokens)

BH_TEMPLATE int group_count(struct bh_form form)
{
    return form.block_size / form.group_size;
}

BH_TEMPLATE int run_steps(struct bh_form form)
{
    int largest = form.zero ? form.zero : (1 << form.code_bits) - 1;
    return form.code_bits == 8 || (largest <= 16 && form.group_size == 32) ? 8 : 4;
}

BH_TEMPLATE struct input_block input_block(struct bh_form form)
{
    size_t runs = (size_t)(form.block_size / BH_STEP_COLUMNS / run_steps(form));
    size_t totals = group_count(form) > 1 ? group_count(form) * sizeof(int16_t) : sizeof(float);
    struct input_block at = {.starts = sizeof(float)};
    at.totals = at.starts + (form.zero ? runs * sizeof(int32_t) : 0);
    at.codes = at.totals + (form.has_minimum ? totals : 0);
    at.bytes = at.codes + (size_t)form.block_size * (form.code_bits == 8 ? 2 : 1);
    return at;
}

BH_TEMPLATE __m256i load(const uint8_t *bytes)
{
    return _mm256_loadu_si256((const __m256i *)bytes);
}

BH_TEMPLATE __m128i load_16(const uint8_t *bytes)
{
    return _mm_loadu_si128((const __m128i *)bytes);
}

BH_TEMPLATE __m256 broadcast_float(const uint8_t *bytes)
{
    float value;
    memcpy(&value, bytes, sizeof value);
    return _mm256_set1_ps(value);
}

BH_TEMPLATE __m256i broadcast(const uint8_t *bytes)
{
    return _mm256_castps_si256(broadcast_float(bytes));
}

BH_TEMPLATE __m256i keep_bits(__m256i bytes, int mask)
{
    return _mm256_and_si256(bytes, _mm256_set1_epi8((char)mask));
}

/* ---- Inputs ---- */

BH_TEMPLATE float block_scale(const float *row, int count)
{
    /* Compared as bits, a NaN is the largest of all, so it reaches the scale and the output. */
    __m256i largest = _mm256_setzero_si256();
    for (int at = 0; at < count; at += 8) {
        __m256i bits = load((const uint8_t *)(row + at));
        largest = _mm256_max_epi32(largest, _mm256_and_si256(bits, _mm256_set1_epi32(0x7FFFFFFF)));
    }
    __m128i four =
        _mm_max_epi32(_mm256_castsi256_si128(largest), _mm256_extracti128_si256(largest, 1));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0xB1));
    return _mm_cvtss_f32(_mm_castsi128_ps(four)) / 127;
}

BH_TEMPLATE __m256i quantize_32(const float *row, __m256 inverse)
{
    __m256i codes[4];
    BH_UNROLLED (at, 4)
        codes[at] = _mm256_cvtps_epi32(_mm256_mul_ps(_mm256_loadu_ps(row + 8 * at), inverse));
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                       _mm256_packs_epi32(codes[2], codes[3]));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

/* Sums the int16 pairs of eight steps: those of the first four in sums[0], the rest in sums[1]. */
BH_TEMPLATE void sum_steps(__m256i pairs, int16_t sums[2][2])
{
    pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0x4E));
    pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0xB1));
    int32_t words[2] = {_mm256_extract_epi32(pairs, 0), _mm256_extract_epi32(pairs, 4)};
    memcpy(sums, words, sizeof words);
}

BH_TEMPLATE void write_words(struct bh_form form, __m256i codes, uint8_t *prepared)
{
    struct input_block at = input_block(form);
    __m256i even_times_256 = _mm256_slli_epi16(codes, 8);
    __m256i even = _mm256_srai_epi16(even_times_256, 8);
    __m256i odd = _mm256_sub_epi16(_mm256_srai_epi16(codes, 8), even_times_256);
    _mm256_storeu_si256((__m256i *)(prepared + at.codes), even);
    _mm256_storeu_si256((__m256i *)(prepared + at.codes) + 1, odd);

    int16_t sums[2][2];
    sum_steps(even, sums);
    int32_t start = -form.zero * (sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);
    memcpy(prepared + at.starts, &start, sizeof start);
}

/* Writes the `part`-th 32 codes of a block, and their sums. */
BH_TEMPLATE void write_bytes(struct bh_form form, __m256i codes, int part, uint8_t *prepared)
{
    struct input_block at = input_block(form);
    _mm256_storeu_si256((__m256i *)(prepared + at.codes) + part, codes);

    int16_t sums[2][2];
    sum_steps(_mm256_maddubs_epi16(_mm256_set1_epi8(1), codes), sums);
    int runs = 8 / run_steps(form);
    for (int run = 0; form.zero && run < runs; run++) {
        int16_t start[2];
        for (int lane = 0; lane < 2; lane++)
            start[lane] =
                (int16_t)(-form.zero * (sums[run][lane] + (runs == 1 ? sums[1][lane] : 0)));
        memcpy(prepared + at.starts + (part * runs + run) * sizeof start, start, sizeof start);
    }
    int16_t total = (int16_t)(sums[0][0] + sums[0][1] + sums[1][0] + sums[1][1]);
    if (form.has_minimum && group_count(form) > 1)
        memcpy(prepared + at.totals + part * sizeof total, &total, sizeof total);
    else if (form.has_minimum)
        memcpy(prepared + at.totals, &(float){total}, sizeof(float));
}

BH_TEMPLATE void prepare(struct bh_form form, const float *row, size_t columns, uint8_t *prepared)
{
    for (const float *end = row + columns; row < end; row += form.block_size) {
        float scale = block_scale(row, form.block_size);
        memcpy(prepared, &scale, sizeof scale);
        __m256 inverse = _mm256_set1_ps(isnormal(scale) ? 1 / scale : 0);
        for (int part = 0; part < form.block_size / 32; part++) {
            __m256i codes = quantize_32(row + 32 * part, inverse);
            if (form.code_bits == 8)
                write_words(form, codes, prepared);
            else
                write_bytes(form, codes, part, prepared);
        }
        prepared += input_block(form).bytes;
    }
}

/* ---- Weights ---- */

/* Step `step` of the eight whose lines, or half lines, start at `lines`. */
BH_TEMPLATE __m256i read_codes(struct bh_form form, const uint8_t *lines, int step)
{
    int code_bits = form.code_bits;

    if (code_bits == 6) {
        lines += step / 4 * 3 * BH_LINE_BYTES;
        if (step % 4 < 3)
            return keep_bits(load(lines + step % 4 * BH_LINE_BYTES), 63);
        __m256i codes = keep_bits(_mm256_srli_epi16(load(lines), 6), 3);
        codes |= keep_bits(_mm256_srli_epi16(load(lines + BH_LINE_BYTES), 4), 12);
        return codes | keep_bits(_mm256_srli_epi16(load(lines + 2 * BH_LINE_BYTES), 2), 48);
    }
    __m256i nibbles = load(lines + step / 2 * BH_LINE_BYTES);
    __m256i codes = keep_bits(step % 2 ? _mm256_srli_epi16(nibbles, 4) : nibbles, 15);
    if (code_bits == 5) {
        __m256i bits = load(lines + 4 * BH_LINE_BYTES);
        bits = step < 4 ? _mm256_slli_epi16(bits, 4 - step) : _mm256_srli_epi16(bits, step - 4);
        codes |= keep_bits(bits, 16);
    }
    if (form.codebook)
        codes = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(form.codebook)), codes);
    return codes;
}

/* As bh_scale_to_float(), but the two subnormal scales become 0, as they are to any sum. */
BH_TEMPLATE __m256 read_exponents(const uint8_t *exponents)
{
    __m128i bytes = _mm_subs_epu8(_mm_loadl_epi64((const __m128i *)exponents), _mm_set1_epi8(1));
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu8_epi32(bytes), 23));
}

/* Eight rows' scales of one group, each in both halves of its lane. */
BH_TEMPLATE __m256i read_group_scales(const uint8_t *scales)
{
    __m256i bytes = _mm256_broadcastq_epi64(_mm_loadl_epi64((const __m128i *)scales));
    __m256i spread = _mm256_setr_epi32(0, 0x01010101, 0x02020202, 0x03030303, 0x04040404,
                                       0x05050505, 0x06060606, 0x07070707);
    return _mm256_srai_epi16(_mm256_shuffle_epi8(bytes, spread), 8);
}

BH_TEMPLATE void unpack(struct bh_form form, const uint8_t *blocks, size_t block_count,
                        uint8_t *unpacked)
{
    struct bh_panel_block at = bh_panel_block(form);
    for (; block_count > 0; block_count--, blocks += at.bytes) {
        for (int part = 0; part < form.block_size / 32; part++, unpacked += 8 * BH_LINE_BYTES) {
            const uint8_t *lines = blocks + at.codes + part * form.code_bits * BH_LINE_BYTES;
            BH_UNROLLED (step, 8)
                BH_UNROLLED (half, 2)
                    _mm256_store_si256((__m256i *)unpacked + 2 * step + half,
                                       read_codes(form, lines + half * HALF_LINE, step));
        }
    }
}

/* ---- Tiles ---- */

/* Where a tile is: at the start of a block, and of a part (32 columns) within it. */
struct cursor {
    const uint8_t *blocks[BH_MOST_TILE_PANELS];
    const uint8_t *inputs[BH_MOST_TILE_TOKENS];
    const uint8_t *unpacked;
    int part;
};

BH_TEMPLATE void multiply_words(struct bh_form form, struct shape shape,
                                const struct cursor *cursor, tile_vectors totals)
{
    struct input_block at = input_block(form);
    FOR_EACH_TOKEN (shape)
        FOR_EACH_VECTOR (shape)
            totals[panel][half][token] = broadcast(cursor->inputs[token] + at.starts);

    BH_UNROLLED (step, 8)
        BH_UNROLLED (panel, shape.panels) {
            const uint8_t *line =
                cursor->blocks[panel] + bh_panel_block(form).codes + step * BH_LINE_BYTES;
            __m256i words[2] = {load(line), load(line + HALF_LINE)};
            BH_UNROLLED (odd, 2) {
                BH_UNROLLED (half, 2) {
                    words[half] = odd ? _mm256_srai_epi16(words[half], 8) : words[half];
                    PIN(words[half]);
                }
                FOR_EACH_TOKEN (shape) {
                    __m256i input =
                        broadcast(cursor->inputs[token] + at.codes + 32 * odd + 4 * step);
                    BH_UNROLLED (half, 2) {
                        __m256i *total = &totals[panel][half][token];
                        *total = _mm256_add_epi32(*total, _mm256_madd_epi16(words[half], input));
                        PIN(*total);
                    }
                }
            }
        }
}

BH_TEMPLATE void sum_run(struct bh_form form, struct shape shape, const struct cursor *cursor,
                         int first_step, tile_vectors sums)
{
    struct input_block at = input_block(form);
    if (form.zero) {
        int run = (cursor->part * 8 + first_step) / run_steps(form);
        FOR_EACH_TOKEN (shape)
            FOR_EACH_VECTOR (shape)
                sums[panel][half][token] = broadcast(cursor->inputs[token] + at.starts + 4 * run);
    }
    BH_UNROLLED (in_run, run_steps(form))
        BH_UNROLLED (panel, shape.panels) {
            int step = first_step + in_run;
            const uint8_t *lines = shape.wide ? cursor->unpacked
                                              : cursor->blocks[panel] + bh_panel_block(form).codes +
                                                    cursor->part * form.code_bits * BH_LINE_BYTES;
            __m256i codes[2];
            BH_UNROLLED (half, 2) {
                codes[half] = shape.wide ? load(lines + step * BH_LINE_BYTES + half * HALF_LINE)
                                         : read_codes(form, lines + half * HALF_LINE, step);
                PIN(codes[half]);
            }
            FOR_EACH_TOKEN (shape) {
                __m256i input =
                    broadcast(cursor->inputs[token] + at.codes + 32 * cursor->part + 4 * step);
                BH_UNROLLED (half, 2) {
                    __m256i *sum = &sums[panel][half][token];
                    __m256i products = _mm256_maddubs_epi16(codes[half], input);
                    *sum = step == first_step && !form.zero ? products
                                                            : _mm256_add_epi16(*sum, products);
                    PIN(*sum);
                }
            }
        }
}

BH_TEMPLATE void multiply_bytes(struct bh_form form, struct shape shape,
                                const struct cursor *cursor, tile_vectors totals)
{
    BH_UNROLLED (run, 8 / run_steps(form)) {
        int first_step = run * run_steps(form);
        tile_vectors sums;
        sum_run(form, shape, cursor, first_step, sums);
        int group = (cursor->part * 32 + first_step * BH_STEP_COLUMNS) / form.group_size;
        FOR_EACH_VECTOR (shape) {
            __m256i scales = _mm256_set1_epi16(1);
            if (group_count(form) > 1)
                scales =
                    read_group_scales(cursor->blocks[panel] + bh_panel_block(form).group_scales +
                                      group * BH_PANEL_ROWS + 8 * half);
            FOR_EACH_TOKEN (shape) {
                __m256i *total = &totals[panel][half][token];
                *total =
                    _mm256_add_epi32(*total, _mm256_madd_epi16(sums[panel][half][token], scales));
            }
        }
    }
}

/* The sum over a block of each row's group minimum times the input codes. */
BH_TEMPLATE __m256 sum_minimums(struct bh_form form, const uint8_t *minimums, const uint8_t *totals)
{
    if (group_count(form) == 1)
        return broadcast_float(totals);
    __m256i sum = _mm256_setzero_si256();
    BH_UNROLLED (pair, group_count(form) / 2) {
        __m256i two = _mm256_cvtepu8_epi16(load_16(minimums + pair * 2 * BH_PANEL_ROWS));
        sum = _mm256_add_epi32(sum, _mm256_madd_epi16(two, broadcast(totals + 4 * pair)));
    }
    return _mm256_cvtepi32_ps(sum);
}

BH_TEMPLATE void finish_block(struct bh_form form, struct shape shape, const struct cursor *cursor,
                              tile_vectors totals, __m256 (*sums)[2][BH_MOST_TILE_TOKENS])
{
    struct bh_panel_block at = bh_panel_block(form);
    FOR_EACH_VECTOR (shape) {
        const uint8_t *header = cursor->blocks[panel] + 16 * half;
        __m256 scales = form.scale_is_exponent ? read_exponents(cursor->blocks[panel] + 8 * half)
                                               : _mm256_cvtph_ps(load_16(header));
        FOR_EACH_TOKEN (shape) {
            const uint8_t *input = cursor->inputs[token];
            __m256 value = _mm256_mul_ps(_mm256_cvtepi32_ps(totals[panel][half][token]), scales);
            if (form.has_minimum)
                value = _mm256_fnmadd_ps(sum_minimums(form, header + at.group_minimums,
                                                      input + input_block(form).totals),
                                         _mm256_cvtph_ps(load_16(header + at.minimums)), value);
            __m256 *sum = &sums[panel][half][token];
            *sum = _mm256_fmadd_ps(value, broadcast_float(input), *sum);
        }
    }
}

/* Called once for each part. Returns where a single panel's prefetching goes on. */
BH_TEMPLATE const uint8_t *prefetch(struct bh_form form, struct shape shape,
                                    const struct cursor *cursor, const uint8_t *next,
                                    size_t advance)
{
    int part_bytes = (int)bh_panel_block(form).bytes / (form.block_size / 32);
    int span = shape.wide ? part_bytes / 4 : part_bytes;
    BH_UNROLLED (panel, shape.panels) {
        const uint8_t *start = next;
        if (shape.panels > 1)
            start = cursor->blocks[panel] + cursor->part * part_bytes + STREAM_PREFETCH;
        BH_UNROLLED (line, (span + 63) / 64)
            __builtin_prefetch(start + 64 * line);
    }
    return next + advance;
}

BH_TEMPLATE void multiply(struct bh_form form, struct shape shape, const struct bh_tile *tile)
{
    size_t block_bytes = bh_panel_block(form).bytes;
    int parts = form.block_size / 32;
    const uint8_t *next = tile->prefetch;
    size_t advance = block_bytes / parts * tile->prefetch_rate / 256 + 1;

    struct cursor cursor = {.unpacked = tile->unpacked};
    __m256 sums[BH_MOST_TILE_PANELS][2][BH_MOST_TILE_TOKENS];
    FOR_EACH_TOKEN (shape) {
        cursor.inputs[token] = tile->inputs[token] + tile->first_block * input_block(form).bytes;
        FOR_EACH_VECTOR (shape) {
            cursor.blocks[panel] = tile->panels[panel] + tile->first_block * block_bytes;
            sums[panel][half][token] =
                _mm256_loadu_ps(tile->sums + token * tile->sums_stride + 16 * panel + 8 * half);
        }
    }

    for (size_t left = tile->block_count; left > 0; left--) {
        tile_vectors totals;
        FOR_EACH_VECTOR (shape)
            FOR_EACH_TOKEN (shape)
                totals[panel][half][token] = _mm256_setzero_si256();
#pragma GCC unroll 1
        for (cursor.part = 0; cursor.part < parts; cursor.part++) {
            next = prefetch(form, shape, &cursor, next, advance);
            if (form.code_bits == 8)
                multiply_words(form, shape, &cursor, totals);
            else
                multiply_bytes(form, shape, &cursor, totals);
            if (shape.wide && form.code_bits < 8)
                cursor.unpacked += 8 * BH_LINE_BYTES;
        }
        finish_block(form, shape, &cursor, totals, sums);
        BH_UNROLLED (panel, shape.panels)
            cursor.blocks[panel] += block_bytes;
        FOR_EACH_TOKEN (shape)
            cursor.inputs[token] += input_block(form).bytes;
    }

    FOR_EACH_TOKEN (shape)
        FOR_EACH_VECTOR (shape)
            _mm256_storeu_ps(tile->sums + token * tile->sums_stride + 16 * panel + 8 * half,
                             sums[panel][half][token]);
}

#define FOR_EACH_FORM(X)           \
    X(Q4_0, 32, 32, 4, 8, false)   \
    X(Q4_1, 32, 32, 4, 0, true)    \
    X(Q5_0, 32, 32, 5, 16, false)  \
    X(Q5_1, 32, 32, 5, 0, true)    \
    X(Q8_0, 32, 32, 8, 128, false) \
    X(Q4_K, 256, 32, 4, 0, true)   \
    X(Q5_K, 256, 32, 5, 0, true)   \
    X(Q6_K, 256, 16, 6, 32, false) \
    X(MXFP4, 32, 32, 4, 16, false, true, bh_mxfp4_codebook)

#define DEFINE_TILE(name, type, ...)                              \
    static void name##_##type(const struct bh_tile *tile)         \
    {                                                             \
        multiply(form_##type, (struct shape){__VA_ARGS__}, tile); \
    }

#define DEFINE_KERNELS(type, ...)                                                           \
    static const struct bh_form form_##type = {__VA_ARGS__};                                \
    static void prepare_##type(const float *row, size_t columns, uint8_t *prepared)         \
    {                                                                                       \
        prepare(form_##type, row, columns, prepared);                                       \
    }                                                                                       \
    static void unpack_##type(const uint8_t *blocks, size_t block_count, uint8_t *unpacked) \
    {                                                                                       \
        unpack(form_##type, blocks, block_count, unpacked);                                 \
    }                                                                                       \
    DEFINE_TILE(one, type, 4, 1, false)                                                     \
    DEFINE_TILE(two, type, 2, 2, false)                                                     \
    DEFINE_TILE(three, type, 1, 3, false)                                                   \
    DEFINE_TILE(four, type, 1, 4, false)                                                    \
    DEFINE_TILE(wide, type, 1, WIDE_TOKENS, true)
FOR_EACH_FORM(DEFINE_KERNELS)

#define FILL_ENTRY(type, ...)                                                                  \
    kernels->multipliers[BH_TYPE_##type] = (struct bh_multiplier){                             \
        .block_size = form_##type.block_size,                                                  \
        .weight_block_bytes = bh_panel_block(form_##type).bytes,                               \
        .input_block_bytes = input_block(form_##type).bytes,                                   \
        .code_flip = 0x80008000, /* the high code of each word is signed */                    \
        .prepare = prepare_##type,                                                             \
        .tiles = {{0}, {one_##type, 4}, {two_##type, 2}, {three_##type, 1}, {four_##type, 1}}, \
        .most_tokens = 4,                                                                      \
        .wide = wide_##type,                                                                   \
        .wide_tokens = WIDE_TOKENS,                                                            \
        .unpack = form_##type.code_bits < 8 ? unpack_##type : NULL,                            \
    };

void bh_fill_quantized_avx2(struct bh_kernels *kernels)
{
    FOR_EACH_FORM(FILL_ENTRY)
}
