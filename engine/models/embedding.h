/* What a model makes of its hidden rows, other than logits. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum bh_pooling {
    BH_POOLING_OF_MODEL, /* only as a wish: whichever the model's files name */
    BH_POOLING_NONE,     /* a vector for each token */
    BH_POOLING_MEAN,
    BH_POOLING_CLS,
    BH_POOLING_LAST,
    BH_POOLING_RANK, /* a score for a pair of texts */
};

/* As --pooling spells them. */
static const char *const bh_pooling_names[] = {"", "none", "mean", "cls", "last", "rank"};

struct bh_embedding_facts {
    /* Of a vector, which is not normalized; 0 if the model gives none. With BH_POOLING_RANK, a
     * vector's first element is the score. */
    uint32_t width;
    enum bh_pooling pooling;
    bool is_encoder;
};
