/* A runner's life. What needs no GPU it hands on to the CPU's back end. */
#include <stdio.h>
#include <string.h>

#include "base/check.h"
#include "engine/gpu/state.h"

/* Low, so that the first slice is short even on a slow device. Each slice corrects it. */
static const double first_work_per_second = 1e10;

static struct bh_backend *cpu_of(struct bh_backend *backend)
{
    return ((struct bh_runner *)backend)->cpu;
}

static void pack(struct bh_backend *backend, void *packed, const struct bh_source *source)
{
    cpu_of(backend)->pack(cpu_of(backend), packed, source);
}

static void attach(struct bh_backend *backend, const struct bh_engine_memory *memory)
{
    ((struct bh_runner *)backend)->memory = *memory;
    cpu_of(backend)->attach(cpu_of(backend), memory);
}

static float *hidden(struct bh_backend *backend)
{
    return cpu_of(backend)->hidden(cpu_of(backend));
}

static void parallel(struct bh_backend *backend, size_t count,
                     void (*task)(void *context, size_t index), void *context)
{
    cpu_of(backend)->parallel(cpu_of(backend), count, task, context);
}

static void destroy(struct bh_backend *backend)
{
    struct bh_runner *runner = (struct bh_runner *)backend;
    bh_runner_finish(runner, NULL);
    for (size_t at = 0; at < runner->options.card_count; at++)
        bh_share_release(&runner->shares[at]);
    for (int group = 0; group < BH_PAGE_GROUPS; group++) {
        free(runner->pools[group].places);
        free(runner->pools[group].slots_places.items);
    }
    runner->cpu->destroy(runner->cpu);
    free(runner->shares);
    free(runner->cpu_state.items);
    free(runner->places.items);
    free(runner->devices);
    free(runner->works);
    free(runner->holders);
    free(runner->candidates);
    free(runner);
}

bool bh_runner_measure(const struct bh_plan *plan, const struct bh_runner_options *options,
                       struct bh_gpu_needs needs[BH_MOST_GPUS], struct bh_error *error)
{
    struct bh_share *share = bh_allocate(1, sizeof *share);
    bool sound = true;
    for (size_t at = 0; at < options->card_count && sound; at++) {
        sound = bh_share_measure(share, plan, options, (uint8_t)(at + 1), error);
        needs[at] = share->needs;
        bh_share_release(share);
    }
    free(share);
    return sound;
}

static void add_share(struct bh_runner *runner, struct bh_share *share)
{
    for (int group = 0; group < BH_PAGE_GROUPS; group++) {
        share->page_offsets[group] = runner->backend.page_bytes[group];
        runner->backend.page_bytes[group] += share->needs.page_bytes[group];
    }
    const struct bh_gpu *gpu = share->card->gpu;
    size_t length = strlen(runner->kernels);
    if (!strstr(runner->kernels, gpu->kernels))
        snprintf(runner->kernels + length, sizeof runner->kernels - length, ", %s", gpu->kernels);
    runner->backend.numerics_version =
        runner->backend.numerics_version * 251 + gpu->numerics_version;
}

struct bh_backend *bh_runner_create(const struct bh_plan *plan,
                                    const struct bh_runner_options *options, struct bh_backend *cpu,
                                    struct bh_error *error)
{
    struct bh_runner *runner = bh_allocate(1, sizeof *runner);
    *runner = (struct bh_runner){
        .backend = {.kernels = runner->kernels,
                    .numerics_version = cpu->numerics_version,
                    .packed_bytes = cpu->packed_bytes,
                    .mapped_bytes = cpu->mapped_bytes,
                    .scratch_bytes = cpu->scratch_bytes,
                    .work_per_second = first_work_per_second,
                    .pack = pack,
                    .attach = attach,
                    .step = bh_runner_step,
                    .start = bh_runner_start,
                    .advance = bh_runner_advance,
                    .hidden = hidden,
                    .parallel = parallel,
                    .destroy = destroy},
        .plan = plan,
        .options = *options,
        .cpu = cpu,
        .shares = bh_allocate(options->card_count, sizeof *runner->shares),
        .devices = bh_allocate(plan->ops.count, sizeof *runner->devices),
        .works = bh_allocate(plan->ops.count, sizeof *runner->works),
        .holders = bh_allocate(plan->buffers.count, sizeof *runner->holders),
        .candidates =
            bh_allocate((size_t)plan->max_logits * BH_MOST_BEST, sizeof *runner->candidates),
    };
    snprintf(runner->kernels, sizeof runner->kernels, "%s", cpu->kernels);
    memcpy(runner->backend.page_bytes, cpu->page_bytes, sizeof cpu->page_bytes);
    for (size_t index = 0; index < plan->ops.count; index++)
        if (options->backend.op_devices[index] == 0)
            bh_state_pieces_add(&runner->cpu_state, bh_op_state(&plan->ops.items[index]), 0);
    for (size_t at = 0; at < options->card_count; at++) {
        struct bh_share *share = &runner->shares[at];
        if (!bh_share_measure(share, plan, &runner->options, (uint8_t)(at + 1), error)) {
            destroy(&runner->backend);
            return NULL;
        }
        add_share(runner, share);
    }
    return &runner->backend;
}

bool bh_runner_load(struct bh_backend *backend, const struct bh_gpu_pools *pools,
                    const struct bh_source *source, struct bh_error *error)
{
    struct bh_runner *runner = (struct bh_runner *)backend;
    bh_runner_make_pools(runner, pools);
    for (size_t at = 0; at < runner->options.card_count; at++)
        if (!bh_share_load(&runner->shares[at], runner->cpu, pools, source, error))
            return false;
    return true;
}
