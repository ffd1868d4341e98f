/* Attention on tensor cores, for prompts and replies alike.
 *
 * The queries are one, two or four bands of 16. A chunk's keys pass through shared memory as F16,
 * and then its values. Each warp keeps to one band, whose fragments of scores and of sums it shares
 * out with the band's other warps, so a single query of a reply still keeps all four busy. */
#include "engine/cuda/attention.cuh"

#ifdef BH_TENSOR_CORES
#include <mma.h>
#endif

namespace bh
{
namespace
{

constexpr uint32_t SIDE = 16; /* of a fragment */
constexpr uint32_t WARPS = ATTENTION_THREADS / WARP;
constexpr uint32_t LARGEST_CHUNK = 64;
constexpr int SUM_FRAGMENTS = 8; /* of a warp, at most */

/* Shared memory. Rows are padded by 16 bytes, so that they start in different banks. Every part
 * starts on 32 bytes, as fragments must. */
struct Layout {
    uint32_t query_pitch;
    uint32_t token_pitch;
    uint32_t score_pitch;
    uint32_t weight_pitch;
    uint32_t tokens;    /* F16 [chunk][token_pitch]; the queries come before, as F16 too */
    uint32_t scores;    /* float [queries][score_pitch] */
    uint32_t weights;   /* F16 [queries][weight_pitch] */
    uint32_t softmaxes; /* [queries] */
    uint32_t bytes;

    BH_ANYWHERE explicit Layout(const Attention &op)
    {
        query_pitch = round_up(op.slot.keys.width, SIDE) + 8;
        token_pitch = most(query_pitch, round_up(op.slot.values.width, SIDE) + 8);
        score_pitch = op.chunk_tokens + 4;
        weight_pitch = op.chunk_tokens + 8;
        tokens = op.block_queries * query_pitch * sizeof(__half);
        scores = tokens + op.chunk_tokens * token_pitch * sizeof(__half);
        weights = scores + op.block_queries * score_pitch * sizeof(float);
        softmaxes = weights + op.block_queries * weight_pitch * sizeof(__half);
        bytes = softmaxes + op.block_queries * sizeof(Softmax);
    }
};

BH_ANYWHERE uint32_t bands_for(uint32_t queries)
{
    return queries <= SIDE ? 1 : queries <= 2 * SIDE ? 2 : 4;
}

#ifdef BH_TENSOR_CORES

using namespace nvcuda;
using Left = wmma::fragment<wmma::matrix_a, SIDE, SIDE, SIDE, __half, wmma::row_major>;
using Sums = wmma::fragment<wmma::accumulator, SIDE, SIDE, SIDE, float>;

constexpr int SCORE_FRAGMENTS = LARGEST_CHUNK / SIDE;
/* Eight lanes copy a row. */
constexpr uint32_t COPY_LANES = 8;
constexpr uint32_t COPY_ROWS = ATTENTION_THREADS / COPY_LANES;

/* A warp's fragments are `first`, `first` + `stride` and so on, in its band. */
struct Turn {
    uint32_t band_start;
    uint32_t first;
    uint32_t stride;

    BH_DEVICE uint32_t column(int fragment) const
    {
        return (first + fragment * stride) * SIDE;
    }
};

BH_DEVICE void stage_queries(const Attention &op, const Share &share, const Layout &layout,
                             uint32_t count)
{
    for (uint32_t query = threadIdx.x / COPY_LANES; query < count; query += COPY_ROWS) {
        bool exists = query < share.query_count;
        const float *vector = share.query_vector(op, exists ? query : 0);
        uint32_t width = exists ? op.slot.keys.width : 0;
        for (uint32_t first = threadIdx.x % COPY_LANES * PIECE; first < layout.query_pitch - 8;
             first += COPY_LANES * PIECE) {
            float low[4];
            float high[4];
            load_four(vector, first, width, low);
            load_four(vector, first + 4, width, high);
            *shared_at<uint4>((query * layout.query_pitch + first) * sizeof(__half)) =
                pack_halves({low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]});
        }
    }
}

/* With zeros for the tokens that are not the block's, and up to a whole fragment. */
template <bool IS_HALF>
BH_DEVICE void stage_tokens_as(const Attention &op, const Share &share, const Layout &layout,
                               const bh_gpu_tokens &tokens, uint32_t first_token)
{
    constexpr int ROWS = LARGEST_CHUNK / COPY_ROWS;
    constexpr int PASSES = IS_HALF ? 2 : 1; /* whose loads are in flight together */
    uint32_t pieces = divide_up(tokens.width, PIECE);
    uint32_t padded = round_up(pieces, SIDE / PIECE);
    const uint8_t *heads[ROWS];
    auto place = [](int row) { return threadIdx.x / COPY_LANES + row * COPY_ROWS; };
    BH_UNROLLED (row, ROWS)
        heads[row] = place(row) < op.chunk_tokens && share.has(first_token + place(row))
                         ? share.page_of(op, first_token + place(row))
                         : nullptr;

    for (uint32_t base = threadIdx.x % COPY_LANES; base < padded; base += PASSES * COPY_LANES) {
        uint4 loaded[PASSES][ROWS];
        BH_UNROLLED (pass, PASSES) {
            BH_UNROLLED (row, ROWS) {
                uint32_t piece = base + pass * COPY_LANES;
                uint32_t in_page = place(row) % BH_PAGE_TOKENS;
                loaded[pass][row] = make_uint4(0, 0, 0, 0);
                if (!heads[row] || piece >= pieces)
                    continue;
                if constexpr (IS_HALF) {
                    loaded[pass][row] = load<uint4>(heads[row] + tokens.codes +
                                                    in_page * tokens.token_bytes + piece * 16);
                } else {
                    float floats[PIECE];
                    read_piece(tokens, heads[row], in_page, piece, floats);
                    loaded[pass][row] = pack_halves(floats);
                }
            }
        }
        BH_UNROLLED (pass, PASSES) {
            BH_UNROLLED (row, ROWS) {
                uint32_t piece = base + pass * COPY_LANES;
                uint32_t element = place(row) * layout.token_pitch + piece * PIECE;
                if (place(row) < op.chunk_tokens && piece < padded)
                    *shared_at<uint4>(layout.tokens + element * sizeof(__half)) = loaded[pass][row];
            }
        }
    }
}

BH_DEVICE void stage_tokens(const Attention &op, const Share &share, const Layout &layout,
                            const bh_gpu_tokens &tokens, uint32_t first_token)
{
    if (tokens.type == BH_TYPE_F16)
        stage_tokens_as<true>(op, share, layout, tokens, first_token);
    else
        stage_tokens_as<false>(op, share, layout, tokens, first_token);
}

/* So that the values are on their way while the keys are awaited. */
BH_DEVICE void prefetch_values(const Attention &op, const Share &share, uint32_t first_token)
{
    const bh_gpu_tokens &values = op.slot.values;
    uint32_t token = first_token + threadIdx.x / 2;
    if (op.value_in_key || threadIdx.x / 2 >= op.chunk_tokens || !share.has(token))
        return;
    const uint8_t *codes =
        share.page_of(op, token) + values.codes + token % BH_PAGE_TOKENS * values.token_bytes;
    for (uint32_t at = threadIdx.x % 2 * 64; at < values.token_bytes; at += 128)
        prefetch(codes + at);
}

BH_DEVICE void multiply_keys(const Attention &op, const Layout &layout, Turn turn)
{
    Sums products[SCORE_FRAGMENTS];
    BH_UNROLLED (at, SCORE_FRAGMENTS)
        wmma::fill_fragment(products[at], 0.0F);
    const __half *queries = shared_at<__half>(0) + turn.band_start * layout.query_pitch;
    const __half *keys = shared_at<__half>(layout.tokens);
    for (uint32_t first = 0; first < op.slot.keys.width; first += SIDE) {
        Left query;
        wmma::load_matrix_sync(query, queries + first, layout.query_pitch);
        BH_UNROLLED (at, SCORE_FRAGMENTS) {
            if (turn.column(at) >= op.chunk_tokens)
                continue;
            wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, wmma::col_major> key;
            wmma::load_matrix_sync(key, keys + turn.column(at) * layout.token_pitch + first,
                                   layout.token_pitch);
            wmma::mma_sync(products[at], query, key, products[at]);
        }
    }
    float *scores = shared_at<float>(layout.scores) + turn.band_start * layout.score_pitch;
    BH_UNROLLED (at, SCORE_FRAGMENTS)
        if (turn.column(at) < op.chunk_tokens)
            wmma::store_matrix_sync(scores + turn.column(at), products[at], layout.score_pitch,
                                    wmma::mem_row_major);
}

/* Leaves each query's shrinkage in its first 16 scores. Loaded as a fragment, that lines up with
 * the sums, whatever the layout of a fragment is on this GPU. */
BH_DEVICE void weigh_scores(const Attention &op, const Layout &layout, Scorer &scorer,
                            uint32_t lanes, uint32_t first_token)
{
    uint32_t query = threadIdx.x / lanes;
    float *scores = shared_at<float>(layout.scores) + query * layout.score_pitch;
    __half *weights = shared_at<__half>(layout.weights) + query * layout.weight_pitch;
    float shrinkage = scorer.weigh(op, first_token, scores, lanes, [&](uint32_t at, float weight) {
        __half rounded = __float2half_rn(weight);
        weights[at] = rounded;
        return __half2float(rounded);
    });
    for (uint32_t at = threadIdx.x % lanes; at < SIDE; at += lanes)
        scores[at] = shrinkage;
}

BH_DEVICE void add_values(const Attention &op, const Layout &layout, Turn turn,
                          Sums (&sums)[SUM_FRAGMENTS])
{
    Sums shrinkages;
    wmma::load_matrix_sync(shrinkages,
                           shared_at<float>(layout.scores) + turn.band_start * layout.score_pitch,
                           layout.score_pitch, wmma::mem_row_major);
    BH_UNROLLED (at, SUM_FRAGMENTS)
        BH_UNROLLED (element, Sums::num_elements)
            sums[at].x[element] *= shrinkages.x[element];

    const __half *weights =
        shared_at<__half>(layout.weights) + turn.band_start * layout.weight_pitch;
    const __half *values = shared_at<__half>(layout.tokens);
    for (uint32_t first = 0; first < op.chunk_tokens; first += SIDE) {
        Left weight;
        wmma::load_matrix_sync(weight, weights + first, layout.weight_pitch);
        BH_UNROLLED (at, SUM_FRAGMENTS) {
            if (turn.column(at) >= op.slot.values.width)
                continue;
            wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, wmma::row_major> value;
            wmma::load_matrix_sync(value, values + first * layout.token_pitch + turn.column(at),
                                   layout.token_pitch);
            wmma::mma_sync(sums[at], weight, value, sums[at]);
        }
    }
}

/* Through a square for each warp at the start of shared memory, which is free by now and ends
 * before the softmaxes in the smallest layout. Two lanes write a query's part of a fragment. */
BH_DEVICE void write_sums(const Attention &op, const Share &share, const Layout &layout, Turn turn,
                          const Sums (&sums)[SUM_FRAGMENTS])
{
    float *square = shared_at<float>(0) + threadIdx.x / WARP * SIDE * SIDE;
    uint32_t lane = threadIdx.x % WARP;
    uint32_t query = turn.band_start + lane / 2;
    uint32_t width = query < share.query_count ? op.slot.values.width : 0;
    float factor = 1;
    float *result = nullptr;
    if (width > 0)
        result = share.result(op, query, shared_at<Softmax>(layout.softmaxes)[query], factor);
    BH_UNROLLED (at, SUM_FRAGMENTS) {
        if (turn.column(at) >= op.slot.values.width)
            continue;
        wmma::store_matrix_sync(square, sums[at], SIDE, wmma::mem_row_major);
        __syncwarp();
        for (uint32_t column = lane % 2; column < SIDE; column += 2)
            if (turn.column(at) + column < width)
                result[turn.column(at) + column] = square[lane / 2 * SIDE + column] * factor;
        __syncwarp();
    }
}

BH_DEVICE void attend(const Attention &op)
{
    const Share share(op);
    if (share.close_if_empty(op))
        return;
    const Layout layout(op);
    uint32_t bands = bands_for(share.query_count);
    uint32_t warp = threadIdx.x / WARP;
    const Turn turn = {warp % bands * SIDE, warp / bands, WARPS / bands};
    uint32_t lanes = ATTENTION_THREADS / (bands * SIDE); /* that share a query's softmax */
    uint32_t query = threadIdx.x / lanes;

    Scorer scorer(op, share, query);
    Sums sums[SUM_FRAGMENTS];
    BH_UNROLLED (at, SUM_FRAGMENTS)
        wmma::fill_fragment(sums[at], 0.0F);
    stage_queries(op, share, layout, bands * SIDE);
    for (uint32_t first = share.first_chunk(); first < share.tokens.end; first += op.chunk_tokens) {
        prefetch_values(op, share, first);
        stage_tokens(op, share, layout, op.slot.keys, first);
        __syncthreads();
        multiply_keys(op, layout, turn);
        __syncthreads();
        if (!op.value_in_key)
            stage_tokens(op, share, layout, op.slot.values, first);
        weigh_scores(op, layout, scorer, lanes, first);
        __syncthreads();
        add_values(op, layout, turn, sums);
        __syncthreads();
    }

    if (threadIdx.x % lanes == 0 && query < share.query_count) {
        shared_at<Softmax>(layout.softmaxes)[query] = scorer.softmax;
        share.close(op, query, scorer.softmax);
    }
    __syncthreads();
    write_sums(op, share, layout, turn, sums);
}

#endif

__global__ void __launch_bounds__(ATTENTION_THREADS, 3) attend_flash([[maybe_unused]] Attention op)
{
#ifdef BH_TENSOR_CORES
    attend(op);
#endif
}

} // namespace

bool plan_flash(const Device &device, Attention &op)
{
    uint32_t fragments = divide_up(op.slot.values.width, SIDE);
    for (uint32_t bands = bands_for(op.largest_tile * op.group); bands > 0; bands /= 2) {
        op.block_queries = bands * SIDE;
        for (op.chunk_tokens = LARGEST_CHUNK; op.chunk_tokens >= BH_PAGE_TOKENS;
             op.chunk_tokens /= 2)
            if (fragments <= SUM_FRAGMENTS * (WARPS / bands) &&
                Layout(op).bytes <= device.shared_bytes)
                return true;
    }
    return false;
}

void launch_flash(Job &job, const Attention &op, size_t blocks)
{
    launch(job, "attend_flash", attend_flash, {blocks, ATTENTION_THREADS, Layout(op).bytes}, op);
}

} // namespace bh
