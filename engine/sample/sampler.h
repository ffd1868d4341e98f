/* Chooses a token from logits, as docs/sampling.md describes. The choice is a function of the
 * settings, the tokens so far, the random key and one scalar, so a reply needs no sampler state
 * beyond what a resume record can carry. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "engine/sample/candidates.h"
#include "engine/sample/random.h"

enum bh_stage {
    BH_STAGE_PENALTIES,
    BH_STAGE_DRY,
    BH_STAGE_TOP_N_SIGMA,
    BH_STAGE_TOP_K,
    BH_STAGE_TYPICAL,
    BH_STAGE_TOP_P,
    BH_STAGE_MIN_P,
    BH_STAGE_XTC,
    BH_STAGE_TEMPERATURE,
    BH_STAGE_COUNT,
};

enum {
    BH_MOST_STAGES = 32
};

/* At or below this temperature, only the likeliest token is left. */
#define BH_COLDEST 1e-6

/* Takes any of llama-server's spellings, or its letter. BH_STAGE_COUNT if there is none such. */
enum bh_stage bh_stage_from_name(struct bh_slice name);

struct bh_bias {
    int32_t token;
    float bias; /* -INFINITY bans the token */
};

/* The numbers are finite, and are named as the request's fields are. Arrays are borrowed. */
struct bh_sampler {
    enum bh_stage stages[BH_MOST_STAGES];
    size_t stage_count;
    const struct bh_bias *biases;
    size_t bias_count;

    double temperature;
    double dynatemp_range;
    double dynatemp_exponent;
    int64_t top_k;
    double top_p;
    double min_p;
    int64_t min_keep;
    double typical_p;
    double top_n_sigma;
    double xtc_probability;
    double xtc_threshold;

    double repeat_penalty;
    int64_t repeat_last_n;
    double presence_penalty;
    double frequency_penalty;

    double dry_multiplier;
    double dry_base;
    int64_t dry_allowed_length;
    int64_t dry_penalty_last_n;
    const struct bh_slice *breakers; /* none is empty */
    size_t breaker_count;
    /* A token's text, in which breakers are looked for. */
    struct bh_slice (*piece)(const void *context, int32_t token);
    const void *piece_context;

    int64_t mirostat;
    double mirostat_tau;
    double mirostat_eta;
};

struct bh_sampler_step {
    const int32_t *history; /* the prompt, then the reply so far */
    size_t history_count;
    struct bh_random_key key;
    /* Mirostat's bound on surprise, in bits, which each step updates. It starts at twice tau. */
    float mu;
};

/* Returns false if every token is banned. Otherwise the set is left as the distribution that
 * *chosen was drawn from. */
bool bh_sampler_choose(const struct bh_sampler *sampler, struct bh_sampler_step *step,
                       struct bh_candidates *set, struct bh_candidate *chosen);

/* Whether this step and so many later ones, whatever they choose, are sure to come out the same
 * from only the `depth` largest logits of each row. `depth` is at most 128. */
bool bh_sampler_stays_within(const struct bh_sampler *sampler, const struct bh_sampler_step *step,
                             size_t later_steps, size_t depth);
