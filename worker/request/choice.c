/* Samples a reply's tokens, and follows them through the grammar, the budgets and the context. */
#include "worker/request/choice.h"

#include <math.h>

#include "base/check.h"
#include "worker/request/pictures.h"

void bh_generation_open(struct bh_generation *reply, uint32_t index, const struct bh_rules *rules,
                        const struct bh_prompt *prompt, struct bh_marked_text text)
{
    const struct bh_request *request = rules->request;
    uint32_t count = (uint32_t)prompt->tokens.count;
    *reply = (struct bh_generation){
        .rules = rules,
        .prompt = prompt,
        .mu = (float)(2 * rules->sampler.mirostat_tau),
        .matcher = rules->grammar ? bh_matcher_create(rules->grammar) : NULL,
        .dropped = prompt->dropped,
        .events.choice = index,
    };
    reply->choice = (struct bh_choice){
        .tokens = prompt->tokens.items,
        .count = count,
        .prompt_count = count,
        .wanted = request->echo && request->logprobs >= 0 ? 0 : count - 1,
        .unchanged = count,
        .boundaries = prompt->boundaries.items,
        .boundary_count = (uint32_t)prompt->boundaries.count,
        .pictures = prompt->pictures.items,
        .picture_count = (uint32_t)prompt->pictures.count,
        .use_cache = request->cache_prompt,
    };
    bh_stream_open(&reply->stream, rules, text, &reply->events);
}

void bh_generation_release(struct bh_generation *reply)
{
    free(reply->tokens.items);
    free(reply->pictures.items);
    free(reply->closing.items);
    bh_matcher_destroy(reply->matcher);
    bh_stream_release(&reply->stream);
    bh_buffer_release(&reply->events.bytes);
    bh_buffer_release(&reply->record);
}

static void record(struct bh_generation *reply, struct bh_entry entry)
{
    entry.choice = reply->events.choice;
    bh_record_write_entry(&reply->record, &entry);
}

static struct bh_token_event token_event(const struct bh_generation *reply, int32_t token,
                                         const struct bh_scores *scores)
{
    const struct bh_request *request = reply->rules->request;
    return (struct bh_token_event){
        .rules = reply->rules,
        .id = token,
        .with_piece = request->echo || request->logprobs >= 0,
        .with_scores = request->logprobs >= 0,
        .scores = scores,
    };
}

static void echo_next(struct bh_generation *reply, const struct bh_scores *scores)
{
    int32_t token = reply->prompt->tokens.items[reply->echoed++];
    struct bh_token_event event = token_event(reply, token, scores);
    event.in_prompt = true;
    bh_events_token(&reply->events, &event);
}

static uint64_t prompt_tokens_done(const struct bh_generation *reply)
{
    return reply->timings.cached + reply->timings.computed;
}

static void apply_prompt_work(struct bh_generation *reply, const uint64_t *values)
{
    const struct bh_request *request = reply->rules->request;
    reply->timings.cached += values[0];
    reply->timings.computed += values[1];
    reply->timings.prompt_microseconds += values[2];
    if (values[0] + values[1] == 0)
        return;
    if (request->return_progress)
        bh_events_progress(&reply->events, reply->prompt->tokens.count, &reply->timings);
    /* With probabilities, the other tokens wait for their logits. */
    uint64_t end = request->logprobs >= 0 ? 1 : prompt_tokens_done(reply);
    while (request->echo && reply->echoed < end)
        echo_next(reply, NULL);
}

static void apply_draft(struct bh_generation *reply, const uint64_t *values)
{
    reply->timings.drafted += values[0];
    reply->timings.accepted += values[1];
}

static void count_draft(struct bh_generation *reply, uint32_t drafted, uint32_t accepted)
{
    struct bh_entry entry = {BH_ENTRY_DRAFT, .values = {drafted, accepted}};
    record(reply, entry);
    apply_draft(reply, entry.values);
}

void bh_generation_note_work(struct bh_generation *reply, const struct bh_choice_work *work)
{
    if (reply->choice.finished)
        return;
    reply->best_only = work->best_only;
    reply->has_draft = work->drafted > 0;
    reply->has_sampled = false;
    if (work->drafted)
        count_draft(reply, work->drafted, 0);
    if (work->recomputed) {
        reply->timings.recomputed += work->recomputed;
        record(reply, (struct bh_entry){BH_ENTRY_RECOMPUTED, .values = {work->recomputed}});
    }
    uint64_t microseconds = (uint64_t)llround(fmax(work->seconds, 0) * 1e6);
    if (reply->timings.predicted) {
        reply->unrecorded_microseconds += microseconds;
        return;
    }
    /* Each token of the prompt counts once, by how it first came to be in a page. */
    uint64_t done = prompt_tokens_done(reply);
    uint64_t reached = BH_MIN(work->reached, reply->prompt->tokens.count);
    uint64_t added = reached - BH_MIN(done, reached);
    uint64_t computed = BH_MIN(work->computed, added);
    struct bh_entry entry = {BH_ENTRY_PROMPT, .values = {added - computed, computed, microseconds}};
    record(reply, entry);
    apply_prompt_work(reply, entry.values);
}

static void finish(struct bh_generation *reply, const char *reason, const struct bh_slice *stop)
{
    struct bh_reply_parser *parser = reply->stream.parser;
    bh_stream_finish(&reply->stream);
    if (parser && bh_reply_parser_calls(parser) && strcmp(reason, "end") == 0)
        reason = "tool_calls";
    struct bh_finish_event event = {
        .reason = reason,
        .stop = stop,
        .reasoning_tokens = reply->reasoning_tokens,
        .truncated = reply->dropped || reply->reached_limit,
        .dropped_tokens = reply->dropped,
        .timings = &reply->timings,
    };
    bh_events_finish(&reply->events, &event);
    reply->choice.finished = true;
}

static void finish_without_token(struct bh_generation *reply)
{
    /* Clients take "end" to mean that a constrained reply is whole. */
    bool is_whole = !reply->matcher || bh_matcher_may_end(reply->matcher);
    finish(reply, reply->rules->most_tokens && is_whole ? "end" : "length", NULL);
}

/* Drops the older half of what follows the pinned tokens, and all of a picture that it touches. */
static void shift(struct bh_generation *reply)
{
    struct bh_choice *choice = &reply->choice;
    uint32_t kept = reply->prompt->pinned;
    uint32_t end = kept + (choice->count - kept) / 2;
    bh_pictures_drop(&reply->pictures, &kept, &end);
    choice->pictures = reply->pictures.items;
    choice->picture_count = (uint32_t)reply->pictures.count;
    uint32_t dropped = BH_MIN(end, choice->count) - kept;
    int32_t *gap = reply->tokens.items + kept;
    memmove(gap, gap + dropped, (choice->count - kept - dropped) * sizeof *gap);
    reply->tokens.count -= dropped;
    reply->dropped += dropped;
    choice->unchanged = kept;
    if (choice->prompt_count > kept)
        choice->prompt_count -= BH_MIN(dropped, choice->prompt_count - kept);
    while (choice->boundary_count && choice->boundaries[choice->boundary_count - 1] > kept)
        choice->boundary_count--;
}

static void append(struct bh_generation *reply, int32_t token)
{
    struct bh_choice *choice = &reply->choice;
    if (!reply->tokens.count) {
        BH_LIST_RESERVE(&reply->tokens, choice->count + 1);
        memcpy(reply->tokens.items, choice->tokens, choice->count * sizeof *choice->tokens);
        reply->tokens.count = choice->count;
        for (uint32_t at = 0; at < choice->picture_count; at++)
            BH_LIST_PUSH(&reply->pictures, choice->pictures[at]);
    }
    if (choice->count == reply->rules->request->context) {
        if (choice->finished)
            return;
        shift(reply);
    }
    BH_LIST_PUSH(&reply->tokens, token);
    choice->tokens = reply->tokens.items;
    choice->count = (uint32_t)reply->tokens.count;
    choice->wanted = choice->count - 1;
}

static const char *reasoning_end(const struct bh_generation *reply)
{
    return reply->stream.parser ? bh_reply_parser_reasoning_end(reply->stream.parser) : NULL;
}

/* The token that the reasoning budget asks for now, or BH_NO_TOKEN. */
static int32_t closing_token(struct bh_generation *reply)
{
    const struct bh_request *request = reply->rules->request;
    if (reply->closing_sent > 0 && reply->closing_sent < reply->closing.count)
        return reply->closing.items[reply->closing_sent];
    reply->closing_sent = 0;
    const char *text = reasoning_end(reply);
    uint64_t grace = reply->stream.unfinished.size ? 3 : 0; /* to finish a character */
    if (!text || request->reasoning_budget < 0 ||
        reply->reasoning_tokens < (uint64_t)request->reasoning_budget + grace)
        return BH_NO_TOKEN;
    reply->closing.count = 0;
    struct bh_error ignored;
    bool encoded =
        bh_tokenizer_encode(request->intake->tokenizer, (struct bh_marked_text){bh_slice_of(text)},
                            BH_ENCODE_PARSE_SPECIAL, NULL, &reply->closing, &ignored);
    return encoded && reply->closing.count ? reply->closing.items[0] : BH_NO_TOKEN;
}

static bool may_shift(const struct bh_request *request)
{
    return request->context_shift && request->max_tokens != BH_UNTIL_CONTEXT_IS_FULL;
}

static bool pass_grammar(struct bh_generation *reply, int32_t token)
{
    return !reply->matcher || bh_rules_is_end(reply->rules, token) ||
           bh_matcher_accept(reply->matcher, token);
}

static void apply_token(struct bh_generation *reply, int32_t token, uint64_t microseconds,
                        const struct bh_scores *scores)
{
    const struct bh_rules *rules = reply->rules;
    const struct bh_request *request = rules->request;
    bool is_end = bh_rules_is_end(rules, token);
    reply->closing_sent = token == closing_token(reply) ? reply->closing_sent + 1 : 0;
    reply->reasoning_tokens += reasoning_end(reply) != NULL;
    reply->timings.predicted++;
    reply->timings.predicted_microseconds += microseconds;

    struct bh_token_event event = token_event(reply, token, scores);
    event.timings = request->timings_per_token ? &reply->timings : NULL;
    bh_events_token(&reply->events, &event);
    const struct bh_slice *stop = is_end ? NULL : bh_rules_stop_token(rules, token);
    if (!stop) {
        bh_stream_feed(&reply->stream, bh_rules_text(rules, token));
        stop = reply->stream.stop;
    }

    if (stop || is_end) {
        finish(reply, stop ? "stop" : "end", stop);
    } else if (reply->timings.predicted >= rules->most_tokens) {
        finish(reply, "length", NULL);
    } else if (!may_shift(request) && reply->choice.count + 1 >= request->context) {
        reply->reached_limit = true;
        finish(reply, "length", NULL);
    }
    append(reply, token);
}

/* What the record keeps of a token's effect, which began with `emitted` bytes out. */
static uint64_t outcome(const struct bh_generation *reply, uint64_t emitted)
{
    return (reply->stream.emitted - emitted) * 2 + reply->choice.finished;
}

static struct bh_scores score(const struct bh_generation *reply, struct bh_candidates *set,
                              float logit)
{
    struct bh_scores scores = {logit, bh_candidates_normalizer(set)};
    scores.top_count = bh_candidates_rank_best(set, (size_t)reply->rules->request->logprobs);
    scores.top = set->list;
    return scores;
}

struct bh_sampler_step bh_generation_sampler_step(const struct bh_generation *reply, uint32_t ahead)
{
    return (struct bh_sampler_step){
        .history = reply->choice.tokens,
        .history_count = reply->choice.count + ahead,
        .key = {reply->rules->seed, reply->events.choice,
                (uint32_t)reply->timings.predicted + ahead},
        .mu = reply->mu,
    };
}

/* Returns false if no token is possible. */
static bool choose(struct bh_generation *reply, struct bh_candidates *set,
                   struct bh_candidate *chosen)
{
    const struct bh_rules *rules = reply->rules;
    int32_t forced = closing_token(reply);
    if (forced != BH_NO_TOKEN && (size_t)forced < set->size &&
        (!reply->matcher || bh_matcher_allows(reply->matcher, forced))) {
        *chosen = set->list[0] = (struct bh_candidate){set->logits[forced], forced};
        bh_candidates_keep(set, 0, 1);
        return true;
    }
    if (reply->matcher) {
        if (!bh_matcher_apply(reply->matcher, set->logits))
            return false;
        bh_candidates_rescan(set);
    }
    struct bh_sampler_step step = bh_generation_sampler_step(reply, 0);
    if (!bh_sampler_choose(&rules->sampler, &step, set, chosen))
        return false;
    if (step.mu != reply->mu) {
        uint32_t bits;
        memcpy(&bits, &step.mu, sizeof bits);
        record(reply, (struct bh_entry){BH_ENTRY_MU, .values = {bits}});
        reply->mu = step.mu;
    }
    return true;
}

static void sample(struct bh_generation *reply, struct bh_candidates *set)
{
    const struct bh_request *request = reply->rules->request;
    bool scores_model = request->logprobs >= 0 && !request->post_sampling_probs;
    if (scores_model)
        memcpy(set->saved, set->logits, set->size * sizeof *set->logits);
    struct bh_candidate chosen;
    if (reply->rules->most_tokens == 0 || !choose(reply, set, &chosen) ||
        !pass_grammar(reply, chosen.id)) {
        record(reply, (struct bh_entry){BH_ENTRY_END});
        finish_without_token(reply);
        return;
    }
    if (scores_model) {
        set = bh_candidates_open(set->saved, set->size);
        chosen.logit = set->logits[chosen.id];
    }
    struct bh_scores scores = {0};
    if (request->logprobs >= 0)
        scores = score(reply, set, chosen.logit);

    uint64_t emitted = reply->stream.emitted;
    uint64_t microseconds = reply->unrecorded_microseconds;
    reply->unrecorded_microseconds = 0;
    apply_token(reply, chosen.id, microseconds, &scores);
    record(reply,
           (struct bh_entry){BH_ENTRY_TOKEN, .values = {(uint64_t)chosen.id,
                                                        outcome(reply, emitted), microseconds}});
}

static void apply_scored(struct bh_generation *reply, const struct bh_scores *scores)
{
    echo_next(reply, scores);
    reply->choice.wanted++;
}

bool bh_generation_check_room(const struct bh_generation *reply, struct bh_error *error)
{
    return reply->choice.finished ||
           reply->choice.count <= reply->rules->request->intake->context ||
           bh_record_fail(error, "the context was made smaller");
}

bool bh_generation_advance(struct bh_generation *reply, float *logits, struct bh_error *error)
{
    struct bh_choice *choice = &reply->choice;
    BH_ASSERT(!choice->finished);
    size_t size = (size_t)reply->rules->request->intake->token_count;
    struct bh_candidates *set =
        reply->best_only ? bh_candidates_open_best(logits, size) : bh_candidates_open(logits, size);
    if (!set)
        return bh_fail(error, BH_ERROR_SYSTEM,
                       "the model's logits are not finite numbers (NaN or infinity); its file may "
                       "be damaged, so download or convert it again");
    choice->unchanged = choice->count;
    if (choice->wanted + 1 < choice->count) {
        struct bh_scores scores = score(reply, set, logits[choice->tokens[choice->wanted + 1]]);
        record(reply, (struct bh_entry){BH_ENTRY_SCORED});
        apply_scored(reply, &scores);
        return true;
    }
    if (reply->has_draft && reply->has_sampled)
        count_draft(reply, 0, 1);
    reply->has_sampled = true;
    sample(reply, set);
    return bh_generation_check_room(reply, error);
}

static bool replay(struct bh_generation *reply, const struct bh_entry *entry)
{
    const uint64_t *values = entry->values;
    uint64_t emitted = reply->stream.emitted;
    uint64_t prompt_left = reply->prompt->tokens.count - prompt_tokens_done(reply);
    bool is_scoring = reply->choice.wanted + 1 < reply->choice.count;
    uint32_t bits = (uint32_t)values[0];
    switch (entry->kind) {
    case BH_ENTRY_TOKEN:
        if (values[0] >= (uint64_t)reply->rules->request->intake->token_count ||
            !pass_grammar(reply, (int32_t)values[0]))
            return false;
        apply_token(reply, (int32_t)values[0], values[2], NULL);
        return outcome(reply, emitted) == values[1];
    case BH_ENTRY_MU:
        memcpy(&reply->mu, &bits, sizeof bits);
        return isfinite(reply->mu);
    case BH_ENTRY_PROMPT:
        if (values[0] > prompt_left || values[1] > prompt_left - values[0])
            return false;
        apply_prompt_work(reply, values);
        return true;
    case BH_ENTRY_SCORED:
        if (is_scoring)
            apply_scored(reply, NULL);
        return is_scoring;
    case BH_ENTRY_RECOMPUTED:
        reply->timings.recomputed += values[0];
        return true;
    case BH_ENTRY_DRAFT:
        apply_draft(reply, values);
        return true;
    default:
        finish_without_token(reply);
        return true;
    }
}

bool bh_generation_replay(struct bh_generation *reply, const struct bh_entry *entry,
                          struct bh_error *error)
{
    reply->events.muted = true;
    bool replayed = !reply->choice.finished && replay(reply, entry);
    reply->events.muted = false;
    reply->choice.unchanged = reply->choice.count;
    return replayed || bh_record_fail(error, "the server's settings have changed");
}
