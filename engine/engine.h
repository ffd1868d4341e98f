/* The engine as its users see it: load a model, then run steps. It knows nothing of processes or
 * sockets, and owns neither the packed weights nor the cache: its caller maps both.
 *
 * On the CPU, a sequence's logits are bit-identical whatever else is in the batch, however its
 * prompt was cut into steps, and at any number of threads. So are its vectors.
 *
 * Vectors come in one of two ways, as `embedding.is_encoder` says.
 * - An encoder takes whole inputs, up to BH_MOST_WHOLE_SEQUENCES of them in a step, and uses no
 *   cache. It pools by itself, and its vectors take the place of logits: a sequence's `logit_count`
 *   is 1, or with BH_POOLING_NONE its `row_count`.
 * - A decoder runs an input as any prompt, beside other sequences, and gives the hidden rows that
 *   the batch asks for. Its caller pools them: the first token's for CLS, all for the mean, and the
 *   last one's otherwise. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/error.h"
#include "engine/format/source.h"
#include "engine/models/embedding.h"
#include "engine/models/overrides.h"
#include "engine/plan/batch.h"
#include "engine/plan/memory.h"
#include "engine/plan/placement.h"
#include "engine/vision.h"

enum {
    /* Weights leave the GPUs to make room for a context this long, as in llama-server. */
    BH_LEAST_GPU_CONTEXT = 4096
};

struct bh_engine;

struct bh_engine_options {
    int threads;
    uint32_t max_rows;   /* of one step */
    uint32_t max_logits; /* rows of one step that yield logits */
    uint32_t context;    /* the longest sequence; 0 for the model's own */
    bool quantize;       /* pack unquantized matrices as Q8_0 */
    bool no_repack; /* use the matrices where they lie in the file: slower, but needs no copy */
    /* The cache's types: "f16", "q8_0" or "q4_0". NULL is "f16". */
    const char *key_type;
    const char *value_type;
    struct bh_rope_overrides rope;
    bool embeddings; /* even a model that is made to generate gives hidden rows */
    enum bh_pooling pooling;
    const struct bh_source *projector; /* borrowed; NULL for a model without pictures */
    struct bh_vision_options vision;
    struct bh_placement_request placement; /* borrowed during bh_engine_create() */
    /* For GPUs: the most sequences in a step (0: as many as rows), and the recurrent states that
     * placement has to leave room for. */
    uint32_t max_sequences;
    uint32_t least_states;
    /* Another engine whose threads to use, and which outlives this one. May be NULL. */
    struct bh_engine *sibling;
    /* Called, always on the thread that called the engine, many times a second during packing and
     * during a long step. May be NULL. */
    void (*report_progress)(void *context);
    void *progress_context;
};

struct bh_gpu_facts {
    const char *name;
    const char *description;
    size_t memory; /* that the engine may take */
    struct bh_gpu_needs needs;
};

/* The sizes of memory are the host's, but for those in `gpus`. */
struct bh_engine_facts {
    const char *architecture;
    const char *weight_type; /* the one that most weights have, such as "Q4_K" */
    const char *kernels;     /* such as "AVX2" */
    uint64_t parameters;
    uint32_t vocabulary_size; /* the width of a row of logits, if it generates */
    uint32_t width;
    uint32_t trained_context;
    uint32_t context;
    uint32_t window;                   /* tokens that a windowed layer sees, its own included */
    size_t page_bytes[BH_PAGE_GROUPS]; /* multiples of 64; 0 for a group that the model lacks */
    size_t state_bytes;                /* of one sequence's recurrent state; a multiple of 64 */
    size_t packed_bytes;
    size_t mapped_bytes;  /* weights that each step reads from the files themselves */
    size_t scratch_bytes; /* the most that steps use, beside weights and cache */
    /* Covers all but the tokens that the bytes of a page or a state depend on. */
    uint64_t numerics[2];

    bool generates;
    struct bh_embedding_facts embedding;
    /* Of one step. An encoder raises the options', so that an input as long as its context fits. */
    uint32_t max_rows;
    uint32_t max_logits;
    const struct bh_vision_facts *vision; /* NULL without a projector */
    struct bh_placement_facts placement;
    struct bh_gpu_facts gpus[BH_MOST_DEVICES];
    size_t gpu_count;
};

/* The pages that so many tokens need, in any number of sequences up to `parallel`. Each has a
 * window of its own, and a step's rows lie beyond those. */
static inline struct bh_gpu_pools bh_pools_for(const struct bh_engine_facts *facts, size_t tokens,
                                               size_t parallel, size_t max_rows)
{
    size_t pages = bh_divide_up(tokens, BH_PAGE_TOKENS);
    size_t windows = parallel * (bh_divide_up(facts->window, BH_PAGE_TOKENS) + 1) +
                     bh_divide_up(max_rows, BH_PAGE_TOKENS);
    return (struct bh_gpu_pools){{pages, BH_MIN(pages, windows)}};
}

/* The plans of an engine. They share its threads and its packed weights, and each has its own
 * arena, so one may run between the slices of another. */
enum bh_engine_part {
    BH_PART_MODEL,
    BH_PART_VISION,
    BH_ENGINE_PARTS,
};

struct bh_plan;

/* Checks the model and budgets all memory. It is quick, since it reads no matrix. The engine
 * borrows from the source. */
BH_MUST_USE struct bh_engine *bh_engine_create(const struct bh_source *source,
                                               const struct bh_engine_options *options,
                                               struct bh_error *error);
void bh_engine_destroy(struct bh_engine *engine);
const struct bh_engine_facts *bh_engine_facts(const struct bh_engine *engine);

/* Fills `packed_bytes` at `packed`, aligned to 64. The result serves every engine with the same
 * sources, `quantize`, `pooling` and `no_repack`. */
void bh_engine_pack(struct bh_engine *engine, void *packed);
/* Must come before the first step. */
void bh_engine_attach(struct bh_engine *engine, const struct bh_engine_memory *memory);

/* So must this, after that, if there are GPUs: it takes their memory and uploads the weights. */
BH_MUST_USE bool bh_engine_load_gpus(struct bh_engine *engine, const struct bh_gpu_pools *pools,
                                     struct bh_error *error);

/* Allocates nothing. Returns logits, [batch->logit_count][vocabulary_size], which the caller may
 * change until the next step. NULL means that the device is lost, and the engine with it. */
BH_MUST_USE float *bh_engine_step(struct bh_engine *engine, const struct bh_batch *batch,
                                  struct bh_error *error);

/* Copies one slot's recurrent state to another, wherever it lies. Between steps. */
void bh_engine_copy_state(struct bh_engine *engine, uint32_t to, uint32_t from);

/* GPUs work on copies of their parts of pages and states, which these move. They are for an engine
 * with GPUs alone, and for between steps. A failure shows in the next step.
 *
 * No more pages may be held than the pools have. Holding uploads a page unless it is new or still
 * there, and gives its place. A step holds, as new, any page of its own that is not held. */
uint32_t bh_engine_hold_page(struct bh_engine *engine, enum bh_page_group group, uint32_t slot,
                             bool is_new);
/* `is_kept` says that the attached memory has the same bytes, and that they may be held again. */
void bh_engine_release_page(struct bh_engine *engine, enum bh_page_group group, uint32_t slot,
                            bool is_kept);
void bh_engine_load_state(struct bh_engine *engine, uint32_t slot, const void *bytes);
/* These two complete `bytes`, which for a page are its own in the attached memory. One other thread
 * may call them at any time, for what is held and no longer changes. */
BH_MUST_USE bool bh_engine_save_page(struct bh_engine *engine, enum bh_page_group group,
                                     uint32_t place, void *bytes);
BH_MUST_USE bool bh_engine_save_state(struct bh_engine *engine, uint32_t slot, void *bytes);

/* The last step's hidden rows, [batch->hidden_count][embedding.width], until the next step. */
float *bh_engine_hidden(struct bh_engine *engine);

/* A step in slices, with the same result. The batch and its arrays must stay as they are until it
 * ends. Another start or step of the same part abandons it. */
void bh_engine_start(struct bh_engine *engine, enum bh_engine_part part,
                     const struct bh_batch *batch);
/* Works for `seconds` and some milliseconds more. Sets *result to what bh_engine_step() would give
 * once the step has ended, and to NULL before. False means that the device is lost. */
BH_MUST_USE bool bh_engine_advance(struct bh_engine *engine, enum bh_engine_part part,
                                   double seconds, float **result, struct bh_error *error);

/* Runs task(context, 0) to task(context, count - 1) on the engine's threads, between steps. */
void bh_engine_parallel(struct bh_engine *engine, size_t count,
                        void (*task)(void *context, size_t index), void *context);

/* From now on, each step adds the time of op n of the plan to op_seconds[n]. NULL stops that. */
void bh_engine_profile(struct bh_engine *engine, double *op_seconds);
const struct bh_plan *bh_engine_plan(const struct bh_engine *engine);
