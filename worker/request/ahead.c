/* What a reply can say of tokens that it has yet to sample. Nothing here changes its output. */
#include <math.h>

#include "base/check.h"
#include "worker/request/choice.h"

enum {
    RIVALS = 16 /* the likeliest tokens, among which a guess's confidence is measured */
};

bool bh_generation_best_suffice(const struct bh_generation *reply, uint32_t rows)
{
    const struct bh_request *request = reply->rules->request;
    const struct bh_choice *choice = &reply->choice;
    /* The prompt's tokens, and those that end reasoning, are scored wherever they rank. */
    bool scores_all = request->logprobs >= 0 &&
                      (!request->post_sampling_probs || request->reasoning_budget >= 0 ||
                       choice->wanted + 1 < choice->count);
    /* Logits that stand for no token may be among the largest. */
    uint32_t padding =
        request->intake->facts->vocabulary_size - (uint32_t)request->intake->token_count;
    return !reply->matcher && !scores_all && padding < BH_MOST_BEST &&
           bh_sampler_stays_within(&reply->rules->sampler,
                                   &(struct bh_sampler_step){choice->tokens, choice->count},
                                   rows - 1, BH_MOST_BEST - padding);
}

struct bh_draft_wishes bh_generation_draft_wishes(const struct bh_generation *reply)
{
    const struct bh_request *request = reply->rules->request;
    uint32_t context = BH_MIN(request->context, request->intake->context);
    /* A step yields one token more than it accepts. */
    uint64_t room = BH_MIN(reply->rules->most_tokens - reply->timings.predicted,
                           context - BH_MIN(reply->choice.count, context));
    uint64_t most = reply->timings.predicted && room ? BH_MIN(room - 1, BH_MOST_DRAFTED) : 0;
    return (struct bh_draft_wishes){
        .most = (uint32_t)BH_MIN((uint64_t)BH_MAX(request->draft_max, 0), most),
        .least = (uint32_t)BH_MIN((uint64_t)BH_MAX(request->draft_min, 0), most),
        .least_confidence = (float)request->draft_p_min,
        .lookup = request->draft_lookup,
        .adaptive = request->draft_adaptive,
    };
}

static float confidence_in(int32_t token, const struct bh_candidate *rivals, size_t count)
{
    float own = 0;
    float total = 0;
    for (size_t at = 0; at < count; at++) {
        float weight = expf(rivals[at].logit - rivals[0].logit);
        own += rivals[at].id == token ? weight : 0;
        total += weight;
    }
    return own / total;
}

/* A grammar is left out, since it cannot take tokens back. */
struct bh_guess bh_generation_guess(struct bh_generation *reply, const int32_t *drafted,
                                    uint32_t count, float *logits)
{
    const struct bh_rules *rules = reply->rules;
    struct bh_candidates *set =
        bh_candidates_open_best(logits, (size_t)rules->request->intake->token_count);
    if (!set)
        return (struct bh_guess){BH_NO_TOKEN};
    struct bh_candidate rivals[RIVALS];
    size_t rival_count = bh_candidates_rank_best(set, RIVALS);
    memcpy(rivals, set->list, rival_count * sizeof *rivals);

    /* Penalties see the draft in the spare room after the reply's tokens. */
    BH_ASSERT(reply->tokens.count == reply->choice.count);
    reply->choice.tokens = BH_LIST_RESERVE(&reply->tokens, count);
    memcpy(reply->tokens.items + reply->tokens.count, drafted, count * sizeof *drafted);
    struct bh_sampler_step step = bh_generation_sampler_step(reply, count);
    struct bh_candidate chosen;
    if (!bh_sampler_choose(&rules->sampler, &step, set, &chosen))
        return (struct bh_guess){BH_NO_TOKEN};
    return (struct bh_guess){chosen.id, confidence_in(chosen.id, rivals, rival_count)};
}
