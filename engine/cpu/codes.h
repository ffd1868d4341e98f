/* Reads a panel's codes into vectors, for every instruction set. A lane is one step of one row.
 * Before including this, define
 *
 *     words                                    a vector of uint32_t
 *     look_up(sixteen_bytes table, words)      each byte, below 16, replaced by its entry
 */
#pragma once

#include <string.h>

#include "engine/cpu/forms.h"
#include "engine/format/panel.h"

enum {
    PART_COLUMNS = 32,
    PART_STEPS = PART_COLUMNS / BH_STEP_COLUMNS,
    PART_BYTES = PART_STEPS * BH_LINE_BYTES, /* once each code is a byte */
};

/* Operations on bytes, where a set has them, often save a mask. */
typedef uint8_t word_bytes __attribute__((vector_size(sizeof(words))));

BH_TEMPLATE int group_count(struct bh_form form)
{
    return form.block_size / form.group_size;
}

BH_TEMPLATE words load_words(const uint8_t *bytes)
{
    words values;
    memcpy(&values, bytes, sizeof values);
    return values;
}

/* `count` bits of each byte, moved from bit `from` to bit `to`. */
BH_TEMPLATE words move_bits(words bytes, int count, int from, int to)
{
#if defined(__aarch64__)
    word_bytes moved = (word_bytes)bytes;
    moved = from < to ? moved << (to - from) : moved >> (from - to);
    if (to == 0 && from + count == 8)
        return (words)moved;
    return (words)(moved & (uint8_t)(((1 << count) - 1) << to));
#else
    bytes = from < to ? bytes << (to - from) : bytes >> (from - to);
    return bytes & (((1U << count) - 1) << to) * 0x01010101U;
#endif
}

BH_TEMPLATE words read_fields(struct bh_form form, const uint8_t *lines, int step)
{
    if (form.code_bits == 8)
        return load_words(lines + step * BH_LINE_BYTES);
    if (form.code_bits == 6) {
        lines += step / 4 * 3 * BH_LINE_BYTES;
        if (step % 4 < 3)
            return move_bits(load_words(lines + step % 4 * BH_LINE_BYTES), 6, 0, 0);
        return move_bits(load_words(lines), 2, 6, 0) |
               move_bits(load_words(lines + BH_LINE_BYTES), 2, 6, 2) |
               move_bits(load_words(lines + 2 * BH_LINE_BYTES), 2, 6, 4);
    }
    int bits = form.code_bits & ~1;
    words codes =
        move_bits(load_words(lines + step * bits / 8 * BH_LINE_BYTES), bits, step * bits % 8, 0);
    if (form.code_bits > bits)
        codes |= move_bits(load_words(lines + bits * BH_LINE_BYTES), 1, step, bits);
    return codes;
}

/* One step of the part whose lines start at `lines`, which is at the vector's first row. Each byte
 * is a code, after any codebook, plus `offset`; 8-bit codes are as they were packed. */
BH_TEMPLATE words read_codes(struct bh_form form, int offset, const uint8_t *lines, int step)
{
    words fields = read_fields(form, lines, step);
    if (form.code_bits == 8)
        return fields;
    if (!form.codebook)
        return (words)((word_bytes)fields + (uint8_t)offset);
    sixteen_bytes table;
    memcpy(&table, form.codebook, sizeof table);
    return look_up(table + (uint8_t)offset, fields);
}

/* x86's instruction for this is slower on Zen 3, and far slower where Downfall is mitigated. */
BH_TEMPLATE words gather(const uint32_t *table, words indices)
{
    words entries = {0};
    BH_UNROLLED (lane, (int)(sizeof(words) / sizeof(uint32_t)))
        entries[lane] = table[indices[lane]];
    return entries;
}

#define BH_GRID_FUNCTION BH_TEMPLATE
#define BH_GRID_OUT
#define BH_GRID_UNROLL _Pragma("GCC unroll 8")
#define BH_GRID_WORD words
#define BH_GRID_ROW const uint8_t *restrict
#define BH_GRID_LOAD(row, word) load_words((row) + (word)*BH_LINE_BYTES)
#define BH_GRID_POINT(row, first, index) gather(bh_grid_points + (first), index)
#include "engine/format/grid_decoder.h"

/* All the steps of a part of any form, likewise. Here `lines` are the block's. */
BH_TEMPLATE void read_part(struct bh_form form, int offset, const uint8_t *lines, int part,
                           words codes[PART_STEPS])
{
    words scales[2];
    if (form.grid)
        bh_grid_decode(form.grid, lines, part, codes, scales);
    lines += part * form.code_bits * BH_LINE_BYTES;
    BH_UNROLLED (step, PART_STEPS) {
        if (form.grid)
            codes[step] = (words)((word_bytes)codes[step] + (uint8_t)(form.zero + offset));
        else
            codes[step] = read_codes(form, offset, lines, step);
    }
}

/* Spreads the codes of whole blocks to a byte each, as lines, with `offset` added. */
BH_TEMPLATE void unpack_codes(struct bh_form form, int offset, const uint8_t *restrict blocks,
                              size_t block_count, uint8_t *restrict unpacked)
{
    struct bh_panel_block at = bh_panel_block(form);
    for (; block_count > 0; block_count--, blocks += at.bytes) {
#pragma GCC unroll 1
        for (int part = 0; part < form.block_size / PART_COLUMNS; part++, unpacked += PART_BYTES) {
#pragma GCC unroll 1
            for (size_t row = 0; row < BH_LINE_BYTES; row += sizeof(words)) {
                words codes[PART_STEPS];
                read_part(form, offset, blocks + at.codes + row, part, codes);
                BH_UNROLLED (step, PART_STEPS)
                    memcpy(unpacked + step * BH_LINE_BYTES + row, &codes[step], sizeof(words));
            }
        }
    }
}
