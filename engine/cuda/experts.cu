/* Routing and experts. The host never learns which experts were chosen: for a reply each pair is
 * its own group, and for a batch a kernel sorts the pairs into groups, of which the host knows a
 * bound. */
#include "engine/cuda/product.cuh"

namespace bh
{
namespace
{

constexpr uint32_t ROUTE_THREADS = 256;
constexpr uint32_t SORT_THREADS = 512;

struct Route {
    Value logits;
    Value output;
    const float *bias;
    const float *expert_scales;
    uint32_t groups;
    uint32_t groups_used;
    uint32_t group_rank_size;
    float scale;
    bool is_sigmoid;
    bool normalizes;
};

struct RouteBoard {
    float team[WARP];
    float scores[BH_MOST_EXPERTS];
    uint32_t keys[BH_MOST_EXPERTS]; /* the order of the biased scores; 0 if shut out */
    float counted[BH_MOST_EXPERTS]; /* what each adds to its group's rank */
    uint32_t group_keys[BH_MOST_EXPERTS];
    uint32_t chosen[BH_MOST_EXPERTS];
};

/* How many come before the one at `index`. No two have the same rank, whatever the keys. */
BH_DEVICE uint32_t rank_of(const uint32_t *keys, uint32_t count, uint32_t index)
{
    uint32_t rank = 0;
    for (uint32_t at = 0; at < count; at++)
        rank += keys[at] > keys[index] || (keys[at] == keys[index] && at < index);
    return rank;
}

BH_DEVICE float biased(const Route &op, const RouteBoard &board, uint32_t expert)
{
    return board.scores[expert] + (op.bias ? op.bias[expert] : 0);
}

BH_DEVICE void score_experts(const Route &op, RouteBoard &board)
{
    const float *logits = op.logits.row(blockIdx.x);
    uint32_t experts = op.logits.width;
    const Team team = {blockDim.x};
    float largest = -INFINITY;
    float total = 0;
    if (!op.is_sigmoid) {
        for (uint32_t at = threadIdx.x; at < experts; at += blockDim.x)
            largest = fmaxf(largest, logits[at]);
        largest = team.reduce<Largest>(largest);
        for (uint32_t at = threadIdx.x; at < experts; at += blockDim.x)
            total += expf(logits[at] - largest);
        total = team.reduce<Sum>(total);
    }
    for (uint32_t at = threadIdx.x; at < experts; at += blockDim.x) {
        board.scores[at] = op.is_sigmoid ? sigmoid(logits[at]) : expf(logits[at] - largest) / total;
        board.keys[at] = ordered_bits(biased(op, board, at));
    }
    __syncthreads();
}

BH_DEVICE void shut_out_groups(const Route &op, RouteBoard &board)
{
    uint32_t experts = op.logits.width;
    uint32_t size = experts / op.groups;
    for (uint32_t at = threadIdx.x; at < experts; at += blockDim.x) {
        bool counts = rank_of(board.keys + at / size * size, size, at % size) < op.group_rank_size;
        board.counted[at] = counts ? biased(op, board, at) : 0;
    }
    __syncthreads();
    for (uint32_t group = threadIdx.x; group < op.groups; group += blockDim.x) {
        float sum = 0;
        for (uint32_t at = 0; at < size; at++)
            sum += board.counted[group * size + at];
        board.group_keys[group] = ordered_bits(sum);
    }
    __syncthreads();
    for (uint32_t at = threadIdx.x; at < experts; at += blockDim.x)
        if (rank_of(board.group_keys, op.groups, at / size) >= op.groups_used)
            board.keys[at] = 0;
    __syncthreads();
}

/* A block for each row. */
__global__ void __launch_bounds__(ROUTE_THREADS) route(Route op)
{
    RouteBoard &board = *shared_at<RouteBoard>(0);
    uint32_t used = op.output.width / 2;
    score_experts(op, board);
    if (op.groups > 1)
        shut_out_groups(op, board);
    for (uint32_t at = threadIdx.x; at < op.logits.width; at += blockDim.x) {
        uint32_t rank = rank_of(board.keys, op.logits.width, at);
        if (rank < used)
            board.chosen[rank] = at;
    }
    __syncthreads();
    for (uint32_t slot = threadIdx.x; slot < used; slot += blockDim.x) {
        float total = op.normalizes ? 0 : 1;
        for (uint32_t at = 0; op.normalizes && at < used; at++)
            total += board.scores[board.chosen[at]];
        uint32_t expert = board.chosen[slot];
        float *output = op.output.row(blockIdx.x);
        output[slot] = (float)expert;
        output[used + slot] = board.scores[expert] / total * op.scale *
                              (op.expert_scales ? op.expert_scales[expert] : 1);
    }
}

struct Sorting {
    Pairs pairs;
    Group *groups;
    uint32_t *order;
};

struct SortBoard {
    uint32_t counts[BH_MOST_EXPERTS];
    uint32_t next[BH_MOST_EXPERTS]; /* place in the order */
};

/* One block. The order among an expert's pairs varies, but no result depends on it. */
__global__ void __launch_bounds__(SORT_THREADS) sort_pairs(Sorting op)
{
    SortBoard &board = *shared_at<SortBoard>(0);
    const Pairs &pairs = op.pairs;
    for (uint32_t part = threadIdx.x; part < pairs.parts; part += SORT_THREADS)
        board.counts[part] = 0;
    for (uint32_t at = threadIdx.x; at < pairs.group_count; at += SORT_THREADS)
        op.groups[at] = {};
    __syncthreads();
    for (uint32_t pair = threadIdx.x; pair < pairs.count(); pair += SORT_THREADS)
        atomicAdd(&board.counts[pairs.part_of(pair)], 1U);
    __syncthreads();
    for (uint32_t part = threadIdx.x; part < pairs.parts; part += SORT_THREADS) {
        uint32_t first = 0;
        uint32_t group = 0;
        for (uint32_t earlier = 0; earlier < part; earlier++) {
            first += board.counts[earlier];
            group += divide_up(board.counts[earlier], pairs.group_size);
        }
        board.next[part] = first;
        for (uint32_t done = 0; done < board.counts[part]; done += pairs.group_size)
            op.groups[group++] = {part, first + done,
                                  least(board.counts[part] - done, pairs.group_size)};
    }
    __syncthreads();
    for (uint32_t pair = threadIdx.x; pair < pairs.count(); pair += SORT_THREADS)
        op.order[atomicAdd(&board.next[pairs.part_of(pair)], 1U)] = pair;
}

/* Adds up a row's experts, in the route's order. */
struct Combine {
    Value results; /* side by side */
    Value route;
    Value residual;
    Value output;

    BH_DEVICE void operator()(uint32_t row, uint32_t column) const
    {
        uint32_t used = route.width / 2;
        float sum = residual.get(row, column, 0);
        for (uint32_t slot = 0; slot < used; slot++)
            sum += route.row(row)[used + slot] * results.row(row)[slot * output.width + column];
        output.row(row)[column] = sum;
    }
};

void sort(Job &job, Pairs &pairs, uint32_t group_size)
{
    pairs.group_size = group_size;
    pairs.group_count = least(pairs.count(), pairs.count() / group_size + pairs.parts);
    Sorting op = {pairs, job.take_scratch<Group>(pairs.group_count),
                  job.take_scratch<uint32_t>(pairs.count())};
    launch(job, "sort_pairs", sort_pairs, {1, SORT_THREADS, sizeof(SortBoard)}, op);
    pairs.groups = op.groups;
    pairs.order = op.order;
}

Value take_value(Job &job, uint32_t width)
{
    return {job.take_scratch<float>((size_t)job.op.rows * width), width, width};
}

} // namespace

void run_route(Job &job)
{
    const bh_gpu_op &op = job.op;
    const bh_route &given = op.op->route;
    launch(job, "route", route,
           {op.rows, least(round_up(op.inputs[0].width, WARP), ROUTE_THREADS), sizeof(RouteBoard)},
           Route{view(op.inputs[0]), view(op.output), at_address<float>(op.vectors[0]),
                 at_address<float>(op.vectors[1]), (uint32_t)given.groups,
                 (uint32_t)given.groups_used, (uint32_t)given.group_rank_size, given.scale,
                 given.sigmoid, given.normalize});
}

void run_experts(Job &job)
{
    const bh_gpu_op &op = job.op;
    const bh_gpu_matrix *matrices = op.matrices;
    uint32_t used = op.inputs[1].width / 2;
    Pairs pairs = {op.rows, used, 1, op.rows * used, matrices[0].count, view(op.inputs[1])};
    Way way = Way::GEMV;
    /* Sorting pays once an expert is likely to have several rows. */
    if (op.rows > GEMV_PAIRS && pairs.count() >= pairs.parts) {
        if (job.device.has_tensor_cores && !needs_floats(matrices[0]) &&
            !needs_floats(matrices[1]) && !needs_floats(matrices[2]))
            way = Way::TILES;
        sort(job, pairs, way == Way::TILES ? TILE_PAIRS : GEMV_PAIRS);
    }

    uint32_t hidden = matrices[0].rows;
    Product up = {pairs, view(op.inputs[0]), 0, op.inputs[0].width};
    up.add(view(matrices[0], job.device), 0);
    up.add(view(matrices[1], job.device), 0);
    up.activation = op.op->experts.activation;
    up.is_gated = true;
    up.output = take_value(job, used * hidden);
    multiply(job, up, way);

    Product down = {pairs, up.output, hidden, hidden};
    down.add(view(matrices[2], job.device), 0);
    down.output = take_value(job, used * op.output.width);
    multiply(job, down, way);
    for_each_element(job, op.rows, op.output.width,
                     Combine{down.output, pairs.route, view(op.inputs[2]), view(op.output)});
}

} // namespace bh
