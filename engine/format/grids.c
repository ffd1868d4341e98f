/* Decodes a block of a grid type into the common form, from a file or from a panel. */
#include "engine/format/types.h"

const uint32_t bh_grid_points[BH_GRID_TABLE_WORDS] = {
#include "engine/format/grid_points.h"
};

struct row {
    const uint8_t *words;
    size_t stride;
};

static inline uint32_t load_word(struct row row, int word)
{
    uint32_t value;
    memcpy(&value, row.words + (size_t)word * row.stride, sizeof value);
    return value;
}

#define BH_GRID_FUNCTION static inline __attribute__((always_inline))
#define BH_GRID_OUT
#define BH_GRID_WORD uint32_t
#define BH_GRID_ROW struct row
#define BH_GRID_LOAD load_word
#define BH_GRID_POINT(row, first, index) bh_grid_points[(first) + (index)]
#include "engine/format/grid_decoder.h"

void bh_grid_read_block(struct bh_form form, const uint8_t *words, size_t stride,
                        struct bh_block *block)
{
    block->minimum = 0;
    int groups = 32 / form.group_size;
    /* Adding the zero to bytes that are biased by 128 is taking this from them, with no borrow. */
    uint32_t excess = (uint32_t)(128 - form.zero) * 0x01010101U;
    for (int part = 0; part < form.block_size / 32; part++) {
        uint32_t codes[8];
        uint32_t scales[2];
        bh_grid_decode(form.grid, (struct row){words, stride}, part, codes, scales);
        for (int step = 0; step < 8; step++)
            codes[step] = (codes[step] ^ 0x80808080U) - excess;
        memcpy(block->codes + part * sizeof codes, codes, sizeof codes);
        for (int group = 0; group < groups; group++)
            block->group_scales[part * groups + group] = (int8_t)scales[group];
    }
}

const uint8_t *bh_grid_split(struct bh_form form, const uint8_t *stored, uint16_t *scale)
{
    if (form.grid != BH_GRID_IQ1_M) {
        memcpy(scale, stored, sizeof *scale);
        return stored + sizeof *scale;
    }
    /* Its scale is the top nibbles of the last four 16-bit fields. */
    *scale = 0;
    for (int at = 0; at < 4; at++)
        *scale |= (uint16_t)(stored[49 + 2 * at] >> 4 << 4 * at);
    return stored;
}
