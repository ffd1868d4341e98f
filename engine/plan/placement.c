/* Layers go to the GPUs in order, the last ones first. An op goes with its layer, unless a pattern
 * or a flag says otherwise; the cache and the states stay with the ops that use them. */
#include "engine/plan/placement.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/buffer.h"
#include "base/check.h"
#include "base/log.h"
#include "engine/plan/uses.h"

enum {
    UNFORCED = 0xFF,
    MOST_SHIFTS = 16, /* each of half a layer at most */
};

struct placer {
    const struct bh_plan *plan;
    const struct bh_placement_request *request;
    const struct bh_placement_scales *scales;
    size_t stage_count;
    uint8_t *forced;        /* [op]: by a pattern, or UNFORCED */
    uint8_t *stage_devices; /* [stage] */
    double *stage_bytes;    /* [stage] */
    uint8_t *slot_devices;  /* [slot] */
    uint8_t *devices;
    struct bh_gpu_needs needs[BH_MOST_DEVICES];
    double parts[BH_MOST_DEVICES]; /* of each GPU's room, that count when layers are dealt */
};

/* How much goes to the GPUs. */
struct portion {
    size_t gpu_layers;
    size_t cpu_expert_layers;
};

static bool find_device(const struct bh_placement_request *request, const char *name,
                        uint8_t *device, struct bh_error *error)
{
    *device = 0;
    for (size_t at = 0; at < request->gpu_count; at++)
        if (strcasecmp(name, request->gpus[at].name) == 0)
            *device = (uint8_t)(at + 1);
    return *device > 0 || strcasecmp(name, "CPU") == 0 ||
           bh_fail(error, BH_ERROR_INVALID,
                   "-ot names %s, which is not one of this worker's devices; add it to -dev", name);
}

static bool apply_override(struct placer *placer, const struct bh_tensor_override *override,
                           struct bh_error *error)
{
    uint8_t device = 0;
    if (!find_device(placer->request, override->device, &device, error))
        return false;
    int code = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code *pattern = pcre2_compile((PCRE2_SPTR) override->pattern, PCRE2_ZERO_TERMINATED, 0,
                                        &code, &offset, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    code = pattern ? 0 : code;
    for (size_t index = 0; index < placer->plan->ops.count && code == 0; index++) {
        const struct bh_matrix *matrices[BH_MATMUL_MATRICES];
        size_t count = bh_op_matrices(&placer->plan->ops.items[index], matrices);
        for (size_t at = 0; at < count && placer->forced[index] == UNFORCED; at++) {
            const char *name = matrices[at]->name ?: "";
            int found = pcre2_match(pattern, (PCRE2_SPTR)name, strlen(name), 0, 0, match, NULL);
            if (found >= 0)
                placer->forced[index] = device;
            else if (found != PCRE2_ERROR_NOMATCH)
                code = found;
        }
    }
    pcre2_match_data_free(match);
    pcre2_code_free(pattern);
    PCRE2_UCHAR reason[128] = "";
    if (code)
        pcre2_get_error_message(code, reason, sizeof reason);
    return code == 0 ||
           bh_fail(error, BH_ERROR_INVALID, "-ot: the pattern `%s` fails (%s); mend it",
                   override->pattern, (const char *)reason);
}

static size_t weight_bytes(const struct bh_op *op)
{
    const struct bh_matrix *matrices[BH_MATMUL_MATRICES];
    size_t bytes = 0;
    for (size_t at = bh_op_matrices(op, matrices); at-- > 0;)
        bytes += matrices[at]->count * matrices[at]->rows *
                 bh_type_bytes(matrices[at]->type, matrices[at]->columns);
    return bytes;
}

static uint8_t forced_device(const struct placer *placer, size_t index, struct portion portion)
{
    const struct bh_op *op = &placer->plan->ops.items[index];
    bool stays = op->kind == BH_OP_EXPERTS && op->stage <= portion.cpu_expert_layers;
    return placer->forced[index] == UNFORCED && stays ? 0 : placer->forced[index];
}

/* What a stage would take of a GPU; with shares given, each counts as 1. */
static void weigh_stages(struct placer *placer, struct portion portion, bool by_count)
{
    for (size_t stage = 0; stage < placer->stage_count; stage++)
        placer->stage_bytes[stage] = 1;
    for (size_t index = 0; index < placer->plan->ops.count && !by_count; index++) {
        const struct bh_op *op = &placer->plan->ops.items[index];
        if (forced_device(placer, index, portion) == UNFORCED)
            placer->stage_bytes[op->stage] += (double)weight_bytes(op);
    }
}

static bool has_shares(const struct bh_placement_request *request)
{
    for (size_t at = 0; at < request->gpu_count; at++)
        if (request->gpus[at].share > 0)
            return true;
    return false;
}

static void deal_stages(struct placer *placer, struct portion portion)
{
    const struct bh_placement_request *request = placer->request;
    bool by_count = has_shares(request);
    double ends[BH_MOST_DEVICES] = {0};
    for (size_t at = 0; at < request->gpu_count; at++) {
        size_t memory = request->gpus[at].memory;
        double room = (double)(memory - BH_MIN(memory, placer->scales->taken[at]));
        ends[at + 1] =
            ends[at] + (by_count ? request->gpus[at].share : placer->parts[at] * room + 1);
    }
    weigh_stages(placer, portion, by_count);
    size_t first = placer->stage_count - BH_MIN(portion.gpu_layers, placer->stage_count - 1);
    double total = 0;
    for (size_t stage = first; stage < placer->stage_count; stage++)
        total += placer->stage_bytes[stage];

    memset(placer->stage_devices, 0, placer->stage_count);
    double before = 0;
    uint8_t device = 1;
    for (size_t stage = first; stage < placer->stage_count; stage++) {
        double middle = (before + placer->stage_bytes[stage] / 2) / total;
        while (device < request->gpu_count && ends[device] <= middle * ends[request->gpu_count])
            device++;
        placer->stage_devices[stage] = device;
        before += placer->stage_bytes[stage];
    }
}

/* A layer whose matrices have all been sent to one device follows them there. */
static void follow_patterns(struct placer *placer)
{
    const struct bh_op *ops = placer->plan->ops.items;
    for (size_t first = 0, end = 0; first < placer->plan->ops.count; first = end) {
        uint32_t targets = 0;
        for (end = first; end < placer->plan->ops.count && ops[end].stage == ops[first].stage;
             end++)
            if (ops[end].kind == BH_OP_MATMUL)
                targets |= placer->forced[end] == UNFORCED ? 3 : 1U << placer->forced[end];
        if (__builtin_popcount(targets) == 1)
            placer->stage_devices[ops[first].stage] = (uint8_t)__builtin_ctz(targets);
    }
    placer->stage_devices[0] = placer->stage_devices[1];
}

static uint8_t device_of(struct placer *placer, size_t index, struct portion portion)
{
    const struct bh_op *op = &placer->plan->ops.items[index];
    uint8_t device = placer->stage_devices[op->stage];
    bool is_lookup = op->kind == BH_OP_EMBED && op->embed.lookup == BH_BY_TOKEN;
    /* A table is not worth its room for a few rows a step, unless the output needs it there. */
    if (is_lookup &&
        (!op->embed.table->multiplied || device != placer->stage_devices[placer->stage_count - 1]))
        device = 0;
    const struct bh_cache_slot *slot = bh_op_slot(op);
    if (placer->request->cache_on_cpu && ((slot && !slot->transient) || bh_op_state(op).count > 0))
        device = 0;
    if (slot && placer->slot_devices[slot->index] == UNFORCED)
        placer->slot_devices[slot->index] = device;
    if (slot)
        return placer->slot_devices[slot->index];
    uint8_t forced = forced_device(placer, index, portion);
    return forced == UNFORCED ? device : forced;
}

static bool assign(struct placer *placer, struct portion portion, struct bh_error *error)
{
    deal_stages(placer, portion);
    follow_patterns(placer);
    memset(placer->slot_devices, UNFORCED, placer->plan->slots.count);
    for (size_t index = 0; index < placer->plan->ops.count; index++)
        placer->devices[index] = device_of(placer, index, portion);
    return placer->scales->measure(placer->scales->context, placer->devices, placer->needs, error);
}

/* Sets *fits to whether each GPU has room for its part. Layers are dealt by their weights, but
 * caches and scratch take room too, so a full GPU hands some on while the others have enough. */
static bool try_portion(struct placer *placer, struct portion portion, bool *fits,
                        struct bh_error *error)
{
    const struct bh_placement_request *request = placer->request;
    const struct bh_placement_scales *scales = placer->scales;
    for (size_t at = 0; at < request->gpu_count; at++)
        placer->parts[at] = 1;
    for (int shifts = 0;; shifts++) {
        if (!assign(placer, portion, error))
            return false;
        double spare = 0;
        *fits = true;
        for (size_t at = 0; at < request->gpu_count; at++) {
            size_t needed =
                scales->taken[at] + bh_gpu_needs_total(&placer->needs[at], &scales->pools);
            spare += (double)request->gpus[at].memory - (double)needed;
            if (needed <= request->gpus[at].memory)
                continue;
            *fits = false;
            placer->parts[at] /= 1 + 2.0 / (double)placer->stage_count;
        }
        if (*fits || spare < 0 || has_shares(request) || shifts == MOST_SHIFTS)
            return true;
    }
}

static bool has_experts(const struct bh_plan *plan)
{
    for (size_t index = 0; index < plan->ops.count; index++)
        if (plan->ops.items[index].kind == BH_OP_EXPERTS)
            return true;
    return false;
}

/* Experts leave first: a token reads few of them, so they lose least on the CPU. What does not fit
 * in the end is for the caller to refuse, who knows all that it wants of the GPUs. */
static bool fit(struct placer *placer, bool *is_whole, struct bh_error *error)
{
    const struct bh_placement_request *request = placer->request;
    size_t layers = placer->stage_count - 2;
    bool is_free = request->gpu_layers == BH_LAYERS_THAT_FIT;
    struct portion portion = {is_free ? layers + 1 : (size_t)request->gpu_layers,
                              (size_t)request->cpu_expert_layers};
    bool fits = false;
    if (!try_portion(placer, portion, &fits, error))
        return false;
    *is_whole = fits;
    bool may_move_experts = has_experts(placer->plan);
    while (is_free && !fits && portion.gpu_layers > 0) {
        if (may_move_experts && portion.cpu_expert_layers < layers)
            portion.cpu_expert_layers++;
        else
            portion.gpu_layers--;
        if (!try_portion(placer, portion, &fits, error))
            return false;
    }
    return true;
}

static void describe_device(const struct placer *placer, uint8_t device, struct bh_buffer *text)
{
    size_t layers = 0;
    for (size_t stage = 1; stage + 1 < placer->stage_count; stage++)
        layers += placer->stage_devices[stage] == device;
    size_t bytes = 0;
    size_t experts = 0;
    size_t others = 0;
    for (size_t index = 0; index < placer->plan->ops.count; index++) {
        const struct bh_op *op = &placer->plan->ops.items[index];
        if (placer->devices[index] != device || op->kind == BH_OP_EMBED)
            continue;
        bytes += weight_bytes(op);
        bool is_guest = placer->stage_devices[op->stage] != device;
        experts += is_guest && op->kind == BH_OP_EXPERTS;
        others += is_guest && op->kind == BH_OP_MATMUL;
    }
    if (device == 0 && bytes == 0)
        return;
    bh_buffer_format(text, "%s%s:", text->size ? "; " : "",
                     device ? placer->request->gpus[device - 1].name : "CPU");
    size_t start = text->size;
    if (layers > 0)
        bh_buffer_format(text, " %zu layer%s", layers, layers == 1 ? "" : "s");
    if (placer->stage_devices[placer->stage_count - 1] == device)
        bh_buffer_format(text, "%s the output", text->size > start ? " and" : "");
    if (experts > 0)
        bh_buffer_format(text, "%s the experts of %zu layer%s", text->size > start ? " and" : "",
                         experts, experts == 1 ? "" : "s");
    if (others > 0)
        bh_buffer_format(text, "%s %zu matrix product%s", text->size > start ? " and" : "", others,
                         others == 1 ? "" : "s");
    if (text->size == start)
        bh_buffer_format(text, " no layer");
    bh_buffer_format(text, ", %s",
                     bh_size_text(device ? placer->needs[device - 1].weight_bytes : bytes).text);
}

bool bh_place(const struct bh_plan *plan, const struct bh_placement_request *request,
              const struct bh_placement_scales *scales, uint8_t *devices,
              struct bh_placement_facts *facts, struct bh_error *error)
{
    size_t stage_count = plan->stage_count;
    BH_ASSERT(stage_count >= 2);
    struct placer placer = {
        plan,
        request,
        scales,
        stage_count,
        .forced = memset(bh_allocate(plan->ops.count, 1), UNFORCED, plan->ops.count),
        .stage_devices = bh_allocate(stage_count, 1),
        .stage_bytes = bh_allocate(stage_count, sizeof(double)),
        .slot_devices = bh_allocate(plan->slots.count, 1),
        .devices = devices,
    };
    bool placed = true;
    for (size_t at = 0; at < request->override_count && placed; at++)
        placed = apply_override(&placer, &request->overrides[at], error);
    placed = placed && fit(&placer, &facts->is_whole, error);

    facts->has_cpu_weights = false;
    for (size_t index = 0; placed && index < plan->ops.count; index++)
        facts->has_cpu_weights |= devices[index] == 0 &&
                                  plan->ops.items[index].kind != BH_OP_EMBED &&
                                  weight_bytes(&plan->ops.items[index]) > 0;

    struct bh_buffer text = {0};
    for (size_t at = 1; placed && at <= request->gpu_count + 1; at++)
        describe_device(&placer, (uint8_t)(at % (request->gpu_count + 1)), &text);
    if (placed && request->cache_on_cpu)
        bh_buffer_format(&text, "; the cache and attention are on the CPU");
    snprintf(facts->summary, sizeof facts->summary, "%s", placed ? text.data : "");
    bh_buffer_release(&text);
    free(placer.forced);
    free(placer.stage_devices);
    free(placer.stage_bytes);
    free(placer.slot_devices);
    return placed;
}
