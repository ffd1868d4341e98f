/* The passes that touch every logit, a block at a time. They are plain loops of fixed length, which
 * compilers vectorize without reordering any sum, so every instruction set gives the same bits. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    BH_BLOCK = 128
};

/* Changed logits are kept within this, so that their squares can still be summed. */
#define BH_LOGIT_LIMIT 1e15f

/* Sums over the logits above -INFINITY, where a depth is a logit minus the row's highest. */
struct bh_mass {
    double total;    /* of exp(depth) */
    double weighted; /* of depth * exp(depth) */
};

struct bh_moments {
    double count;
    double depths;
    double squares;
};

/* Each of these reads `size` logits, at most a block. */
float bh_block_peak(const float *logits, size_t size);
struct bh_mass bh_block_mass(const float *logits, size_t size, float peak);
struct bh_moments bh_block_moments(const float *logits, size_t size, float peak);

/* These take a whole row. The first fills each block's highest logit, and returns whether all
 * logits are finite. The second leaves -INFINITY as it is. */
bool bh_row_peaks(const float *logits, size_t size, float *peaks);
void bh_row_scale(float *logits, size_t size, float factor);
/* False for a NaN too. */
bool bh_row_is_below_infinity(const float *logits, size_t size);

static inline float bh_logit_limit(float logit)
{
    logit = logit > BH_LOGIT_LIMIT ? BH_LOGIT_LIMIT : logit;
    return logit < -BH_LOGIT_LIMIT ? -BH_LOGIT_LIMIT : logit;
}
