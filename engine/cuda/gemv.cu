/* A product for a few rows, which is bound by reading the weights once. One launch does it all.
 *
 * There are about as many blocks as the GPU holds at once. Each normalizes and quantizes its
 * group's inputs into shared memory for itself, while its first weights are already on their way.
 * Its warps then share out slices of a few panels, and a last pass adds up the slices in a fixed
 * order. */
#include "engine/cuda/product.cuh"

namespace bh
{
namespace
{

constexpr uint32_t THREADS = 512;
constexpr uint32_t WARPS = THREADS / WARP;
constexpr uint32_t WARP_RUNS = WARP / QUADS; /* that a warp reads at once */
constexpr uint32_t MOST_PANELS = 8;          /* of a block */
constexpr uint32_t PREFETCH_STRIDE = 64;

/* A run of an input: value = scale * code. */
struct alignas(16) InputRun {
    uint32_t codes[8];
    float sums[2]; /* of each half's values */
    float scale;
};

struct Gemv {
    Product product;
    uint32_t panels; /* of all matrices; a gate's alternate with those that it gates */
    uint32_t block_panels;
    uint32_t slices; /* of a panel */
    uint32_t chunk;  /* columns that are in shared memory at once */
    /* Offsets in shared memory, or 0 where no matrix takes that kind of input. */
    uint32_t runs;   /* InputRun [member][chunk / RUN] */
    uint32_t floats; /* [member][chunk] */

    /* float [panel][slice][member][BH_PANEL_ROWS] */
    static constexpr uint32_t PARTIALS = Team::SHARED_BYTES;

    /* Gives the matrix of a panel, which becomes a number within that. */
    BH_DEVICE uint32_t find_matrix(uint32_t &panel) const
    {
        return product.is_gated ? take_digit(panel, 2) : product.find_matrix(panel, BH_PANEL_ROWS);
    }
};

/* Two neighbouring lanes stage a run, half each. Lanes that have none come along for the shuffle.
 */
BH_DEVICE void quantize_half(const float (&values)[4][4], InputRun *run)
{
    uint32_t largest = 0;
    BH_UNROLLED (at, 16)
        largest = most(largest, magnitude_bits(values[at / 4][at % 4]));
    float scale = __uint_as_float(reduce_lanes<Largest>(largest, 2)) / 127;
    float inverse = scale > 1e-30F ? 1 / scale : 0;
    uint32_t words[4] = {};
    int sum = 0;
    BH_UNROLLED (at, 16) {
        int code = __float2int_rn(values[at / 4][at % 4] * inverse);
        words[at / 4] |= (uint32_t)(code & 255) << at % 4 * 8;
        sum += code;
    }
    if (!run)
        return;
    uint32_t half = threadIdx.x % 2;
    reinterpret_cast<uint4 *>(run->codes)[half] =
        make_uint4(words[0], words[1], words[2], words[3]);
    run->sums[half] = scale * (float)sum;
    if (half == 0)
        run->scale = scale;
}

BH_DEVICE void stage_chunk(const Gemv &op, const NormedRow &x, Team team, uint32_t first,
                           uint32_t width)
{
    uint32_t member = threadIdx.x / team.size;
    uint32_t lane = threadIdx.x % WARP;
    for (uint32_t at = 16 * team.member(); at - 16 * lane < width; at += 16 * team.size) {
        float values[4][4];
        BH_UNROLLED (four, 4)
            x.get_four(first + at + 4 * four, values[four]);
        uint32_t element = member * op.chunk + at;
        if (op.runs)
            quantize_half(values,
                          at < width ? shared_at<InputRun>(op.runs) + element / RUN : nullptr);
        if (op.floats && at < width)
            BH_UNROLLED (four, 4)
                shared_at<float4>(op.floats)[element / 4 + four] =
                    make_float4(values[four][0], values[four][1], values[four][2], values[four][3]);
    }
}

template <typename F>
BH_DEVICE void add_run(const Run &run, const InputRun &shared_input, float (&sums)[4])
{
    const InputRun input = shared_input;
    constexpr int STEPS = 8 / F::GROUPS;
    BH_UNROLLED (group, F::GROUPS) {
        float input_sum = F::GROUPS == 2 ? input.sums[group] : input.sums[0] + input.sums[1];
        BH_UNROLLED (row, 4) {
            int dot = 0;
            BH_UNROLLED (step, STEPS)
                dot = __dp4a((int)run.codes[group * STEPS + step][row],
                             (int)input.codes[group * STEPS + step], dot);
            sums[row] += run.scales[group][row] * input.scale * (float)dot;
            if constexpr (F::HAS_OFFSET)
                sums[row] -= run.offsets[group][row] * input_sum;
        }
    }
}

/* What one warp multiplies: every so-manieth stretch of a chunk of a panel. */
struct Slice {
    const uint8_t *panel;
    uint32_t first; /* column of the chunk */
    uint32_t width;
    uint32_t index;
    uint32_t members;
};

template <typename F, int MEMBERS>
BH_DEVICE void multiply_runs(const Gemv &op, const Matrix &matrix, const Slice &slice,
                             float (&sums)[MEMBERS][4])
{
    const InputRun *inputs = shared_at<InputRun>(op.runs);
#pragma unroll 1
    for (uint32_t at = slice.index * WARP_RUNS + threadIdx.x % WARP / QUADS; at < slice.width / RUN;
         at += op.slices * WARP_RUNS) {
        Run run;
        load_run<F>(matrix, slice.panel, slice.first / RUN + at, threadIdx.x % QUADS, run);
        BH_UNROLLED (member, MEMBERS)
            if (member == 0 || member < (int)slice.members)
                add_run<F>(run, inputs[member * (op.chunk / RUN) + at], sums[member]);
    }
}

template <bh_type TYPE, int MEMBERS>
BH_DEVICE void multiply_floats(const Gemv &op, const Slice &slice, float (&sums)[MEMBERS][4])
{
    constexpr int BATCH = 8; /* loads that are in flight together */
    const float *inputs = shared_at<float>(op.floats);
#pragma unroll 1
    for (uint32_t base = slice.index * BATCH * WARP_RUNS + threadIdx.x % WARP / QUADS;
         base < slice.width; base += op.slices * BATCH * WARP_RUNS) {
        float weights[BATCH][4];
        BH_UNROLLED (at, BATCH)
            load_column<TYPE>(slice.panel,
                              slice.first + least(base + at * WARP_RUNS, slice.width - 1),
                              threadIdx.x % QUADS, weights[at]);
        BH_UNROLLED (at, BATCH) {
            uint32_t column = base + at * WARP_RUNS;
            BH_UNROLLED (member, MEMBERS) {
                bool exists = column < slice.width && member < (int)slice.members;
                float input = exists ? inputs[member * op.chunk + column] : 0;
                BH_UNROLLED (row, 4)
                    sums[member][row] += weights[at][row] * input;
            }
        }
    }
}

template <int MEMBERS>
BH_DEVICE void multiply_slice(const Gemv &op, const Matrix &matrix, const Slice &slice,
                              float *partials)
{
    float sums[MEMBERS][4] = {};
    if (matrix.is_quantized())
        with_form(matrix.type,
                  [&](auto form) { multiply_runs<decltype(form)>(op, matrix, slice, sums); });
    else
        with_floats(matrix.type,
                    [&](auto floats) { multiply_floats<decltype(floats)::type>(op, slice, sums); });

    uint32_t lane = threadIdx.x % WARP;
    BH_UNROLLED (member, MEMBERS) {
        float sum = scatter_sums<2 * QUADS>(sums[member]);
        sum += __shfl_xor_sync(ALL_LANES, sum, QUADS);
        float *partial = partials + member * BH_PANEL_ROWS + lane % QUADS * 4 + lane / (2 * QUADS);
        if ((lane & QUADS) == 0)
            *partial = slice.first == 0 ? sum : *partial + sum;
    }
}

/* A thread for each result. */
template <int MEMBERS>
BH_DEVICE void emit_results(const Gemv &op, Group group, uint32_t first_panel, uint32_t panels)
{
    static_assert(MOST_PANELS * MEMBERS * BH_PANEL_ROWS <= THREADS);
    const Product &product = op.product;
    uint32_t own = threadIdx.x;
    uint32_t row = take_digit(own, BH_PANEL_ROWS);
    uint32_t member = take_digit(own, MEMBERS);
    own *= product.is_gated ? 2 : 1;
    if (own >= panels || member >= group.count)
        return;
    auto total = [&](uint32_t panel) {
        const float *partials = shared_at<float>(Gemv::PARTIALS) + member * BH_PANEL_ROWS + row;
        float sum = 0;
        for (uint32_t slice = 0; slice < op.slices; slice++)
            sum += partials[(panel * op.slices + slice) * MEMBERS * BH_PANEL_ROWS];
        return sum;
    };
    uint32_t panel = first_panel + own;
    uint32_t index = op.find_matrix(panel);
    if (panel * BH_PANEL_ROWS + row < product.matrices[index].rows)
        product.emit(index, product.pairs.pair(group, member), group.part,
                     panel * BH_PANEL_ROWS + row, total(own),
                     product.is_gated ? total(own + 1) : 0);
}

BH_DEVICE void prefetch_panel(const Gemv &op, uint32_t part, uint32_t panel)
{
    const Matrix &matrix = op.product.matrices[op.find_matrix(panel)];
    if (threadIdx.x * PREFETCH_STRIDE < matrix.panel_bytes)
        prefetch(matrix.panel(part, panel) + threadIdx.x * PREFETCH_STRIDE);
}

template <int MEMBERS>
__global__ void __launch_bounds__(THREADS, MEMBERS == 1 ? 2 : 1) gemv(Gemv op)
{
    const Product &product = op.product;
    /* Groups count fastest, so that those which share weights find them in the cache. */
    uint32_t block = blockIdx.x;
    const Group group = product.pairs.group(take_digit(block, product.pairs.group_count));
    if (group.count == 0)
        return;
    uint32_t first_panel = block * op.block_panels;
    uint32_t panels = least(op.panels - first_panel, op.block_panels);
    prefetch_panel(op, group.part, first_panel);

    const Team team = {THREADS / MEMBERS};
    uint32_t member = threadIdx.x / team.size;
    bool has_input = member < group.count;
    const NormedRow x(product.input_of(product.pairs.pair(group, has_input ? member : 0)),
                      has_input ? product.columns : 0, product.norm, team);
    for (uint32_t first = 0; first < product.columns; first += op.chunk) {
        uint32_t width = least(product.columns - first, op.chunk);
        if (has_input)
            stage_chunk(op, x, team, first, width);
        __syncthreads();
        for (uint32_t task = threadIdx.x / WARP; task < panels * op.slices; task += WARPS) {
            uint32_t panel = first_panel + task / op.slices;
            const Matrix &matrix = product.matrices[op.find_matrix(panel)];
            multiply_slice<MEMBERS>(
                op, matrix,
                {matrix.panel(group.part, panel), first, width, task % op.slices, group.count},
                shared_at<float>(Gemv::PARTIALS) + task * MEMBERS * BH_PANEL_ROWS);
        }
        __syncthreads();
    }
    emit_results<MEMBERS>(op, group, first_panel, panels);
}

/* Returns the bytes of shared memory. The inputs get what the partial sums leave of `room`. */
uint32_t lay_out(Gemv &op, uint32_t members, uint32_t room)
{
    uint32_t run_bytes = 0;
    uint32_t float_bytes = 0;
    for (uint32_t index = 0; index < op.product.matrix_count; index++) {
        if (op.product.matrices[index].is_quantized())
            run_bytes = members * sizeof(InputRun);
        else
            float_bytes = members * RUN * sizeof(float);
    }
    uint32_t used =
        Gemv::PARTIALS + op.block_panels * op.slices * members * BH_PANEL_ROWS * sizeof(float);
    uint32_t runs = divide_up(op.product.columns, RUN);
    runs = divide_up(runs, divide_up(runs, (room - used) / (run_bytes + float_bytes)));
    op.chunk = runs * RUN;
    op.runs = run_bytes ? used : 0;
    op.floats = float_bytes ? used + runs * run_bytes : 0;
    return used + runs * (run_bytes + float_bytes);
}

} // namespace

void multiply_directly(Job &job, const Product &product)
{
    uint32_t members = product.pairs.group_size;
    uint32_t groups = product.pairs.group_count;
    Gemv op = {product, product.count_units(BH_PANEL_ROWS)};
    uint32_t resident = job.device.processors * (members == 1 ? 2 : 1);
    op.block_panels = least(divide_up(op.panels, most(resident / groups, 1)), MOST_PANELS);
    op.block_panels = round_up(op.block_panels, product.is_gated ? 2 : 1);
    /* As few as give each warp the same number, while each still has a stretch to read. */
    op.slices = 1;
    while (op.block_panels * op.slices % WARPS != 0 &&
           op.slices * WARP_RUNS * RUN < product.columns)
        op.slices *= 2;

    /* Two blocks of one member share a multiprocessor, and the L1 cache needs room too. */
    uint32_t room = members == 1 ? ORDINARY_SHARED_BYTES : 2 * ORDINARY_SHARED_BYTES;
    uint32_t bytes = lay_out(op, members, least(room, job.device.shared_bytes));
    launch(job, "gemv", members == 1 ? gemv<1> : gemv<GEMV_PAIRS>,
           {(size_t)groups * divide_up(op.panels, op.block_panels), THREADS, bytes}, op);
}

} // namespace bh
