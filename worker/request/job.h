/* A request's content, as the scheduler sees it: token sequences that want logits, and output to
 * send. Behind this boundary lie templates, samplers, grammars, stop strings and the resume
 * record; before it lie pages, batches and sockets.
 *
 * Several threads may create jobs at once. Afterwards a job belongs to the stepping thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"
#include "engine/engine.h"
#include "engine/format/source.h"
#include "engine/image/picture.h"
#include "engine/text/tokenizer.h"

/* The model's tokenizer, template and defaults. */
struct bh_intake;
struct bh_job;

/* `settings` are the model's (ipc/launch.h). `context` is the limit of one request, which memory
 * may have made lower than the engine's. The source and the facts are borrowed. */
BH_MUST_USE struct bh_intake *bh_intake_create(const struct bh_source *source,
                                               const struct bh_engine_facts *facts,
                                               uint32_t context, json_t *settings,
                                               struct bh_error *error);
void bh_intake_destroy(struct bh_intake *intake);

/* The tokens of a sequence that stand for a picture. */
struct bh_placed_picture {
    const struct bh_picture *picture;
    uint32_t start;
    uint32_t end;
};

/* One of a request's replies, or of the inputs that it wants embedded or ranked. The scheduler only
 * reads it. */
struct bh_choice {
    /* The prompt, then each sampled token. Never more than the context. The array may move. */
    const int32_t *tokens;
    uint32_t count;
    uint32_t prompt_count;
    /* The index of the next token whose logits are wanted; all from there to the end are. It is
     * count - 1 unless the prompt's own probabilities were asked for. Pages from this token on
     * must be computed, not taken from the cache. */
    uint32_t wanted;
    /* The leading tokens that are as they were before the last bh_job_advance(). It is below the
     * former count only after a context shift: all pages from there on are stale. */
    uint32_t unchanged;
    /* Indexes, ascending, where a later request is likely to part from this prompt: the ends of
     * its messages and the start of the generation prompt. */
    const uint32_t *boundaries;
    uint32_t boundary_count;
    const struct bh_placed_picture *pictures; /* in order */
    uint32_t picture_count;
    uint32_t second_part; /* as in struct bh_sequence */
    /* It wants hidden rows in place of logits. From an encoder that pools, the one vector counts as
     * the last token's row. */
    bool embeds;
    bool use_cache; /* false: take no page from the cache */
    bool finished;
};

/* Checks a request against the model, renders and tokenizes it, and replays its resume record if
 * that is not empty. On failure, `details` may get a body for the error message. */
BH_MUST_USE struct bh_job *bh_job_create(struct bh_intake *intake, struct bh_slice body,
                                         struct bh_slice record, const struct bh_progress *progress,
                                         struct bh_buffer *details, struct bh_error *error);
void bh_job_destroy(struct bh_job *job);

/* 0 for a request that needs no step, such as `tokenize`; its output is ready to be taken. */
uint32_t bh_job_choice_count(const struct bh_job *job);
const struct bh_choice *bh_job_choice(const struct bh_job *job, uint32_t index);

enum {
    BH_MOST_DRAFTED = BH_PAGE_TOKENS - 1
};

/* How the next tokens of a choice may be drafted. */
struct bh_draft_wishes {
    /* 0 before its first token. Even if all are accepted, the context does not shift. */
    uint32_t most;
    uint32_t least;         /* a shorter draft is left out */
    float least_confidence; /* of the draft model in a token */
    bool lookup;
    bool adaptive; /* false: drafts are as long as they can be, whatever they cost */
};

struct bh_draft_wishes bh_job_draft_wishes(const struct bh_job *job, uint32_t index);

struct bh_guess {
    int32_t token;    /* BH_NO_TOKEN if the logits allow none */
    float confidence; /* its probability by those logits */
};

/* What the choice would sample from a draft model's logits, after `count` drafted tokens. It uses
 * the draw that the real token will, so that like logits give the same token. The logits are as
 * wide as the model's, may hold -INFINITY, and may be overwritten. */
struct bh_guess bh_job_guess(struct bh_job *job, uint32_t index, const int32_t *drafted,
                             uint32_t count, float *logits);

/* Whether the choice's next `rows` rows of logits matter only in their BH_MOST_BEST largest. */
bool bh_job_best_suffice(const struct bh_job *job, uint32_t index, uint32_t rows);

/* How a choice's tokens came to be in pages, since the last such call. */
struct bh_choice_work {
    uint32_t reached;    /* the leading tokens that are in pages now */
    uint32_t cached;     /* taken from the cache */
    uint32_t computed;   /* run through the model */
    uint32_t recomputed; /* of the latter, those that a worker had computed before it died */
    /* Rows beyond those. Each advance after the step's first says that one was accepted. */
    uint32_t drafted;
    double seconds; /* that the step took */
    bool best_only; /* its logits are as struct bh_sequence's `best_suffice` allows */
};

/* Call after each step that the choice was in, before bh_job_advance(). */
void bh_job_note_work(struct bh_job *job, uint32_t index, const struct bh_choice_work *work);

/* Hands over the logits of token `wanted`, which it may overwrite. After the last token it samples
 * the next one. Different choices, of one job or of several, may advance at once on different
 * threads, unless they embed. False means that the logits are not numbers: fail the job, and
 * publish no page of that step for it. */
BH_MUST_USE bool bh_job_advance(struct bh_job *job, uint32_t index, float *logits,
                                struct bh_error *error);

/* Replaces the buffers' contents with the output since the last call and with what the resume
 * record gains by it. The two must travel in one message. Either may be empty; false if both are.
 * *last says that the request is complete. */
BH_MUST_USE bool bh_job_take_output(struct bh_job *job, struct bh_buffer *body,
                                    struct bh_buffer *record, bool *last);
