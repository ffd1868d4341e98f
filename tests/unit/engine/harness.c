/* Plays the scheduler's part, with random steps. */
#include "tests/unit/engine/harness.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "base/check.h"
#include "engine/cpu/cpu.h"
#include "engine/gpu/runner.h"
#include "engine/plan/uses.h"
#include "tests/unit/engine/random.h"
#include "tests/unit/engine/reference.h"

enum {
    SEQUENCES = 3,
    MAX_ROWS = 150,
    LONGEST = 704,
    PAGES = LONGEST / BH_PAGE_TOKENS,
    GIVEN_ROWS = 7,
    UNREAD = 1 << 30, /* a page number that faults */
};

/* A sequence's logits, or its hidden rows. */
struct result {
    size_t width;
    double *expected;
    float *first; /* of the first run, which later ones must equal */
};

struct sequence {
    size_t length;
    int32_t tokens[LONGEST];
    int32_t positions[LONGEST][BH_POSITION_AXES];
    struct bh_span spans[LONGEST];
    uint32_t second_part;
    struct result logits;
    struct result hidden;
    size_t done;
};

/* One way to run the sequences. */
struct way {
    size_t threads;
    size_t most_rows;      /* of one sequence in a step */
    size_t most_sequences; /* in a step */
    bool all_logits;
    bool no_repack;
    bool scattered;    /* over all devices */
    double slice_work; /* 0 for steps in one piece */
};

/* Tensor cores take their inputs in F16, which has 11 bits, as the cache does. */
static const double least_gpu_tolerance = 3e-3;

static struct {
    struct bh_card *cards[BH_MOST_GPUS];
    const char *names[BH_MOST_GPUS];
    size_t count;
} gpus;

void harness_read_arguments(int count, char **arguments)
{
    for (int at = 1; at < count && gpus.count < BH_MOST_GPUS; at++) {
        if (strchr(arguments[at], '*'))
            cmocka_set_test_filter(arguments[at]);
        else
            gpus.names[gpus.count++] = arguments[at];
    }
}

/* What a plan asks of its batches. */
static struct {
    bool whole;    /* sequences */
    size_t merged; /* rows for each row of logits */
    bool pooled;
    float *given;
} needs;

struct step {
    struct bh_batch batch;
    struct bh_sequence sequences[SEQUENCES];
    uint32_t tables[SEQUENCES][BH_PAGE_GROUPS][PAGES];
    int32_t tokens[LONGEST];
    int32_t positions[LONGEST][BH_POSITION_AXES];
    struct bh_span spans[LONGEST];
};

static void add_rows(struct step *step, const struct bh_plan *plan, struct sequence *sequence,
                     uint32_t index, uint32_t rows, uint32_t logits, uint32_t hidden)
{
    struct bh_batch *batch = &step->batch;
    step->sequences[batch->sequence_count++] = (struct bh_sequence){
        .first_row = batch->row_count,
        .row_count = rows,
        .start = (uint32_t)sequence->done,
        .page_table = {2 * index * PAGES, (2 * index + 1) * PAGES},
        .state_slot = index,
        .first_logit = batch->logit_count,
        .logit_count = logits,
        .first_hidden = batch->hidden_count,
        .hidden_count = hidden,
        .second_part = sequence->second_part,
    };
    for (size_t page = 0; page < PAGES; page++) {
        uint32_t number = (uint32_t)(PAGES - 1 - page) * SEQUENCES + index;
        bool ahead = page * BH_PAGE_TOKENS >= sequence->done + rows;
        bool behind = (page + 1) * BH_PAGE_TOKENS + plan->window <= sequence->done + 1;
        step->tables[index][BH_PAGES_FULL][page] = ahead ? UNREAD : number;
        step->tables[index][BH_PAGES_WINDOW][page] = ahead || behind ? UNREAD : number;
    }
    memcpy(step->tokens + batch->row_count, sequence->tokens + sequence->done,
           rows * sizeof(int32_t));
    memcpy(step->positions + batch->row_count, sequence->positions + sequence->done,
           rows * sizeof step->positions[0]);
    memcpy(step->spans + batch->row_count, sequence->spans + sequence->done,
           rows * sizeof step->spans[0]);
    batch->row_count += rows;
    batch->hidden_count += hidden;
    batch->logit_count += logits;
    sequence->done += rows;
}

static bool plan_step(struct step *step, const struct bh_plan *plan, struct sequence *sequences,
                      struct way way)
{
    step->batch = (struct bh_batch){
        .page_table_count = SEQUENCES * BH_PAGE_GROUPS * PAGES,
        .sequences = step->sequences,
        .page_tables = &step->tables[0][0][0],
        .tokens = step->tokens,
        .spans = step->spans,
    };
    size_t first = random_below(SEQUENCES);
    for (size_t turn = 0; turn < SEQUENCES && step->batch.sequence_count < way.most_sequences;
         turn++) {
        size_t index = (first + turn) % SEQUENCES;
        size_t left = sequences[index].length - sequences[index].done;
        size_t rows = way.all_logits ? way.most_rows : 1 + random_below(way.most_rows);
        rows = needs.whole ? left : BH_MIN(rows, BH_MIN(left, MAX_ROWS - step->batch.row_count));
        size_t logits = way.all_logits ? rows : random_below(rows + 1);
        size_t hidden = way.all_logits ? rows : random_below(rows + 1);
        if (needs.whole)
            logits = needs.pooled ? 1 : rows / needs.merged;
        if (rows > 0)
            add_rows(step, plan, &sequences[index], (uint32_t)index, (uint32_t)rows,
                     (uint32_t)logits, plan->hidden.buffer ? (uint32_t)hidden : 0);
    }
    return step->batch.row_count > 0;
}

static void check_row(const char *kernels, const float *got, const double *expected, size_t width,
                      double tolerance)
{
    double largest = 0;
    for (size_t at = 0; at < width; at++)
        largest = fmax(largest, fabs(expected[at]));
    assert_true(largest > 0);
    for (size_t at = 0; at < width; at++)
        if (!(fabs(got[at] - expected[at]) <= tolerance * largest))
            fail_msg("%s: %g in column %zu, expected %g; the largest is %g", kernels, got[at], at,
                     expected[at], largest);
}

static struct bh_engine_array poisoned(size_t count, size_t stride)
{
    return (struct bh_engine_array){
        memset(bh_allocate_aligned(count * stride), 0xFF, count * stride), stride};
}

static void check_rows(const struct bh_backend *backend, const struct trial *trial, struct way way,
                       const struct result *result, const float *rows, size_t first, size_t count)
{
    size_t width = result->width;
    for (size_t token = first; token < first + count; token++, rows += width) {
        check_row(backend->kernels, rows, result->expected + token * width, width,
                  trial->tolerance);
        if (way.all_logits || gpus.count > 0)
            memcpy(result->first + token * width, rows, width * sizeof *rows);
        else
            assert_memory_equal(rows, result->first + token * width, width * sizeof *rows);
    }
}

static const float *run_step(struct bh_backend *backend, const struct bh_batch *batch,
                             struct way way)
{
    struct bh_error error;
    float *logits = NULL;
    if (way.slice_work == 0) {
        logits = backend->step(backend, batch, NULL, &error);
    } else {
        backend->start(backend, batch);
        while (backend->advance(backend, way.slice_work, &logits, &error) && !logits)
            continue;
    }
    if (!logits)
        fail_msg("%s", error.message);
    return logits;
}

static void run_steps(struct bh_backend *backend, const struct bh_plan *plan,
                      struct sequence *sequences, const struct trial *trial, struct way way)
{
    struct step step;
    while (plan_step(&step, plan, sequences, way)) {
        step.batch.positions = trial->with_positions ? &step.positions[0][0] : NULL;
        step.batch.given_count = GIVEN_ROWS;
        step.batch.given_width = (uint32_t)trial->given_width;
        step.batch.given = needs.given;
        const float *logits = run_step(backend, &step.batch, way);
        for (size_t index = 0; index < step.batch.sequence_count; index++) {
            const struct bh_sequence *part = &step.sequences[index];
            const struct sequence *sequence = &sequences[part->state_slot];
            check_rows(backend, trial, way, &sequence->logits,
                       logits + part->first_logit * sequence->logits.width,
                       needs.whole ? 0 : sequence->done - part->logit_count, part->logit_count);
            if (plan->hidden.buffer)
                check_rows(backend, trial, way, &sequence->hidden,
                           backend->hidden(backend) + part->first_hidden * sequence->hidden.width,
                           sequence->done - part->hidden_count, part->hidden_count);
        }
    }
}

/* All ops on a slot of the cache share a device. */
static uint8_t *deal_ops(const struct bh_plan *plan, struct way way)
{
    uint8_t *devices = bh_allocate(plan->ops.count, 1);
    for (size_t index = 0; index < plan->ops.count; index++) {
        devices[index] = way.scattered ? (uint8_t)random_below(gpus.count + 1) : 1;
        const struct bh_cache_slot *slot = bh_op_slot(&plan->ops.items[index]);
        for (size_t earlier = 0; slot && earlier < index; earlier++)
            if (bh_op_slot(&plan->ops.items[earlier]) == slot)
                devices[index] = devices[earlier];
    }
    return devices;
}

/* A card keeps its memory until it is closed, so each run opens its own. */
static struct bh_backend *add_gpus(struct bh_backend *cpu, const struct bh_plan *plan,
                                   const struct bh_backend_options *options, struct way way)
{
    struct bh_runner_options wanted = {*options,
                                       .card_count = way.scattered ? gpus.count : 1,
                                       .streaming_device = 1,
                                       .streaming_rows = 3,
                                       .context = LONGEST,
                                       .max_sequences = SEQUENCES};
    struct bh_error error;
    for (size_t at = 0; at < wanted.card_count; at++) {
        wanted.cards[at] = gpus.cards[at] = bh_card_open(gpus.names[at], &error);
        if (!gpus.cards[at])
            fail_msg("%s", error.message);
        else if (way.scattered) /* so that transfers come in pieces */
            gpus.cards[at]->half_bytes = 16384;
    }
    struct bh_backend *backend = bh_runner_create(plan, &wanted, cpu, &error);
    struct bh_gpu_pools pools = {{SEQUENCES * PAGES, SEQUENCES * PAGES}, SEQUENCES};
    if (!backend || !bh_runner_load(backend, &pools, NULL, &error))
        fail_msg("%s", error.message);
    return backend;
}

/* Fills the GPUs' pages and states with the NaNs of the host's. */
static void poison_gpus(struct bh_backend *backend, const struct bh_engine_memory *memory)
{
    for (uint32_t slot = 0; slot < SEQUENCES * PAGES; slot++)
        for (int group = 0; group < BH_PAGE_GROUPS; group++)
            bh_runner_hold_page(backend, (enum bh_page_group)group, slot, false);
    for (uint32_t slot = 0; slot < SEQUENCES; slot++)
        bh_runner_load_state(backend, slot,
                             (char *)memory->states.base +
                                 (slot + 1) % SEQUENCES * memory->states.stride);
}

static void run_way(const struct bh_kernels *kernels, const struct bh_plan *plan,
                    struct sequence *sequences, const struct trial *trial, struct way way)
{
    way.slice_work = trial->uncut ? 0 : way.slice_work;
    struct bh_backend_options options = trial->options;
    options.threads = (int)way.threads;
    options.no_repack = way.no_repack;
    options.key_type = options.key_type ? options.key_type : BH_TYPE_F16;
    options.value_type = options.value_type ? options.value_type : BH_TYPE_F16;
    uint8_t *devices = gpus.count > 0 ? deal_ops(plan, way) : NULL;
    options.op_devices = devices;
    struct bh_error error;
    struct bh_backend *backend = bh_cpu_create(plan, &options, kernels, &error);
    assert_non_null(backend);
    if (devices)
        backend = add_gpus(backend, plan, &options, way);

    struct bh_engine_memory memory = {.states =
                                          poisoned(SEQUENCES, plan->state_floats * sizeof(float))};
    for (int group = 0; group < BH_PAGE_GROUPS; group++)
        memory.pages[group] = poisoned(SEQUENCES * PAGES, backend->page_bytes[group]);
    void *packed = poisoned(1, backend->packed_bytes).base;
    memory.packed = packed;
    backend->pack(backend, packed, NULL);
    backend->attach(backend, &memory);
    if (devices)
        poison_gpus(backend, &memory);
    for (int index = 0; index < SEQUENCES; index++)
        sequences[index].done = 0;
    run_steps(backend, plan, sequences, trial, way);

    backend->destroy(backend);
    for (size_t at = 0; at < gpus.count; at++) {
        bh_card_close(gpus.cards[at]);
        gpus.cards[at] = NULL;
    }
    free(devices);
    free(packed);
    free(memory.states.base);
    for (int group = 0; group < BH_PAGE_GROUPS; group++)
        free(memory.pages[group].base);
}

static void find_needs(struct bh_plan *plan, const struct trial *trial)
{
    needs.whole = needs.pooled = false;
    needs.merged = 1;
    for (size_t at = 0; at < plan->ops.count; at++) {
        const struct bh_op *op = &plan->ops.items[at];
        needs.pooled |= op->kind == BH_OP_POOL;
        if (op->kind == BH_OP_MERGE)
            needs.merged = op->merge.rows;
        needs.whole |= op->kind == BH_OP_POOL || op->kind == BH_OP_MERGE ||
                       (op->kind == BH_OP_ATTENTION && op->attention.slot->transient);
    }
    needs.given = bh_arena_allocate(&plan->arena, GIVEN_ROWS * trial->given_width, sizeof(float));
    for (size_t at = 0; at < GIVEN_ROWS * trial->given_width; at++)
        needs.given[at] = random_between(-1, 1);
}

static struct result expect(const struct bh_plan *plan, const struct bh_batch *batch,
                            struct bh_value value)
{
    if (!value.buffer)
        return (struct result){0};
    return (struct result){value.width, reference_run(plan, batch, value),
                           bh_allocate((size_t)batch->row_count * value.width, sizeof(float))};
}

static void make_sequence(const struct bh_plan *plan, const struct trial *trial, size_t length,
                          struct sequence *sequence)
{
    sequence->length = length = bh_round_up(length, needs.merged);
    sequence->second_part = (uint32_t)random_below(length);
    struct bh_span span = {0};
    for (uint32_t at = 0; at < length; at++) {
        sequence->tokens[at] = trial->given_width && random_below(2)
                                   ? -1 - (int32_t)random_below(GIVEN_ROWS)
                                   : (int32_t)random_below(HARNESS_VOCABULARY);
        for (int axis = 0; axis < BH_POSITION_AXES; axis++)
            sequence->positions[at][axis] = (int32_t)random_below(100);
        if (at == span.end) {
            size_t end = at + 1 + random_below(90);
            span = (struct bh_span){at, (uint32_t)BH_MIN(end, length)};
        }
        sequence->spans[at] = span;
    }
    struct bh_batch batch = {
        .row_count = (uint32_t)length,
        .sequences = &(struct bh_sequence){.second_part = sequence->second_part},
        .tokens = sequence->tokens,
        .positions = trial->with_positions ? &sequence->positions[0][0] : NULL,
        .given_width = (uint32_t)trial->given_width,
        .given = needs.given,
        .spans = sequence->spans,
    };
    sequence->logits = expect(plan, &batch, plan->logits);
    sequence->hidden = expect(plan, &batch, plan->hidden);
}

void harness_check(struct bh_builder *builder, struct bh_value result, struct trial trial)
{
    static const struct way ways[] = {
        {1, MAX_ROWS, 1, .all_logits = true},
        {3, 2, SEQUENCES},
        {2, MAX_ROWS, SEQUENCES, .slice_work = 40000},
        {2, 40, SEQUENCES, .no_repack = true},
    };
    static const struct way gpu_ways[] = {
        {1, MAX_ROWS, SEQUENCES, .all_logits = true, .slice_work = 40000},
        {1, 2, SEQUENCES},
        {2, 40, SEQUENCES, .scattered = true},
    };
    struct bh_plan *plan = builder->plan;
    find_needs(plan, &trial);
    uint32_t rows = needs.whole ? LONGEST : MAX_ROWS;
    if (!bh_builder_finish(builder, result, rows, rows))
        fail_msg("%s", builder->error->message);

    static struct sequence sequences[SEQUENCES];
    for (size_t index = 0; index < SEQUENCES; index++)
        make_sequence(plan, &trial,
                      index == 0 ? trial.length : 1 + random_below(BH_MIN(trial.length, 40)),
                      &sequences[index]);
    struct bh_kernels kernels;
    bh_kernels_fill_best(&kernels);
    if (gpus.count > 0)
        trial.tolerance = fmax(trial.tolerance, least_gpu_tolerance);
    for (size_t way = 0; way < BH_COUNT(gpu_ways) && gpus.count > 0; way++)
        run_way(&kernels, plan, sequences, &trial, gpu_ways[way]);
    for (int set = 0; set < BH_INSTRUCTION_SETS && gpus.count == 0; set++)
        for (size_t way = 0; way < BH_COUNT(ways) && bh_kernels_fill(&kernels, set); way++)
            run_way(&kernels, plan, sequences, &trial, ways[way]);

    for (size_t index = 0; index < SEQUENCES; index++) {
        free(sequences[index].logits.expected);
        free(sequences[index].logits.first);
        free(sequences[index].hidden.expected);
        free(sequences[index].hidden.first);
    }
    bh_plan_release(plan);
}
