/* The grid types, IQ1 to IQ3. Four or eight weights are one point of a grid, given by its index,
 * and most have a sign bit each besides. grid_decoder.h decodes them. This header is C, C++ and
 * GLSL. */
#ifndef BH_GRIDS_H
#define BH_GRIDS_H

/* GGUF's numbers for these types. */
#define BH_GRID_IQ2_XXS 16
#define BH_GRID_IQ2_XS 17
#define BH_GRID_IQ3_XXS 18
#define BH_GRID_IQ1_S 19
#define BH_GRID_IQ3_S 21
#define BH_GRID_IQ2_S 22
#define BH_GRID_IQ1_M 29

/* A block's words of 32 bits: all that is stored after its scale, and in IQ1_M all of it. */
#define BH_GRID_BLOCK_WORDS(grid)     \
    ((grid) == BH_GRID_IQ1_S     ? 12 \
     : (grid) == BH_GRID_IQ1_M   ? 14 \
     : (grid) == BH_GRID_IQ2_XXS ? 16 \
     : (grid) == BH_GRID_IQ2_XS  ? 18 \
     : (grid) == BH_GRID_IQ2_S   ? 20 \
     : (grid) == BH_GRID_IQ3_XXS ? 24 \
                                 : 27)

/* What a block's F16 is multiplied by to give its scale. */
#define BH_GRID_UNIT(grid) \
    ((grid) == BH_GRID_IQ3_S ? 1.0F : (grid) == BH_GRID_IQ3_XXS ? 0.25F : 0.125F)

/* The points of all grids are one table, a word each. A type reads BH_GRID_POINTS() of them from
 * BH_GRID_FIRST() on. */
#define BH_GRID_TABLE_WORDS 4608
#define BH_GRID_FIRST(grid)             \
    ((grid) == BH_GRID_IQ2_XXS   ? 2048 \
     : (grid) == BH_GRID_IQ2_XS  ? 2304 \
     : (grid) == BH_GRID_IQ2_S   ? 2816 \
     : (grid) == BH_GRID_IQ3_XXS ? 3840 \
     : (grid) == BH_GRID_IQ3_S   ? 4096 \
                                 : 0)
#define BH_GRID_POINTS(grid)                                       \
    ((grid) == BH_GRID_IQ2_XXS || (grid) == BH_GRID_IQ3_XXS ? 256  \
     : (grid) == BH_GRID_IQ2_XS || (grid) == BH_GRID_IQ3_S  ? 512  \
     : (grid) == BH_GRID_IQ2_S                              ? 1024 \
                                                            : 2048)

#endif
