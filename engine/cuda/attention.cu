/* Attention: how it is cut up, the merging of splits, and the kernel that needs no tensor cores. */
#include "engine/cuda/attention.cuh"

namespace bh
{
namespace
{

constexpr uint32_t MOST_SPLITS = 64;
constexpr uint32_t BLOCKS_PER_PROCESSOR = 4; /* that splitting aims at */
constexpr size_t PARTIAL_BYTES = 256 << 10;  /* at most, for each multiprocessor */

/* The plain kernel has a warp for each query's softmax, and a thread for each token's key. */
constexpr int PLAIN_QUERIES = ATTENTION_THREADS / WARP;
constexpr uint32_t PLAIN_CHUNK = ATTENTION_THREADS;

/* In shared memory. It is followed by the queries, and then by their sums of values. */
struct Board {
    float weights[PLAIN_QUERIES][PLAIN_CHUNK];
    float shrinkages[PLAIN_QUERIES];
};

BH_ANYWHERE uint32_t plain_shared_bytes(const Attention &op)
{
    return sizeof(Board) + op.block_queries * sizeof(float) *
                               (round_up(op.slot.keys.width, PIECE) + op.slot.values.width);
}

BH_DEVICE void multiply_key(const Attention &op, const Share &share, uint32_t token,
                            const float *queries, Board &board)
{
    uint32_t pieces = divide_up(op.slot.keys.width, PIECE);
    float products[PLAIN_QUERIES] = {};
    if (share.has(token)) {
        const uint8_t *head = share.page_of(op, token);
#pragma unroll 4
        for (uint32_t piece = 0; piece < pieces; piece++) {
            float key[PIECE];
            read_piece(op.slot.keys, head, token % BH_PAGE_TOKENS, piece, key);
            BH_UNROLLED (query, PLAIN_QUERIES)
                if (query < (int)share.query_count)
                    BH_UNROLLED (at, 8)
                        products[query] += key[at] * queries[(query * pieces + piece) * PIECE + at];
        }
    }
    BH_UNROLLED (query, PLAIN_QUERIES)
        board.weights[query][threadIdx.x] = products[query];
}

/* Eight lanes share a piece of the values, each for every eighth token. */
BH_DEVICE void add_values(const Attention &op, const Share &share, uint32_t first_token,
                          const Board &board, float *sums)
{
    constexpr uint32_t LANES = 8;
    uint32_t width = op.slot.values.width;
    uint32_t lane = threadIdx.x % LANES;
    for (uint32_t base = 0; base * PIECE < width; base += ATTENTION_THREADS / LANES) {
        uint32_t piece = base + threadIdx.x / LANES;
        bool has_piece = piece * PIECE < width;
        float added[PLAIN_QUERIES][PIECE] = {};
        for (uint32_t place = lane; has_piece && place < PLAIN_CHUNK; place += LANES) {
            uint32_t token = first_token + place;
            if (!share.has(token))
                continue;
            float value[PIECE];
            read_piece(op.slot.values, share.page_of(op, token), token % BH_PAGE_TOKENS, piece,
                       value);
            BH_UNROLLED (query, PLAIN_QUERIES)
                BH_UNROLLED (at, 8)
                    added[query][at] += board.weights[query][place] * value[at];
        }
        BH_UNROLLED (query, PLAIN_QUERIES) {
            if (query >= (int)share.query_count)
                continue;
            float own = scatter_sums(added[query]);
            uint32_t column = piece * PIECE + lane;
            if (column < width)
                sums[query * width + column] =
                    sums[query * width + column] * board.shrinkages[query] + own;
        }
    }
}

__global__ void __launch_bounds__(ATTENTION_THREADS) attend_plainly(Attention op)
{
    const Share share(op);
    if (share.close_if_empty(op))
        return;
    Board &board = *shared_at<Board>(0);
    uint32_t key_width = round_up(op.slot.keys.width, PIECE);
    uint32_t value_width = op.slot.values.width;
    float *queries = shared_at<float>(sizeof(Board));
    float *sums = queries + op.block_queries * key_width;
    uint32_t query = threadIdx.x / WARP;
    uint32_t lane = threadIdx.x % WARP;
    if (query < share.query_count) {
        for (uint32_t at = lane; at < key_width; at += WARP)
            queries[query * key_width + at] =
                at < op.slot.keys.width ? share.query_vector(op, query)[at] : 0;
        for (uint32_t at = lane; at < value_width; at += WARP)
            sums[query * value_width + at] = 0;
    }
    Scorer scorer(op, share, query);
    __syncthreads();

    for (uint32_t first = share.first_chunk(); first < share.tokens.end; first += PLAIN_CHUNK) {
        multiply_key(op, share, first + threadIdx.x, queries, board);
        __syncthreads();
        float *weights = board.weights[query];
        float shrinkage = scorer.weigh(op, first, weights, WARP, [&](uint32_t at, float weight) {
            return weights[at] = weight;
        });
        if (lane == 0)
            board.shrinkages[query] = shrinkage;
        __syncthreads();
        add_values(op, share, first, board, sums);
        __syncthreads();
    }

    if (query >= share.query_count)
        return;
    float factor = 1;
    float *result = share.result(op, query, scorer.softmax, factor);
    for (uint32_t at = lane; at < value_width; at += WARP)
        result[at] = sums[query * value_width + at] * factor;
    if (lane == 0)
        share.close(op, query, scorer.softmax);
}

/* A block for each head of each row of a tile, with a thread for each split at least. */
__global__ void __launch_bounds__(ATTENTION_THREADS) merge_splits(Attention op)
{
    uint32_t index = blockIdx.x;
    uint32_t head = take_digit(index, op.slot.heads * op.group);
    uint32_t place = take_digit(index, op.largest_tile);
    bh_gpu_tile tile = op.tiles[index];
    if (place >= tile.row_count)
        return;
    uint32_t row = tile.first_row + place;
    size_t first = op.first_split(row, head);

    const Team team = {blockDim.x};
    Softmax own =
        threadIdx.x < op.splits ? op.softmaxes[first + threadIdx.x] : Softmax{-INFINITY, 0};
    float largest = team.reduce<Largest>(own.largest);
    float weight = own.total == 0 ? 0 : expf(own.largest - largest);
    float *weights = shared_at<float>(Team::SHARED_BYTES);
    weights[threadIdx.x] = weight;
    float factor = op.closing_factor(head, {largest, team.reduce<Sum>(weight * own.total)});
    __syncthreads();

    uint32_t width = op.slot.values.width;
    for (uint32_t column = threadIdx.x; column < width; column += blockDim.x) {
        const float *partials = op.partials + first * width + column;
        float sum = 0;
#pragma unroll 8
        for (uint32_t split = 0; split < op.splits; split++)
            sum += weights[split] * (weights[split] != 0 ? partials[split * width] : 0);
        op.output.row(row)[head * width + column] = sum * factor;
    }
}

void plan_plain(const Device &device, Attention &op)
{
    op.chunk_tokens = PLAIN_CHUNK;
    op.block_queries = PLAIN_QUERIES;
    while (op.block_queries > 1 && plain_shared_bytes(op) > device.shared_bytes)
        op.block_queries /= 2;
}

/* Enough to fill the GPU, as far as the tokens and the scratch go. */
void plan_splits(Job &job, Attention &op)
{
    size_t queries = (size_t)job.step.row_count * op.slot.heads * op.group;
    size_t query_bytes = sizeof(Softmax) + op.slot.values.width * sizeof(float);
    uint32_t longest = job.step.longest;
    if (op.slot.window > 0)
        longest = least(longest, op.slot.window + ATTENTION_TILE_ROWS);
    /* The scratch depends on nothing that a smaller step could raise. */
    size_t useful = queries * least(divide_up(longest, BH_PAGE_TOKENS), MOST_SPLITS);
    size_t allowed = PARTIAL_BYTES * job.device.processors / query_bytes;
    size_t room = useful < allowed ? useful : allowed;
    op.softmaxes = job.take_scratch<Softmax>(room);
    op.partials = job.take_scratch<float>(room * op.slot.values.width);

    uint32_t rows = least(job.step.row_count, op.tile_count * op.largest_tile);
    uint32_t busy_blocks =
        op.slot.heads * most(op.tile_count, divide_up(rows * op.group, op.block_queries));
    uint32_t wanted = BLOCKS_PER_PROCESSOR * job.device.processors / most(busy_blocks, 1);
    uint32_t possible = least(divide_up(longest, op.chunk_tokens), (uint32_t)(room / queries));
    op.splits = most(least(wanted, possible), 1);
}

Attention describe(const bh_gpu_op &op, const bh_gpu_step &step)
{
    const bh_attention &given = op.op->attention;
    Attention attention = {view(step),
                           at_address<bh_gpu_tile>(step.tiles),
                           op.slot,
                           view(op.inputs[0]),
                           view(op.output),
                           at_address<float>(op.vectors[0]),
                           at_address<float>(op.vectors[1])};
    attention.scale = given.scale;
    attention.soft_cap = given.soft_cap;
    attention.sharpening = given.sharpening;
    attention.sharpening_period = (uint32_t)given.sharpening_period;
    attention.is_local = given.local;
    attention.is_transient = given.slot->transient;
    attention.value_in_key = given.slot->value_in_key;
    attention.group = op.inputs[0].width / op.slot.keys.width / op.slot.heads;
    attention.tile_count = step.tile_count;
    attention.largest_tile = most(step.largest_tile, 1);
    return attention;
}

} // namespace

void run_attention(Job &job)
{
    Attention op = describe(job.op, job.step);
    bool is_flash = job.device.has_tensor_cores && plan_flash(job.device, op);
    if (!is_flash)
        plan_plain(job.device, op);
    plan_splits(job, op);

    size_t blocks = (size_t)op.tile_count * op.slot.heads * op.splits * op.blocks_per_tile();
    if (is_flash)
        launch_flash(job, op, blocks);
    else
        launch(job, "attend_plainly", attend_plainly,
               {blocks, ATTENTION_THREADS, plain_shared_bytes(op)}, op);
    uint32_t threads =
        least(round_up(most(op.slot.values.width, op.splits), WARP), ATTENTION_THREADS);
    if (op.splits > 1 || job.is_dry())
        launch(job, "merge_splits", merge_splits,
               {(size_t)op.tile_count * op.largest_tile * op.slot.heads * op.group, threads,
                Team::SHARED_BYTES + threads * sizeof(float)},
               op);
}

} // namespace bh
