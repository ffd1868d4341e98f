/* The packed layout of a matrix, which serves one token and many alike.
 *
 * A panel is 16 rows, interleaved so that a SIMD lane is a row and nothing is ever summed across
 * lanes. Panels follow each other, the last one padded with zeros. A panel of floats is
 * [column][16]. A panel of a quantized type is a run of blocks, each of them
 *
 *     scales          [16] F16, or bytes if they are exponents
 *     minimums        [16] F16                   if the type has minimums
 *     group scales    [group][16] int8           if it has several groups
 *     group minimums  [group / 2][16][2] uint8   if it has both
 *     codes           lines of [16][4] bytes
 *
 * A step is four columns, so a line holds one step of 8-bit codes. Narrower codes share lines:
 *
 *     2 bits   4 steps in 1 line: bits 2 s and 2 s + 1 of each byte for step s
 *     3 bits   8 steps in 3 lines: two as for 2 bits, then bit s of each byte as step s's top bit
 *     4 bits   2 steps in 1 line: the low nibbles, then the high ones
 *     5 bits   8 steps in 5 lines: four of nibbles, then bit s of each byte for step s
 *     6 bits   4 steps in 3 lines: one each, and the fourth in their top two bits, lowest first
 *
 * Three kinds of form differ, so that they stay near the size that they are stored in:
 *
 *     nibble groups   There are no group scales apart: a byte of the group minimums holds the
 *     (Q2_K)          group's scale in its low nibble and its minimum in the high one.
 *     float groups    The scales are one F32 for all rows, written four times. A group's scale is
 *     (NVFP4)         the F16 whose bits are its byte << 7.
 *     grids           After the scales come BH_GRID_BLOCK_WORDS() lines and nothing else. Line w
 *     (IQ1 to IQ3)    holds word w of each row's stored block, for grid_decoder.h.
 *
 * Every part of a block is a multiple of 16 bytes. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "engine/format/types.h"

enum {
    BH_PANEL_ROWS = 16,
    BH_STEP_COLUMNS = 4,
    BH_LINE_BYTES = BH_PANEL_ROWS * BH_STEP_COLUMNS,
};

/* Byte offsets within a block of a panel. */
struct bh_panel_block {
    size_t minimums;
    size_t group_scales;
    size_t group_minimums;
    size_t codes;
    size_t bytes;
};

static inline struct bh_panel_block bh_panel_block(struct bh_form form)
{
    size_t groups = (size_t)(form.block_size / form.group_size);
    size_t group_bytes = groups > 1 && !form.grid ? groups * BH_PANEL_ROWS : 0;
    size_t lines = (size_t)(form.grid ? BH_GRID_BLOCK_WORDS(form.grid)
                                      : form.block_size / 32 * form.code_bits);
    bool has_halves = !form.scale_is_exponent && form.grouping != BH_FLOAT_GROUPS;
    struct bh_panel_block at;
    at.minimums = has_halves ? 2 * BH_PANEL_ROWS : BH_PANEL_ROWS;
    at.group_scales = form.has_minimum ? 2 * at.minimums : at.minimums;
    at.group_minimums = at.group_scales + (form.grouping == BH_NIBBLE_GROUPS ? 0 : group_bytes);
    at.codes = at.group_minimums + (form.has_minimum ? group_bytes : 0);
    at.bytes = at.codes + lines * BH_LINE_BYTES;
    return at;
}

/* How one matrix is packed. */
struct bh_packing {
    enum bh_type stored;
    enum bh_type packed; /* the same, or Q8_0 for floats that are quantized as they are packed */
    size_t columns;
    uint32_t code_flip;  /* see struct bh_multiplier */
    const float *factor; /* of all the weights, for float groups alone; may be NULL */
};

size_t bh_panel_bytes(enum bh_type type, size_t columns);

/* Packs up to 16 consecutive rows. */
void bh_panel_pack(const struct bh_packing *packing, const void *rows, size_t row_count,
                   uint8_t *panel);

/* One block of a quantized panel in the common form, for each of its rows from `first_row` on. */
void bh_panel_read_block(struct bh_form form, uint32_t code_flip, const uint8_t *packed,
                         size_t first_row, size_t row_count, struct bh_block *blocks);

void bh_panel_read_row(const struct bh_packing *packing, const uint8_t *panel, size_t row,
                       float *floats);
