/* Weights as F16, for tensor cores: into shared memory for our own tiles, or into the scratch.
 *
 * Either way a warp decodes a span of two panels at a time. In a tile, each of four warps
 * multiplies what it has decoded by the same span of up to 64 inputs. Where a matrix has too few
 * rows to fill the GPU, its columns are split among blocks too. */
#include "engine/cuda/product.cuh"

#ifdef BH_TENSOR_CORES
#include <mma.h>
#endif

namespace bh
{
namespace
{

constexpr uint32_t THREADS = 128;
constexpr uint32_t WARP_ROWS = 2 * BH_PANEL_ROWS;
constexpr uint32_t TILE_ROWS = THREADS / WARP * WARP_ROWS;
constexpr uint32_t TILES_PER_PROCESSOR = 3;
constexpr uint32_t MOST_SPLITS = 8;
constexpr uint32_t PITCH = SPAN + 8; /* so that rows start in different banks */

struct Tile {
    __half weights[TILE_ROWS][PITCH];
    __half inputs[TILE_PAIRS][PITCH];
    uint32_t pairs[TILE_PAIRS];
    uint32_t staged_rows[TILE_PAIRS];
};

/* This lane's share of two panels. */
struct Decoder {
    const uint8_t *panel; /* NULL beyond the matrix */
    uint32_t run;
    uint32_t quad;
    uint32_t first_row; /* of the warp's */

    BH_DEVICE Decoder(const Matrix &matrix, uint32_t part, uint32_t first_panel, uint32_t end_panel)
    {
        uint32_t lane = threadIdx.x % WARP;
        run = take_digit(lane, SPAN / RUN);
        first_row = 4 * lane;
        quad = take_digit(lane, QUADS);
        panel = first_panel + lane < end_panel ? matrix.panel(part, first_panel + lane) : nullptr;
    }

    BH_DEVICE void decode(const Matrix &matrix, uint32_t span, __half *rows, uint32_t pitch) const
    {
        if (!panel)
            return;
        rows += (size_t)first_row * pitch;
        decode_run(matrix, panel, span * (SPAN / RUN) + run, quad,
                   [&](int row, int piece, const float(&weights)[8]) {
                       *reinterpret_cast<uint4 *>(rows + row * pitch + place_in_span(run, piece)) =
                           pack_halves(weights);
                   });
    }
};

struct Decoding {
    Matrix matrix;
    uint32_t first_panel;
    uint32_t panels;
    __half *halves;
};

/* The warps of a block take neighbouring spans. */
__global__ void __launch_bounds__(THREADS, 4) decode(Decoding op)
{
    uint32_t spans = divide_up(op.matrix.columns, SPAN);
    uint32_t band = blockIdx.x;
    uint32_t span =
        take_digit(band, divide_up(spans, THREADS / WARP)) * (THREADS / WARP) + threadIdx.x / WARP;
    if (span < spans)
        Decoder(op.matrix, 0, op.first_panel + 2 * band, op.first_panel + op.panels)
            .decode(op.matrix, span, op.halves + ((size_t)band * WARP_ROWS * spans + span) * SPAN,
                    spans * SPAN);
}

#ifdef BH_TENSOR_CORES

using namespace nvcuda;
constexpr uint32_t SIDE = 16; /* of a fragment */
constexpr int BANDS = TILE_PAIRS / SIDE;
using Fragment = wmma::fragment<wmma::accumulator, SIDE, SIDE, SIDE, float>;

/* With zeros up to a whole fragment. */
BH_DEVICE void copy_inputs(const Staged &staged, Tile &tile, uint32_t count, uint32_t span)
{
    constexpr uint32_t LANES = SPAN / 8; /* that copy a row */
    constexpr int PASSES = TILE_PAIRS * LANES / THREADS;
    uint32_t column = threadIdx.x % LANES * 8;
    auto member = [](int pass) { return pass * (THREADS / LANES) + threadIdx.x / LANES; };
    const __half *first = static_cast<const __half *>(staged.rows) + span * SPAN + column;
    uint4 loaded[PASSES];
    BH_UNROLLED (pass, PASSES)
        loaded[pass] =
            member(pass) < count
                ? load<uint4>(first + (size_t)tile.staged_rows[member(pass)] * staged.pitch)
                : make_uint4(0, 0, 0, 0);
    BH_UNROLLED (pass, PASSES)
        if (member(pass) < round_up(count, SIDE))
            *reinterpret_cast<uint4 *>(&tile.inputs[member(pass)][column]) = loaded[pass];
}

/* The 16 lanes of a panel ask for about one span of it. */
BH_DEVICE void prefetch_span(const Matrix &matrix, const Decoder &decoder, uint32_t span)
{
    uint32_t bytes = matrix.panel_bytes / divide_up(matrix.columns, SPAN);
    uint32_t end = least((span + 1) * bytes, matrix.panel_bytes);
    for (uint32_t at = span * bytes + threadIdx.x % 16 * 64; decoder.panel && at < end;
         at += 16 * 64)
        prefetch(decoder.panel + at);
}

BH_DEVICE void multiply_span(const Tile &tile, const __half *weights, uint32_t count,
                             Fragment (&sums)[BANDS][2])
{
#pragma unroll 2
    for (uint32_t first = 0; first < SPAN; first += SIDE) {
        wmma::fragment<wmma::matrix_b, SIDE, SIDE, SIDE, __half, wmma::col_major> panels[2];
        BH_UNROLLED (panel, 2)
            wmma::load_matrix_sync(panels[panel], weights + panel * SIDE * PITCH + first, PITCH);
        BH_UNROLLED (band, BANDS) {
            if (band * SIDE >= count)
                continue;
            wmma::fragment<wmma::matrix_a, SIDE, SIDE, SIDE, __half, wmma::row_major> inputs;
            wmma::load_matrix_sync(inputs, &tile.inputs[band * SIDE][first], PITCH);
            BH_UNROLLED (panel, 2)
                wmma::mma_sync(sums[band][panel], inputs, panels[panel], sums[band][panel]);
        }
    }
}

/* Through the warp's own weights, which are done with. A lane is then a row of the matrix. */
template <typename Put>
BH_DEVICE void write_sums(const Fragment (&sums)[BANDS][2], float *room, uint32_t count, Put put)
{
    constexpr uint32_t ROOM_PITCH = WARP_ROWS + 4;
    BH_UNROLLED (band, BANDS) {
        if (band * SIDE >= count)
            continue;
        BH_UNROLLED (panel, 2)
            wmma::store_matrix_sync(room + panel * SIDE, sums[band][panel], ROOM_PITCH,
                                    wmma::mem_row_major);
        __syncwarp();
        for (uint32_t at = 0; at < SIDE && band * SIDE + at < count; at++)
            put(band * SIDE + at, room[at * ROOM_PITCH + threadIdx.x % WARP]);
        __syncwarp();
    }
}

BH_DEVICE void multiply_tile(const StagedProduct &op)
{
    const Product &product = op.product;
    uint32_t unit = blockIdx.x;
    const Group group = product.pairs.group(take_digit(unit, product.pairs.group_count));
    if (group.count == 0)
        return;
    uint32_t split = take_digit(unit, op.splits);
    uint32_t index = product.find_matrix(unit, TILE_ROWS);
    const Matrix &matrix = product.matrices[index];
    uint32_t first_row = unit * TILE_ROWS + threadIdx.x / WARP * WARP_ROWS;
    const Decoder decoder(matrix, group.part, first_row / BH_PANEL_ROWS, matrix.panel_count());
    uint32_t spans = op.staged.pitch / SPAN;
    uint32_t span = split * spans / op.splits;
    uint32_t end = (split + 1) * spans / op.splits;
    prefetch_span(matrix, decoder, span);

    Tile &tile = *shared_at<Tile>(0);
    __half *weights = tile.weights[threadIdx.x / WARP * WARP_ROWS];
    if (threadIdx.x < group.count) {
        uint32_t pair = product.pairs.pair(group, threadIdx.x);
        tile.pairs[threadIdx.x] = pair;
        tile.staged_rows[threadIdx.x] = pair / op.staged.pairs_per_row;
    }
    Fragment sums[BANDS][2];
    BH_UNROLLED (at, 2 * BANDS)
        wmma::fill_fragment(sums[at / 2][at % 2], 0.0F);
    __syncthreads();

    /* A panel beyond the matrix is left as it is, since what it yields is never written. */
    for (; span < end; span++) {
        if (span + 1 < end)
            prefetch_span(matrix, decoder, span + 1);
        copy_inputs(op.staged, tile, group.count, span);
        decoder.decode(matrix, span, weights, PITCH);
        __syncthreads();
        if (first_row < matrix.rows)
            multiply_span(tile, weights, group.count, sums);
        __syncthreads();
    }

    const Sums &place = op.sums[index];
    uint32_t row = first_row + threadIdx.x % WARP;
    write_sums(
        sums, reinterpret_cast<float *>(weights), group.count, [&](uint32_t member, float sum) {
            if (row < matrix.rows)
                place.of(tile.pairs[member], product.pairs.fan)[split * place.split_stride + row] =
                    sum;
        });
}

#endif

__global__ void __launch_bounds__(THREADS, TILES_PER_PROCESSOR)
    tiles([[maybe_unused]] StagedProduct op)
{
#ifdef BH_TENSOR_CORES
    multiply_tile(op);
#endif
}

} // namespace

uint32_t count_tile_splits(const Device &device, const Product &product)
{
    if (product.pairs.rows > MOST_SPLIT_ROWS)
        return 1;
    uint32_t blocks = product.pairs.group_count * product.count_units(TILE_ROWS);
    uint32_t wanted = least(TILES_PER_PROCESSOR * device.processors / blocks, MOST_SPLITS);
    return most(least(wanted, product.columns / SPAN), 1);
}

void multiply_tiles(Job &job, const StagedProduct &op)
{
    size_t blocks =
        (size_t)op.product.pairs.group_count * op.splits * op.product.count_units(TILE_ROWS);
    launch(job, "tiles", tiles, {blocks, THREADS, sizeof(Tile)}, op);
}

void decode_halves(Job &job, const Matrix &matrix, uint32_t first_row, uint32_t rows,
                   __half *halves)
{
    size_t blocks =
        (size_t)divide_up(rows, WARP_ROWS) * divide_up(matrix.columns, THREADS / WARP * SPAN);
    launch(job, "decode", decode, {blocks, THREADS, 0},
           Decoding{matrix, first_row / BH_PANEL_ROWS, divide_up(rows, BH_PANEL_ROWS), halves});
}

} // namespace bh
