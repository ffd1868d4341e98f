/* Rotary positions, and the way of keys and values into their pages. */
#include "engine/cuda/kernel.cuh"

namespace bh
{
namespace
{

constexpr uint32_t THREADS = 128;

struct Rope {
    Step step;
    bh_gpu_slot slot;
    Value queries;
    Value keys;
    Value values;
    Value angles;
    Value output;
    uint32_t first;
    bool interleaved;
    /* A row has a warp for each 32 elements of each head: of queries, then keys, then values. */
    uint32_t query_warps;
    uint32_t key_warps;
    uint32_t value_warps;
};

BH_DEVICE float rotated(const Rope &op, uint32_t row, const float *head, uint32_t at)
{
    uint32_t pairs = op.angles.width / 2;
    uint32_t place = at - op.first;
    if (place >= 2 * pairs)
        return head[at];
    bool is_second = op.interleaved ? place % 2 : place >= pairs;
    uint32_t pair = op.interleaved ? place / 2 : place - (is_second ? pairs : 0);
    uint32_t apart = op.interleaved ? 1 : pairs;
    const float *angles = op.angles.row(row);
    float other = is_second ? head[at - apart] : -head[at + apart];
    return head[at] * angles[pair] + other * angles[pairs + pair];
}

/* The warp has 32 consecutive elements, of which this lane's is `at`. */
BH_DEVICE void store(const bh_gpu_tokens &tokens, uint8_t *head, uint32_t token, uint32_t at,
                     float value)
{
    uint8_t *codes = head + tokens.codes + token * tokens.token_bytes;
    if (tokens.type == BH_TYPE_F16) {
        if (at < round_up(tokens.width, 8))
            reinterpret_cast<__half *>(codes)[at] = __float2half_rn(value);
        return;
    }
    /* The sign comes along in the lowest bit. */
    uint32_t largest = reduce_lanes<Largest>(magnitude_bits(value) << 1 | (value < 0));
    float magnitude = __uint_as_float(largest >> 1);
    float scale =
        tokens.type == BH_TYPE_Q8_0 ? magnitude / 127 : magnitude / (largest & 1 ? 8 : -8);
    int code = magnitude > 1e-30F ? __float2int_rn(value / scale) : 0;
    if (at % WARP == 0)
        reinterpret_cast<__half *>(head + tokens.scales)[(token * tokens.width + at) / WARP] =
            __float2half_rn(scale);
    if (tokens.type == BH_TYPE_Q8_0) {
        codes[at] = (uint8_t)code;
        return;
    }
    uint32_t nibble = least((uint32_t)code + 8, 15);
    uint32_t next = __shfl_xor_sync(ALL_LANES, nibble, 1);
    if (at % 2 == 0)
        codes[at / 2] = (uint8_t)(nibble | next << 4);
}

__global__ void __launch_bounds__(THREADS) rotate(Rope op)
{
    uint32_t warps = op.query_warps + op.key_warps + op.value_warps;
    uint32_t row = blockIdx.x;
    uint32_t warp =
        take_digit(row, divide_up(warps, THREADS / WARP)) * (THREADS / WARP) + threadIdx.x / WARP;
    if (warp >= warps)
        return;
    bool is_query = warp < op.query_warps;
    bool is_value = warp >= op.query_warps + op.key_warps;
    const bh_gpu_tokens tokens = is_value ? op.slot.values : op.slot.keys;
    uint32_t head = warp - (is_query ? 0 : op.query_warps) - (is_value ? op.key_warps : 0);
    uint32_t at = take_digit(head, divide_up(tokens.width, WARP)) * WARP + threadIdx.x % WARP;
    uint32_t start = head * tokens.width;

    float value = 0;
    if (at < tokens.width && is_value)
        value = op.values.row(row)[start + at];
    else if (at < tokens.width)
        value = rotated(op, row, (is_query ? op.queries.row(row) : op.keys.row(row)) + start, at);
    if (is_query) {
        if (at < tokens.width)
            op.output.row(row)[start + at] = value;
        return;
    }
    uint32_t index = op.step.rows[row].index;
    uint32_t table = op.step.sequences[op.step.rows[row].sequence].page_table[op.slot.table];
    bh_address page = op.step.pages[table + index / BH_PAGE_TOKENS];
    store(tokens, at_address<uint8_t>(page + op.slot.offset) + (size_t)head * op.slot.head_bytes,
          index % BH_PAGE_TOKENS, at, value);
}

uint32_t warps_for(bh_gpu_value heads, uint32_t head_width)
{
    return heads.width / head_width * divide_up(head_width, WARP);
}

} // namespace

void run_rope(Job &job)
{
    const bh_gpu_op &op = job.op;
    Rope rope = {view(job.step),
                 op.slot,
                 view(op.inputs[0]),
                 view(op.inputs[1]),
                 view(op.inputs[2]),
                 view(op.inputs[3]),
                 view(op.output),
                 (uint32_t)op.op->rope.first,
                 op.op->rope.interleaved,
                 warps_for(op.inputs[0], op.slot.keys.width),
                 warps_for(op.inputs[1], op.slot.keys.width),
                 warps_for(op.inputs[2], op.slot.values.width)};
    uint32_t warps = rope.query_warps + rope.key_warps + rope.value_warps;
    launch(job, "rotate", rotate, {(size_t)op.rows * divide_up(warps, THREADS / WARP), THREADS, 0},
           rope);
}

} // namespace bh
