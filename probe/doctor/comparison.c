/* Plays a scheduler's part for two sequences, with steps of each size that has kernels of its own.
 */
#include "probe/doctor/comparison.h"

#include <math.h>
#include <stdio.h>

#include "base/buffer.h"
#include "base/check.h"
#include "engine/cpu/cpu.h"
#include "engine/format/noise.h"
#include "engine/gpu/share.h"

enum {
    SEQUENCES = 2,
    PAGES = 10, /* of each */
    GIVEN_ROWS = 3,
};

/* Each sequence's rows. A GPU records a step whose shape it has seen, and replays it after that. */
static const uint32_t schedule[][SEQUENCES] = {{132, 4}, {132}, {12, 8}, {3, 1}, {1}, {1}, {1}};

/* One back end, with its memory. */
struct side {
    struct bh_backend *backend;
    void *packed;
    struct bh_engine_memory memory;
};

struct run {
    const struct bh_case *test;
    struct bh_plan plan;
    struct bh_plan reference_plan;
    uint8_t *devices;
    struct side reference;
    struct side tried;
    bool is_on_gpu;
    uint32_t whole_rows; /* for each row of results, if the plan takes only whole sequences */
    bool is_pooled;

    uint64_t noise;
    uint32_t done[SEQUENCES];
    struct bh_sequence sequences[SEQUENCES];
    uint32_t pages[SEQUENCES * PAGES];
    int32_t tokens[BH_CASE_ROWS];
    float given[GIVEN_ROWS * BH_CASE_GIVEN_WIDTH];
};

static bool is_model(const struct run *run)
{
    return run->test->kinds == UINT32_MAX;
}

static void survey_plan(struct run *run)
{
    run->devices = bh_allocate(run->plan.ops.count, 1);
    for (size_t at = 0; at < run->plan.ops.count; at++) {
        const struct bh_op *op = &run->plan.ops.items[at];
        run->devices[at] = run->test->kinds >> op->kind & 1;
        run->is_pooled |= op->kind == BH_OP_POOL;
        if (op->kind == BH_OP_POOL ||
            (op->kind == BH_OP_ATTENTION && op->attention.slot->transient))
            run->whole_rows = 1;
        if (op->kind == BH_OP_MERGE)
            run->whole_rows = (uint32_t)op->merge.rows;
    }
    for (uint32_t at = 0; at < BH_COUNT(run->pages); at++)
        run->pages[at] = (uint32_t)BH_COUNT(run->pages) - 1 - at;
    for (size_t at = 0; at < BH_COUNT(run->given); at++)
        run->given[at] = bh_noise_between(&run->noise, -1, 1);
}

static struct bh_engine_array zeroed(size_t count, size_t stride)
{
    return (struct bh_engine_array){memset(bh_allocate_aligned(count * stride), 0, count * stride),
                                    stride};
}

static void attach(struct side *side, const struct bh_plan *plan)
{
    struct bh_backend *backend = side->backend;
    side->memory.packed = side->packed = bh_allocate_aligned(backend->packed_bytes);
    side->memory.states = zeroed(SEQUENCES, plan->state_floats * sizeof(float));
    for (int group = 0; group < BH_PAGE_GROUPS; group++)
        side->memory.pages[group] = zeroed(SEQUENCES * PAGES, backend->page_bytes[group]);
    backend->pack(backend, side->packed, NULL);
    backend->attach(backend, &side->memory);
}

static void release(struct side *side)
{
    if (side->backend)
        side->backend->destroy(side->backend);
    free(side->packed);
    free(side->memory.states.base);
    for (int group = 0; group < BH_PAGE_GROUPS; group++)
        free(side->memory.pages[group].base);
}

static void add_new_names(struct bh_buffer *all, char *names)
{
    for (const char *name = NULL; (name = strsep(&names, ","));) {
        char *entry = bh_format(", %s,", name + strspn(name, " "));
        if (*name && !strstr(all->data, entry))
            bh_buffer_append_string(all, entry + 1);
        free(entry);
    }
}

static void name_kernels(const struct run *run, const struct bh_runner_options *options,
                         struct bh_finding *finding)
{
    const struct bh_gpu *gpu = options->cards[0]->gpu;
    struct bh_share *share = bh_allocate(1, sizeof *share);
    struct bh_buffer all = {0};
    bh_buffer_append_byte(&all, ',');
    bool is_measured = bh_share_measure(share, &run->plan, options, 1, &finding->error);
    for (size_t at = 0; is_measured && gpu->name_kernels && at < run->plan.ops.count; at++) {
        char names[sizeof finding->kernels] = "";
        if (share->ops[at].op)
            gpu->name_kernels(gpu, &share->ops[at], &share->largest, names, sizeof names);
        add_new_names(&all, names);
    }
    if (all.size > 1)
        snprintf(finding->kernels, sizeof finding->kernels, "%.*s", (int)all.size - 3,
                 all.data + 2);
    bh_buffer_release(&all);
    bh_share_release(share);
    free(share);
}

static bool make_sides(struct run *run, struct bh_card *card, struct bh_finding *finding)
{
    struct bh_error *error = &finding->error;
    bool has_cache_type = run->plan.slots.count && run->test->has_type;
    enum bh_type cache = has_cache_type ? run->test->type : BH_TYPE_F16;
    struct bh_backend_options options = {.threads = 1, .key_type = cache, .value_type = cache};
    struct bh_kernels kernels;
    BH_ASSERT(bh_kernels_fill(&kernels, BH_PLAIN_C));
    if (card)
        bh_kernels_fill_best(&kernels);
    run->reference.backend = bh_cpu_create(&run->reference_plan, &options, &kernels, error);
    bh_kernels_fill_best(&kernels);
    options.op_devices = card ? run->devices : NULL;
    run->tried.backend = bh_cpu_create(&run->plan, &options, &kernels, error);
    if (!run->reference.backend || !run->tried.backend)
        return false;

    if (card) {
        struct bh_runner_options wanted = {
            options, {card}, 1, .context = PAGES * BH_PAGE_TOKENS, .max_sequences = SEQUENCES};
        name_kernels(run, &wanted, finding);
        struct bh_gpu_pools pools = {{SEQUENCES * PAGES, SEQUENCES * PAGES}, SEQUENCES};
        run->tried.backend = bh_runner_create(&run->plan, &wanted, run->tried.backend, error);
        if (!run->tried.backend || !bh_runner_load(run->tried.backend, &pools, NULL, error))
            return false;
    } else {
        snprintf(finding->kernels, sizeof finding->kernels, "%s", kernels.name);
    }
    attach(&run->reference, &run->plan);
    attach(&run->tried, &run->plan);
    return true;
}

static struct bh_batch make_batch(struct run *run, const uint32_t rows[SEQUENCES])
{
    struct bh_batch batch = {.page_table_count = BH_COUNT(run->pages),
                             .sequences = run->sequences,
                             .page_tables = run->pages,
                             .tokens = run->tokens};
    for (uint32_t at = 0; at < SEQUENCES && rows[at]; at++) {
        /* The second sequence leaves rows out. */
        uint32_t logits = run->is_pooled    ? 1
                          : run->whole_rows ? rows[at] / run->whole_rows
                          : at              ? 1
                                            : rows[at];
        run->sequences[batch.sequence_count++] = (struct bh_sequence){
            .first_row = batch.row_count,
            .row_count = rows[at],
            .start = run->whole_rows ? 0 : run->done[at],
            .page_table = {at * PAGES, at * PAGES},
            .state_slot = at,
            .first_logit = batch.logit_count,
            .logit_count = logits,
            .best_suffice = is_model(run) && rows[at] == 1,
        };
        batch.row_count += rows[at];
        batch.logit_count += logits;
        run->done[at] += rows[at];
    }
    bool has_given = run->test->kinds == 1U << BH_OP_GIVEN;
    for (uint32_t row = 0; row < batch.row_count; row++)
        run->tokens[row] = has_given && row % 2 == 0
                               ? -1 - (int32_t)bh_noise_below(&run->noise, GIVEN_ROWS)
                               : (int32_t)bh_noise_below(&run->noise, BH_CASE_VOCABULARY);
    if (has_given) {
        batch.given_count = GIVEN_ROWS;
        batch.given_width = BH_CASE_GIVEN_WIDTH;
        batch.given = run->given;
    }
    return batch;
}

static bool compare_rows(const struct run *run, const struct bh_batch *batch, const float *got,
                         const float *expected, struct bh_error *error)
{
    size_t width = run->plan.logits.width;
    for (size_t row = 0; row < batch->logit_count; row++, got += width, expected += width) {
        float largest = 0;
        for (size_t at = 0; at < width; at++)
            largest = fmaxf(largest, fabsf(expected[at]));
        for (size_t at = 0; at < width; at++) {
            /* Of the best, which are more than half, none is far below the row's middle. */
            bool is_left_out = is_model(run) && batch->row_count < 8 && got[at] == -INFINITY &&
                               expected[at] < largest / 4;
            if (!is_left_out && !(fabsf(got[at] - expected[at]) <= run->test->tolerance * largest))
                return bh_fail(error, BH_ERROR_INVALID,
                               "wrong result: %.5g where %s gives %.5g, in column %zu of row %zu, "
                               "in a step of %u",
                               got[at], run->is_on_gpu ? "the CPU" : "plain C", expected[at], at,
                               row, batch->row_count);
        }
    }
    return true;
}

/* Sends the first sequence's finished pages to the host and back, as a restart does. */
static bool evict_pages(struct run *run, struct bh_card *card, struct bh_error *error)
{
    struct bh_backend *backend = run->tried.backend;
    struct bh_engine_array host = run->tried.memory.pages[BH_PAGES_FULL];
    size_t count = run->done[0] / BH_PAGE_TOKENS;
    for (size_t at = 0; at < count; at++) {
        uint32_t slot = run->pages[at];
        uint32_t place = bh_runner_hold_page(backend, BH_PAGES_FULL, slot, false);
        if (!bh_runner_save_page(backend, BH_PAGES_FULL, place,
                                 (char *)host.base + slot * host.stride))
            return bh_card_finish(card, error) &&
                   bh_fail(error, BH_ERROR_SYSTEM, "a page could not be copied to the host");
        bh_runner_release_page(backend, BH_PAGES_FULL, slot, false);
    }
    for (size_t at = 0; at < count; at++)
        bh_runner_hold_page(backend, BH_PAGES_FULL, run->pages[at], false);
    return bh_card_finish(card, error);
}

static bool run_steps(struct run *run, struct bh_card *card, struct bh_error *error)
{
    for (size_t step = 0; step < BH_COUNT(schedule); step++) {
        /* The second is there to make a long context. */
        if ((step == 1 && (!run->plan.slots.count || is_model(run))) ||
            (run->whole_rows && schedule[step][0] % run->whole_rows != 0))
            continue;
        if (card && is_model(run) && step == 2 && !evict_pages(run, card, error))
            return false;
        struct bh_batch batch = make_batch(run, schedule[step]);
        struct bh_backend *reference = run->reference.backend;
        const float *expected = reference->step(reference, &batch, NULL, error);
        const float *got = run->tried.backend->step(run->tried.backend, &batch, NULL, error);
        if (!expected || !got || !compare_rows(run, &batch, got, expected, error))
            return false;
    }
    return true;
}

bool bh_compare(const struct bh_case *test, struct bh_card *card, struct bh_finding *finding)
{
    struct run run = {.test = test, .is_on_gpu = card, .noise = 2};
    bh_case_build(test, false, &run.plan);
    /* For quantized weights the CPU rounds its inputs, more coarsely than a GPU may. */
    bh_case_build(test, card, &run.reference_plan);
    survey_plan(&run);
    bool agrees = make_sides(&run, card, finding) && run_steps(&run, card, &finding->error);
    release(&run.tried);
    release(&run.reference);
    free(run.devices);
    bh_plan_release(&run.plan);
    bh_plan_release(&run.reference_plan);
    return agrees;
}
