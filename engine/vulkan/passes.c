/* Runs and surveys passes. */
#include "engine/vulkan/passes.h"

#include "base/check.h"

#define AGREES(name, value) _Static_assert((name) == (value), "arguments.h is wrong about " #name);
BH_FOR_EACH_ENUMERATOR(AGREES)
_Static_assert(sizeof(struct bh_gpu_row) == 48 && sizeof(struct bh_gpu_sequence) == 40,
               "shaders/common.glsl repeats these");

enum {
    ITEM_COST = 256, /* moving a few floats takes as long as this many multiply-adds */
};

static void (*const passes[BH_OP_KINDS])(struct bh_vulkan_pass *pass) = {
    [BH_OP_EMBED] = bh_vulkan_embed,
    [BH_OP_GIVEN] = bh_vulkan_given,
    [BH_OP_SELECT] = bh_vulkan_gather,
    [BH_OP_POOL] = bh_vulkan_gather,
    [BH_OP_MERGE] = bh_vulkan_gather,
    [BH_OP_NORM] = bh_vulkan_norm,
    [BH_OP_MATMUL] = bh_vulkan_matmul,
    [BH_OP_ANGLES] = bh_vulkan_angles,
    [BH_OP_ROPE] = bh_vulkan_rope,
    [BH_OP_ATTENTION] = bh_vulkan_attention,
    [BH_OP_ROUTE] = bh_vulkan_route,
    [BH_OP_EXPERTS] = bh_vulkan_experts,
    [BH_OP_CONV] = bh_vulkan_conv,
    [BH_OP_SCAN] = bh_vulkan_scan,
    [BH_OP_DELTA] = bh_vulkan_delta,
    [BH_OP_JOIN] = bh_vulkan_join,
    [BH_OP_ELEMENTWISE] = bh_vulkan_elementwise,
};

uint32_t bh_vulkan_power_above(size_t value)
{
    uint32_t power = 1;
    while (power < value && power <= UINT32_MAX / 2)
        power *= 2;
    return power;
}

uint32_t bh_vulkan_threads_for(const struct bh_vulkan_pass *pass, size_t items)
{
    const struct bh_vulkan_device *device = &pass->vulkan->physical;
    if (device->is_software)
        return 2 * device->subgroup;
    return items < 128 ? 64 : items < 256 ? 128 : BH_MIN(256, device->most_threads);
}

bh_address bh_vulkan_take_scratch(struct bh_vulkan_pass *pass, size_t bytes)
{
    bh_address address = pass->op->scratch + pass->scratch_taken;
    pass->scratch_taken += bh_round_up(bytes, BH_GPU_ALIGNMENT);
    return address;
}

bool bh_vulkan_is_aligned(const struct bh_vulkan_pass *pass, bh_address address)
{
    return pass->purpose == BH_PASS_RUNS ? address % 16 == 0 : pass->assumes_aligned;
}

struct bh_vulkan_range bh_vulkan_range_of(struct bh_gpu_value value, size_t rows)
{
    if (!value.address)
        return (struct bh_vulkan_range){0};
    uint64_t stride = value.stride * sizeof(float);
    uint64_t width = value.width * sizeof(float);
    return (struct bh_vulkan_range){value.address, value.address + (rows - 1) * stride + width,
                                    stride, width};
}

struct bh_vulkan_launch bh_vulkan_for_items(const struct bh_vulkan_pass *pass, const char *shader,
                                            size_t items)
{
    const struct bh_gpu_op *op = pass->op;
    uint32_t threads = bh_vulkan_threads_for(pass, 128);
    struct bh_vulkan_launch launch = {
        .shader = shader,
        .constants.threads = threads,
        .groups = bh_divide_up(items, threads),
        .cost = (double)items * ITEM_COST,
        .access.writes = {bh_vulkan_range_of(op->output, op->rows)},
    };
    for (int at = 0; at < BH_OP_INPUTS; at++)
        launch.access.reads[at] = bh_vulkan_range_of(op->inputs[at], op->rows);
    return launch;
}

void bh_vulkan_launch(struct bh_vulkan_pass *pass, const struct bh_vulkan_launch *launch,
                      const void *arguments, size_t argument_bytes)
{
    struct bh_vulkan *vulkan = pass->vulkan;
    struct bh_vulkan_dispatch dispatch = {
        .shader = bh_vulkan_find_shader(launch->shader),
        .arguments = arguments,
        .argument_bytes = argument_bytes,
        .groups = launch->groups,
        .cost = launch->cost,
        .access = &launch->access,
    };
    BH_ASSERT(dispatch.shader);
    pass->shaders |= bh_vulkan_shader_bit(dispatch.shader);
    if (pass->purpose == BH_PASS_MEASURES || pass->has_failed)
        return;
    struct bh_vulkan_constants constants = launch->constants;
    constants.subgroup = vulkan->physical.subgroup;
    dispatch.pipeline = bh_vulkan_pipeline(vulkan, dispatch.shader, &constants, pass->error);
    pass->has_failed = !dispatch.pipeline;
    if (pass->purpose == BH_PASS_RUNS && dispatch.pipeline)
        bh_vulkan_dispatch(vulkan, &dispatch);
}

/* Returns the most scratch that any size takes. */
static size_t survey(struct bh_vulkan_pass *pass, const struct bh_gpu_op *op,
                     const struct bh_gpu_step *largest)
{
    size_t scratch = 0;
    struct bh_gpu_op sample = *op;
    struct bh_gpu_step step = *largest;
    pass->op = &sample;
    pass->step = &step;
    for (uint64_t size = 1; size < 2 * (uint64_t)op->rows; size *= 2) {
        pass->size = (uint32_t)size;
        sample.rows = BH_MIN(pass->size, op->rows);
        step.largest_tile = BH_MIN(sample.rows, largest->largest_tile);
        step.tile_count = 1;
        for (int aligned = 0; aligned < 2; aligned++) {
            pass->assumes_aligned = aligned;
            pass->scratch_taken = 0;
            passes[op->op->kind](pass);
            scratch = BH_MAX(scratch, pass->scratch_taken);
        }
    }
    pass->op = NULL;
    pass->step = NULL;
    return scratch;
}

static void choose_best(struct bh_vulkan_pass *pass, struct bh_gpu_value logits, uint32_t rows,
                        bh_address candidates)
{
    struct bh_best_arguments arguments = {bh_vulkan_rows(logits), candidates};
    size_t bytes = (size_t)rows * BH_MOST_BEST * sizeof(struct bh_gpu_candidate);
    struct bh_vulkan_launch launch = {
        .shader = "best",
        .constants.threads = pass->vulkan->physical.most_threads,
        .groups = rows,
        .cost = (double)rows * logits.width * ITEM_COST,
        .access = {{{candidates, candidates + bytes}}, {bh_vulkan_range_of(logits, rows)}},
    };
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

size_t bh_vulkan_scratch_bytes(const struct bh_gpu *gpu, const struct bh_gpu_op *op,
                               const struct bh_gpu_step *largest)
{
    struct bh_vulkan_pass pass = {bh_vulkan_of(gpu), .purpose = BH_PASS_MEASURES};
    return survey(&pass, op, largest);
}

bool bh_vulkan_prepare(struct bh_gpu *gpu, const struct bh_gpu_op *op,
                       const struct bh_gpu_step *largest, struct bh_error *error)
{
    struct bh_vulkan_pass pass = {bh_vulkan_of(gpu), .purpose = BH_PASS_PREPARES, .error = error};
    survey(&pass, op, largest);
    choose_best(&pass, (struct bh_gpu_value){0}, 1, 0); /* it is no op, but any may lead to it */
    return !pass.has_failed;
}

void bh_vulkan_name_kernels(const struct bh_gpu *gpu, const struct bh_gpu_op *op,
                            const struct bh_gpu_step *largest, char *names, size_t size)
{
    struct bh_vulkan_pass pass = {bh_vulkan_of(gpu), .purpose = BH_PASS_MEASURES};
    survey(&pass, op, largest);
    bh_vulkan_name_shaders(pass.shaders, names, size);
}

void bh_vulkan_run(struct bh_gpu *gpu, const struct bh_gpu_op *op, const struct bh_gpu_step *step)
{
    struct bh_error error;
    struct bh_vulkan_pass pass = {bh_vulkan_of(gpu), op, step, bh_vulkan_power_above(op->rows),
                                  .error = &error};
    if (!pass.vulkan->has_failed)
        passes[op->op->kind](&pass);
    if (pass.has_failed)
        bh_vulkan_lose(pass.vulkan, &error);
}

void bh_vulkan_select_best(struct bh_gpu *gpu, struct bh_gpu_value logits, uint32_t rows,
                           bh_address candidates)
{
    struct bh_error error;
    struct bh_vulkan_pass pass = {bh_vulkan_of(gpu), .error = &error};
    if (!pass.vulkan->has_failed)
        choose_best(&pass, logits, rows, candidates);
    if (pass.has_failed)
        bh_vulkan_lose(pass.vulkan, &error);
}
