/* Builds a model's plans, and hands each call to the back end of its part. */
#include "engine/engine.h"

#include <strings.h>

#include <xxhash.h>

#include "base/check.h"
#include "base/clock.h"
#include "engine/models/models.h"
#include "engine/patches.h"
#include "engine/projector.h"
#include "engine/spread.h"

static const double slice_seconds = 0.01; /* between looks at the clock */

struct bh_engine {
    struct bh_spread spread;
    struct bh_engine_facts facts;
    struct bh_projector projector;
    struct bh_patches *patches;
    const struct bh_batch *uncut_batch; /* a picture's, until all its patches are cut */
    float *picture_rows;                /* NULL unless a picture is being encoded */
    double *op_seconds;
    struct bh_engine_array states;
};

static bool read_cache_type(const char *name, enum bh_type *type, struct bh_error *error)
{
    static const enum bh_type types[] = {BH_TYPE_F16, BH_TYPE_Q8_0, BH_TYPE_Q4_0};
    for (size_t at = 0; at < BH_COUNT(types); at++) {
        *type = types[at];
        if (!name || strcasecmp(name, bh_type_info(*type)->name) == 0)
            return true;
    }
    return bh_fail(error, BH_ERROR_UNSUPPORTED,
                   "the cache cannot be of type %s; use f16, q8_0 or q4_0", name);
}

static void count_weights(const struct bh_source *source, bool quantize,
                          struct bh_engine_facts *facts)
{
    uint64_t by_type[BH_TYPE_LIMIT] = {0};
    enum bh_type commonest = BH_TYPE_F32;
    size_t count = 0;
    const struct bh_tensor *tensors = bh_source_tensors(source, &count);
    for (const struct bh_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        uint64_t weights =
            tensor->shape[0] * tensor->shape[1] * tensor->shape[2] * tensor->shape[3];
        facts->parameters += weights;
        by_type[tensor->type] += weights;
        if (by_type[tensor->type] > by_type[commonest])
            commonest = tensor->type;
    }
    bool converted = quantize && !bh_type_info(commonest)->decode;
    facts->weight_type = bh_type_info(converted ? BH_TYPE_Q8_0 : commonest)->name;
}

/* RoPE's settings count through the frequencies that they lead to, which may also depend on the
 * context. */
static void describe_numerics(const struct bh_part *part, const struct bh_backend_options *options,
                              struct bh_buffer *text)
{
    uint64_t identity[2];
    bh_source_identity(part->source, identity);
    bh_buffer_append(text, identity, sizeof identity);
    bh_buffer_format(text, "%s %s %u %d %d %d %u", BH_VERSION, part->backend->kernels,
                     part->backend->numerics_version, options->quantize, options->key_type,
                     options->value_type, part->plan.window);
    if (part->op_devices)
        bh_buffer_append(text, part->op_devices, part->plan.ops.count);
    for (size_t at = 0; at < part->plan.ops.count; at++) {
        const struct bh_op *op = &part->plan.ops.items[at];
        if (op->kind == BH_OP_ATTENTION)
            bh_buffer_format(text, " %a", op->attention.scale);
        if (op->kind == BH_OP_ANGLES) {
            bh_buffer_format(text, " %a", op->angles.magnitude);
            bh_buffer_append(text, op->angles.frequencies, op->angles.count * sizeof(float));
        }
    }
}

static void hash_numerics(struct bh_engine *engine)
{
    struct bh_buffer text = {0};
    for (int at = 0; at < BH_ENGINE_PARTS; at++)
        if (engine->spread.parts[at].backend)
            describe_numerics(&engine->spread.parts[at], &engine->spread.options.backend, &text);
    if (engine->facts.vision) {
        const struct bh_picture_settings *settings = &engine->facts.vision->settings;
        bh_buffer_format(&text, " %u %u %u", settings->min_tokens, settings->max_tokens,
                         settings->max_side);
    }
    XXH128_hash_t hash = XXH3_128bits(text.data, text.size);
    engine->facts.numerics[0] = hash.low64;
    engine->facts.numerics[1] = hash.high64;
    bh_buffer_release(&text);
}

static bool load_model(struct bh_engine *engine, const struct bh_engine_options *options,
                       struct bh_error *error)
{
    struct bh_part *part = &engine->spread.parts[BH_PART_MODEL];
    struct bh_model_options wanted = {options->max_rows, options->max_logits, options->context,
                                      options->rope,     options->embeddings, options->pooling};
    struct bh_model_facts model;
    if (!bh_model_build(part->source, &wanted, &part->plan, &model, error))
        return bh_error_prefix(error, "%s", bh_source_path(part->source));
    engine->facts = (struct bh_engine_facts){
        .architecture = model.architecture,
        .vocabulary_size = model.vocabulary_size,
        .width = model.width,
        .trained_context = model.trained_context,
        .context = model.context,
        .window = part->plan.window,
        .state_bytes = part->plan.state_floats * sizeof(float),
        .generates = model.generates,
        .embedding = model.embedding,
        .max_rows = part->plan.max_rows,
        .max_logits = part->plan.max_logits,
    };
    count_weights(part->source, options->quantize, &engine->facts);
    return true;
}

static bool load_projector(struct bh_engine *engine, const struct bh_engine_options *options,
                           struct bh_error *error)
{
    struct bh_part *part = &engine->spread.parts[BH_PART_VISION];
    if (!bh_projector_load(options, bh_source_path(engine->spread.parts[BH_PART_MODEL].source),
                           &engine->facts, &part->plan, &engine->projector, error))
        return false;
    engine->facts.vision = &engine->projector.facts;
    uint32_t max_tokens = engine->facts.vision->settings.max_tokens;
    size_t bytes = 0;
    engine->patches = bh_patches_create(&engine->projector.encoder, max_tokens, &bytes);
    engine->facts.scratch_bytes += bytes;
    return true;
}

struct bh_engine *bh_engine_create(const struct bh_source *source,
                                   const struct bh_engine_options *options, struct bh_error *error)
{
    BH_ASSERT(options->threads > 0 && options->max_rows > 0 && options->max_logits > 0);
    struct bh_engine *engine = bh_allocate(1, sizeof *engine);
    engine->spread.parts[BH_PART_MODEL].source = source;
    engine->spread.parts[BH_PART_VISION].source = options->projector;
    engine->spread.options.backend = (struct bh_backend_options){
        .threads = options->threads,
        .quantize = options->quantize,
        .no_repack = options->no_repack,
        .report_progress = options->report_progress,
        .progress_context = options->progress_context,
        .sibling = options->sibling ? options->sibling->spread.parts[BH_PART_MODEL].cpu : NULL,
    };
    if (!read_cache_type(options->key_type, &engine->spread.options.backend.key_type, error) ||
        !read_cache_type(options->value_type, &engine->spread.options.backend.value_type, error) ||
        !load_model(engine, options, error) ||
        (options->projector && !load_projector(engine, options, error)) ||
        !bh_spread_parts(&engine->spread, options, &engine->facts, error)) {
        bh_engine_destroy(engine);
        return NULL;
    }
    hash_numerics(engine);
    return engine;
}

void bh_engine_destroy(struct bh_engine *engine)
{
    if (!engine)
        return;
    bh_spread_release(&engine->spread);
    bh_patches_destroy(engine->patches);
    free(engine);
}

const struct bh_engine_facts *bh_engine_facts(const struct bh_engine *engine)
{
    return &engine->facts;
}

void bh_engine_pack(struct bh_engine *engine, void *packed)
{
    for (struct bh_part *part = engine->spread.parts; part < engine->spread.parts + BH_ENGINE_PARTS;
         part++)
        if (part->backend && part->backend->packed_bytes > 0)
            part->backend->pack(part->backend, (uint8_t *)packed + part->packed_offset,
                                part->source);
}

void bh_engine_attach(struct bh_engine *engine, const struct bh_engine_memory *memory)
{
    engine->states = memory->states;
    for (struct bh_part *part = engine->spread.parts; part < engine->spread.parts + BH_ENGINE_PARTS;
         part++) {
        struct bh_engine_memory own = *memory;
        if (part->packed_offset > 0)
            own.packed = (const uint8_t *)memory->packed + part->packed_offset;
        if (part->backend)
            part->backend->attach(part->backend, &own);
    }
}

bool bh_engine_load_gpus(struct bh_engine *engine, const struct bh_gpu_pools *pools,
                         struct bh_error *error)
{
    for (int at = 0; at < BH_ENGINE_PARTS; at++) {
        const struct bh_part *part = &engine->spread.parts[at];
        struct bh_gpu_pools own = at == BH_PART_MODEL ? *pools : (struct bh_gpu_pools){0};
        if (part->op_devices && !bh_runner_load(part->backend, &own, part->source, error))
            return false;
    }
    return true;
}

static struct bh_backend *runner_of(const struct bh_engine *engine)
{
    BH_ASSERT(engine->facts.gpu_count > 0);
    return engine->spread.parts[BH_PART_MODEL].backend;
}

uint32_t bh_engine_hold_page(struct bh_engine *engine, enum bh_page_group group, uint32_t slot,
                             bool is_new)
{
    return bh_runner_hold_page(runner_of(engine), group, slot, is_new);
}

void bh_engine_release_page(struct bh_engine *engine, enum bh_page_group group, uint32_t slot,
                            bool is_kept)
{
    bh_runner_release_page(runner_of(engine), group, slot, is_kept);
}

bool bh_engine_save_page(struct bh_engine *engine, enum bh_page_group group, uint32_t place,
                         void *bytes)
{
    return bh_runner_save_page(runner_of(engine), group, place, bytes);
}

void bh_engine_load_state(struct bh_engine *engine, uint32_t slot, const void *bytes)
{
    bh_runner_load_state(runner_of(engine), slot, bytes);
}

bool bh_engine_save_state(struct bh_engine *engine, uint32_t slot, void *bytes)
{
    return bh_runner_save_state(runner_of(engine), slot, bytes);
}

float *bh_engine_step(struct bh_engine *engine, const struct bh_batch *batch,
                      struct bh_error *error)
{
    struct bh_backend *backend = engine->spread.parts[BH_PART_MODEL].backend;
    return backend->step(backend, batch, engine->op_seconds, error);
}

void bh_engine_copy_state(struct bh_engine *engine, uint32_t to, uint32_t from)
{
    if (engine->facts.gpu_count > 0) {
        bh_runner_copy_state(runner_of(engine), to, from);
        return;
    }
    char *states = engine->states.base;
    size_t stride = engine->states.stride;
    memcpy(states + to * stride, states + from * stride, engine->facts.state_bytes);
}

float *bh_engine_hidden(struct bh_engine *engine)
{
    struct bh_backend *backend = engine->spread.parts[BH_PART_MODEL].backend;
    return backend->hidden(backend);
}

void bh_engine_start(struct bh_engine *engine, enum bh_engine_part part,
                     const struct bh_batch *batch)
{
    struct bh_backend *backend = engine->spread.parts[part].backend;
    backend->start(backend, batch);
}

bool bh_engine_advance(struct bh_engine *engine, enum bh_engine_part part, double seconds,
                       float **result, struct bh_error *error)
{
    struct bh_backend *backend = engine->spread.parts[part].backend;
    double deadline = bh_now() + seconds;
    do {
        if (!backend->advance(backend, slice_seconds * backend->work_per_second, result, error))
            return false;
    } while (!*result && bh_now() < deadline);
    return true;
}

void bh_engine_begin_picture(struct bh_engine *engine, const struct bh_picture *picture,
                             float *rows)
{
    engine->picture_rows = rows;
    engine->uncut_batch = bh_patches_begin(engine->patches, picture);
}

bool bh_engine_advance_picture(struct bh_engine *engine, double seconds, bool *done,
                               struct bh_error *error)
{
    BH_ASSERT(engine->picture_rows);
    double deadline = bh_now() + seconds;
    if (engine->uncut_batch && bh_patches_cut(engine->patches, deadline)) {
        bh_engine_start(engine, BH_PART_VISION, engine->uncut_batch);
        engine->uncut_batch = NULL;
    }
    float *result = NULL;
    if (!engine->uncut_batch &&
        !bh_engine_advance(engine, BH_PART_VISION, deadline - bh_now(), &result, error))
        return false;
    *done = result != NULL;
    if (*done) {
        bh_patches_collect(engine->patches, result, engine->picture_rows);
        engine->picture_rows = NULL;
    }
    return true;
}

void bh_engine_parallel(struct bh_engine *engine, size_t count,
                        void (*task)(void *context, size_t index), void *context)
{
    struct bh_backend *backend = engine->spread.parts[BH_PART_MODEL].backend;
    backend->parallel(backend, count, task, context);
}

void bh_engine_profile(struct bh_engine *engine, double *op_seconds)
{
    engine->op_seconds = op_seconds;
}

const struct bh_plan *bh_engine_plan(const struct bh_engine *engine)
{
    return &engine->spread.parts[BH_PART_MODEL].plan;
}
