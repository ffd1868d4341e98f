/* An engine and a job for the scheduler to drive. The engine's logits are a hash of what it reads
 * from pages and states. The job computes the same hash from its tokens alone, and fails the test
 * on any difference: so a stale, torn or misplaced page cannot go unnoticed. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/check.h"
#include "worker/request/job.h"

enum {
    FAKE_VOCABULARY = 4,    /* each logit carries 16 bits of the hash */
    FAKE_NAN_TOKEN = 50001, /* its logits are not numbers */
    FAKE_OUTPUT_BYTES = 10,
};

struct fake_family {
    const char *name;
    uint32_t window;
    bool has_pages;
    bool has_state;
};

/* As qwen2, gemma3, mamba, and jamba or qwen35; one with all of it, and one with windows alone. */
extern const struct fake_family fake_families[6];
#define FAKE_PLAIN (&fake_families[0])
#define FAKE_WINDOWED (&fake_families[1])
#define FAKE_RECURRENT (&fake_families[2])
#define FAKE_HYBRID (&fake_families[3])

struct bh_engine {
    struct bh_engine_facts facts;
    struct bh_engine_memory memory;
    struct fake_gpu *gpu; /* or NULL */
    uint32_t max_rows;
    uint32_t max_logits;
    float *logits;
    bool dies;                     /* in the next step, after it has written some rows */
    void (*during)(void *context); /* called within each step, unless NULL */
    void *context;
    uint32_t last_rows;
    uint32_t last_sequences;
    uint64_t rows;
    uint64_t steps;

    float *hidden;                    /* as the logits */
    const struct bh_picture *picture; /* that is being encoded */
    float *picture_rows;
    uint32_t slices_left;
};

void fake_engine_init(struct bh_engine *engine, const struct fake_family *family, uint32_t max_rows,
                      uint32_t max_logits);

uint64_t fake_mix(uint64_t value);

/* The token that a picture's row acts as. */
int32_t fake_picture_token(const struct bh_picture *picture, uint32_t row);

/* What a row sees of the rows before it. */
struct fake_view {
    uint64_t all;
    uint64_t window;
    uint64_t state;
};

/* The model: a row's value, which is at once its key, its new state and its logits. */
uint64_t fake_row(const struct bh_engine_facts *facts, struct fake_view view, int32_t token,
                  uint32_t position);

struct fake_choice {
    struct bh_choice choice;
    bh_token_list tokens;
    BH_LIST(uint64_t) values; /* of the rows that it has checked or passed */
    struct fake_view view;
    struct bh_placed_picture pictures[5];
    uint32_t generated;
    uint32_t checked; /* rows of logits */
    uint32_t shifts;
    uint64_t cached;
    uint64_t computed;
    uint64_t prompt_computed;
    uint64_t recomputed;
    uint64_t drafted;
};

struct fake_request {
    const int32_t *prompt;
    uint32_t count;
    uint32_t reply;
    uint32_t choices; /* 1 unless given */
    const uint32_t *boundaries;
    uint32_t boundary_count;
    bool echo;
    bool cold;
    bool embeds;       /* then `reply` is 0 */
    uint32_t pictures; /* chooses those at the start of the prompt; 0 for none */
    const char *client;
    int32_t priority;
    int64_t credits; /* plenty unless given */
    uint64_t seed;
    uint32_t period; /* unless 0, a reply's token is the one so far back, but for `slips` in 16 */
    uint32_t slips;
    struct bh_draft_wishes drafts;
};

/* It outlives workers, as a request and its resume record do. */
struct bh_job {
    const struct bh_engine_facts *facts;
    uint32_t context;
    struct fake_request request;
    struct fake_choice *choices;
    uint32_t unsent;

    /* The broker's side. */
    uint64_t id;
    int64_t credits;
    uint64_t work_done;
    bool suspect;
    uint64_t suspect_until;
    bool in_worker;
    bool ended;
    bool cancelled;
    uint64_t ended_at; /* a step's number */
    enum bh_error_code error;
};

struct bh_job *fake_job_create(const struct bh_engine_facts *facts, uint32_t context,
                               struct fake_request request);
void fake_job_free(struct bh_job *job);
