/* Orders the tiles. One or two tokens are bound by memory, so their tiles run down whole panels,
 * several at once. More tokens take a chunk of one panel through all their tiles, and meanwhile
 * prefetch the chunk that comes next. A chunk that is unpacked stays in the first-level cache. */
#include "engine/cpu/tiling.h"

#include "base/check.h"

enum {
    /* Below this many wide tiles, unpacking costs more than it saves. */
    FEWEST_WIDE_TILES = 4,
    /* Where nothing is unpacked, there is no work on a panel that more tokens would share. Long
     * runs down the columns do better then, by so few tokens that they stay in the second-level
     * cache. */
    RUN_TOKENS = 32,
    RUN_INPUT_BYTES = 288 << 10,
    RUN_WEIGHT_BYTES = 160 << 10,
};

static struct bh_tile tile_at(const struct bh_tiling *tiling, size_t panel, size_t token)
{
    return (struct bh_tile){
        .form = tiling->multiplier->form,
        .panels = tiling->panels + panel,
        .inputs = tiling->inputs + token,
        .unpacked = tiling->unpacked,
        .sums = tiling->sums + token * tiling->sums_stride + panel * BH_PANEL_ROWS,
        .sums_stride = tiling->sums_stride,
    };
}

static void stream_panels(const struct bh_tiling *tiling, size_t first_token)
{
    const struct bh_multiplier *multiplier = tiling->multiplier;
    size_t tokens = tiling->token_count - first_token;
    for (size_t panel = 0; panel < tiling->panel_count; panel += multiplier->tiles[tokens].panels) {
        struct bh_tile tile = tile_at(tiling, panel, first_token);
        tile.block_count = tiling->columns / multiplier->block_size;
        multiplier->tiles[tokens].run(&tile);
    }
}

/* How the tokens are divided: wide tiles, then plain ones of nearly equal size. */
struct division {
    size_t wide_tiles;
    size_t plain_tiles;
    size_t plain_tokens; /* in all */
};

static struct division divide_tokens(const struct bh_multiplier *multiplier, size_t count)
{
    struct division division = {0};
    if (multiplier->wide && count >= FEWEST_WIDE_TILES * multiplier->wide_tokens)
        division.wide_tiles = count / multiplier->wide_tokens;
    division.plain_tokens = count - division.wide_tiles * multiplier->wide_tokens;
    division.plain_tiles = bh_divide_up(division.plain_tokens, multiplier->most_tokens);

    /* A rest that would need a tile of several panels is left for stream_panels(). */
    if (division.plain_tiles > 0 &&
        multiplier->tiles[division.plain_tokens / division.plain_tiles].panels > 1) {
        division.plain_tiles--;
        division.plain_tokens = division.plain_tiles * multiplier->most_tokens;
    }
    return division;
}

static void run_chunk(const struct bh_multiplier *multiplier, struct division division,
                      struct bh_tile tile)
{
    size_t tile_count = division.wide_tiles + division.plain_tiles;
    BH_ASSERT(tile_count > 0);
    size_t share = tile.block_count * multiplier->weight_block_bytes / tile_count;
    tile.prefetch_rate = bh_divide_up(256, tile_count);
    if (multiplier->always_unpacks || (division.wide_tiles && multiplier->unpack))
        multiplier->unpack(tile.panels[0] + tile.first_block * multiplier->weight_block_bytes,
                           tile.block_count, (uint8_t *)tile.unpacked);

    for (size_t index = 0; index < tile_count; index++) {
        size_t tokens = multiplier->wide_tokens;
        if (index < division.wide_tiles) {
            multiplier->wide(&tile);
        } else {
            tokens = bh_divide_up(division.plain_tokens, tile_count - index);
            division.plain_tokens -= tokens;
            multiplier->tiles[tokens].run(&tile);
        }
        tile.inputs += tokens;
        tile.sums += tokens * tile.sums_stride;
        tile.prefetch += share;
    }
}

static size_t most_chunk_blocks(const struct bh_tiling *tiling)
{
    const struct bh_multiplier *multiplier = tiling->multiplier;
    if (!multiplier->unpack)
        return BH_MIN(RUN_WEIGHT_BYTES / multiplier->weight_block_bytes,
                      RUN_INPUT_BYTES / (tiling->token_count * multiplier->input_block_bytes));
    size_t cached_bytes =
        BH_MAX(multiplier->weight_block_bytes, multiplier->block_size * BH_PANEL_ROWS);
    cached_bytes = BH_MAX(cached_bytes, multiplier->unpacked_block_bytes);
    return BH_UNPACKED_BYTES / cached_bytes;
}

static void run_chunks(const struct bh_tiling *tiling, struct division division)
{
    const struct bh_multiplier *multiplier = tiling->multiplier;
    size_t block_bytes = multiplier->weight_block_bytes;
    size_t blocks = tiling->columns / multiplier->block_size;
    size_t chunk_count = bh_divide_up(blocks, most_chunk_blocks(tiling));
    size_t chunk = bh_divide_up(blocks, chunk_count);

    for (size_t first = 0; first < blocks; first += chunk) {
        for (size_t panel = 0; panel < tiling->panel_count; panel++) {
            struct bh_tile tile = tile_at(tiling, panel, 0);
            tile.first_block = first;
            tile.block_count = BH_MIN(chunk, blocks - first);
            if (panel + 1 < tiling->panel_count)
                tile.prefetch = tiling->panels[panel + 1] + first * block_bytes;
            else if (first + chunk < blocks)
                tile.prefetch = tiling->panels[0] + (first + chunk) * block_bytes;
            else
                tile.prefetch = tiling->next_panel;
            run_chunk(multiplier, division, tile);
        }
    }
}

static void run_tokens(const struct bh_tiling *tiling)
{
    struct division division = divide_tokens(tiling->multiplier, tiling->token_count);
    size_t covered = division.wide_tiles * tiling->multiplier->wide_tokens + division.plain_tokens;
    if (covered > 0)
        run_chunks(tiling, division);
    if (covered < tiling->token_count)
        stream_panels(tiling, covered);
}

void bh_tiling_run(const struct bh_tiling *tiling)
{
    struct bh_tiling some = *tiling;
    for (size_t left = tiling->token_count; left > 0; left -= some.token_count) {
        /* A few more are not worth a pass of their own. */
        bool last = tiling->multiplier->unpack || left < RUN_TOKENS + RUN_TOKENS / 2;
        some.token_count = last ? left : RUN_TOKENS;
        some.next_panel = last ? tiling->next_panel : tiling->panels[0];
        run_tokens(&some);
        some.inputs += some.token_count;
        some.sums += some.token_count * some.sums_stride;
    }
}
