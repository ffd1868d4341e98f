/* What the two kernels of attention share.
 *
 * A query is one head of one row. A block takes some queries of a tile that see the same head of
 * the cache, so that it reads each key once for all of them, and one split of the tokens that they
 * see. It goes through those in chunks, with a running softmax. Splits are merged by a second
 * kernel. Tokens that no query of the block sees are never read: they may hold NaNs, or have no
 * page. */
#pragma once

#include "engine/cuda/kernel.cuh"

namespace bh
{

constexpr uint32_t ATTENTION_THREADS = 128;
constexpr uint32_t PIECE = 8; /* elements of a key or value that are read at once */

/* The state of a running softmax. */
struct Softmax {
    float largest;
    float total; /* of exp(score - largest); 0 if nothing was seen */
};

struct Attention {
    Step step;
    const bh_gpu_tile *tiles;
    bh_gpu_slot slot;
    Value queries;
    Value output;
    const float *sinks;
    const float *slopes;
    float scale;
    float soft_cap;
    float sharpening;
    uint32_t sharpening_period;
    bool is_local;
    bool is_transient;
    bool value_in_key;
    uint32_t group; /* heads of queries for each head of the slot */

    uint32_t tile_count;
    uint32_t largest_tile;
    uint32_t block_queries;
    uint32_t chunk_tokens; /* whole pages */
    uint32_t splits;
    Softmax *softmaxes; /* [row][head][split], if there are several splits */
    float *partials;    /* [row][head][split][width of a value] */

    BH_ANYWHERE uint32_t blocks_per_tile() const
    {
        return divide_up(largest_tile * group, block_queries);
    }

    BH_DEVICE bh_span seen_by(uint32_t row) const
    {
        const bh_gpu_row &own = step.rows[row];
        if (is_local)
            return own.span;
        if (is_transient)
            return {0, step.sequences[own.sequence].row_count};
        uint32_t end = own.index + 1;
        return {slot.window > 0 && end > slot.window ? end - slot.window : 0, end};
    }

    BH_DEVICE size_t first_split(uint32_t row, uint32_t head) const
    {
        return ((size_t)row * slot.heads * group + head) * splits;
    }

    /* What turns a sum of weighted values into the result. */
    BH_DEVICE float closing_factor(uint32_t head, Softmax softmax) const
    {
        return 1 / (softmax.total + (sinks ? expf(sinks[head] - softmax.largest) : 0));
    }
};

/* One block's work. */
struct Share {
    uint32_t first_row; /* of the tile */
    uint32_t first_query;
    uint32_t query_count; /* 0 for a block with nothing to do */
    uint32_t head;        /* of the slot */
    uint32_t split;
    bh_span tokens; /* which may be empty */
    const bh_address *pages;

    BH_DEVICE explicit Share(const Attention &op)
    {
        uint32_t index = blockIdx.x;
        first_query = take_digit(index, op.blocks_per_tile()) * op.block_queries;
        split = take_digit(index, op.splits);
        head = take_digit(index, op.slot.heads);
        /* Later tiles of a prompt see more, so they start first. */
        bh_gpu_tile tile = op.tiles[op.tile_count - 1 - index];
        first_row = tile.first_row;
        uint32_t all = tile.row_count * op.group;
        query_count = first_query < all ? least(all - first_query, op.block_queries) : 0;
        tokens = {0, 0};
        pages = nullptr;
        if (query_count == 0)
            return;
        const bh_gpu_sequence &sequence = op.step.sequences[op.step.rows[first_row].sequence];
        pages = op.step.pages + sequence.page_table[op.slot.table];
        uint32_t start = op.seen_by(row(op, 0)).start;
        uint32_t end = op.seen_by(row(op, query_count - 1)).end;
        uint32_t base = start - start % BH_PAGE_TOKENS;
        uint32_t length = round_up(divide_up(end - base, op.splits), op.chunk_tokens);
        tokens = {most(start, base + split * length), least(end, base + (split + 1) * length)};
    }

    BH_DEVICE uint32_t first_chunk() const
    {
        return tokens.start - tokens.start % BH_PAGE_TOKENS;
    }

    BH_DEVICE bool has(uint32_t token) const
    {
        return token >= tokens.start && token < tokens.end;
    }

    BH_DEVICE uint32_t row(const Attention &op, uint32_t query) const
    {
        return first_row + (first_query + query) / op.group;
    }

    BH_DEVICE uint32_t query_head(const Attention &op, uint32_t query) const
    {
        return head * op.group + (first_query + query) % op.group;
    }

    BH_DEVICE const float *query_vector(const Attention &op, uint32_t query) const
    {
        return op.queries.row(row(op, query)) + query_head(op, query) * op.slot.keys.width;
    }

    /* The head's start, in the page of that token. */
    BH_DEVICE const uint8_t *page_of(const Attention &op, uint32_t token) const
    {
        return at_address<uint8_t>(pages[token / BH_PAGE_TOKENS] + op.slot.offset) +
               (size_t)head * op.slot.head_bytes;
    }

    /* Hands in a query's softmax, once. */
    BH_DEVICE void close(const Attention &op, uint32_t query, Softmax softmax) const
    {
        if (op.splits > 1)
            op.softmaxes[op.first_split(row(op, query), query_head(op, query)) + split] = softmax;
    }

    /* Where a query's sums of weighted values go, each times `factor`. */
    BH_DEVICE float *result(const Attention &op, uint32_t query, Softmax softmax,
                            float &factor) const
    {
        uint32_t own_head = query_head(op, query);
        uint32_t width = op.slot.values.width;
        factor = op.splits > 1 ? 1 : op.closing_factor(own_head, softmax);
        if (op.splits > 1)
            return op.partials + (op.first_split(row(op, query), own_head) + split) * width;
        return op.output.row(row(op, query)) + own_head * width;
    }

    /* True if there are no tokens, in which case the block has now done its part. */
    BH_DEVICE bool close_if_empty(const Attention &op) const
    {
        if (tokens.start < tokens.end)
            return false;
        if (threadIdx.x < query_count)
            close(op, threadIdx.x, {-INFINITY, 0});
        return true;
    }
};

/* Turns one query's dot products into weights, chunk by chunk. A run of lanes shares the work. */
struct Scorer {
    bh_span seen;
    uint32_t index;
    float scale;
    float slope;
    Softmax softmax;

    BH_DEVICE Scorer(const Attention &op, const Share &share, uint32_t query)
        : seen{0, 0}, index(0), scale(op.scale), slope(0), softmax{-INFINITY, 0}
    {
        if (query >= share.query_count)
            return;
        uint32_t row = share.row(op, query);
        seen = op.seen_by(row);
        seen = {most(seen.start, share.tokens.start), least(seen.end, share.tokens.end)};
        index = op.step.rows[row].index;
        if (op.sharpening != 0)
            scale *= 1 + op.sharpening * logf(1 + (float)(index / op.sharpening_period));
        if (op.slopes)
            slope = op.slopes[share.query_head(op, query)];
    }

    /* Each lane reads and spoils every `lanes`th of the chunk's products, and passes their weights
     * to keep(at, weight), which returns them as rounded. Earlier sums shrink by the result. */
    template <typename Keep>
    BH_DEVICE float weigh(const Attention &op, uint32_t first_token, float *products,
                          uint32_t lanes, Keep keep)
    {
        uint32_t lane = threadIdx.x % lanes;
        float largest = softmax.largest;
#pragma unroll 4
        for (uint32_t at = lane; at < op.chunk_tokens; at += lanes) {
            uint32_t token = first_token + at;
            float score = products[at] * scale;
            if (op.soft_cap != 0)
                score = op.soft_cap * tanhf(score / op.soft_cap);
            if (op.slopes)
                score -= slope * fabsf((float)(int32_t)(token - index));
            products[at] = score = token >= seen.start && token < seen.end ? score : -INFINITY;
            largest = fmaxf(largest, score);
        }
        largest = reduce_lanes<Largest>(largest, lanes);
        float base = largest == -INFINITY ? 0 : largest;
        float total = 0;
#pragma unroll 4
        for (uint32_t at = lane; at < op.chunk_tokens; at += lanes)
            total += keep(at, __expf(products[at] - base));
        float shrinkage = __expf(softmax.largest - base);
        softmax = {largest, softmax.total * shrinkage + reduce_lanes<Sum>(total, lanes)};
        return shrinkage;
    }
};

/* Elements PIECE * piece and on of a token, whose place in its page is `place`. */
BH_DEVICE void read_piece(const bh_gpu_tokens &tokens, const uint8_t *head, uint32_t place,
                          uint32_t piece, float (&floats)[PIECE])
{
    const uint8_t *codes = head + tokens.codes + place * tokens.token_bytes;
    if (tokens.type == BH_TYPE_F16) {
        uint4 loaded = load<uint4>(codes + piece * sizeof(uint4));
        const uint32_t words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
        BH_UNROLLED (at, 8)
            floats[at] = float_from_half(words[at / 2] >> at % 2 * 16);
        return;
    }
    /* From the bytes, since values that lie in the keys have fewer elements than a token has. */
    uint32_t scales = tokens.token_bytes / (tokens.type == BH_TYPE_Q8_0 ? 32 : 16);
    float scale = float_from_half(
        load<unsigned short>(head + tokens.scales + (place * scales + piece / 4) * sizeof(__half)));
    if (tokens.type == BH_TYPE_Q8_0) {
        uint2 loaded = load<uint2>(codes + piece * sizeof(uint2));
        BH_UNROLLED (at, 8)
            floats[at] = scale * (float)(int8_t)((at < 4 ? loaded.x : loaded.y) >> at % 4 * 8);
        return;
    }
    uint32_t loaded = load<uint32_t>(codes + piece * sizeof(uint32_t));
    BH_UNROLLED (at, 8)
        floats[at] = scale * (float)((int)(loaded >> 4 * at & 15) - 8);
}

/* flash.cu. The first sets `block_queries` and `chunk_tokens`, unless the heads are too wide. */
bool plan_flash(const Device &device, Attention &op);
void launch_flash(Job &job, const Attention &op, size_t blocks);

} // namespace bh
