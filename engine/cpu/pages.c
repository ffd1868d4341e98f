/* Writes and reads the layout that pages.h describes. */
#include "engine/cpu/pages.h"

#include <math.h>
#include <string.h>

#include "base/check.h"
#include "engine/format/half.h"
#include "engine/plan/uses.h"

enum {
    BLOCK_WIDTH = BH_CACHE_BLOCK,
    BLOCK_CODES = BLOCK_WIDTH * BH_PAGE_TOKENS,
    SCALE_BYTES = BH_PAGE_TOKENS * sizeof(uint16_t),
};

_Static_assert(BH_PAGE_TOKENS == 2 * BH_PANEL_ROWS, "a page's keys are two panels");

static size_t block_bytes(enum bh_type type)
{
    return SCALE_BYTES + BLOCK_CODES * bh_form_of(type).code_bits / 8;
}

static size_t stored_bytes(enum bh_type type, size_t width)
{
    if (type == BH_TYPE_F16)
        return bh_round_up(width, BH_PANEL_ROWS) * BH_PAGE_TOKENS * sizeof(uint16_t);
    return width / BLOCK_WIDTH * block_bytes(type);
}

bool bh_slot_layout_init(struct bh_slot_layout *layout, const struct bh_cache_slot *slot,
                         enum bh_type key_type, enum bh_type value_type, struct bh_error *error)
{
    *layout = (struct bh_slot_layout){slot, key_type, value_type};
    layout->values = stored_bytes(key_type, slot->key_width);
    layout->head_bytes = layout->values;
    if (!slot->value_in_key)
        layout->head_bytes += stored_bytes(value_type, slot->value_width);
    return bh_slot_check_types(slot, key_type, value_type, error);
}

/* Where an element of a token lies in panels of `width` elements. */
static size_t key_place(size_t width, size_t token, size_t element)
{
    return (token / BH_PANEL_ROWS * width + element) * BH_PANEL_ROWS + token % BH_PANEL_ROWS;
}

static size_t value_place(size_t token, size_t element)
{
    return (element / BH_PANEL_ROWS * BH_PAGE_TOKENS + token) * BH_PANEL_ROWS +
           element % BH_PANEL_ROWS;
}

static void write_block(enum bh_type type, bool is_key, size_t token, const float *floats,
                        uint8_t *block)
{
    float extreme = 0;
    for (int at = 0; at < BLOCK_WIDTH; at++)
        if (fabsf(floats[at]) > fabsf(extreme) || isnan(floats[at]))
            extreme = floats[at];
    /* The extreme takes the lowest code, which has no positive counterpart. */
    int lowest = -bh_form_of(type).zero;
    uint16_t scale = bh_half_from_float(extreme / (float)lowest);
    memcpy(block + token * sizeof scale, &scale, sizeof scale);
    float inverse = 1 / bh_float_from_half(scale);

    for (size_t at = 0; at < BLOCK_WIDTH; at++) {
        float nearest = isnormal(inverse) ? rintf(floats[at] * inverse) : 0;
        int code = (int)fmaxf((float)lowest, fminf(nearest, (float)(-lowest - 1)));
        size_t place = is_key ? at * BH_PAGE_TOKENS + token : value_place(token, at);
        uint8_t *codes = block + SCALE_BYTES;
        if (type == BH_TYPE_Q8_0)
            codes[place] = (uint8_t)code;
        else if (place < BLOCK_CODES / 2)
            codes[place] = code & 15;
        else
            codes[place - BLOCK_CODES / 2] |= (code & 15) << 4;
    }
}

static void write_token(const struct bh_kernels *kernels, enum bh_type type, bool is_key,
                        size_t token, const float *floats, size_t width, uint8_t *stored)
{
    if (type != BH_TYPE_F16) {
        for (size_t first = 0; first < width; first += BLOCK_WIDTH, stored += block_bytes(type))
            write_block(type, is_key, token, floats + first, stored);
        return;
    }
    uint16_t *panels = (uint16_t *)stored;
    for (size_t first = 0; first < width; first += BH_PANEL_ROWS) {
        uint16_t halves[BH_PANEL_ROWS] = {0};
        size_t count = BH_MIN(width - first, BH_PANEL_ROWS);
        kernels->to_halves(floats + first, halves, count);
        if (!is_key)
            memcpy(panels + value_place(token, first), halves, sizeof halves);
        for (size_t at = 0; is_key && at < count; at++)
            panels[key_place(width, token, first + at)] = halves[at];
    }
}

void bh_page_write(const struct bh_kernels *kernels, const struct bh_slot_layout *layout,
                   uint8_t *head, size_t token, const float *key, const float *value)
{
    write_token(kernels, layout->key_type, true, token, key, layout->slot->key_width, head);
    if (value)
        write_token(kernels, layout->value_type, false, token, value, layout->slot->value_width,
                    head + layout->values);
}

size_t bh_page_scratch_halves(const struct bh_slot_layout *layout)
{
    const struct bh_cache_slot *slot = layout->slot;
    return (stored_bytes(BH_TYPE_F16, slot->key_width) +
            stored_bytes(BH_TYPE_F16, slot->value_width)) /
           sizeof(uint16_t);
}

const uint16_t *bh_page_keys(const struct bh_kernels *kernels, const struct bh_slot_layout *layout,
                             const uint8_t *head, uint16_t *scratch)
{
    enum bh_type type = layout->key_type;
    if (type == BH_TYPE_F16)
        return (const uint16_t *)head;
    size_t width = layout->slot->key_width;
    for (size_t first = 0; first < width; first += BLOCK_WIDTH, head += block_bytes(type))
        kernels->decode_keys(head, type == BH_TYPE_Q4_0, scratch + key_place(width, 0, first),
                             scratch + key_place(width, BH_PANEL_ROWS, first));
    return scratch;
}

typedef uint16_t eight_halves __attribute__((vector_size(16), aligned(2), may_alias));

/* Eight lines of eight halves, each line a panel's row count after the one before. Three rounds of
 * interleaving transpose them. */
static void transpose_eight(const uint16_t *from, uint16_t *to)
{
    eight_halves lines[8];
    for (int at = 0; at < 8; at++)
        lines[at] = *(const eight_halves *)(from + at * BH_PANEL_ROWS);
    for (int round = 0; round < 3; round++) {
        eight_halves next[8];
        for (int at = 0; at < 4; at++) {
            next[2 * at] =
                __builtin_shufflevector(lines[at], lines[at + 4], 0, 8, 1, 9, 2, 10, 3, 11);
            next[2 * at + 1] =
                __builtin_shufflevector(lines[at], lines[at + 4], 4, 12, 5, 13, 6, 14, 7, 15);
        }
        for (int at = 0; at < 8; at++)
            lines[at] = next[at];
    }
    for (int at = 0; at < 8; at++)
        *(eight_halves *)(to + at * BH_PANEL_ROWS) = lines[at];
}

/* Rows past the value's width get whatever follows in the keys' padding, and are never used. */
static void values_from_keys(const struct bh_cache_slot *slot, const uint16_t *keys,
                             uint16_t *values)
{
    for (size_t element = 0; element < slot->value_width; element += 8)
        for (size_t token = 0; token < BH_PAGE_TOKENS; token += 8)
            transpose_eight(keys + key_place(slot->key_width, token, element),
                            values + value_place(token, element));
}

const uint16_t *bh_page_values(const struct bh_kernels *kernels,
                               const struct bh_slot_layout *layout, const uint8_t *head,
                               uint16_t *scratch)
{
    const struct bh_cache_slot *slot = layout->slot;
    enum bh_type type = layout->value_type;
    if (slot->value_in_key) {
        uint16_t *room = scratch + stored_bytes(BH_TYPE_F16, slot->value_width) / sizeof *scratch;
        values_from_keys(slot, bh_page_keys(kernels, layout, head, room), scratch);
        return scratch;
    }
    head += layout->values;
    if (type == BH_TYPE_F16)
        return (const uint16_t *)head;
    for (size_t first = 0; first < slot->value_width;
         first += BLOCK_WIDTH, head += block_bytes(type))
        kernels->decode_values(head, type == BH_TYPE_Q4_0, scratch + value_place(0, first));
    return scratch;
}
