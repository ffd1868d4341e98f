/* The packed weights, in the memfd that the broker holds. One worker fills and seals it; every
 * worker, that one included, then maps it read-only. */
#pragma once

#include "base/error.h"
#include "engine/engine.h"
#include "engine/text/tokenizer.h"

struct bh_weights {
    void *bytes; /* NULL if the engine packs nothing */
    size_t size;
};

/* The draft model, which may be NULL, has its weights after the model's. */
size_t bh_weights_draft_offset(const struct bh_engine *engine);
size_t bh_weights_bytes(const struct bh_engine *engine, const struct bh_engine *draft);

/* Does nothing if a worker before this one got as far as the seals. */
BH_MUST_USE bool bh_weights_pack(int descriptor, struct bh_engine *engine, struct bh_engine *draft,
                                 struct bh_error *error);

BH_MUST_USE bool bh_weights_map(struct bh_weights *weights, int descriptor, size_t packed_bytes,
                                struct bh_error *error);
/* Maps all pages now, which costs far less than a fault for each in the first step. */
void bh_weights_prefault(const struct bh_weights *weights, const struct bh_progress *progress);
void bh_weights_unmap(struct bh_weights *weights);
