/* The largest logits of each row, so that a step returns a few bytes.
 *
 * A row is dealt into as many stripes as there are winners. The least of the stripes' largest
 * elements is a bar that all winners clear and few others do, and those few are ranked. */
#include "engine/cuda/kernel.cuh"

namespace bh
{
namespace
{

constexpr uint32_t THREADS = 1024;

/* No two are equal: the logit's order, and below it the token's, reversed. */
using Key = uint64_t;

struct Board {
    Key keys[THREADS];
    Key stripes[BH_MOST_BEST];
    Key bar;
    uint32_t count;
};

struct Selection {
    Value logits;
    bh_gpu_candidate *candidates;
};

BH_DEVICE Key key_of(const float *logits, uint32_t token)
{
    return (Key)ordered_bits(load<float>(logits + token)) << 32 | ~token;
}

BH_DEVICE Key first_bar(Board &board, Key own_best)
{
    board.keys[threadIdx.x] = own_best;
    __syncthreads();
    if (threadIdx.x < BH_MOST_BEST) {
        for (uint32_t at = threadIdx.x; at < THREADS; at += BH_MOST_BEST)
            own_best = board.keys[at] > own_best ? board.keys[at] : own_best;
        board.stripes[threadIdx.x] = own_best;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        for (Key stripe : board.stripes)
            own_best = stripe < own_best ? stripe : own_best;
        board.bar = own_best;
        board.count = 0;
    }
    __syncthreads();
    return board.bar;
}

BH_DEVICE void collect(Board &board, const float *logits, uint32_t width, Key bar)
{
    constexpr int BATCH = 8; /* loads that are in flight together */
    for (uint32_t first = threadIdx.x; first < width; first += BATCH * THREADS) {
        Key keys[BATCH];
        BH_UNROLLED (at, BATCH)
            keys[at] = first + at * THREADS < width ? key_of(logits, first + at * THREADS) : 0;
        BH_UNROLLED (at, BATCH) {
            uint32_t place = keys[at] >= bar ? atomicAdd(&board.count, 1U) : THREADS;
            if (place < THREADS)
                board.keys[place] = keys[at];
        }
    }
}

__global__ void __launch_bounds__(THREADS) select_rows(Selection op)
{
    Board &board = *shared_at<Board>(0);
    const float *logits = op.logits.row(blockIdx.x);
    Key own_best = 0;
#pragma unroll 8
    for (uint32_t token = threadIdx.x; token < op.logits.width; token += THREADS) {
        Key key = key_of(logits, token);
        own_best = key > own_best ? key : own_best;
    }

    /* If too many clear the bar, the last winner among those that found room is a higher one. */
    for (Key bar = first_bar(board, own_best);; bar = board.bar) {
        if (own_best >= bar)
            collect(board, logits, op.logits.width, bar);
        __syncthreads();
        uint32_t count = board.count;
        Key key = threadIdx.x < count ? board.keys[threadIdx.x] : 0;
        uint32_t rank = key ? 0 : THREADS;
        for (uint32_t at = 0; key && at < least(count, THREADS); at++)
            rank += board.keys[at] > key;
        if (count <= THREADS) {
            uint32_t token = ~(uint32_t)key;
            if (rank < BH_MOST_BEST)
                op.candidates[(size_t)blockIdx.x * BH_MOST_BEST + rank] = {(int32_t)token,
                                                                           logits[token]};
            return;
        }
        __syncthreads();
        if (rank == BH_MOST_BEST - 1) {
            board.bar = key;
            board.count = 0;
        }
        __syncthreads();
    }
}

} // namespace

void select_best(Device &device, bh_gpu_value logits, uint32_t rows, bh_address candidates)
{
    launch(device, select_rows, {rows, THREADS, sizeof(Board)},
           Selection{view(logits), at_address<bh_gpu_candidate>(candidates)});
}

cudaError_t get_kernel_attributes(cudaFuncAttributes *attributes)
{
    return cudaFuncGetAttributes(attributes, select_rows);
}

} // namespace bh
