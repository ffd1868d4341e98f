/* How far down a row's ranking a sampler can look.
 *
 * Stages that lower n tokens move no other token up by more than n places. So a cut to the first k
 * that follows them sees only the k + n largest raw logits, and no later stage sees others. */
#include <math.h>

#include "base/check.h"
#include "engine/sample/sampler.h"

enum {
    MOST_COUNTED = 128, /* distinct tokens in a window; no caller's depth is greater */
    PLACES = 2 * MOST_COUNTED,
};

/* What a stage does to the ranking. */
enum effect {
    KEEPS_ORDER, /* and at most drops a tail that the best logits alone decide */
    LOWERS,      /* `count` tokens at most */
    CUTS,        /* to `count` tokens at most */
    TRIMS,       /* a tail that depends on all logits, but never the first token */
    NEEDS_ALL,
};

struct action {
    enum effect effect;
    size_t count;
};

struct history {
    const int32_t *tokens;
    size_t count;
    size_t unknown; /* tokens that may follow */
};

/* The distinct tokens that a window holds now or may come to hold. */
static struct action lowers_window(struct history history, int64_t last_n)
{
    size_t size = last_n < 0 ? SIZE_MAX : (size_t)last_n;
    uint32_t seen[PLACES] = {0}; /* a token + 1 */
    size_t count = 0;
    size_t start = history.count - BH_MIN(size, history.count);
    for (size_t at = start; at < history.count && count < MOST_COUNTED; at++) {
        uint32_t key = (uint32_t)history.tokens[at] + 1;
        size_t place = key * 2654435761u >> 24;
        while (seen[place] && seen[place] != key)
            place = (place + 1) % PLACES;
        count += !seen[place];
        seen[place] = key;
    }
    return (struct action){size ? LOWERS : KEEPS_ORDER, BH_MIN(count + history.unknown, size)};
}

static struct action only_if(bool is_active, enum effect effect, size_t count)
{
    return (struct action){is_active ? effect : KEEPS_ORDER, count};
}

static struct action action_of(const struct bh_sampler *sampler, enum bh_stage stage,
                               struct history history)
{
    switch (stage) {
    case BH_STAGE_PENALTIES: {
        double least = fmin(sampler->presence_penalty, sampler->frequency_penalty);
        double most = fmax(sampler->presence_penalty, sampler->frequency_penalty);
        if (sampler->repeat_penalty < 1 || least < 0)
            return only_if(sampler->repeat_last_n != 0, NEEDS_ALL, 0);
        bool is_active = sampler->repeat_penalty > 1 || most > 0;
        return lowers_window(history, is_active ? sampler->repeat_last_n : 0);
    }
    case BH_STAGE_DRY: {
        bool is_active = sampler->dry_multiplier > 0 && sampler->dry_base >= 1;
        return lowers_window(history, is_active ? sampler->dry_penalty_last_n : 0);
    }
    case BH_STAGE_TOP_N_SIGMA:
        return only_if(sampler->top_n_sigma > 0, TRIMS, 0);
    case BH_STAGE_TOP_K:
        return only_if(sampler->top_k > 0, CUTS, (size_t)sampler->top_k);
    case BH_STAGE_TYPICAL:
        return only_if(sampler->typical_p < 1, NEEDS_ALL, 0);
    case BH_STAGE_TOP_P:
        return only_if(sampler->top_p < 1, TRIMS, 0);
    case BH_STAGE_XTC:
        return only_if(sampler->xtc_probability > 0 && sampler->xtc_threshold <= 0.5, NEEDS_ALL, 0);
    case BH_STAGE_TEMPERATURE:
        if (sampler->dynatemp_range > 0)
            return (struct action){TRIMS};
        return only_if(sampler->temperature <= BH_COLDEST, CUTS, 1);
    default:
        return (struct action){KEEPS_ORDER};
    }
}

bool bh_sampler_stays_within(const struct bh_sampler *sampler, const struct bh_sampler_step *step,
                             size_t later_steps, size_t depth)
{
    BH_ASSERT(depth <= MOST_COUNTED);
    size_t lowered = 0;
    for (size_t at = 0; at < sampler->bias_count; at++) {
        lowered += sampler->biases[at].bias < 0;
        if (sampler->biases[at].bias > 0 || lowered >= depth)
            return false;
    }
    if (sampler->mirostat)
        return sampler->temperature <= BH_COLDEST && lowered < depth;

    struct history history = {step->history, step->history_count, later_steps};
    bool is_trimmed = false; /* so that only the first token is certain */
    for (size_t at = 0; at < sampler->stage_count; at++) {
        struct action action = action_of(sampler, sampler->stages[at], history);
        if (action.effect == NEEDS_ALL || (action.effect == LOWERS && is_trimmed))
            return false;
        if (action.effect == CUTS && lowered + action.count <= depth &&
            (!is_trimmed || action.count == 1))
            return true;
        lowered += action.effect == LOWERS ? action.count : 0;
        is_trimmed |= action.effect == TRIMS;
    }
    return false;
}
