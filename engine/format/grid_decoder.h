/* The one decoder of the grid types, in what C, CUDA and GLSL have in common. Before including it,
 * define
 *
 *     BH_GRID_FUNCTION            what stands before a function: `static inline`; nothing in GLSL
 *     BH_GRID_OUT                 `out` in GLSL, else nothing
 *     BH_GRID_WORD                32 unsigned bits, or a vector of them with a row in each lane
 *     BH_GRID_ROW                 any type that tells BH_GRID_LOAD where one row's block lies
 *     BH_GRID_LOAD(row, word)     that block's word number `word`, an int
 *     BH_GRID_POINT(row, first, index)
 *                                 word first + index of grid_points.h; `first` is BH_GRID_FIRST()
 *
 * and, if the compiler needs telling, BH_GRID_UNROLL to go before a loop. `grid` should be a
 * constant. Bytes are treated four at a time, and no sum or product carries from one to the next.
 */
#ifndef BH_GRID_DECODER_H
#define BH_GRID_DECODER_H

#include "engine/format/grids.h"

#ifndef BH_GRID_UNROLL
#define BH_GRID_UNROLL
#endif

/* The lowest four bits, each as the lowest bit of a byte. */
BH_GRID_FUNCTION BH_GRID_WORD bh_grid_spread(BH_GRID_WORD bits)
{
    return ((bits & 15U) * 0x00204081U) & 0x01010101U;
}

/* No magnitude is 0, so adding 1 to its complement never carries. */
BH_GRID_FUNCTION BH_GRID_WORD bh_grid_negate(BH_GRID_WORD magnitudes, BH_GRID_WORD spread)
{
    return (magnitudes ^ ((spread << 8) - spread)) + spread;
}

/* Byte `part` of the eight that start at word `first`, with other bits above it. */
BH_GRID_FUNCTION BH_GRID_WORD bh_grid_byte(BH_GRID_ROW row, int first, int part)
{
    return BH_GRID_LOAD(row, first + (part >> 2)) >> (8 * (part & 3));
}

/* Each 8 weights have a low byte of their index, and a field of `high` with three more bits. They
 * are -1, 0 or 1, all moved by an eighth one way or the other, and are given here in eighths. */
BH_GRID_FUNCTION void bh_grid_decode_1(int grid, BH_GRID_ROW row, int part,
                                       BH_GRID_OUT BH_GRID_WORD codes[8])
{
    BH_GRID_WORD low = BH_GRID_LOAD(row, part);
    BH_GRID_WORD high = BH_GRID_LOAD(row, 8 + (part >> 1)) >> (16 * (part & 1));
    BH_GRID_UNROLL
    for (int eight = 0; eight < 4; eight++) {
        BH_GRID_WORD field = high >> ((grid == BH_GRID_IQ1_S ? 3 : 4) * eight);
        BH_GRID_WORD down = (grid == BH_GRID_IQ1_S ? high >> 15 : field >> 3) & 1U;
        BH_GRID_WORD index = ((low >> (8 * eight)) & 255U) | ((field & 7U) << 8);
        BH_GRID_WORD point = BH_GRID_POINT(row, BH_GRID_FIRST(grid), index);
        BH_GRID_WORD offset = 0x77777777U + ((down - 1U) & 0x02020202U); /* 128 - 8, -1 or +1 */
        codes[2 * eight] = ((point & 0x18181818U) + offset) ^ 0x80808080U;
        codes[2 * eight + 1] = (((point >> 2) & 0x18181818U) + offset) ^ 0x80808080U;
    }
}

/* Each 8 weights are one point, of the magnitudes 8, 25 and 43. */
BH_GRID_FUNCTION void bh_grid_magnitudes_2(int grid, BH_GRID_ROW row, int part,
                                           BH_GRID_OUT BH_GRID_WORD magnitudes[8])
{
    BH_GRID_UNROLL
    for (int eight = 0; eight < 4; eight++) {
        BH_GRID_WORD index;
        if (grid == BH_GRID_IQ2_XXS)
            index = (BH_GRID_LOAD(row, 2 * part) >> (8 * eight)) & 255U;
        else if (grid == BH_GRID_IQ2_XS)
            index = (BH_GRID_LOAD(row, 2 * part + (eight >> 1)) >> (16 * (eight & 1))) & 511U;
        else
            index = ((BH_GRID_LOAD(row, part) >> (8 * eight)) & 255U) |
                    ((bh_grid_byte(row, 16, part) << (8 - 2 * eight)) & 0x300U);
        BH_GRID_WORD point = BH_GRID_POINT(row, BH_GRID_FIRST(grid), index);
        magnitudes[2 * eight] = (point & 0x33333333U) | 0x08080808U;
        magnitudes[2 * eight + 1] = ((point >> 2) & 0x33333333U) | 0x08080808U;
    }
}

/* Each 4 weights are one point. */
BH_GRID_FUNCTION void bh_grid_magnitudes_3(int grid, BH_GRID_ROW row, int part,
                                           BH_GRID_OUT BH_GRID_WORD magnitudes[8])
{
    BH_GRID_UNROLL
    for (int four = 0; four < 8; four++) {
        BH_GRID_WORD index = (BH_GRID_LOAD(row, 2 * part + (four >> 2)) >> (8 * (four & 3))) & 255U;
        if (grid == BH_GRID_IQ3_S)
            index |= (bh_grid_byte(row, 16, part) << (8 - four)) & 0x100U;
        magnitudes[four] = BH_GRID_POINT(row, BH_GRID_FIRST(grid), index);
    }
}

/* The word that holds the signs of the XXS types, seven for each 8 weights, and then the scale. */
BH_GRID_FUNCTION BH_GRID_WORD bh_grid_tail(int grid, BH_GRID_ROW row, int part)
{
    return BH_GRID_LOAD(row, grid == BH_GRID_IQ2_XXS ? 2 * part + 1 : 16 + part);
}

/* The sign bits of 8 weights, with other bits above them. */
BH_GRID_FUNCTION BH_GRID_WORD bh_grid_signs(int grid, BH_GRID_ROW row, int part, int eight)
{
    if (grid == BH_GRID_IQ2_S || grid == BH_GRID_IQ3_S)
        return BH_GRID_LOAD(row, (grid == BH_GRID_IQ2_S ? 8 : 18) + part) >> (8 * eight);
    if (grid == BH_GRID_IQ2_XS)
        return BH_GRID_LOAD(row, 2 * part + (eight >> 1)) >> (16 * (eight & 1) + 9);
    return bh_grid_tail(grid, row, part) >> (7 * eight);
}

/* The scale of the first or the second 16 weights of a part. */
BH_GRID_FUNCTION BH_GRID_WORD bh_grid_scale(int grid, BH_GRID_ROW row, int part, int second)
{
    BH_GRID_WORD bits;
    if (grid == BH_GRID_IQ1_S)
        bits = BH_GRID_LOAD(row, 8 + (part >> 1)) >> (16 * (part & 1) + 12);
    else if (grid == BH_GRID_IQ1_M)
        bits =
            BH_GRID_LOAD(row, 12 + (part >> 2)) >> (8 * (part & 2) + 6 * (part & 1) + 3 * second);
    else if (grid == BH_GRID_IQ2_XS || grid == BH_GRID_IQ2_S)
        bits = bh_grid_byte(row, grid == BH_GRID_IQ2_XS ? 16 : 18, part) >> (4 * second);
    else if (grid == BH_GRID_IQ3_S)
        bits = BH_GRID_LOAD(row, 26) >> (4 * part);
    else
        bits = bh_grid_tail(grid, row, part) >> 28;
    return 2U * (bits & (grid == BH_GRID_IQ1_S || grid == BH_GRID_IQ1_M ? 7U : 15U)) + 1U;
}

/* Weights 32 part to 32 part + 31 of a block. Weight w is
 *
 *     the block's F16 * BH_GRID_UNIT(grid) * scales[w / 16] * signed byte w % 4 of codes[w / 4]
 *
 * The scales are odd numbers up to 31, and equal where the type has groups of 32. */
BH_GRID_FUNCTION void bh_grid_decode(int grid, BH_GRID_ROW row, int part,
                                     BH_GRID_OUT BH_GRID_WORD codes[8],
                                     BH_GRID_OUT BH_GRID_WORD scales[2])
{
    scales[0] = bh_grid_scale(grid, row, part, 0);
    scales[1] = bh_grid_scale(grid, row, part, 1);
    if (grid == BH_GRID_IQ1_S || grid == BH_GRID_IQ1_M) {
        bh_grid_decode_1(grid, row, part, codes);
        return;
    }
    if (grid == BH_GRID_IQ3_XXS || grid == BH_GRID_IQ3_S)
        bh_grid_magnitudes_3(grid, row, part, codes);
    else
        bh_grid_magnitudes_2(grid, row, part, codes);

    BH_GRID_UNROLL
    for (int eight = 0; eight < 4; eight++) {
        BH_GRID_WORD signs = bh_grid_signs(grid, row, part, eight);
        BH_GRID_WORD first = bh_grid_spread(signs);
        BH_GRID_WORD second;
        if (grid == BH_GRID_IQ2_S || grid == BH_GRID_IQ3_S) {
            second = bh_grid_spread(signs >> 4);
        } else {
            /* The last sign makes their number even. The product sums them in its top byte. */
            second = bh_grid_spread((signs >> 4) & 7U);
            second |= ((first ^ second) * 0x01010101U) & 0x01000000U;
        }
        codes[2 * eight] = bh_grid_negate(codes[2 * eight], first);
        codes[2 * eight + 1] = bh_grid_negate(codes[2 * eight + 1], second);
    }
}

#endif
