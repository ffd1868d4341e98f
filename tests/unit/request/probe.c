/* Runs jobs on scripted logits, for tests/support/jobs.py. It reads cases and writes their results,
 * each a msgpack map after its size in four bytes. Every case gets a new intake, as a restarted
 * worker does. */
#include <math.h>
#include <stdio.h>

#include "base/check.h"
#include "base/log.h"
#include "engine/sample/candidates.h"
#include "engine/sample/random.h"
#include "ipc/body.h"
#include "worker/request/job.h"
#include "worker/request/values.h"

struct run {
    json_t *test;
    struct bh_job *job;
    uint32_t width;
    float *logits;
    uint32_t *reached; /* by each choice */
    uint32_t *sampled; /* by each choice, in this run */
    int hidden_rows;
    json_t *steps;
    struct bh_error error;
};

static uint32_t number(json_t *object, const char *key)
{
    return (uint32_t)json_integer_value(json_object_get(object, key));
}

static json_t *bytes_of(const struct bh_buffer *buffer)
{
    return json_stringn_nocheck(bh_buffer_slice(buffer).data, buffer->size);
}

static json_t *describe_choice(const struct bh_choice *choice)
{
    json_t *tokens = json_array();
    json_t *boundaries = json_array();
    for (uint32_t at = 0; at < choice->count; at++)
        json_array_append_new(tokens, json_integer(choice->tokens[at]));
    for (uint32_t at = 0; at < choice->boundary_count; at++)
        json_array_append_new(boundaries, json_integer(choice->boundaries[at]));
    return json_pack("{sososi}", "tokens", tokens, "boundaries", boundaries, "unchanged",
                     (int)choice->unchanged);
}

/* Returns whether the job is complete. */
static bool take_output(struct run *run)
{
    struct bh_buffer body = {0};
    struct bh_buffer record = {0};
    bool last = false;
    if (bh_job_take_output(run->job, &body, &record, &last)) {
        json_t *step = json_pack("{soso}", "body", bytes_of(&body), "record", bytes_of(&record));
        if (bh_job_choice_count(run->job))
            json_object_set_new(step, "choice", describe_choice(bh_job_choice(run->job, 0)));
        json_array_append_new(run->steps, step);
    }
    bh_buffer_release(&body);
    bh_buffer_release(&record);
    return last;
}

/* As a GPU does. */
static void hide_all_but_the_best(struct run *run)
{
    struct bh_candidates *set = bh_candidates_open(run->logits, run->width);
    if (!set)
        return;
    size_t count = bh_candidates_rank_best(set, BH_MOST_BEST);
    for (uint32_t id = 0; id < run->width; id++)
        run->logits[id] = -INFINITY;
    for (size_t at = 0; at < count; at++)
        run->logits[set->list[at].id] = set->list[at].logit;
    run->hidden_rows++;
}

/* Noise that depends on the context, as a model's logits do, and the script's token above it. */
static bool advance(struct run *run, uint32_t index, bool best_only)
{
    const struct bh_choice *choice = bh_job_choice(run->job, index);
    struct bh_random_key key = {0};
    for (uint32_t at = 0; at <= choice->wanted; at++)
        key.seed = bh_random_mix(key.seed + (uint64_t)choice->tokens[at] + 1);
    for (uint32_t id = 0; id < run->width; id++)
        run->logits[id] = (float)(8 * bh_random_uniform(key, id));
    if (choice->wanted + 1 == choice->count) {
        json_t *script = json_array_get(json_object_get(run->test, "scripts"), index);
        json_t *token = json_array_get(script, run->sampled[index]++);
        if (token)
            run->logits[json_integer_value(token)] = json_is_null(token) ? NAN : 50;
    }
    if (best_only)
        hide_all_but_the_best(run);
    return bh_job_advance(run->job, index, run->logits, &run->error);
}

/* One step of a scheduler whose cache holds each sequence's first `cached` tokens. */
static bool step(struct run *run, uint32_t index)
{
    const struct bh_choice *choice = bh_job_choice(run->job, index);
    uint32_t *reached = &run->reached[index];
    struct bh_choice_work work = {.seconds = 0.001};
    if (*reached == 0) {
        work.cached = BH_MIN(number(run->test, "cached"), choice->wanted);
        work.recomputed = number(run->test, "recomputed");
    }
    work.computed = BH_MIN(number(run->test, "chunk"), choice->count - *reached - work.cached);
    work.reached = *reached += work.cached + work.computed;
    work.best_only = number(run->test, "hide") && *reached > choice->wanted &&
                     bh_job_best_suffice(run->job, index, *reached - choice->wanted);
    bh_job_note_work(run->job, index, &work);
    while (!choice->finished && choice->wanted < *reached) {
        if (!advance(run, index, work.best_only))
            return false;
        *reached = BH_MIN(*reached, choice->unchanged);
    }
    return true;
}

static bool run_job(struct run *run)
{
    uint32_t count = bh_job_choice_count(run->job);
    run->logits = bh_allocate(run->width, sizeof *run->logits);
    run->reached = bh_allocate(count + 1, sizeof *run->reached);
    run->sampled = bh_allocate(count + 1, sizeof *run->sampled);
    bool going = true;
    while (going && !take_output(run))
        for (uint32_t index = 0; going && index < count; index++)
            going = bh_job_choice(run->job, index)->finished || step(run, index);
    free(run->logits);
    free(run->reached);
    free(run->sampled);
    return going;
}

static json_t *run_case(json_t *test)
{
    struct run run = {.test = test, .steps = json_array(), .width = number(test, "width")};
    struct bh_engine_facts facts = {"llama", "F16", .vocabulary_size = run.width,
                                    .generates = true};
    struct bh_buffer details = {0};
    struct bh_source *source =
        bh_source_open_path(json_string_value(json_object_get(test, "model")), &run.error);
    BH_ASSERT(source);
    struct bh_intake *intake = bh_intake_create(source, &facts, number(test, "context"),
                                                json_object_get(test, "settings"), &run.error);
    if (intake)
        run.job =
            bh_job_create(intake, bh_text_of(json_object_get(test, "body")),
                          bh_text_of(json_object_get(test, "record")), NULL, &details, &run.error);
    bool done = run.job && run_job(&run);
    json_t *result = json_pack("{sosi}", "steps", run.steps, "hidden_rows", run.hidden_rows);
    if (!done)
        json_object_set_new(result, "error",
                            json_pack("{ssssssso}", "code", bh_error_code_name(run.error.code),
                                      "field", run.error.field, "message", run.error.message,
                                      "details", bytes_of(&details)));
    bh_job_destroy(run.job);
    bh_intake_destroy(intake);
    bh_source_destroy(source);
    bh_buffer_release(&details);
    return result;
}

int main(void)
{
    bh_log_configure("probe", BH_LOG_WARNING);
    struct bh_buffer bytes = {0};
    for (uint32_t size; fread(&size, sizeof size, 1, stdin) == 1;) {
        struct bh_error error;
        bh_buffer_truncate(&bytes, 0);
        BH_ASSERT(fread(bh_buffer_extend(&bytes, size), size, 1, stdin) == 1);
        struct bh_slice input = bh_buffer_slice(&bytes);
        json_t *test = bh_body_decode(&input, &error);
        json_t *result = run_case(test);
        bh_buffer_truncate(&bytes, 0);
        BH_ASSERT(bh_body_encode(result, &bytes, &error));
        size = (uint32_t)bytes.size;
        fwrite(&size, sizeof size, 1, stdout);
        fwrite(bytes.data, size, 1, stdout);
        fflush(stdout);
        json_decref(test);
        json_decref(result);
    }
    bh_buffer_release(&bytes);
    return 0;
}
