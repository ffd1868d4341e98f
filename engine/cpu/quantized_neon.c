/* Quantized matrices with NEON, compiled three times: as it is, with dotprod, and with i8mm too.
 *
 * A line is four vectors, so four tokens have sixteen sums: enough for four pipes, and with a line
 * and the tokens' inputs they leave a quarter of the registers. One load brings a token's inputs
 * for four steps, and sdot picks a step from it for free.
 *
 * smmla multiplies two tokens by two rows over two steps, twice the work of sdot. Rows are put in
 * its order as they are unpacked, and its sums are put back in ours after each group. */
#include "engine/cpu/lanes.h"

#define SIGNED_CODES 1
#define TILE_TOKENS 4
#define WIDE_TOKENS 0

BH_TEMPLATE words look_up(sixteen_bytes table, words bytes)
{
    return (words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes);
}

struct quad {
    int8x16_t bytes;
};

BH_TEMPLATE struct quad load_quad(const uint8_t *bytes)
{
    return (struct quad){vld1q_s8((const int8_t *)bytes)};
}

#if defined(__ARM_FEATURE_DOTPROD)
BH_TEMPLATE lane_bits add_step(lane_bits sums, words codes, struct quad quad, int step)
{
#define ADD_LANE(lane) (lane_bits) vdotq_laneq_s32(sums, (int8x16_t)codes, quad.bytes, lane)
    return step == 0   ? ADD_LANE(0)
           : step == 1 ? ADD_LANE(1)
           : step == 2 ? ADD_LANE(2)
                       : ADD_LANE(3);
}
#else
/* No input is -128, so two products fit in 16 bits. */
BH_TEMPLATE lane_bits add_step(lane_bits sums, words codes, struct quad quad, int step)
{
    int8x16_t weights = (int8x16_t)codes;
    int8x16_t inputs = (int8x16_t)vdupq_n_u32(((words)quad.bytes)[step]);
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(weights), vget_low_s8(inputs)),
                                 vmull_high_s8(weights, inputs));
    return (lane_bits)vpadalq_s16(sums, pairs);
}
#endif

#if defined(__ARM_FEATURE_MATMUL_INT8)
#define PAIRED_STEPS 1

/* Two steps of four rows become both steps of the first two rows, and of the other two. */
BH_TEMPLATE void pair_steps(words codes[2])
{
    words first = vzip1q_u32(codes[0], codes[1]);
    codes[1] = vzip2q_u32(codes[0], codes[1]);
    codes[0] = first;
}

BH_TEMPLATE lane_bits low_halves(lane_bits a, lane_bits b)
{
    return (lane_bits)vzip1q_s64((int64x2_t)a, (int64x2_t)b);
}

BH_TEMPLATE lane_bits high_halves(lane_bits a, lane_bits b)
{
    return (lane_bits)vzip2q_s64((int64x2_t)a, (int64x2_t)b);
}

/* Two tokens' sums of four rows become both tokens' sums of the first two rows, and of the other
 * two; doing so again undoes it. */
BH_TEMPLATE void swap_sums(int tokens, lane_bits (*sums)[PANEL_VECTORS])
{
    BH_UNROLLED (pair, tokens / 2)
        BH_UNROLLED (vector, PANEL_VECTORS) {
            lane_bits first = sums[2 * pair][vector];
            lane_bits second = sums[2 * pair + 1][vector];
            sums[2 * pair][vector] = low_halves(first, second);
            sums[2 * pair + 1][vector] = high_halves(first, second);
        }
}

BH_TEMPLATE void add_paired_quad(int tokens, const uint8_t *lines, const uint8_t *const *inputs,
                                 size_t offset, lane_bits (*sums)[PANEL_VECTORS])
{
    lane_bits quads[TILE_TOKENS];
    BH_UNROLLED (token, tokens)
        quads[token] = (lane_bits)load_quad(inputs[token] + offset).bytes;
    BH_UNROLLED (line, 4)
        BH_UNROLLED (vector, PANEL_VECTORS) {
            int8x16_t rows = load_quad(lines + line * BH_LINE_BYTES + vector * sizeof rows).bytes;
            BH_UNROLLED (pair, tokens / 2) {
                lane_bits both = line < 2 ? low_halves(quads[2 * pair], quads[2 * pair + 1])
                                          : high_halves(quads[2 * pair], quads[2 * pair + 1]);
                lane_bits *sum = &sums[2 * pair + line % 2][vector];
                *sum = (lane_bits)vmmlaq_s32(*sum, (int8x16_t)both, rows);
            }
        }
}
#else
#define PAIRED_STEPS 0
#endif

#include "engine/cpu/dot_tiles.h"
