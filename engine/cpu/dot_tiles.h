/* Quantized matrices for the instruction sets that add four products of bytes to a lane at once.
 * A set's source defines what codes.h needs and the following, and then includes this.
 *
 *     SIGNED_CODES                      whether weights are int8, or uint8; inputs are int8
 *     struct quad, load_quad(bytes)     a token's inputs for four steps
 *     add_step(sums, codes, quad, step) adds one of those steps
 *     TILE_TOKENS, WIDE_TOKENS          the most that the registers hold; the latter may be 0
 *     PAIRED_STEPS                      whether unpacked codes go through pair_steps(), swap_sums()
 *                                       and add_paired_quad(), two tokens at a time
 *
 * A group's products are summed as integers, from -zero times its inputs on. Groups are added as
 * floats, in order, and then blocks. Every tile does just that, so all give the same bits.
 *
 * One or two tokens are bound by memory: their tiles are compiled for each type, and read four
 * panels as they are packed. For more tokens a chunk is first unpacked into groups of
 *
 *     scales [16] float, minimums [16] float if the type has them, lines of 8-bit codes
 *
 * so that the same few tiles serve all types. */
#pragma once

#include <math.h>

#include "base/check.h"
#include "engine/cpu/codes.h"
#include "engine/cpu/kernels.h"

enum {
    QUAD_STEPS = 4,
    QUAD_COLUMNS = QUAD_STEPS * BH_STEP_COLUMNS,
    QUAD_BYTES = QUAD_STEPS * BH_LINE_BYTES,
    MOST_TOKENS = 8,
    STREAM_PREFETCH = 256, /* bytes ahead, beyond one block */
};

typedef lane_bits integer_sums[MOST_TOKENS][PANEL_VECTORS];
typedef lanes float_sums[MOST_TOKENS][PANEL_VECTORS];

#define FOR_EACH_SUM(tokens)      \
    BH_UNROLLED (token, (tokens)) \
        BH_UNROLLED (vector, PANEL_VECTORS)

/* Only codes of the full range must be moved to fit a signed byte. */
BH_TEMPLATE int code_offset(struct bh_form form)
{
    return SIGNED_CODES && form.zero == 128 ? -128 : 0;
}

/* ---- Inputs ---- */

/* A prepared block is its float scale, and then each group: this, and its codes. */
struct input_group {
    int32_t start; /* -zero times the total */
    float total;   /* of the codes */
};

BH_TEMPLATE size_t input_group_bytes(struct bh_form form)
{
    return sizeof(struct input_group) + (size_t)form.group_size;
}

BH_TEMPLATE size_t input_block_bytes(struct bh_form form)
{
    return sizeof(float) + group_count(form) * input_group_bytes(form);
}

BH_TEMPLATE float read_float(const uint8_t *bytes)
{
    float value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

BH_TEMPLATE lane_bits read_start(const uint8_t *group)
{
    int32_t start;
    memcpy(&start, group + offsetof(struct input_group, start), sizeof start);
    return (lane_bits){0} + start;
}

/* Compared as bits, a NaN is the largest of all, so it reaches the scale and the output. */
BH_TEMPLATE float block_scale(const float *row, int count)
{
    uint32_t largest = 0;
    for (int at = 0; at < count / PART_COLUMNS * PART_COLUMNS; at++) {
        uint32_t magnitude = bh_bits_from_float(row[at]) & 0x7FFFFFFF;
        largest = BH_MAX(largest, magnitude);
    }
    return bh_float_from_bits(largest) / 127;
}

/* Returns the total of the codes. Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
BH_TEMPLATE int quantize_quad(const float *restrict row, float inverse, uint8_t *restrict codes)
{
    int total = 0;
#pragma GCC unroll 1
    for (int at = 0; at < QUAD_COLUMNS; at++) {
        codes[at] = (uint8_t)bh_bits_from_float(row[at] * inverse + 0x1.8p23F);
        total += (int8_t)codes[at];
    }
    return total;
}

__attribute__((noinline)) static void prepare(const struct bh_form *form, const float *row,
                                              size_t columns, uint8_t *restrict prepared)
{
    int zero = form->zero + code_offset(*form);
    int groups = group_count(*form);
    for (const float *end = row + columns; row < end;) {
        float scale = block_scale(row, form->block_size);
        memcpy(prepared, &scale, sizeof scale);
        prepared += sizeof scale;
        float inverse = isnormal(scale) ? 1 / scale : 0;
        for (int group = 0; group < groups; group++, row += form->group_size) {
            int total = 0;
            for (int at = 0; at < form->group_size; at += QUAD_COLUMNS)
                total +=
                    quantize_quad(row + at, inverse, prepared + sizeof(struct input_group) + at);
            struct input_group sums = {-zero * total, (float)total};
            memcpy(prepared, &sums, sizeof sums);
            prepared += input_group_bytes(*form);
        }
    }
}

/* ---- Weights ---- */

/* Of one group, for a vector of rows. */
struct factors {
    lanes scales;
    lanes minimums;
};

BH_TEMPLATE lanes floats_of(lane_bits integers)
{
    return __builtin_convertvector(integers, lanes);
}

/* As bh_scale_to_float(), but the two subnormal exponents give 0, as they do in any sum. */
BH_TEMPLATE struct factors read_block_factors(struct bh_form form, const uint8_t *block, int row)
{
    struct factors factors = {0};
    if (form.scale_is_exponent) {
        lane_bits exponents = lane_bits_from_bytes(block + row) & 255;
        factors.scales = (lanes)((exponents + (exponents > 0)) << 23);
    } else if (form.grouping == BH_FLOAT_GROUPS) {
        factors.scales = lanes_of(read_float(block));
    } else {
        factors.scales = lanes_from_halves(block + 2 * row);
    }
    if (form.grid)
        factors.scales *= BH_GRID_UNIT(form.grid);
    if (form.has_minimum)
        factors.minimums = -lanes_from_halves(block + bh_panel_block(form).minimums + 2 * row);
    return factors;
}

/* Multiplies a block's factors by those of a group, which is the `second` of its part or not. */
BH_TEMPLATE struct factors read_group_factors(struct bh_form form, struct factors factors,
                                              const uint8_t *block, int row, int part, int second)
{
    if (group_count(form) == 1)
        return factors;
    struct bh_panel_block at = bh_panel_block(form);
    int group = part * PART_COLUMNS / form.group_size + second;
    lane_bits minimums = {0};
    if (form.has_minimum) {
        const uint8_t *pairs = block + at.group_minimums + (group / 2 * BH_PANEL_ROWS + row) * 2;
        minimums = lane_bits_from_uint16(pairs) >> group % 2 * 8 & 255;
    }
    lane_bits scales;
    if (form.grid) {
        scales = (lane_bits)bh_grid_scale(form.grid, block + at.codes + 4 * row, part, second);
    } else if (form.grouping == BH_NIBBLE_GROUPS) {
        scales = minimums & 15;
        minimums >>= 4;
    } else {
        scales = lane_bits_from_bytes(block + at.group_scales + group * BH_PANEL_ROWS + row);
    }
    if (form.grouping == BH_FLOAT_GROUPS) {
        /* As bh_float_group_scale(). The subnormal ones are whole multiples of 2^-17. */
        lanes normal = (lanes)((scales + ((127 - 15) << 3)) << 20);
        factors.scales *= lanes_choose(scales < 8, floats_of(scales) * 0x1p-17F, normal);
    } else {
        factors.scales *= floats_of(scales);
    }
    factors.minimums *= floats_of(minimums);
    return factors;
}

BH_TEMPLATE size_t unpacked_header_bytes(struct bh_form form)
{
    return (form.has_minimum ? 2 : 1) * BH_PANEL_ROWS * sizeof(float);
}

BH_TEMPLATE size_t unpacked_group_bytes(struct bh_form form)
{
    return unpacked_header_bytes(form) + (size_t)form.group_size * BH_PANEL_ROWS;
}

BH_TEMPLATE void unpack_rows(struct bh_form form, const uint8_t *restrict block, int row, int part,
                             uint8_t *restrict unpacked)
{
    words codes[PART_STEPS];
    read_part(form, code_offset(form), block + bh_panel_block(form).codes + 4 * row, part, codes);
#if PAIRED_STEPS
    BH_UNROLLED (pair, PART_STEPS / 2)
        pair_steps(codes + 2 * pair);
#endif
    int steps = form.group_size / BH_STEP_COLUMNS;
    struct factors of_block = read_block_factors(form, block, row);
    BH_UNROLLED (second, PART_STEPS / steps) {
        uint8_t *group = unpacked + second * unpacked_group_bytes(form) + 4 * row;
        struct factors factors = read_group_factors(form, of_block, block, row, part, second);
        memcpy(group, &factors.scales, sizeof(lanes));
        if (form.has_minimum)
            memcpy(group + BH_LINE_BYTES, &factors.minimums, sizeof(lanes));
        BH_UNROLLED (step, steps)
            memcpy(group + unpacked_header_bytes(form) + step * BH_LINE_BYTES,
                   &codes[second * steps + step], sizeof(words));
    }
}

BH_TEMPLATE void unpack(struct bh_form form, const uint8_t *blocks, size_t block_count,
                        uint8_t *unpacked)
{
    for (; block_count > 0; block_count--, blocks += bh_panel_block(form).bytes) {
#pragma GCC unroll 1
        for (int part = 0; part < form.block_size / PART_COLUMNS; part++) {
#pragma GCC unroll 1
            for (int row = 0; row < BH_PANEL_ROWS; row += LANES)
                unpack_rows(form, blocks, row, part, unpacked);
            unpacked += PART_COLUMNS / form.group_size * unpacked_group_bytes(form);
        }
    }
}

/* ---- Tiles ---- */

/* Minimums are negated as they are read. A block of one group needs no total to add to. */
BH_TEMPLATE lanes add_products(bool is_single, lane_bits products, lanes scales, lanes total)
{
    if (is_single)
        return floats_of(products) * scales;
    return lanes_multiply_add(floats_of(products), scales, total);
}

BH_TEMPLATE lanes add_minimums(lanes minimums, const uint8_t *input_group, lanes total)
{
    float inputs = read_float(input_group + offsetof(struct input_group, total));
    return lanes_multiply_add(minimums, lanes_of(inputs), total);
}

BH_TEMPLATE void add_block(lanes total, float input_scale, float *sums)
{
    lanes_store_some(sums, LANES,
                     lanes_multiply_add(total, lanes_of(input_scale), lanes_load(sums)));
}

/* One vector of a packed block's rows. `inputs` are at that block. */
BH_TEMPLATE void stream_rows(struct bh_form form, int tokens, const uint8_t *block, int row,
                             const uint8_t *const *inputs, float *sums, size_t sums_stride)
{
    int steps = form.group_size / BH_STEP_COLUMNS;
    struct factors of_block = read_block_factors(form, block, row);
    lanes totals[2] = {0};
    size_t input = sizeof(float);

    /* The first vector reads from all over a block, so the whole of a later one is fetched. */
    int parts = form.block_size / PART_COLUMNS;
    int block_bytes = (int)bh_panel_block(form).bytes;
    int share = block_bytes / (parts * PANEL_VECTORS);
    const uint8_t *ahead = block + block_bytes + STREAM_PREFETCH + row / LANES * parts * share;
#pragma GCC unroll 1
    for (int part = 0; part < parts; part++, ahead += share) {
        BH_UNROLLED (line, (share + BH_LINE_BYTES - 1) / BH_LINE_BYTES)
            __builtin_prefetch(ahead + line * BH_LINE_BYTES);
        words codes[PART_STEPS];
        read_part(form, code_offset(form), block + bh_panel_block(form).codes + 4 * row, part,
                  codes);
        BH_UNROLLED (second, PART_STEPS / steps) {
            struct factors factors = read_group_factors(form, of_block, block, row, part, second);
            BH_UNROLLED (token, tokens) {
                const uint8_t *group = inputs[token] + input;
                lane_bits products = read_start(group);
                BH_UNROLLED (step, steps) {
                    struct quad quad = load_quad(group + sizeof(struct input_group) +
                                                 step / QUAD_STEPS * QUAD_COLUMNS);
                    products =
                        add_step(products, codes[second * steps + step], quad, step % QUAD_STEPS);
                }
                totals[token] =
                    add_products(group_count(form) == 1, products, factors.scales, totals[token]);
                if (form.has_minimum)
                    totals[token] = add_minimums(factors.minimums, group, totals[token]);
            }
            input += input_group_bytes(form);
        }
    }
    BH_UNROLLED (token, tokens)
        add_block(totals[token], read_float(inputs[token]), sums + token * sums_stride);
}

/* Its sums are short chains that do not depend on each other, so the CPU overlaps them by itself
 * and nothing needs unrolling. */
BH_TEMPLATE void stream(struct bh_form form, int tokens, const struct bh_tile *tile)
{
    size_t block_bytes = bh_panel_block(form).bytes;
    size_t sums_stride = tile->sums_stride;
    for (size_t index = tile->first_block; index < tile->first_block + tile->block_count; index++) {
        const uint8_t *inputs[2];
        BH_UNROLLED (token, tokens)
            inputs[token] = tile->inputs[token] + index * input_block_bytes(form);
#pragma GCC unroll 1
        for (int panel = 0; panel < BH_MOST_TILE_PANELS; panel++) {
            const uint8_t *block = tile->panels[panel] + index * block_bytes;
            float *sums = tile->sums + panel * BH_PANEL_ROWS;
#pragma GCC unroll 1
            for (int row = 0; row < BH_PANEL_ROWS; row += LANES)
                stream_rows(form, tokens, block, row, inputs, sums + row, sums_stride);
        }
    }
}

/* An odd token out is paired with itself. */
BH_TEMPLATE int padded(int tokens)
{
    return PAIRED_STEPS ? (tokens + 1) / 2 * 2 : tokens;
}

/* Adds four unpacked lines, times the inputs at `offset` in each token's row. */
BH_TEMPLATE void add_quad(int tokens, const uint8_t *lines, const uint8_t *const *inputs,
                          size_t offset, integer_sums products)
{
#if PAIRED_STEPS
    add_paired_quad(padded(tokens), lines, inputs, offset, products);
#else
    struct quad quads[MOST_TOKENS];
    BH_UNROLLED (token, tokens)
        quads[token] = load_quad(inputs[token] + offset);
    BH_UNROLLED (step, QUAD_STEPS) {
        words codes[PANEL_VECTORS];
        BH_UNROLLED (vector, PANEL_VECTORS)
            codes[vector] = load_words(lines + step * BH_LINE_BYTES + vector * sizeof(words));
        FOR_EACH_SUM (tokens)
            products[token][vector] =
                add_step(products[token][vector], codes[vector], quads[token], step);
    }
#endif
}

BH_TEMPLATE void add_group(struct bh_form form, bool is_single, int tokens, const uint8_t *group,
                           const uint8_t *const *inputs, size_t offset, float_sums totals)
{
    integer_sums products;
    FOR_EACH_SUM (padded(tokens))
        products[token][vector] = read_start(inputs[token] + offset);
#if PAIRED_STEPS
    swap_sums(padded(tokens), products);
#endif
    const uint8_t *lines = group + unpacked_header_bytes(form);
    size_t codes = offset + sizeof(struct input_group);
    add_quad(tokens, lines, inputs, codes, products);
    if (form.group_size > QUAD_COLUMNS)
        add_quad(tokens, lines + QUAD_BYTES, inputs, codes + QUAD_COLUMNS, products);
#if PAIRED_STEPS
    swap_sums(padded(tokens), products);
#endif

    FOR_EACH_SUM (tokens)
        totals[token][vector] =
            add_products(is_single, products[token][vector],
                         lanes_load(group + vector * sizeof(lanes)), totals[token][vector]);
    if (form.has_minimum)
        FOR_EACH_SUM (tokens)
            totals[token][vector] =
                add_minimums(lanes_load(group + BH_LINE_BYTES + vector * sizeof(lanes)),
                             inputs[token] + offset, totals[token][vector]);
}

BH_TEMPLATE void multiply(bool is_single, int tokens, const struct bh_tile *tile)
{
    struct bh_form form = *tile->form;
    if (is_single)
        form.block_size = form.group_size = PART_COLUMNS;
    int groups = group_count(form);
    const uint8_t *next = tile->prefetch;
    size_t advance = bh_panel_block(form).bytes * tile->prefetch_rate / 256 / groups + 1;

    const uint8_t *inputs[MOST_TOKENS];
    BH_UNROLLED (token, padded(tokens))
        inputs[token] = tile->inputs[BH_MIN(token, tokens - 1)];
    size_t offset = tile->first_block * input_block_bytes(form);
    const uint8_t *weights = tile->unpacked;
    float *sums = tile->sums;
    size_t sums_stride = tile->sums_stride;

    for (size_t left = tile->block_count; left > 0; left--) {
        size_t scale = offset;
        offset += sizeof(float);
        float_sums totals;
        FOR_EACH_SUM (tokens)
            totals[token][vector] = lanes_of(0);
        for (int group = 0; group < groups; group++, next += advance) {
            for (size_t at = 0; at < advance; at += BH_LINE_BYTES)
                __builtin_prefetch(next + at);
            add_group(form, is_single, tokens, weights, inputs, offset, totals);
            weights += unpacked_group_bytes(form);
            offset += input_group_bytes(form);
        }
        FOR_EACH_SUM (tokens)
            add_block(totals[token][vector], read_float(inputs[token] + scale),
                      sums + token * sums_stride + vector * LANES);
    }
}

/* ---- The table ---- */

/* The counts that a set has no registers for are left empty, and never listed in its table. */
#define DEFINE_TILES(tokens)                                    \
    static void single_##tokens(const struct bh_tile *tile)     \
    {                                                           \
        if ((tokens) <= TILE_TOKENS || (tokens) == WIDE_TOKENS) \
            multiply(true, tokens, tile);                       \
    }                                                           \
    static void grouped_##tokens(const struct bh_tile *tile)    \
    {                                                           \
        if ((tokens) <= TILE_TOKENS || (tokens) == WIDE_TOKENS) \
            multiply(false, tokens, tile);                      \
    }
#define LIST_TILES(tokens) [tokens] = {grouped_##tokens, single_##tokens},
#define FOR_EACH_TOKEN_COUNT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(8)
FOR_EACH_TOKEN_COUNT(DEFINE_TILES)

#define DEFINE_KERNELS(type, ...)                                                           \
    static const struct bh_form form_##type = {__VA_ARGS__};                                \
    static void prepare_##type(const float *row, size_t columns, uint8_t *prepared)         \
    {                                                                                       \
        prepare(&form_##type, row, columns, prepared);                                      \
    }                                                                                       \
    static void unpack_##type(const uint8_t *blocks, size_t block_count, uint8_t *unpacked) \
    {                                                                                       \
        unpack(form_##type, blocks, block_count, unpacked);                                 \
    }
BH_FOR_EACH_FORM(DEFINE_KERNELS)

#define DEFINE_STREAMS(type, ...)                      \
    static void one_##type(const struct bh_tile *tile) \
    {                                                  \
        stream(form_##type, 1, tile);                  \
    }                                                  \
    static void two_##type(const struct bh_tile *tile) \
    {                                                  \
        stream(form_##type, 2, tile);                  \
    }
BH_FOR_EACH_CODED_FORM(DEFINE_STREAMS)

/* Grids cost more to decode than to multiply, so they have no tiles of their own. */
static const struct entry {
    enum bh_type type;
    const struct bh_form *form;
    void (*prepare)(const float *row, size_t columns, uint8_t *prepared);
    void (*unpack)(const uint8_t *blocks, size_t block_count, uint8_t *unpacked);
    bh_tile_kernel *streams[2];
} entries[] = {
#define LIST_GRID(type, ...) {BH_TYPE_##type, &form_##type, prepare_##type, unpack_##type},
#define LIST_CODED(type, ...) \
    {BH_TYPE_##type, &form_##type, prepare_##type, unpack_##type, {one_##type, two_##type}},
    BH_FOR_EACH_CODED_FORM(LIST_CODED) BH_FOR_EACH_GRID_FORM(LIST_GRID)};

void BH_FOR_VARIANT(bh_fill_quantized)(struct bh_kernels *kernels)
{
    static bh_tile_kernel *const tiles[MOST_TOKENS + 1][2] = {FOR_EACH_TOKEN_COUNT(LIST_TILES)};
    for (const struct entry *entry = entries; entry < entries + BH_COUNT(entries); entry++) {
        struct bh_form form = *entry->form;
        bool is_single = group_count(form) == 1;
        struct bh_multiplier *multiplier = &kernels->multipliers[entry->type];
        *multiplier = (struct bh_multiplier){
            .form = entry->form,
            .block_size = form.block_size,
            .weight_block_bytes = bh_panel_block(form).bytes,
            .input_block_bytes = input_block_bytes(form),
            .unpacked_block_bytes = group_count(form) * unpacked_group_bytes(form),
            .code_flip = SIGNED_CODES ? 0x80808080 : 0,
            .prepare = entry->prepare,
            .most_tokens = TILE_TOKENS,
            .wide = tiles[WIDE_TOKENS][is_single],
            .wide_tokens = WIDE_TOKENS,
            .unpack = entry->unpack,
            .always_unpacks = true,
        };
        for (int tokens = 1; tokens <= TILE_TOKENS; tokens++) {
            bh_tile_kernel *own = tokens <= 2 ? entry->streams[tokens - 1] : NULL;
            multiplier->tiles[tokens].run = own ? own : tiles[tokens][is_single];
            multiplier->tiles[tokens].panels = own ? BH_MOST_TILE_PANELS : 1;
        }
    }
}
