/* The passes that are one dispatch and have little to choose. */
#include "base/check.h"
#include "engine/vulkan/passes.h"

enum {
    DELTA_THREADS = 128,
    DELTA_KEPT = 16, /* floats of the state in a thread's registers, where that many lanes exist */
};

static struct bh_vulkan_launch for_elements(const struct bh_vulkan_pass *pass, const char *shader)
{
    return bh_vulkan_for_items(pass, shader, (size_t)pass->op->rows * pass->op->output.width);
}

void bh_vulkan_given(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    struct bh_given_arguments arguments = {
        bh_vulkan_rows(op->output),
        {pass->step->given + op->op->given.first * sizeof(float), pass->step->given_stride},
        pass->step->rows,
        op->rows,
    };
    struct bh_vulkan_launch launch = for_elements(pass, "given");
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

void bh_vulkan_gather(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    const struct bh_gpu_step *step = pass->step;
    enum bh_op_kind kind = op->op->kind;
    struct bh_gather_arguments arguments = {
        bh_vulkan_rows(op->output),
        bh_vulkan_rows(op->inputs[0]),
        kind == BH_OP_SELECT ? step->selected : step->sequences,
        step->sequence_count,
        kind == BH_OP_POOL ? op->op->pool : 0,
        op->rows,
    };
    struct bh_vulkan_launch launch =
        kind == BH_OP_POOL
            ? bh_vulkan_for_items(pass, "pool", (size_t)step->sequence_count * op->output.width)
            : for_elements(pass, kind == BH_OP_SELECT ? "select" : "merge");
    launch.access.reads[0] = bh_vulkan_range_of(op->inputs[0], step->row_count);
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

void bh_vulkan_norm(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    const struct bh_norm *norm = &op->op->norm;
    struct bh_norm_arguments arguments = {
        .result = bh_vulkan_rows(op->output),
        .x = bh_vulkan_rows(op->inputs[0]),
        .gate = bh_vulkan_rows(op->inputs[1]),
        .residual = bh_vulkan_rows(op->inputs[2]),
        .weight = op->vectors[0],
        .bias = op->vectors[1],
        .kind = norm->kind,
        .width = (uint32_t)norm->width,
        .epsilon = norm->epsilon,
        .heads = (uint32_t)(op->output.width / norm->width),
    };
    struct bh_vulkan_launch launch = for_elements(pass, "norm");
    launch.constants.threads = bh_vulkan_threads_for(pass, norm->width / 2);
    launch.groups = (size_t)op->rows * arguments.heads;
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

void bh_vulkan_angles(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    struct bh_angles_arguments arguments = {
        bh_vulkan_rows(op->output), pass->step->rows, op->vectors[0], op->vectors[1],
        op->op->angles.magnitude,   op->rows,
    };
    struct bh_vulkan_launch launch =
        bh_vulkan_for_items(pass, "angles", op->rows * op->op->angles.count);
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

void bh_vulkan_route(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    const struct bh_route *route = &op->op->route;
    struct bh_route_arguments arguments = {
        .result = bh_vulkan_rows(op->output),
        .logits = bh_vulkan_rows(op->inputs[0]),
        .bias = op->vectors[0],
        .expert_scales = op->vectors[1],
        .is_sigmoid = route->sigmoid,
        .groups = (uint32_t)route->groups,
        .groups_used = (uint32_t)route->groups_used,
        .group_rank_size = (uint32_t)route->group_rank_size,
        .normalizes = route->normalize,
        .scale = route->scale,
    };
    size_t experts = op->inputs[0].width;
    struct bh_vulkan_launch launch = bh_vulkan_for_items(pass, "route", op->rows * experts);
    /* lavapipe ends a thread's loops after 65,535 turns in all, and each expert looks at each. */
    launch.constants.threads =
        BH_MAX(bh_vulkan_threads_for(pass, experts), bh_vulkan_power_above(experts) / 16);
    launch.groups = op->rows;
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

static struct bh_rows part_of(struct bh_gpu_value value, struct bh_join_part part)
{
    return (struct bh_rows){value.address + part.first * sizeof(float), value.stride,
                            (uint32_t)part.width};
}

void bh_vulkan_join(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    const struct bh_join_part *parts = op->op->join.parts;
    struct bh_join_arguments arguments = {
        bh_vulkan_rows(op->output),       part_of(op->inputs[0], parts[0]),
        part_of(op->inputs[1], parts[1]), (uint32_t)parts[0].stride,
        (uint32_t)parts[1].stride,        op->rows,
    };
    struct bh_vulkan_launch launch = for_elements(pass, "join");
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

void bh_vulkan_elementwise(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    const struct bh_elementwise *elementwise = &op->op->elementwise;
    struct bh_elementwise_arguments arguments = {
        bh_vulkan_rows(op->output),    bh_vulkan_rows(op->inputs[0]),
        bh_vulkan_rows(op->inputs[1]), bh_vulkan_rows(op->inputs[2]),
        elementwise->activation,       elementwise->input_scale,
        elementwise->output_scale,     op->rows,
    };
    struct bh_vulkan_launch launch = for_elements(pass, "elementwise");
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

void bh_vulkan_conv(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    struct bh_conv_arguments arguments = {
        .result = bh_vulkan_rows(op->output),
        .x = bh_vulkan_rows(op->inputs[0]),
        .weight = op->vectors[0],
        .bias = op->vectors[1],
        .rows = pass->step->rows,
        .sequences = pass->step->sequences,
        .state = op->state,
        .taps = (uint32_t)op->op->conv.taps,
        .count = op->rows,
    };
    struct bh_vulkan_launch launch = for_elements(pass, "conv");
    launch.access.writes[1] = bh_vulkan_cache_range;
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

static struct bh_recurrence_arguments describe_recurrence(const struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    struct bh_recurrence_arguments arguments = {
        .result = bh_vulkan_rows(op->output),
        .decay = op->vectors[0],
        .skip = op->vectors[1],
        .sequences = pass->step->sequences,
        .state = op->state,
    };
    for (int at = 0; at < BH_OP_INPUTS; at++) {
        arguments.inputs[at] = op->inputs[at].address;
        arguments.strides[at] = op->inputs[at].stride;
    }
    return arguments;
}

void bh_vulkan_scan(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    struct bh_recurrence_arguments arguments = describe_recurrence(pass);
    arguments.states = op->inputs[2].width;
    struct bh_vulkan_launch launch = for_elements(pass, "scan");
    launch.constants.threads = 64;
    launch.groups = pass->step->sequence_count * bh_divide_up(op->output.width, 64);
    launch.cost *= (double)bh_divide_up(arguments.states, 4);
    launch.access.writes[1] = bh_vulkan_cache_range;
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

void bh_vulkan_delta(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    const struct bh_delta *delta = &op->op->delta;
    struct bh_recurrence_arguments arguments = describe_recurrence(pass);
    arguments.states = (uint32_t)delta->key_heads;
    arguments.scale = delta->scale;
    uint32_t heads = op->inputs[3].width;
    uint32_t key_width = op->inputs[0].width / arguments.states;
    uint32_t lanes =
        BH_MIN(bh_vulkan_power_above(bh_divide_up(key_width, DELTA_KEPT)), DELTA_THREADS);
    struct bh_vulkan_launch launch = for_elements(pass, "delta");
    launch.constants = (struct bh_vulkan_constants){.threads = DELTA_THREADS,
                                                    .key_width = key_width,
                                                    .value_width = op->output.width / heads,
                                                    .key_lanes = lanes};
    launch.groups = (size_t)pass->step->sequence_count * heads *
                    bh_divide_up(launch.constants.value_width, DELTA_THREADS / lanes);
    launch.cost *= (double)bh_divide_up(key_width, 16);
    launch.access.writes[1] = bh_vulkan_cache_range;
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}
