/* Tiles over panels of F32, F16 and BF16 weights, and over the cache's keys and values. Inputs
 * stay floats, and each output is one chain of multiply-adds in the order of the columns. Compiled
 * once per instruction set. */
#include "base/check.h"
#include "engine/cpu/kernels.h"
#include "engine/cpu/lanes.h"

enum {
    STREAM_PREFETCH = 768
}; /* bytes ahead, for tiles of several panels */

#define FOR_EACH_SUM(panels, tokens) \
    BH_UNROLLED (token, (tokens))    \
        BH_UNROLLED (vector, PANEL_VECTORS * (panels))

BH_TEMPLATE size_t element_bytes(enum bh_type type)
{
    return type == BH_TYPE_F32 ? sizeof(float) : sizeof(uint16_t);
}

BH_TEMPLATE lanes load_weights(enum bh_type type, const uint8_t *bytes)
{
    return type == BH_TYPE_F32   ? lanes_load(bytes)
           : type == BH_TYPE_F16 ? lanes_from_halves(bytes)
                                 : lanes_from_bf16(bytes);
}

BH_TEMPLATE void multiply(enum bh_type type, int panels, int tokens, const struct bh_tile *tile)
{
    size_t line_bytes = BH_PANEL_ROWS * element_bytes(type);
    const uint8_t *next = tile->prefetch;
    size_t advance = (line_bytes * tile->prefetch_rate + 255) / 256;

    lanes sums[BH_MOST_TILE_TOKENS][PANEL_VECTORS * BH_MOST_TILE_PANELS];
    FOR_EACH_SUM (panels, tokens)
        sums[token][vector] = lanes_load(tile->sums + token * tile->sums_stride + vector * LANES);

    size_t end = tile->first_block + tile->block_count;
    for (size_t column = tile->first_block; column < end; column++, next += advance) {
        BH_UNROLLED (panel, panels) {
            const uint8_t *weights = tile->panels[panel] + column * line_bytes;
            __builtin_prefetch(panels > 1 ? weights + STREAM_PREFETCH : next);
            lanes line[PANEL_VECTORS];
            BH_UNROLLED (at, PANEL_VECTORS)
                line[at] = load_weights(type, weights + at * LANES * element_bytes(type));
            BH_UNROLLED (token, tokens) {
                lanes input = lanes_of(((const float *)tile->inputs[token])[column]);
                lanes *own = &sums[token][PANEL_VECTORS * panel];
                BH_UNROLLED (at, PANEL_VECTORS)
                    own[at] = lanes_multiply_add(line[at], input, own[at]);
            }
        }
    }

    FOR_EACH_SUM (panels, tokens)
        lanes_store_some(tile->sums + token * tile->sums_stride + vector * LANES, LANES,
                         sums[token][vector]);
}

/* ---- Pages ---- */

enum {
    MOST_QUERIES = 6
};

typedef lanes page_sums[MOST_QUERIES][2 * PANEL_VECTORS];

/* Some queries of a product. Up to three leave registers for two panels. */
struct page_tile {
    int queries;
    int panels;
    const float *inputs;
    float *outputs;
    size_t prefetch_step;
    size_t prefetched; /* bytes of each stream so far, in the whole product */
};

BH_TEMPLATE void add_column(struct page_tile tile, const uint16_t *const *panels, size_t column,
                            const float *const *inputs, page_sums sums)
{
    /* Each order keeps the fewer of the two factors in registers. */
    int vectors = PANEL_VECTORS * tile.panels;
    BH_UNROLLED (at, vectors * tile.queries) {
        int query = tile.panels == 1 ? at / vectors : at % tile.queries;
        int vector = tile.panels == 1 ? at % vectors : at / tile.queries;
        lanes cached = lanes_from_halves(panels[vector / PANEL_VECTORS] + column * BH_PANEL_ROWS +
                                         vector % PANEL_VECTORS * LANES);
        sums[query][vector] =
            lanes_multiply_add(cached, lanes_of(inputs[query][column]), sums[query][vector]);
    }
}

BH_TEMPLATE void add_columns(const struct bh_page_product *product, struct page_tile *tile,
                             const uint16_t *const *panels, size_t columns, const float *inputs,
                             page_sums sums)
{
    /* A register for each query, or the compiler spends an addition on every load. */
    const float *rows[MOST_QUERIES];
    BH_UNROLLED (query, tile->queries) {
        rows[query] = inputs + query * product->input_stride;
        __asm__("" : "+r"(rows[query]));
    }
    /* A round reads a line for each stream, and fetches one of each. */
    int in_line = 2 / tile->panels;
    size_t round = (size_t)in_line * BH_PAGE_STREAMS;
    size_t column = 0;
    for (; column + round <= columns; column += round) {
#pragma GCC unroll 2
        for (int stream = 0; stream < BH_PAGE_STREAMS; stream++) {
            __builtin_prefetch(product->upcoming[stream] + tile->prefetched, 0, 2);
            BH_UNROLLED (at, in_line)
                add_column(*tile, panels, column + stream * in_line + at, rows, sums);
        }
        tile->prefetched += tile->prefetch_step;
    }
    for (; column < columns; column++)
        add_column(*tile, panels, column, rows, sums);
}

BH_TEMPLATE void store_sums(struct page_tile tile, page_sums sums, size_t panel, size_t stride)
{
    FOR_EACH_SUM (tile.panels, tile.queries)
        lanes_store_some(tile.outputs + token * stride + panel * BH_PANEL_ROWS + vector * LANES,
                         LANES, sums[token][vector]);
}

BH_TEMPLATE size_t key_tile(const struct bh_page_product *product, struct page_tile tile)
{
    size_t width = product->width;
    for (size_t panel = 0; panel * BH_PANEL_ROWS < product->tokens; panel += tile.panels) {
        const uint16_t *first = product->pages[panel / 2] + panel % 2 * width * BH_PANEL_ROWS;
        const uint16_t *panels[2] = {first, first + width * BH_PANEL_ROWS};
        page_sums sums = {0};
        add_columns(product, &tile, panels, width, tile.inputs, sums);
        store_sums(tile, sums, panel, product->output_stride);
    }
    return tile.prefetched;
}

BH_TEMPLATE size_t value_tile(const struct bh_page_product *product, struct page_tile tile)
{
    size_t count = bh_divide_up(product->width, BH_PANEL_ROWS);
    size_t panel_halves = BH_PANEL_ROWS * BH_PAGE_TOKENS;
    for (size_t panel = 0; panel < count; panel += tile.panels) {
        page_sums sums = {0};
        for (size_t token = 0; token < product->tokens; token += BH_PAGE_TOKENS) {
            const uint16_t *first = product->pages[token / BH_PAGE_TOKENS] + panel * panel_halves;
            const uint16_t *panels[2] = {first, panel + 1 < count ? first + panel_halves : first};
            add_columns(product, &tile, panels, BH_MIN(product->tokens - token, BH_PAGE_TOKENS),
                        tile.inputs + token, sums);
        }
        store_sums(tile, sums, panel, product->output_stride);
    }
    return tile.prefetched;
}

/* Returns the new `prefetched`. */
typedef size_t page_kernel(const struct bh_page_product *product, struct page_tile tile);

#define DEFINE_PAGE_TILE(kind, count)                                                          \
    static size_t kind##_##count(const struct bh_page_product *product, struct page_tile tile) \
    {                                                                                          \
        tile.queries = (count);                                                                \
        tile.panels = (count) <= 3 ? 2 : 1;                                                    \
        return kind(product, tile);                                                            \
    }
#define LIST_PAGE_TILE(kind, count) [count] = kind##_##count,
#define FOR_EACH_COUNT(X, kind) X(kind, 1) X(kind, 2) X(kind, 3) X(kind, 4) X(kind, 5) X(kind, 6)
FOR_EACH_COUNT(DEFINE_PAGE_TILE, key_tile)
FOR_EACH_COUNT(DEFINE_PAGE_TILE, value_tile)

static void multiply_pages(page_kernel *const *kernels, const struct bh_page_product *product)
{
    size_t tiles = bh_divide_up(product->query_count, MOST_QUERIES);
    struct page_tile tile = {.inputs = product->inputs,
                             .outputs = product->outputs,
                             .prefetch_step = bh_divide_up(product->prefetch_step, tiles)};
    for (size_t left = product->query_count; left > 0; tiles--) {
        size_t count = bh_divide_up(left, tiles);
        tile.prefetched = kernels[count](product, tile);
        tile.inputs += count * product->input_stride;
        tile.outputs += count * product->output_stride;
        left -= count;
    }
}

static void multiply_keys(const struct bh_page_product *product)
{
    static page_kernel *const kernels[] = {FOR_EACH_COUNT(LIST_PAGE_TILE, key_tile)};
    multiply_pages(kernels, product);
}

static void multiply_values(const struct bh_page_product *product)
{
    static page_kernel *const kernels[] = {FOR_EACH_COUNT(LIST_PAGE_TILE, value_tile)};
    multiply_pages(kernels, product);
}

/* ---- The table ---- */

static void prepare(const float *row, size_t columns, uint8_t *prepared)
{
    memcpy(prepared, row, columns * sizeof *row);
}

/* X(type, tokens, panels) */
#define FOR_EACH_TILE(X, type) \
    X(type, 1, 4) X(type, 2, 2) X(type, 3, 1) X(type, 4, 1) X(type, 5, 1) X(type, 6, 1)

#define DEFINE_TILE(type, tokens, panels)                              \
    static void multiply_##type##_##tokens(const struct bh_tile *tile) \
    {                                                                  \
        multiply(BH_TYPE_##type, panels, tokens, tile);                \
    }
FOR_EACH_TILE(DEFINE_TILE, F32)
FOR_EACH_TILE(DEFINE_TILE, F16)
FOR_EACH_TILE(DEFINE_TILE, BF16)

#define LIST_TILE(type, tokens, panels) [tokens] = {multiply_##type##_##tokens, panels},
#define FILL_ENTRY(type)                                                                      \
    kernels->multipliers[BH_TYPE_##type] = (struct bh_multiplier)                             \
    {                                                                                         \
        .block_size = 1, .weight_block_bytes = BH_PANEL_ROWS * element_bytes(BH_TYPE_##type), \
        .input_block_bytes = sizeof(float), .prepare = prepare,                               \
        .tiles = {FOR_EACH_TILE(LIST_TILE, type)}, .most_tokens = BH_MOST_TILE_TOKENS,        \
    }

void BH_FOR_VARIANT(bh_fill_float_tiles)(struct bh_kernels *kernels)
{
    FILL_ENTRY(F32);
    FILL_ENTRY(F16);
    FILL_ENTRY(BF16);
    kernels->multiply_keys = multiply_keys;
    kernels->multiply_values = multiply_values;
}
