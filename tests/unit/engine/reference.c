/* Each op as plan.h defines it, written for clarity alone. */
#include "tests/unit/engine/reference.h"

#include <math.h>
#include <string.h>

#include "base/check.h"

struct run {
    const struct bh_plan *plan;
    const struct bh_batch *batch;
    size_t count;
    struct bh_arena arena;
    double **buffers;
    double **keys; /* by slot: [token][head][width] */
    double **values;
    double *state;

    /* Of the current op and token. */
    const struct bh_op *op;
    size_t token;
    const double *in[BH_OP_INPUTS];
    double *out;
};

static double *doubles(struct run *run, size_t count)
{
    return bh_arena_allocate(&run->arena, count, sizeof(double));
}

static double *row_of(const struct run *run, struct bh_value value, size_t token)
{
    return run->buffers[value.buffer] + token * run->plan->buffers.items[value.buffer].stride +
           value.offset;
}

/* An element of an input that may be absent. */
static double optional(const struct run *run, int input, size_t at, double absent)
{
    return run->op->inputs[input].buffer ? run->in[input][at] : absent;
}

static double sigmoid(double x)
{
    return 1 / (1 + exp(-x));
}

static double activate(enum bh_activation activation, double x, double up)
{
    const double results[] = {
        [BH_IDENTITY] = x * up,
        [BH_SILU] = x * sigmoid(x) * up,
        [BH_GELU] = x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) * up,
        [BH_EXACT_GELU] = x / 2 * (1 + erf(x / sqrt(2))) * up,
        [BH_QUICK_GELU] = x * sigmoid(1.702 * x) * up,
        [BH_SIGMOID] = sigmoid(x) * up,
        [BH_TANH] = tanh(x) * up,
        [BH_SOFTPLUS] = log1p(exp(x)) * up,
        [BH_CLAMPED_SILU] = fmin(x, 7) * sigmoid(1.702 * fmin(x, 7)) * (fmax(fmin(up, 7), -7) + 1),
    };
    return results[activation];
}

static void read_row(const struct bh_matrix *matrix, size_t row, float *floats)
{
    const char *stored =
        (const char *)matrix->data + row * bh_type_bytes(matrix->type, matrix->columns);
    bh_type_to_floats(matrix->type, stored, floats, matrix->columns);
}

static double *multiply(struct run *run, const struct bh_matrix *matrix, size_t part,
                        const double *x)
{
    double *y = doubles(run, matrix->rows);
    float *weights = bh_allocate(matrix->columns, sizeof *weights);
    for (size_t row = 0; row < matrix->rows; row++) {
        read_row(matrix, part * matrix->part_rows + row, weights);
        y[row] = matrix->bias ? matrix->bias[part * matrix->rows + row] : 0;
        for (size_t at = 0; at < matrix->columns; at++)
            y[row] += weights[at] * x[at];
    }
    free(weights);
    return y;
}

static const double *normalize(struct run *run, const struct bh_norm *norm)
{
    const double *x = run->in[0];
    if (norm->kind == BH_NORM_NONE)
        return x;
    double *y = doubles(run, run->op->inputs[0].width);
    for (size_t first = 0; first < run->op->inputs[0].width; first += norm->width) {
        double mean = 0;
        for (size_t at = first; norm->kind == BH_NORM_LAYER && at < first + norm->width; at++)
            mean += x[at] / (double)norm->width;
        double squares = 0;
        for (size_t at = first; at < first + norm->width; at++)
            squares += pow(x[at] - mean, 2) / (norm->kind == BH_NORM_L2 ? 1 : (double)norm->width);
        for (size_t at = 0; at < norm->width; at++)
            y[first + at] = (x[first + at] - mean) / sqrt(squares + norm->epsilon) *
                                (norm->weight ? norm->weight[at] : 1) +
                            (norm->bias ? norm->bias[at] : 0);
    }
    return y;
}

static void copy_given(struct run *run, size_t first)
{
    ptrdiff_t row = -1 - run->batch->tokens[run->token];
    for (size_t at = 0; row >= 0 && at < run->op->output.width; at++)
        run->out[at] = run->batch->given[(size_t)row * run->batch->given_width + first + at];
}

static void embed(struct run *run)
{
    const struct bh_embed *op = &run->op->embed;
    size_t second_part = run->batch->sequences[0].second_part;
    const ptrdiff_t rows[] = {
        [BH_BY_TOKEN] = run->batch->tokens[run->token],
        [BH_BY_INDEX] = (ptrdiff_t)(op->first_row + run->token),
        [BH_BY_TYPE] = op->table->rows > 1 && second_part > 0 && run->token >= second_part,
    };
    if (rows[op->lookup] < 0) {
        copy_given(run, 0);
        return;
    }
    float *row = bh_arena_allocate(&run->arena, run->op->output.width, sizeof *row);
    read_row(op->table, (size_t)rows[op->lookup], row);
    for (size_t at = 0; at < run->op->output.width; at++)
        run->out[at] = (double)row[at] * op->scale;
}

static void given(struct run *run)
{
    copy_given(run, run->op->given.first);
}

static void pool(struct run *run)
{
    for (size_t token = 0; token < run->count; token++) {
        const double weights[] = {
            [BH_POOL_MEAN] = 1 / (double)run->count,
            [BH_POOL_FIRST] = token == 0,
            [BH_POOL_LAST] = token + 1 == run->count,
        };
        for (size_t at = 0; at < run->op->output.width; at++)
            run->out[at] += weights[run->op->pool] * row_of(run, run->op->inputs[0], token)[at];
    }
}

static void merge(struct run *run)
{
    size_t width = run->op->inputs[0].width;
    size_t first = run->token * run->op->merge.rows;
    for (size_t at = 0; first < run->count && at < run->op->output.width; at++)
        run->out[at] = row_of(run, run->op->inputs[0], first + at / width)[at % width];
}

static void select_rows(struct run *run)
{
    memcpy(run->out, run->in[0], run->op->output.width * sizeof(double));
}

static void norm(struct run *run)
{
    const double *y = normalize(run, &run->op->norm);
    for (size_t at = 0; at < run->op->output.width; at++)
        run->out[at] =
            (run->op->inputs[1].buffer ? activate(BH_SILU, run->in[1][at], y[at]) : y[at]) +
            optional(run, 2, at, 0);
}

static void matmul(struct run *run)
{
    const struct bh_matmul *op = &run->op->matmul;
    const double *x = normalize(run, &op->norm);
    const double *up = op->gated ? multiply(run, op->matrices[1], 0, x) : NULL;
    size_t column = 0;
    for (int index = 0; column < run->op->output.width; index++) {
        for (size_t part = 0; part < op->matrices[index]->count; part++) {
            const double *y = multiply(run, op->matrices[index], part, x + part * op->head_stride);
            for (size_t at = 0; at < op->matrices[index]->rows; at++, column++)
                run->out[column] =
                    activate(op->activation, y[at], up ? up[at] : 1) + optional(run, 1, column, 0);
        }
    }
}

static void angles(struct run *run)
{
    const struct bh_angles *op = &run->op->angles;
    for (size_t at = 0; at < op->count; at++) {
        double position =
            run->batch->positions
                ? run->batch
                      ->positions[run->token * BH_POSITION_AXES + (op->axes ? op->axes[at] : 0)]
                : (double)run->token;
        run->out[at] = cos(position * op->frequencies[at]) * op->magnitude;
        run->out[op->count + at] = sin(position * op->frequencies[at]) * op->magnitude;
    }
}

static void rotate(const struct run *run, int input, double *y)
{
    const struct bh_rope *op = &run->op->rope;
    const double *x = run->in[input];
    size_t pairs = run->op->inputs[3].width / 2;
    memcpy(y, x, run->op->inputs[input].width * sizeof *y);
    for (size_t head = 0; head < run->op->inputs[input].width; head += op->slot->key_width) {
        for (size_t pair = 0; pair < pairs; pair++) {
            size_t a = head + op->first + (op->interleaved ? 2 * pair : pair);
            size_t b = a + (op->interleaved ? 1 : pairs);
            y[a] = x[a] * run->in[3][pair] - x[b] * run->in[3][pairs + pair];
            y[b] = x[b] * run->in[3][pair] + x[a] * run->in[3][pairs + pair];
        }
    }
}

static void rope(struct run *run)
{
    const struct bh_cache_slot *slot = run->op->rope.slot;
    rotate(run, 0, run->out);
    if (!run->op->inputs[1].buffer)
        return;
    double *keys = run->keys[slot->index] + run->token * slot->heads * slot->key_width;
    rotate(run, 1, keys);
    for (size_t head = 0; head < slot->heads; head++)
        memcpy(run->values[slot->index] + (run->token * slot->heads + head) * slot->value_width,
               slot->value_in_key ? keys + head * slot->key_width
                                  : run->in[2] + head * slot->value_width,
               slot->value_width * sizeof(double));
}

static void attention(struct run *run)
{
    const struct bh_attention *op = &run->op->attention;
    const struct bh_cache_slot *slot = op->slot;
    size_t heads = run->op->inputs[0].width / slot->key_width;
    size_t periods = op->sharpening != 0 ? run->token / op->sharpening_period : 0;
    double scale = op->scale * (1 + op->sharpening * log(1 + (double)periods));
    struct bh_span span = {0, (uint32_t)(slot->transient ? run->count : run->token + 1)};
    if (op->local)
        span = run->batch->spans[run->token];
    for (size_t head = 0; head < heads; head++) {
        double total = op->sinks ? exp((double)op->sinks[head]) : 0;
        double *y = run->out + head * slot->value_width;
        for (size_t seen = span.start; seen < span.end; seen++) {
            if (slot->group == BH_PAGES_WINDOW && run->token - seen >= run->plan->window)
                continue;
            size_t cached = seen * slot->heads + head * slot->heads / heads;
            double score = 0;
            for (size_t at = 0; at < slot->key_width; at++)
                score += scale * run->in[0][head * slot->key_width + at] *
                         run->keys[slot->index][cached * slot->key_width + at];
            double weight =
                exp(op->soft_cap != 0 ? op->soft_cap * tanh(score / op->soft_cap) : score);
            if (op->slopes)
                weight *= exp(-op->slopes[head] * fabs((double)seen - (double)run->token));
            total += weight;
            for (size_t at = 0; at < slot->value_width; at++)
                y[at] += weight * run->values[slot->index][cached * slot->value_width + at];
        }
        for (size_t at = 0; at < slot->value_width; at++)
            y[at] /= total;
    }
}

/* How many of the values are above the one at `index`. Of equals the first wins. */
static size_t rank_of(const double *values, size_t count, size_t index)
{
    size_t above = 0;
    for (size_t at = 0; at < count; at++)
        above += values[at] > values[index] || (values[at] == values[index] && at < index);
    return above;
}

static void route(struct run *run)
{
    const struct bh_route *op = &run->op->route;
    size_t experts = run->op->inputs[0].width;
    size_t size = experts / op->groups;
    double *scores = doubles(run, experts);
    double *ranks = doubles(run, experts);
    double *groups = doubles(run, op->groups);
    double total = 0;
    for (size_t at = 0; at < experts; at++)
        total += exp(run->in[0][at]);
    for (size_t at = 0; at < experts; at++) {
        scores[at] = op->sigmoid ? sigmoid(run->in[0][at]) : exp(run->in[0][at]) / total;
        ranks[at] = scores[at] + (op->bias ? op->bias[at] : 0);
    }
    for (size_t at = 0; at < experts; at++)
        if (rank_of(ranks + at / size * size, size, at % size) < op->group_rank_size)
            groups[at / size] += ranks[at];
    for (size_t at = 0; at < experts; at++)
        if (rank_of(groups, op->groups, at / size) >= op->groups_used)
            ranks[at] = -INFINITY;

    double chosen = 0;
    for (size_t at = 0; at < experts; at++) {
        size_t place = rank_of(ranks, experts, at);
        if (place >= op->used)
            continue;
        run->out[place] = (double)at;
        run->out[op->used + place] =
            scores[at] * op->scale * (op->expert_scales ? op->expert_scales[at] : 1);
        chosen += scores[at];
    }
    for (size_t place = 0; op->normalize && place < op->used; place++)
        run->out[op->used + place] /= chosen;
}

static void experts(struct run *run)
{
    const struct bh_experts *op = &run->op->experts;
    size_t used = run->op->inputs[1].width / 2;
    for (size_t place = 0; place < used; place++) {
        size_t expert = (size_t)run->in[1][place];
        double *hidden = multiply(run, op->gate, expert, run->in[0]);
        const double *up = multiply(run, op->up, expert, run->in[0]);
        for (size_t at = 0; at < op->up->rows; at++)
            hidden[at] = activate(op->activation, hidden[at], up[at]);
        const double *y = multiply(run, op->down, expert, hidden);
        for (size_t at = 0; at < op->down->rows; at++)
            run->out[at] +=
                run->in[1][used + place] * y[at] + (place == 0 ? optional(run, 2, at, 0) : 0);
    }
}

static void conv(struct run *run)
{
    const struct bh_conv *op = &run->op->conv;
    size_t channels = run->op->output.width;
    for (size_t at = 0; at < channels; at++) {
        double sum = op->bias[at];
        for (size_t back = 0; back < op->taps && back <= run->token; back++)
            sum += op->weight[(op->taps - 1 - back) * channels + at] *
                   row_of(run, run->op->inputs[0], run->token - back)[at];
        run->out[at] = activate(BH_SILU, sum, 1);
    }
}

static void scan(struct run *run)
{
    const struct bh_scan *op = &run->op->scan;
    size_t channels = run->op->output.width;
    for (size_t at = 0; at < channels; at++) {
        double step = activate(BH_SOFTPLUS, run->in[1][at], 1);
        double y = op->skip[at] * run->in[0][at];
        for (size_t index = 0; index < run->op->inputs[2].width; index++) {
            double *h = &run->state[op->state + index * channels + at];
            *h = exp(step * op->decay[index * channels + at]) * *h +
                 step * run->in[0][at] * run->in[2][index];
            y += *h * run->in[3][index];
        }
        run->out[at] = activate(BH_SILU, run->in[4][at], y);
    }
}

static void delta(struct run *run)
{
    const struct bh_delta *op = &run->op->delta;
    size_t key_width = run->op->inputs[0].width / op->key_heads;
    size_t value_width = run->op->output.width / run->op->inputs[3].width;
    for (size_t column = 0; column < run->op->output.width; column++) {
        size_t head = column / value_width;
        const double *q = run->in[0] + head % op->key_heads * key_width;
        const double *k = run->in[1] + head % op->key_heads * key_width;
        double *state = run->state + op->state + column * key_width;
        double error = run->in[2][column];
        for (size_t at = 0; at < key_width; at++) {
            state[at] *= exp(activate(BH_SOFTPLUS, run->in[3][head], op->decay[head]));
            error -= state[at] * k[at];
        }
        for (size_t at = 0; at < key_width; at++) {
            state[at] += sigmoid(run->in[4][head]) * k[at] * error;
            run->out[column] += op->scale * state[at] * q[at];
        }
    }
}

static void join(struct run *run)
{
    double *y = run->out;
    for (size_t head = 0; head < run->op->join.heads; head++) {
        for (int input = 0; input < 2; input++) {
            struct bh_join_part part = run->op->join.parts[input];
            for (size_t at = 0; at < part.width; at++)
                *y++ = run->in[input][part.first + head * part.stride + at];
        }
    }
}

static void elementwise(struct run *run)
{
    const struct bh_elementwise *op = &run->op->elementwise;
    for (size_t at = 0; at < run->op->output.width; at++) {
        double a = run->in[0][at % run->op->inputs[0].width] * op->input_scale;
        run->out[at] =
            (activate(op->activation, a, optional(run, 1, at, 1)) + optional(run, 2, at, 0)) *
            op->output_scale;
    }
}

static void (*const ops[BH_OP_KINDS])(struct run *run) = {
    [BH_OP_EMBED] = embed,         [BH_OP_SELECT] = select_rows,
    [BH_OP_NORM] = norm,           [BH_OP_MATMUL] = matmul,
    [BH_OP_ANGLES] = angles,       [BH_OP_ROPE] = rope,
    [BH_OP_ATTENTION] = attention, [BH_OP_ROUTE] = route,
    [BH_OP_EXPERTS] = experts,     [BH_OP_CONV] = conv,
    [BH_OP_SCAN] = scan,           [BH_OP_DELTA] = delta,
    [BH_OP_JOIN] = join,           [BH_OP_ELEMENTWISE] = elementwise,
    [BH_OP_GIVEN] = given,         [BH_OP_POOL] = pool,
    [BH_OP_MERGE] = merge,
};

double *reference_run(const struct bh_plan *plan, const struct bh_batch *batch,
                      struct bh_value result)
{
    size_t count = batch->row_count;
    struct run run = {plan, batch, count};
    run.buffers = bh_arena_allocate(&run.arena, plan->buffers.count, sizeof *run.buffers);
    for (size_t at = 0; at < plan->buffers.count; at++)
        run.buffers[at] = doubles(&run, count * plan->buffers.items[at].stride);
    run.keys = bh_arena_allocate(&run.arena, plan->slots.count, sizeof *run.keys);
    run.values = bh_arena_allocate(&run.arena, plan->slots.count, sizeof *run.values);
    for (size_t at = 0; at < plan->slots.count; at++) {
        const struct bh_cache_slot *slot = plan->slots.items[at];
        run.keys[at] = doubles(&run, count * slot->heads * slot->key_width);
        run.values[at] = doubles(&run, count * slot->heads * slot->value_width);
    }
    run.state = doubles(&run, plan->state_floats);

    for (run.op = plan->ops.items; run.op < plan->ops.items + plan->ops.count; run.op++) {
        for (run.token = 0; run.token < count; run.token++) {
            for (int at = 0; at < BH_OP_INPUTS; at++)
                run.in[at] = row_of(&run, run.op->inputs[at], run.token);
            run.out = row_of(&run, run.op->output, run.token);
            ops[run.op->kind](&run);
        }
    }
    double *rows = bh_allocate(count * result.width, sizeof *rows);
    memcpy(rows, row_of(&run, result, 0), count * result.width * sizeof *rows);
    bh_arena_release(&run.arena);
    return rows;
}
