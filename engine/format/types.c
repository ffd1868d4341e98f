/* The table of types, and a decoder for each quantized one. */
#include "engine/format/types.h"

#include <math.h>

#include "base/check.h"
#include "engine/format/half.h"

typedef uint8_t sixteen_bytes __attribute__((vector_size(16), aligned(1), may_alias));

static uint16_t read_16(const uint8_t *stored)
{
    return (uint16_t)(stored[0] | stored[1] << 8);
}

static void start_single_group(struct bh_block *block, uint16_t scale, uint16_t minimum)
{
    block->scale = scale;
    block->minimum = minimum;
    block->group_scales[0] = 1;
    block->group_minimums[0] = 1;
}

/* The low halves of `count` bytes, then their high halves. */
static void split_nibbles(const uint8_t *stored, uint8_t *codes, int count)
{
    for (int at = 0; at < count; at += 16) {
        sixteen_bytes bytes = *(const sixteen_bytes *)(stored + at);
        *(sixteen_bytes *)(codes + at) = bytes & 15;
        *(sixteen_bytes *)(codes + count + at) = bytes >> 4;
    }
}

/* Each of 32 bytes holds the top `bits` bits of codes that are 32 apart, the first lowest. */
static inline void add_high_bits(const uint8_t *stored, int bits, int low_bits, uint8_t *codes)
{
    for (int half = 0; half < 32; half += 16) {
        sixteen_bytes bytes = *(const sixteen_bytes *)(stored + half);
        for (int run = 0; run < 8 / bits; run++, bytes >>= bits)
            *(sixteen_bytes *)(codes + 32 * run + half) |= (bytes & (uint8_t)((1 << bits) - 1))
                                                           << low_bits;
    }
}

/* Four bytes of fifth bits, then sixteen of nibbles. */
static void split_five_bits(const uint8_t *stored, uint8_t *codes)
{
    split_nibbles(stored + 4, codes, 16);
    const sixteen_bytes own_bit = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    for (int half = 0; half < 2; half++) {
        sixteen_bytes bits;
        memset(&bits, stored[2 * half], 8);
        memset((char *)&bits + 8, stored[2 * half + 1], 8);
        *(sixteen_bytes *)(codes + 16 * half) |= (sixteen_bytes)((bits & own_bit) != 0) & 16;
    }
}

static void decode_q8_0(const uint8_t *stored, struct bh_block *block)
{
    start_single_group(block, read_16(stored), 0);
    for (int at = 0; at < 32; at += 16)
        *(sixteen_bytes *)(block->codes + at) = *(const sixteen_bytes *)(stored + 2 + at) ^ 0x80;
}

static void decode_q4_0(const uint8_t *stored, struct bh_block *block)
{
    start_single_group(block, read_16(stored), 0);
    split_nibbles(stored + 2, block->codes, 16);
}

static void decode_q5_0(const uint8_t *stored, struct bh_block *block)
{
    start_single_group(block, read_16(stored), 0);
    split_five_bits(stored + 2, block->codes);
}

static void decode_mxfp4(const uint8_t *stored, struct bh_block *block)
{
    start_single_group(block, stored[0], 0);
    split_nibbles(stored + 1, block->codes, 16);
}

/* These two add their minimum, where the common form subtracts it. */
static void decode_q4_1(const uint8_t *stored, struct bh_block *block)
{
    start_single_group(block, read_16(stored), read_16(stored + 2) ^ 0x8000);
    split_nibbles(stored + 4, block->codes, 16);
}

static void decode_q5_1(const uint8_t *stored, struct bh_block *block)
{
    start_single_group(block, read_16(stored), read_16(stored + 2) ^ 0x8000);
    split_five_bits(stored + 4, block->codes);
}

/* The 16 bytes that start Q4_K and Q5_K. Groups 0 to 3 have their six bits in one piece; groups
 * 4 to 7 have a nibble each, and their top two bits in the spare bits of the former. */
static void decode_k_header(const uint8_t *stored, struct bh_block *block)
{
    block->scale = read_16(stored);
    block->minimum = read_16(stored + 2);
    for (int group = 0; group < 4; group++) {
        int scale = stored[4 + group];
        int minimum = stored[8 + group];
        int nibbles = stored[12 + group];
        block->group_scales[group] = (int8_t)(scale & 63);
        block->group_minimums[group] = minimum & 63;
        block->group_scales[4 + group] = (int8_t)((nibbles & 15) | scale >> 6 << 4);
        block->group_minimums[4 + group] = (uint8_t)(nibbles >> 4 | minimum >> 6 << 4);
    }
}

static void decode_q4_k(const uint8_t *stored, struct bh_block *block)
{
    decode_k_header(stored, block);
    for (size_t pair = 0; pair < 4; pair++)
        split_nibbles(stored + 16 + 32 * pair, block->codes + 64 * pair, 32);
}

static void decode_q5_k(const uint8_t *stored, struct bh_block *block)
{
    decode_k_header(stored, block);
    for (size_t pair = 0; pair < 4; pair++)
        split_nibbles(stored + 48 + 32 * pair, block->codes + 64 * pair, 32);
    add_high_bits(stored + 16, 1, 4, block->codes);
}

static void decode_q6_k(const uint8_t *stored, struct bh_block *block)
{
    block->scale = read_16(stored + 208);
    block->minimum = 0;
    memcpy(block->group_scales, stored + 192, 16);
    for (size_t half = 0; half < 2; half++) {
        uint8_t *codes = block->codes + 128 * half;
        split_nibbles(stored + 64 * half, codes, 64);
        add_high_bits(stored + 128 + 32 * half, 2, 4, codes);
    }
}

/* Each 32 bytes hold four runs of 32 codes, the first lowest. */
static void split_two_bits(const uint8_t *stored, uint8_t *codes)
{
    for (size_t at = 0; at < 64; at += 16) {
        sixteen_bytes bytes = *(const sixteen_bytes *)(stored + at);
        for (size_t run = 0; run < 4; run++, bytes >>= 2)
            *(sixteen_bytes *)(codes + at / 32 * 128 + at % 32 + 32 * run) = bytes & 3;
    }
}

static void decode_q2_k(const uint8_t *stored, struct bh_block *block)
{
    block->scale = read_16(stored + 80);
    block->minimum = read_16(stored + 82);
    *(sixteen_bytes *)block->group_scales = *(const sixteen_bytes *)stored & 15;
    *(sixteen_bytes *)block->group_minimums = *(const sixteen_bytes *)stored >> 4;
    split_two_bits(stored + 16, block->codes);
}

/* A group's scale has a nibble in the first eight of twelve bytes, and two bits in the rest. */
static void decode_q3_k(const uint8_t *stored, struct bh_block *block)
{
    block->scale = read_16(stored + 108);
    block->minimum = 0;
    for (int group = 0; group < 16; group++) {
        int low = stored[96 + group % 8] >> group / 8 * 4 & 15;
        int high = stored[104 + group % 4] >> group / 4 * 2 & 3;
        block->group_scales[group] = (int8_t)((low | high << 4) - 32);
    }
    split_two_bits(stored + 32, block->codes);
    add_high_bits(stored, 1, 2, block->codes);
}

static void decode_iq4_xs(const uint8_t *stored, struct bh_block *block)
{
    block->scale = read_16(stored);
    block->minimum = 0;
    for (size_t group = 0; group < 8; group++) {
        int low = stored[4 + group / 2] >> group % 2 * 4 & 15;
        int high = read_16(stored + 2) >> group * 2 & 3;
        block->group_scales[group] = (int8_t)((low | high << 4) - 32);
        split_nibbles(stored + 8 + 16 * group, block->codes + 32 * group, 16);
    }
}

/* A scale has no sign, and the one that E4M3 keeps for NaN counts as 0. */
static void decode_nvfp4(const uint8_t *stored, struct bh_block *block)
{
    block->scale = bh_bits_from_float(256.0F / 2); /* the codebook's values are doubled */
    block->minimum = 0;
    for (size_t group = 0; group < 4; group++) {
        block->group_scales[group] = (int8_t)(stored[group] == 0x7F ? 0 : stored[group] & 0x7F);
        uint64_t bytes;
        memcpy(&bytes, stored + 4 + 8 * group, sizeof bytes);
        uint64_t nibbles[2] = {bytes & 0x0F0F0F0F0F0F0F0F, bytes >> 4 & 0x0F0F0F0F0F0F0F0F};
        memcpy(block->codes + 16 * group, nibbles, sizeof nibbles);
    }
}

static void decode_grid(struct bh_form form, const uint8_t *stored, struct bh_block *block)
{
    uint16_t scale = 0;
    bh_grid_read_block(form, bh_grid_split(form, stored, &scale), sizeof(uint32_t), block);
    block->scale = scale;
}

#define LIST_FORM(type, ...) [BH_TYPE_##type] = {__VA_ARGS__},
static const struct bh_form forms[BH_TYPE_LIMIT] = {BH_FOR_EACH_FORM(LIST_FORM)};

#define DEFINE_GRID_DECODER(type, ...)                                       \
    static void decode_##type(const uint8_t *stored, struct bh_block *block) \
    {                                                                        \
        decode_grid(forms[BH_TYPE_##type], stored, block);                   \
    }
BH_FOR_EACH_GRID_FORM(DEFINE_GRID_DECODER)

static const struct bh_type_info types[] = {
    /* name, block size and bytes, supported, decoder */
    [BH_TYPE_F32] = {"F32", 1, 4, true},
    [BH_TYPE_F16] = {"F16", 1, 2, true},
    [BH_TYPE_BF16] = {"BF16", 1, 2, true},
    [BH_TYPE_Q4_0] = {"Q4_0", 32, 18, true, decode_q4_0},
    [BH_TYPE_Q4_1] = {"Q4_1", 32, 20, true, decode_q4_1},
    [BH_TYPE_Q5_0] = {"Q5_0", 32, 22, true, decode_q5_0},
    [BH_TYPE_Q5_1] = {"Q5_1", 32, 24, true, decode_q5_1},
    [BH_TYPE_Q8_0] = {"Q8_0", 32, 34, true, decode_q8_0},
    [BH_TYPE_Q2_K] = {"Q2_K", 256, 84, true, decode_q2_k},
    [BH_TYPE_Q3_K] = {"Q3_K", 256, 110, true, decode_q3_k},
    [BH_TYPE_Q4_K] = {"Q4_K", 256, 144, true, decode_q4_k},
    [BH_TYPE_Q5_K] = {"Q5_K", 256, 176, true, decode_q5_k},
    [BH_TYPE_Q6_K] = {"Q6_K", 256, 210, true, decode_q6_k},
    [BH_TYPE_IQ1_S] = {"IQ1_S", 256, 50, true, decode_IQ1_S},
    [BH_TYPE_IQ1_M] = {"IQ1_M", 256, 56, true, decode_IQ1_M},
    [BH_TYPE_IQ2_XXS] = {"IQ2_XXS", 256, 66, true, decode_IQ2_XXS},
    [BH_TYPE_IQ2_XS] = {"IQ2_XS", 256, 74, true, decode_IQ2_XS},
    [BH_TYPE_IQ2_S] = {"IQ2_S", 256, 82, true, decode_IQ2_S},
    [BH_TYPE_IQ3_XXS] = {"IQ3_XXS", 256, 98, true, decode_IQ3_XXS},
    [BH_TYPE_IQ3_S] = {"IQ3_S", 256, 110, true, decode_IQ3_S},
    [BH_TYPE_IQ4_NL] = {"IQ4_NL", 32, 18, true, decode_q4_0},
    [BH_TYPE_IQ4_XS] = {"IQ4_XS", 256, 136, true, decode_iq4_xs},
    [BH_TYPE_MXFP4] = {"MXFP4", 32, 17, true, decode_mxfp4},
    [BH_TYPE_NVFP4] = {"NVFP4", 64, 36, true, decode_nvfp4},
    [9] = {"Q8_1", 32, 36},
    [15] = {"Q8_K", 256, 292},
    [24] = {"I8", 1, 1},
    [25] = {"I16", 1, 2},
    [26] = {"I32", 1, 4},
    [27] = {"I64", 1, 8},
    [28] = {"F64", 1, 8},
    [34] = {"TQ1_0", 256, 54},
    [35] = {"TQ2_0", 256, 66},
    [41] = {"Q1_0", 128, 18},
};

struct bh_form bh_form_of(enum bh_type type)
{
    return forms[type];
}

const struct bh_type_info *bh_type_info(uint32_t type)
{
    return type < BH_COUNT(types) && types[type].name ? &types[type] : NULL;
}

size_t bh_type_bytes(enum bh_type type, size_t count)
{
    return count / types[type].block_size * types[type].block_bytes;
}

void bh_block_to_floats(struct bh_form form, const struct bh_block *block, float *floats)
{
    for (int first = 0, group = 0; first < form.block_size; first += form.group_size, group++) {
        int8_t group_scale = block->group_scales[group];
        float scale = bh_scale_to_float(form, block->scale) *
                      (form.grouping == BH_FLOAT_GROUPS ? bh_float_group_scale(group_scale)
                                                        : (float)group_scale);
        float minimum = 0;
        if (form.has_minimum)
            minimum = bh_float_from_half(block->minimum) * (float)block->group_minimums[group];
        for (int at = first; at < first + form.group_size; at++) {
            int code = form.codebook ? form.codebook[block->codes[at]] : block->codes[at];
            floats[at] = scale * (float)(code - form.zero) - minimum;
        }
    }
}

void bh_type_to_floats(enum bh_type type, const void *stored, float *floats, size_t count)
{
    const struct bh_type_info *info = &types[type];
    const uint8_t *bytes = stored;
    if (type == BH_TYPE_F32) {
        memcpy(floats, stored, count * sizeof *floats);
    } else if (type == BH_TYPE_F16) {
        for (size_t at = 0; at < count; at++)
            floats[at] = bh_float_from_half(read_16(bytes + 2 * at));
    } else if (type == BH_TYPE_BF16) {
        for (size_t at = 0; at < count; at++)
            floats[at] = bh_float_from_bf16(read_16(bytes + 2 * at));
    } else {
        BH_ASSERT(info->decode);
        for (size_t at = 0; at < count; at += info->block_size, bytes += info->block_bytes) {
            struct bh_block block;
            info->decode(bytes, &block);
            bh_block_to_floats(forms[type], &block, floats + at);
        }
    }
}

void bh_block_from_floats(const float floats[32], struct bh_block *block)
{
    /* Compared as bits, a NaN is the largest of all, so it reaches the scale and is noticed. */
    uint32_t largest = 0;
    for (int at = 0; at < 32; at++) {
        uint32_t magnitude = bh_bits_from_float(floats[at]) & 0x7FFFFFFF;
        largest = BH_MAX(largest, magnitude);
    }
    float scale = bh_float_from_bits(largest) / 127;
    start_single_group(block, bh_half_from_float(scale), 0);
    if (!isnormal(scale)) {
        memset(block->codes, 128, 32);
        return;
    }
    float inverse = 1 / scale;
    for (int at = 0; at < 32; at++) {
        float scaled = floats[at] * inverse;
        block->codes[at] = (uint8_t)(128 + (int)(scaled + copysignf(0.5F, scaled)));
    }
}
