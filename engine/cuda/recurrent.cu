/* The ops with a state: Mamba's convolution and scan, and the gated delta rule. A thread keeps its
 * share of one sequence's state in registers while it walks that sequence's rows. */
#include "engine/cuda/kernel.cuh"

namespace bh
{
namespace
{

struct States {
    const bh_gpu_sequence *sequences;
    uint64_t offset;

    BH_DEVICE float *of(const bh_gpu_sequence &sequence) const
    {
        return at_address<float>(sequence.state + offset);
    }
};

States states_of(const Job &job)
{
    return {view(job.step).sequences, job.op.state};
}

struct Conv {
    States states;
    Value input;
    Value output;
    const float *weight;
    const float *bias;
    uint32_t taps;
};

/* A lane is a channel, and the warps of a block share a sequence's rows. */
__global__ void __launch_bounds__(512) convolve(Conv op)
{
    uint32_t channels = op.input.width;
    uint32_t index = blockIdx.x;
    uint32_t channel = take_digit(index, divide_up(channels, WARP)) * WARP + threadIdx.x % WARP;
    const bh_gpu_sequence sequence = op.states.sequences[index];
    uint32_t rows = channel < channels ? sequence.row_count : 0;
    uint32_t kept = op.taps - 1;
    /* Of the state's rows followed by the step's. */
    auto history = [&](uint32_t at) {
        if (at >= kept)
            return op.input.row(sequence.first_row + at - kept)[channel];
        return sequence.start ? op.states.of(sequence)[(size_t)at * channels + channel] : 0.0F;
    };

    for (uint32_t row = threadIdx.x / WARP; row < rows; row += blockDim.x / WARP) {
        float sum = op.bias ? op.bias[channel] : 0;
        for (uint32_t tap = 0; tap < op.taps; tap++)
            sum += op.weight[(size_t)tap * channels + channel] * history(row + tap);
        op.output.row(sequence.first_row + row)[channel] = activate(BH_SILU, sum, 1);
    }
    __syncthreads();
    for (uint32_t at = 0; threadIdx.x < WARP && rows > 0 && at < kept; at++)
        op.states.of(sequence)[(size_t)at * channels + channel] = history(rows + at);
}

constexpr int SCAN_STATES = 16; /* of a channel, in one pass over the rows */
constexpr uint32_t SCAN_THREADS = 64;

struct Scan {
    States states;
    Value x;
    Value step;
    Value write;
    Value read;
    Value gate;
    Value output;
    const float *decay;
    const float *skip;
};

BH_DEVICE void scan_some(const Scan &op, const bh_gpu_sequence &sequence, uint32_t channel,
                         uint32_t first)
{
    size_t channels = op.x.width;
    int count = (int)least(op.write.width - first, SCAN_STATES);
    float *state = op.states.of(sequence) + first * channels + channel;
    float held[SCAN_STATES];
    float decay[SCAN_STATES];
    BH_UNROLLED (at, SCAN_STATES) {
        held[at] = at < count && sequence.start ? state[at * channels] : 0;
        decay[at] = at < count ? op.decay[(first + at) * channels + channel] : 0;
    }
    for (uint32_t row = sequence.first_row; row < sequence.first_row + sequence.row_count; row++) {
        /* All of a row's loads come first, so that they wait together. */
        float x = load<float>(op.x.row(row) + channel);
        float step = load<float>(op.step.row(row) + channel);
        float gate = load<float>(op.gate.row(row) + channel);
        float writes[SCAN_STATES];
        float reads[SCAN_STATES];
        BH_UNROLLED (at, SCAN_STATES) {
            writes[at] = at < count ? load<float>(op.write.row(row) + first + at) : 0;
            reads[at] = at < count ? load<float>(op.read.row(row) + first + at) : 0;
        }
        float *output = op.output.row(row) + channel;
        float sum = first == 0 ? load<float>(op.skip + channel) * x : *output;
        step = softplus(step);
        BH_UNROLLED (at, SCAN_STATES) {
            held[at] = expf(step * decay[at]) * held[at] + step * x * writes[at];
            sum += held[at] * reads[at];
        }
        *output = first + count == op.write.width ? activate(BH_SILU, gate, sum) : sum;
    }
    BH_UNROLLED (at, SCAN_STATES)
        if (at < count)
            state[at * channels] = held[at];
}

__global__ void __launch_bounds__(SCAN_THREADS) scan(Scan op)
{
    uint32_t index = blockIdx.x;
    uint32_t channel =
        take_digit(index, divide_up(op.x.width, SCAN_THREADS)) * SCAN_THREADS + threadIdx.x;
    const bh_gpu_sequence sequence = op.states.sequences[index];
    for (uint32_t first = 0; channel < op.x.width && first < op.write.width; first += SCAN_STATES)
        scan_some(op, sequence, channel, first);
}

constexpr int DELTA_STATES = 32; /* of a thread */
constexpr uint32_t DELTA_THREADS = 64;

struct Delta {
    States states;
    Value q;
    Value k;
    Value v;
    Value alpha;
    Value beta;
    Value output;
    const float *decay;
    float scale;
    uint32_t key_heads;
    uint32_t key_width;
    uint32_t value_width;
    uint32_t lanes; /* that share a column of the state, a power of two */
};

/* The columns of a head's state are independent, so nothing is shared beyond a few lanes. */
__global__ void __launch_bounds__(DELTA_THREADS) apply_delta_rule(Delta op)
{
    uint32_t block_columns = DELTA_THREADS / op.lanes;
    uint32_t index = blockIdx.x;
    uint32_t column = take_digit(index, divide_up(op.v.width, block_columns)) * block_columns +
                      threadIdx.x / op.lanes;
    const bh_gpu_sequence sequence = op.states.sequences[index];
    /* Lanes beyond the last column hold nothing, but take part in the shuffles. */
    uint32_t key_width = column < op.v.width ? op.key_width : 0;
    column = least(column, op.v.width - 1);
    uint32_t head = column / op.value_width;
    uint32_t lane = threadIdx.x % op.lanes;
    uint32_t key_start = head % op.key_heads * op.key_width;
    float *state = op.states.of(sequence) + (size_t)head * op.key_width * op.value_width +
                   column % op.value_width;
    /* A lane has every so-manieth four elements of the key. */
    auto key_at = [&](int at) { return (at / 4 * op.lanes + lane) * 4 + at % 4; };

    float held[DELTA_STATES];
    BH_UNROLLED (at, DELTA_STATES)
        held[at] = key_at(at) < key_width && sequence.start
                       ? state[(size_t)key_at(at) * op.value_width]
                       : 0;
    for (uint32_t row = sequence.first_row; row < sequence.first_row + sequence.row_count; row++) {
        float alpha = load<float>(op.alpha.row(row) + head);
        float beta = load<float>(op.beta.row(row) + head);
        float value = load<float>(op.v.row(row) + column);
        float keys[DELTA_STATES / 4][4];
        float queries[DELTA_STATES / 4][4];
        BH_UNROLLED (four, DELTA_STATES / 4) {
            load_four(op.k.row(row) + key_start, key_at(4 * four), key_width, keys[four]);
            load_four(op.q.row(row) + key_start, key_at(4 * four), key_width, queries[four]);
        }
        float decay = expf(load<float>(op.decay + head) * softplus(alpha));
        float recalled = 0;
        BH_UNROLLED (at, DELTA_STATES) {
            held[at] *= decay;
            recalled += held[at] * keys[at / 4][at % 4];
        }
        float change = sigmoid(beta) * (value - reduce_lanes<Sum>(recalled, op.lanes));
        float sum = 0;
        BH_UNROLLED (at, DELTA_STATES) {
            held[at] += keys[at / 4][at % 4] * change;
            sum += held[at] * queries[at / 4][at % 4];
        }
        sum = reduce_lanes<Sum>(sum, op.lanes);
        if (lane == 0 && key_width > 0)
            op.output.row(row)[column] = sum * op.scale;
    }
    BH_UNROLLED (at, DELTA_STATES)
        if (key_at(at) < key_width)
            state[(size_t)key_at(at) * op.value_width] = held[at];
}

} // namespace

void run_conv(Job &job)
{
    const bh_gpu_op &op = job.op;
    uint32_t warps = least(job.step.row_count - job.step.sequence_count + 1, 16);
    launch(job, "convolve", convolve,
           {(size_t)job.step.sequence_count * divide_up(op.output.width, WARP), warps * WARP, 0},
           Conv{states_of(job), view(op.inputs[0]), view(op.output),
                at_address<float>(op.vectors[0]), at_address<float>(op.vectors[1]),
                (uint32_t)op.op->conv.taps});
}

void run_scan(Job &job)
{
    const bh_gpu_op &op = job.op;
    launch(job, "scan", scan,
           {(size_t)job.step.sequence_count * divide_up(op.output.width, SCAN_THREADS),
            SCAN_THREADS, 0},
           Scan{states_of(job), view(op.inputs[0]), view(op.inputs[1]), view(op.inputs[2]),
                view(op.inputs[3]), view(op.inputs[4]), view(op.output),
                at_address<float>(op.vectors[0]), at_address<float>(op.vectors[1])});
}

void run_delta(Job &job)
{
    const bh_gpu_op &op = job.op;
    uint32_t key_heads = (uint32_t)op.op->delta.key_heads;
    uint32_t key_width = op.inputs[1].width / key_heads;
    uint32_t lanes = 1;
    while (lanes * DELTA_STATES < key_width)
        lanes *= 2;
    if (lanes > WARP) {
        if (job.is_dry())
            job.needs->obstacle = "its keys are wider than 1,024";
        return;
    }
    launch(job, "apply_delta_rule", apply_delta_rule,
           {(size_t)job.step.sequence_count * divide_up(op.output.width, DELTA_THREADS / lanes),
            DELTA_THREADS, 0},
           Delta{states_of(job), view(op.inputs[0]), view(op.inputs[1]), view(op.inputs[2]),
                 view(op.inputs[3]), view(op.inputs[4]), view(op.output),
                 at_address<float>(op.vectors[0]), op.op->delta.scale, key_heads, key_width,
                 op.output.width / op.inputs[3].width, lanes});
}

} // namespace bh
