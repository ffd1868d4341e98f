/* Writes and reads the layout that panel.h describes. Codes move as words of four, one step of one
 * row, with masks that treat each byte alike. */
#include "engine/format/panel.h"

#include <string.h>

#include "base/check.h"

#define EACH_BYTE(value) ((uint32_t)(value)*0x01010101U)

enum {
    MOST_STEPS = BH_LARGEST_BLOCK / BH_STEP_COLUMNS
};

/* One word of each row. */
typedef uint32_t line __attribute__((vector_size(BH_LINE_BYTES), aligned(1), may_alias));

size_t bh_panel_bytes(enum bh_type type, size_t columns)
{
    if (!bh_type_info(type)->decode)
        return BH_PANEL_ROWS * bh_type_bytes(type, columns);
    struct bh_form form = bh_form_of(type);
    return columns / (size_t)form.block_size * bh_panel_block(form).bytes;
}

/* Codes of 2 to 5 bits are a field of 2 or 4, and perhaps a top bit. */
static inline void join_fields(int code_bits, const line *steps, int count, line *lines)
{
    int bits = code_bits & ~1;
    uint32_t mask = EACH_BYTE((1 << bits) - 1);
    for (const line *end = steps + count; steps < end; steps += 8) {
        for (int first = 0; first < 8; first += 8 / bits) {
            line fields = {0};
            for (int at = 0; at < 8 / bits; at++)
                fields |= (steps[first + at] & mask) << at * bits;
            *lines++ = fields;
        }
        if (code_bits == bits)
            continue;
        line top_bits = {0};
        for (int at = 0; at < 8; at++)
            top_bits |= (steps[at] >> bits & EACH_BYTE(1)) << at;
        *lines++ = top_bits;
    }
}

static void join_steps(int code_bits, uint32_t code_flip, const line *steps, int count, line *lines)
{
    const line *end = steps + count;
    if (code_bits == 8) {
        for (; steps < end; steps++)
            *lines++ = *steps ^ code_flip;
    } else if (code_bits == 6) {
        for (; steps < end; steps += 4)
            for (int at = 0; at < 3; at++)
                *lines++ = steps[at] | (steps[3] >> 2 * at & EACH_BYTE(3)) << 6;
    } else if (code_bits >= 4) {
        join_fields(4 + (code_bits & 1), steps, count, lines);
    } else {
        join_fields(2 + (code_bits & 1), steps, count, lines);
    }
}

static void split_lines(int code_bits, uint32_t code_flip, const line *lines, int count,
                        line *steps)
{
    int bits = code_bits & ~1;
    for (int step = 0; step < count; step++) {
        if (code_bits == 8) {
            steps[step] = lines[step] ^ code_flip;
        } else if (code_bits == 6) {
            const line *three = lines + step / 4 * 3;
            steps[step] = step % 4 < 3
                              ? three[step % 4] & EACH_BYTE(63)
                              : (three[0] >> 6 & EACH_BYTE(3)) | (three[1] >> 4 & EACH_BYTE(12)) |
                                    (three[2] >> 2 & EACH_BYTE(48));
        } else {
            const line *run = lines + step / 8 * code_bits;
            int bit = step % 8 * bits;
            steps[step] = run[bit / 8] >> bit % 8 & EACH_BYTE((1 << bits) - 1);
            if (code_bits > bits)
                steps[step] |= (run[bits] >> step % 8 & EACH_BYTE(1)) << bits;
        }
    }
}

static size_t group_minimum_at(int group, size_t row)
{
    return ((size_t)group / 2 * BH_PANEL_ROWS + row) * 2 + (size_t)group % 2;
}

static void write_scales(struct bh_form form, const struct bh_block *blocks, uint8_t *packed)
{
    struct bh_panel_block at = bh_panel_block(form);
    int groups = form.block_size / form.group_size;
    for (size_t row = 0; row < BH_PANEL_ROWS; row++) {
        const struct bh_block *block = &blocks[row];
        if (form.scale_is_exponent)
            packed[row] = (uint8_t)block->scale;
        else if (form.grouping == BH_FLOAT_GROUPS)
            memcpy(packed + row % 4 * sizeof(float), &blocks[0].scale, sizeof(float));
        else
            memcpy(packed + 2 * row, &(uint16_t){(uint16_t)block->scale}, 2);
        if (form.has_minimum)
            memcpy(packed + at.minimums + 2 * row, &block->minimum, 2);
        for (int group = 0; groups > 1 && group < groups; group++) {
            uint8_t *minimum = packed + at.group_minimums + group_minimum_at(group, row);
            if (form.grouping == BH_NIBBLE_GROUPS) {
                *minimum =
                    (uint8_t)(block->group_scales[group] | block->group_minimums[group] << 4);
                continue;
            }
            packed[at.group_scales + group * BH_PANEL_ROWS + row] = block->group_scales[group];
            if (form.has_minimum)
                *minimum = block->group_minimums[group];
        }
    }
}

static void write_block(struct bh_form form, uint32_t code_flip, const struct bh_block *blocks,
                        uint8_t *packed)
{
    write_scales(form, blocks, packed);
    int step_count = form.block_size / BH_STEP_COLUMNS;
    uint32_t steps[MOST_STEPS][BH_PANEL_ROWS];
    for (int step = 0; step < step_count; step++)
#pragma GCC unroll 16
        for (size_t row = 0; row < BH_PANEL_ROWS; row++)
            memcpy(&steps[step][row], blocks[row].codes + step * BH_STEP_COLUMNS, BH_STEP_COLUMNS);
    join_steps(form.code_bits, code_flip, (const line *)steps, step_count,
               (line *)(packed + bh_panel_block(form).codes));
}

static uint32_t read_scale(struct bh_form form, const uint8_t *packed, size_t row)
{
    if (form.scale_is_exponent)
        return packed[row];
    if (form.grouping == BH_FLOAT_GROUPS) {
        uint32_t bits;
        memcpy(&bits, packed, sizeof bits);
        return bits;
    }
    uint16_t half;
    memcpy(&half, packed + 2 * row, sizeof half);
    return half;
}

static void read_groups(struct bh_form form, const uint8_t *packed, size_t row,
                        struct bh_block *block)
{
    struct bh_panel_block at = bh_panel_block(form);
    int groups = form.block_size / form.group_size;
    block->minimum = 0;
    if (form.has_minimum)
        memcpy(&block->minimum, packed + at.minimums + 2 * row, 2);
    block->group_scales[0] = 1;
    block->group_minimums[0] = 1;
    for (int group = 0; groups > 1 && group < groups; group++) {
        uint8_t minimum =
            form.has_minimum ? packed[at.group_minimums + group_minimum_at(group, row)] : 0;
        bool shared = form.grouping == BH_NIBBLE_GROUPS;
        block->group_scales[group] =
            (int8_t)(shared ? minimum & 15 : packed[at.group_scales + group * BH_PANEL_ROWS + row]);
        block->group_minimums[group] = shared ? minimum >> 4 : minimum;
    }
}

void bh_panel_read_block(struct bh_form form, uint32_t code_flip, const uint8_t *packed,
                         size_t first_row, size_t row_count, struct bh_block *blocks)
{
    const uint8_t *lines = packed + bh_panel_block(form).codes;
    int step_count = form.block_size / BH_STEP_COLUMNS;
    uint32_t steps[MOST_STEPS][BH_PANEL_ROWS];
    if (!form.grid)
        split_lines(form.code_bits, code_flip, (const line *)lines, step_count, (line *)steps);

    for (size_t row = first_row; row < first_row + row_count; row++) {
        struct bh_block *block = blocks++;
        block->scale = read_scale(form, packed, row);
        if (form.grid) {
            bh_grid_read_block(form, lines + row * sizeof(uint32_t), BH_LINE_BYTES, block);
            continue;
        }
        read_groups(form, packed, row, block);
        for (int step = 0; step < step_count; step++)
            memcpy(block->codes + step * BH_STEP_COLUMNS, &steps[step][row], BH_STEP_COLUMNS);
    }
}

static void pack_grid(const struct bh_packing *packing, const uint8_t *rows, size_t row_count,
                      uint8_t *panel)
{
    struct bh_form form = bh_form_of(packing->packed);
    struct bh_panel_block at = bh_panel_block(form);
    size_t row_bytes = bh_type_bytes(packing->stored, packing->columns);
    size_t stored_block = bh_type_info(packing->stored)->block_bytes;
    if (row_count < BH_PANEL_ROWS)
        memset(panel, 0, bh_panel_bytes(packing->packed, packing->columns));
    for (size_t offset = 0; offset < row_bytes; offset += stored_block, panel += at.bytes) {
        for (size_t row = 0; row < row_count; row++) {
            uint16_t scale = 0;
            const uint8_t *word = bh_grid_split(form, rows + row * row_bytes + offset, &scale);
            memcpy(panel + row * sizeof scale, &scale, sizeof scale);
            for (size_t to = at.codes; to < at.bytes; to += BH_LINE_BYTES, word += sizeof(uint32_t))
                memcpy(panel + to + row * sizeof(uint32_t), word, sizeof(uint32_t));
        }
    }
}

static inline void interleave(const uint8_t *rows, size_t row_count, size_t columns, size_t size,
                              uint8_t *panel)
{
    for (size_t column = 0; column < columns; column++, panel += BH_PANEL_ROWS * size)
        for (size_t row = 0; row < row_count; row++)
            memcpy(panel + row * size, rows + (row * columns + column) * size, size);
}

static void pack_floats(const struct bh_packing *packing, const uint8_t *rows, size_t row_count,
                        uint8_t *panel)
{
    if (row_count < BH_PANEL_ROWS)
        memset(panel, 0, bh_panel_bytes(packing->packed, packing->columns));
    if (packing->packed == BH_TYPE_F32)
        interleave(rows, row_count, packing->columns, sizeof(float), panel);
    else
        interleave(rows, row_count, packing->columns, sizeof(uint16_t), panel);
}

void bh_panel_pack(const struct bh_packing *packing, const void *rows, size_t row_count,
                   uint8_t *panel)
{
    if (!bh_type_info(packing->packed)->decode) {
        pack_floats(packing, rows, row_count, panel);
        return;
    }
    const struct bh_type_info *stored = bh_type_info(packing->stored);
    struct bh_form form = bh_form_of(packing->packed);
    if (form.grid) {
        pack_grid(packing, rows, row_count, panel);
        return;
    }
    size_t row_bytes = bh_type_bytes(packing->stored, packing->columns);
    size_t stored_block = bh_type_bytes(packing->stored, (size_t)form.block_size);
    size_t packed_block = bh_panel_block(form).bytes;

    const uint8_t *ahead = (const uint8_t *)rows + BH_PANEL_ROWS * row_bytes;
    struct bh_block blocks[BH_PANEL_ROWS];
    memset(blocks + row_count, 0, (BH_PANEL_ROWS - row_count) * sizeof *blocks);
    for (size_t offset = 0; offset < row_bytes; offset += stored_block, panel += packed_block) {
        for (size_t row = 0; row < row_count; row++) {
            const uint8_t *bytes = (const uint8_t *)rows + row * row_bytes + offset;
            /* The next panel's rows follow this one's, and sixteen short streams defeat the
             * hardware. */
            for (size_t at = 0; at < stored_block; at += 64)
                __builtin_prefetch(ahead + at);
            ahead += stored_block;
            if (stored->decode) {
                stored->decode(bytes, &blocks[row]);
            } else {
                float floats[32];
                bh_type_to_floats(packing->stored, bytes, floats, BH_COUNT(floats));
                bh_block_from_floats(floats, &blocks[row]);
            }
        }
        if (packing->factor && form.grouping == BH_FLOAT_GROUPS)
            blocks[0].scale =
                bh_bits_from_float(bh_float_from_bits(blocks[0].scale) * *packing->factor);
        write_block(form, packing->code_flip, blocks, panel);
    }
}

void bh_panel_read_row(const struct bh_packing *packing, const uint8_t *panel, size_t row,
                       float *floats)
{
    const struct bh_type_info *info = bh_type_info(packing->packed);
    size_t packed_block = bh_panel_bytes(packing->packed, info->block_size);
    for (size_t at = 0; at < packing->columns; at += info->block_size, panel += packed_block) {
        if (info->decode) {
            struct bh_block block;
            bh_panel_read_block(bh_form_of(packing->packed), packing->code_flip, panel, row, 1,
                                &block);
            bh_block_to_floats(bh_form_of(packing->packed), &block, floats + at);
        } else {
            bh_type_to_floats(packing->packed, panel + row * info->block_bytes, floats + at, 1);
        }
    }
}
