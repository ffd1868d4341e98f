/* The passes that write and read pages. shaders/attention.comp explains quads and lanes. */
#include "base/check.h"
#include "engine/format/half.h"
#include "engine/vulkan/passes.h"

enum {
    THREADS = 128, /* on a card */
    MOST_QUADS = 8,
    FEW_QUADS = 2,
    WANTED_GROUPS = 512, /* Vulkan does not tell a device's size; this fills the largest */
    SOFTWARE_GROUPS = 8,
    LEAST_SPLIT = 128, /* tokens */
};

static struct bh_vulkan_constants describe_slot(const struct bh_gpu_op *op)
{
    const struct bh_gpu_slot *slot = &op->slot;
    return (struct bh_vulkan_constants){
        .table = slot->table,
        .heads = slot->heads,
        .head_bytes = slot->head_bytes,
        .key_type = slot->keys.type,
        .key_width = slot->keys.width,
        .key_bytes = slot->keys.token_bytes,
        .key_codes = slot->keys.codes,
        .key_scales = slot->keys.scales,
        .value_type = slot->values.type,
        .value_width = slot->values.width,
        .value_bytes = slot->values.token_bytes,
        .value_codes = slot->values.codes,
        .value_scales = slot->values.scales,
        .sharing = op->inputs[0].width / slot->keys.width / slot->heads,
    };
}

void bh_vulkan_rope(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    const struct bh_gpu_value *inputs = op->inputs;
    struct bh_rope_arguments arguments = {
        .result = op->output.address,
        .q = inputs[0].address,
        .k = inputs[1].address,
        .v = inputs[2].address,
        .angles = inputs[3].address,
        .rows = pass->step->rows,
        .sequences = pass->step->sequences,
        .pages = pass->step->pages,
        .slot_offset = op->slot.offset,
        .result_stride = op->output.stride,
        .q_stride = inputs[0].stride,
        .k_stride = inputs[1].stride,
        .v_stride = inputs[2].stride,
        .angles_stride = inputs[3].stride,
        .pairs = inputs[3].width / 2,
        .first = (uint32_t)op->op->rope.first,
        .interleaved = op->op->rope.interleaved,
        .count = op->rows,
    };
    struct bh_vulkan_constants constants = describe_slot(op);
    size_t heads =
        (size_t)constants.heads * (constants.sharing + (arguments.k != 0) + (arguments.v != 0));
    size_t octets = bh_round_up(BH_MAX(constants.key_width, constants.value_width), 32) / 8;
    struct bh_vulkan_launch launch = bh_vulkan_for_items(pass, "rope", op->rows * heads * octets);
    constants.threads = launch.constants.threads;
    launch.constants = constants;
    launch.access.writes[1] = bh_vulkan_cache_range;
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
}

static bool queries_fit(const struct bh_vulkan_device *device, uint32_t quads, uint32_t key_width)
{
    size_t vectors = quads * bh_round_up(key_width, 8) + /* the queries */
                     (size_t)THREADS * 4 +               /* the weights */
                     THREADS / device->subgroup * 4 + THREADS / 2;
    return vectors * 16 <= device->shared_bytes;
}

/* A workgroup has one of three shapes: for one quad, for two, or for as many as fit. */
static void choose_shape(const struct bh_vulkan_pass *pass, struct bh_vulkan_constants *shape)
{
    const struct bh_vulkan_device *device = &pass->vulkan->physical;
    uint32_t octets = bh_vulkan_power_above(bh_divide_up(shape->value_width, 8));
    shape->threads = bh_vulkan_threads_for(pass, THREADS);
    shape->value_lanes = BH_MIN(BH_MAX(octets, 4), shape->threads);
    uint32_t wanted = (uint32_t)bh_divide_up(
        (size_t)bh_vulkan_power_above(pass->step->largest_tile) * shape->sharing, 4);
    wanted = device->is_software ? 1 : wanted <= FEW_QUADS ? wanted : MOST_QUADS;
    shape->quads = BH_MIN(wanted, shape->threads / shape->value_lanes);
    while (shape->quads > 1 && !queries_fit(device, shape->quads, shape->key_width))
        shape->quads /= 2;
    shape->queries_fit = queries_fit(device, shape->quads, shape->key_width);
    /* With few queries, fetching keys is what counts, so neighbours read one key's octets. */
    uint32_t key_octets = bh_vulkan_power_above(bh_divide_up(shape->key_width, 8));
    shape->key_lanes = shape->quads <= FEW_QUADS ? BH_MIN(key_octets, 4) : 1;
}

static size_t wanted_groups(const struct bh_vulkan_pass *pass)
{
    return pass->vulkan->physical.is_software ? SOFTWARE_GROUPS : WANTED_GROUPS;
}

static uint32_t choose_splits(const struct bh_vulkan_pass *pass, size_t groups, size_t tokens)
{
    size_t splits = BH_MIN(wanted_groups(pass) / groups, bh_divide_up(tokens, LEAST_SPLIT));
    return (uint32_t)BH_MAX(BH_MIN(splits, BH_MOST_SPLITS) / 4 * 4, 1);
}

void bh_vulkan_attention(struct bh_vulkan_pass *pass)
{
    const struct bh_gpu_op *op = pass->op;
    const struct bh_gpu_step *step = pass->step;
    const struct bh_attention *attention = &op->op->attention;
    struct bh_vulkan_launch launch = bh_vulkan_for_items(pass, "attention", 0);
    struct bh_vulkan_constants *shape = &launch.constants;
    *shape = describe_slot(op);
    shape->window = op->slot.window;
    shape->local = attention->local;
    shape->soft_cap = bh_bits_from_float(attention->soft_cap);
    shape->sharpening = bh_bits_from_float(attention->sharpening);
    shape->period = (uint32_t)BH_MIN(attention->sharpening_period, UINT32_MAX);
    choose_shape(pass, shape);

    uint32_t queries = step->largest_tile * shape->sharing;
    size_t slices = bh_divide_up(shape->value_width, 8 * (size_t)shape->value_lanes);
    size_t groups = (size_t)step->tile_count * shape->heads * slices *
                    bh_divide_up(queries, 4 * (size_t)shape->quads);
    size_t tokens = shape->window
                        ? BH_MIN(step->longest, (size_t)shape->window + step->largest_tile)
                        : step->longest;
    struct bh_attention_arguments arguments = {
        .result = bh_vulkan_rows(op->output),
        .q = bh_vulkan_rows(op->inputs[0]),
        .rows = step->rows,
        .sequences = step->sequences,
        .tiles = step->tiles,
        .pages = step->pages,
        .slot_offset = op->slot.offset,
        .sinks = op->vectors[0],
        .slopes = op->vectors[1],
        .queries = queries,
        .splits = slices > 1 ? 1 : choose_splits(pass, groups, tokens),
        .scale = attention->scale,
    };
    launch.groups = groups * arguments.splits;
    launch.cost = (double)groups * (double)tokens * 4 * MOST_QUADS *
                  (shape->key_width + 8 * shape->value_lanes);
    launch.access.reads[1] = bh_vulkan_cache_range;
    if (arguments.splits == 1) {
        BH_VULKAN_LAUNCH(pass, &launch, arguments);
        return;
    }

    struct bh_vulkan_launch joining = bh_vulkan_for_items(pass, "attention_splits", 0);
    size_t bytes =
        wanted_groups(pass) * 4 * shape->quads * (2 + shape->value_width) * sizeof(float);
    arguments.partials = bh_vulkan_take_scratch(pass, bytes);
    launch.access.writes[0] = joining.access.reads[0] =
        (struct bh_vulkan_range){arguments.partials, arguments.partials + bytes};
    joining.constants.heads = shape->heads;
    joining.constants.sharing = shape->sharing;
    joining.constants.value_width = shape->value_width;
    joining.groups = (size_t)step->tile_count * shape->heads * queries;
    BH_VULKAN_LAUNCH(pass, &launch, arguments);
    BH_VULKAN_LAUNCH(pass, &joining, arguments);
}
