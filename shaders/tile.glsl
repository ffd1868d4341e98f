// A GEMM workgroup's share: BH_TILE_ROWS rows of a matrix, and TILE_TOKENS tokens. It has as many
// threads as rows.

const uint TILE_TOKENS = BH_TILE_TOKEN_GROUPS * TOKENS;

shared uint tile_tokens[TILE_TOKENS]; // places past the last token repeat it
shared uint tile_offsets[TILE_TOKENS];

struct Tile {
    uint part;
    uint first_row;
    uint token_count; // 0 for a job that the route did not need
};

// Groups that read the same weights are neighbours.
Tile find_tile()
{
    Tile tile;
    tile.part = group_number();
    uint job = take_digit(tile.part, divide_up(op.count, TILE_TOKENS));
    tile.first_row = BH_TILE_ROWS * take_digit(tile.part, divide_up(op.rows, BH_TILE_ROWS));
    tile.token_count = min(TILE_TOKENS, op.count - job * TILE_TOKENS);
    Words listed = Words(op.route + 4 * job * (2 + TILE_TOKENS));
    if (IS_ROUTED) {
        tile.part = listed.at[0];
        tile.token_count = listed.at[1];
    }
    uint thread = gl_LocalInvocationID.x;
    if (thread < TILE_TOKENS && tile.token_count > 0) {
        uint place = min(thread, tile.token_count - 1);
        uint token = IS_ROUTED ? listed.at[2 + place] : job * TILE_TOKENS + place;
        tile_tokens[thread] = token;
        tile_offsets[thread] = input_offset(token, tile.part);
    }
    barrier();
    return tile;
}

// Rows past the matrix's end read its last panel.
uint64_t panel_of(Tile tile, uint quad)
{
    return find_panel(find_part(op.weights, tile.part),
                      min(tile.first_row + 4 * quad, op.rows - 1) / 16, op.columns);
}

// `token` and `row` count within the tile.
void store_in_tile(Tile tile, uint token, uint row, float sum)
{
    row += tile.first_row;
    if (token < tile.token_count && row < op.rows)
        store_result(tile_tokens[token], tile.part, row, with_bias(sum, op.bias, tile.part, row));
}
