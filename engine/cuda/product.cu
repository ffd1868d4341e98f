/* Chooses the way to a product, and has the kernels that come before and after tensor cores. */
#include "engine/cuda/product.cuh"

#include "engine/cuda/blas.cuh"

namespace bh
{
namespace
{

/* Without tensor cores, or in float32, the direct way stays ahead for this many rows. */
constexpr uint32_t MOST_DIRECT_ROWS = 32;
/* The exact matrices up to this size are routers and gates, where rounding changes a choice. */
constexpr uint32_t MOST_SENSITIVE_ROWS = 512;
/* At once, for each multiprocessor: enough to keep cuBLAS busy, and little of a small GPU. */
constexpr size_t DECODED_BYTES = 1 << 20;
/* A row's largest element becomes this, which leaves F16's whole range to the others. */
constexpr float STAGED_PEAK = 16384;

struct Staging {
    Product product;
    Staged staged;
};

/* A block for each staged row. Without scales, they are floats. */
__global__ void __launch_bounds__(512) stage(Staging op)
{
    const Staged &staged = op.staged;
    const Team team = {blockDim.x};
    const NormedRow x(op.product.input_of(blockIdx.x * staged.pairs_per_row), op.product.columns,
                      op.product.norm, team);
    size_t start = (size_t)blockIdx.x * staged.pitch;
    float largest = 0;
    for (uint32_t first = 4 * threadIdx.x; first < x.width; first += 4 * blockDim.x) {
        float four[4];
        x.get_four(first, four);
        BH_UNROLLED (at, 4) {
            largest = fmaxf(largest, fabsf(four[at]));
            if (!staged.scales && first + at < x.width)
                static_cast<float *>(staged.rows)[start + first + at] = four[at];
        }
    }
    if (!staged.scales)
        return;

    largest = fmaxf(team.reduce<Largest>(largest), 1e-30F);
    float factor = STAGED_PEAK / largest;
    if (threadIdx.x == 0)
        staged.scales[blockIdx.x] = largest / STAGED_PEAK;
    for (uint32_t first = 8 * threadIdx.x; first < staged.pitch; first += 8 * blockDim.x) {
        float fours[2][4];
        x.get_four(first, fours[0]);
        x.get_four(first + 4, fours[1]);
        float scaled[8];
        BH_UNROLLED (at, 8)
            scaled[at] = fours[at / 4][at % 4] * factor;
        uint32_t place = first - first % SPAN + place_in_span(first % SPAN / RUN, first % RUN / 8);
        *reinterpret_cast<uint4 *>(static_cast<__half *>(staged.rows) + start + place) =
            pack_halves(scaled);
    }
}

/* Visits each result of each pair. */
struct Finish {
    StagedProduct op;

    BH_DEVICE float total(uint32_t index, uint32_t pair, uint32_t row) const
    {
        const Sums &sums = op.sums[index];
        const float *first = sums.of(pair, op.product.pairs.fan) + row;
        float sum = 0;
        for (uint32_t split = 0; split < op.splits; split++)
            sum += first[split * sums.split_stride];
        return op.staged.scales ? sum * op.staged.scales[pair / op.staged.pairs_per_row] : sum;
    }

    BH_DEVICE void operator()(uint32_t pair, uint32_t row) const
    {
        const Product &product = op.product;
        uint32_t index = product.find_matrix(row, 1);
        product.emit(index, pair, product.pairs.part_of(pair), row, total(index, pair, row),
                     product.is_gated ? total(1, pair, row) : 0);
    }
};

Staged stage_inputs(Job &job, const Product &product, bool as_halves)
{
    Staged staged = {};
    staged.pitch = as_halves ? round_up(product.columns, SPAN) : product.columns;
    staged.pairs_per_row = product.slot_stride ? 1 : product.pairs.fan;
    size_t rows = product.pairs.count() / staged.pairs_per_row;
    staged.rows = job.take_scratch<uint8_t>(rows * staged.pitch * (as_halves ? 2 : 4));
    staged.scales = as_halves ? job.take_scratch<float>(rows) : nullptr;
    launch(job, "stage", stage, {rows, threads_for_row(product.columns), Team::SHARED_BYTES},
           Staging{product, staged});
    return staged;
}

Sums place_sums(Job &job, const Product &product, uint32_t index, uint32_t splits)
{
    uint32_t rows = product.matrices[index].rows;
    if (splits == 1 && !(product.is_gated && index == 1))
        return {product.output.data + product.first_columns[index], 0, product.output.stride, rows};
    size_t floats = (size_t)product.pairs.count() * rows;
    return {job.take_scratch<float>(splits * floats), floats, product.pairs.fan * rows, rows};
}

/* A large matrix goes in bands of rows, through the same room. */
void multiply_decoded(Job &job, const StagedProduct &op, bool as_halves)
{
    constexpr uint32_t BAND_UNIT = 128;
    const Product &product = op.product;
    size_t row_bytes = (size_t)op.staged.pitch * (as_halves ? 2 : 4);
    size_t most_bytes = DECODED_BYTES * job.device.processors;
    uint32_t band = most((uint32_t)(most_bytes / row_bytes / BAND_UNIT), 1) * BAND_UNIT;
    uint32_t tallest = 0;
    for (uint32_t index = 0; index < product.matrix_count; index++)
        tallest = most(tallest, product.matrices[index].panel_count() * BH_PANEL_ROWS);
    void *room = job.take_scratch<uint8_t>(least(band, tallest) * row_bytes);

    for (uint32_t index = 0; index < product.matrix_count; index++) {
        const Matrix &matrix = product.matrices[index];
        for (uint32_t first = 0; first < matrix.rows; first += band) {
            uint32_t rows = least(matrix.rows - first, band);
            if (as_halves)
                decode_halves(job, matrix, first, rows, static_cast<__half *>(room));
            else
                decode_floats(job, matrix, first, rows, static_cast<float *>(room));
            multiply_with_blas(job, {as_halves, room, op.staged.rows, op.staged.pitch, rows,
                                     product.pairs.rows, op.sums[index].data + first,
                                     op.sums[index].row_stride});
        }
    }
}

Way choose_way(const Job &job, const bh_gpu_matrix &matrix)
{
    uint32_t rows = job.op.rows;
    bool has_tiles = job.device.has_tensor_cores && !needs_floats(matrix);
    /* The direct way quantizes the input of a quantized matrix. */
    bool can_be_direct = !matrix.exact || bh_form_of(matrix.packing.packed).block_size == 0;
    if (can_be_direct && rows <= (has_tiles ? GEMV_PAIRS : MOST_DIRECT_ROWS))
        return Way::GEMV;
    if (has_tiles && (rows <= MOST_SPLIT_ROWS || matrix.count > 1))
        return Way::TILES;
    if (matrix.count > 1)
        return Way::GEMV;
    return needs_floats(matrix) ? Way::BLAS_FLOATS : Way::BLAS_HALVES;
}

/* A gate and what it gates go together, in the way that suits the more demanding. */
Way choose_gated_way(const Job &job)
{
    Way gate = choose_way(job, job.op.matrices[0]);
    Way up = choose_way(job, job.op.matrices[1]);
    if (gate != up && (needs_floats(job.op.matrices[0]) || needs_floats(job.op.matrices[1])))
        return Way::BLAS_FLOATS;
    return gate > up ? gate : up;
}

Product describe_matmul(const bh_gpu_op &op, Way way)
{
    const bh_matmul &matmul = op.op->matmul;
    uint32_t fan = op.matrices[0].count;
    uint32_t size = way != Way::GEMV ? TILE_PAIRS : op.rows > 1 ? GEMV_PAIRS : 1;
    Product product = {{op.rows, fan, size, divide_up(op.rows, size) * fan, fan},
                       view(op.inputs[0]),
                       (uint32_t)matmul.head_stride,
                       (uint32_t)op.matrices[0].packing.columns,
                       view(matmul.norm, op)};
    product.activation = matmul.activation;
    product.is_gated = matmul.gated;
    product.residual = view(op.inputs[1]);
    product.output = view(op.output);
    return product;
}

} // namespace

/* BF16 does not. A trained weight lies within F16's range, and there F16 has all its bits, while
 * inputs rounded to BF16 would lose three more. */
bool needs_floats(const bh_gpu_matrix &matrix)
{
    return matrix.packing.packed == BH_TYPE_F32 ||
           (matrix.exact && matrix.rows <= MOST_SENSITIVE_ROWS);
}

void multiply(Job &job, const Product &product, Way way)
{
    if (way == Way::GEMV) {
        multiply_directly(job, product);
        return;
    }
    size_t scratch_before = job.scratch_used;
    StagedProduct op = {product, stage_inputs(job, product, way != Way::BLAS_FLOATS)};
    op.splits = way == Way::TILES ? count_tile_splits(job.device, product) : 1;
    for (uint32_t index = 0; index < product.matrix_count; index++)
        op.sums[index] = place_sums(job, product, index, op.splits);
    if (way == Way::TILES)
        multiply_tiles(job, op);
    else
        multiply_decoded(job, op, way == Way::BLAS_HALVES);
    for_each_element(job, product.pairs.count(),
                     product.is_gated ? product.matrices[0].rows : product.count_units(1),
                     Finish{op});
    job.scratch_used = scratch_before;
}

/* One product for each way that some of the matrices take. */
void run_matmul(Job &job)
{
    const bh_gpu_op &op = job.op;
    bool is_gated = op.op->matmul.gated;
    for (int number = 0; number <= (int)Way::BLAS_FLOATS; number++) {
        Way way = (Way)number;
        Product product = describe_matmul(op, way);
        uint32_t column = 0;
        for (const bh_gpu_matrix &matrix : op.matrices) {
            if (matrix.count > 0 &&
                way == (is_gated ? choose_gated_way(job) : choose_way(job, matrix)))
                product.add(view(matrix, job.device), column);
            column += matrix.count * matrix.rows;
        }
        if (product.matrix_count > 0)
            multiply(job, product, way);
    }
}

} // namespace bh
