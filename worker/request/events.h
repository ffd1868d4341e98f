/* Packs the events of one choice (docs/protocol.md) straight into a buffer that is used again. */
#pragma once

#include "engine/sample/candidates.h"
#include "worker/request/rules.h"

struct bh_events {
    struct bh_buffer bytes;
    uint32_t count;
    uint32_t choice;
    bool muted; /* during a replay: the client has these events already */
};

struct bh_timings {
    uint64_t cached;
    uint64_t computed;
    uint64_t prompt_microseconds;
    uint64_t predicted;
    uint64_t predicted_microseconds;
    uint64_t recomputed;
    uint64_t drafted;
    uint64_t accepted;
};

/* A token's place in a distribution. A log-probability is a logit minus the normalizer. */
struct bh_scores {
    float logit;
    double normalizer;
    const struct bh_candidate *top;
    size_t top_count;
};

struct bh_token_event {
    const struct bh_rules *rules;
    int32_t id;
    bool in_prompt;
    bool with_piece;
    bool with_scores;
    const struct bh_scores *scores;   /* NULL for a prompt's first token */
    const struct bh_timings *timings; /* may be NULL */
};

struct bh_finish_event {
    const char *reason;
    const struct bh_slice *stop; /* may be NULL */
    uint64_t reasoning_tokens;
    bool truncated;
    uint64_t dropped_tokens;
    const struct bh_timings *timings;
};

void bh_events_progress(struct bh_events *events, size_t total, const struct bh_timings *timings);
void bh_events_token(struct bh_events *events, const struct bh_token_event *token);
/* `type` is "text" or "reasoning". */
void bh_events_text(struct bh_events *events, const char *type, struct bh_slice text);
void bh_events_call(struct bh_events *events, uint32_t index, struct bh_slice id,
                    struct bh_slice name);
void bh_events_arguments(struct bh_events *events, uint32_t index, struct bh_slice text);
void bh_events_finish(struct bh_events *events, const struct bh_finish_event *finish);
