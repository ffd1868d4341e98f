/* One reply in the making. Each change to it becomes an entry of the resume record, and is
 * applied by the same code that replays a record, so a resumed reply cannot differ. */
#pragma once

#include "worker/request/prompt.h"
#include "worker/request/record.h"
#include "worker/request/stream.h"

struct bh_generation {
    struct bh_choice choice;
    const struct bh_rules *rules;
    const struct bh_prompt *prompt;
    bh_token_list tokens;        /* empty until the first is sampled: choices share their prompt */
    bh_placed_pictures pictures; /* likewise */
    uint32_t echoed;             /* tokens of the prompt */

    /* Of the step at hand. */
    bool best_only;
    bool has_draft;
    bool has_sampled;

    float mu;
    struct bh_matcher *matcher; /* may be NULL */
    uint64_t reasoning_tokens;
    bh_token_list closing; /* what ends reasoning once its budget is spent */
    size_t closing_sent;

    bool reached_limit; /* of the context */
    uint64_t dropped;
    struct bh_timings timings;
    uint64_t unrecorded_microseconds;

    struct bh_stream stream;
    struct bh_events events; /* these two hold what was not taken yet */
    struct bh_buffer record;
};

/* `text` is a chat's prompt. The reply must not move afterwards. */
void bh_generation_open(struct bh_generation *reply, uint32_t index, const struct bh_rules *rules,
                        const struct bh_prompt *prompt, struct bh_marked_text text);
/* Accepts all zeros. */
void bh_generation_release(struct bh_generation *reply);

/* For the token so far beyond the next. */
struct bh_sampler_step bh_generation_sampler_step(const struct bh_generation *reply,
                                                  uint32_t ahead);
void bh_generation_note_work(struct bh_generation *reply, const struct bh_choice_work *work);
BH_MUST_USE bool bh_generation_advance(struct bh_generation *reply, float *logits,
                                       struct bh_error *error);
/* Applies an entry without emitting anything. */
BH_MUST_USE bool bh_generation_replay(struct bh_generation *reply, const struct bh_entry *entry,
                                      struct bh_error *error);
/* A request keeps the context that it began with, which a reload may since have lowered. */
BH_MUST_USE bool bh_generation_check_room(const struct bh_generation *reply,
                                          struct bh_error *error);

/* ahead.c, for the like-named calls of job.h. */
bool bh_generation_best_suffice(const struct bh_generation *reply, uint32_t rows);
struct bh_draft_wishes bh_generation_draft_wishes(const struct bh_generation *reply);
struct bh_guess bh_generation_guess(struct bh_generation *reply, const int32_t *drafted,
                                    uint32_t count, float *logits);
