/* Each event is a map whose size is known before its keys are written. */
#include "worker/request/events.h"

#include "ipc/pack.h"

static msgpack_packer *key(msgpack_packer *packer, const char *name)
{
    msgpack_pack_str_with_body(packer, name, strlen(name));
    return packer;
}

static void put_count(msgpack_packer *packer, const char *name, uint64_t count)
{
    msgpack_pack_uint64(key(packer, name), count);
}

static void put_milliseconds(msgpack_packer *packer, const char *name, uint64_t microseconds)
{
    msgpack_pack_double(key(packer, name), (double)microseconds / 1000);
}

static void put_boolean(msgpack_packer *packer, const char *name, bool value)
{
    if (value)
        msgpack_pack_true(key(packer, name));
    else
        msgpack_pack_false(key(packer, name));
}

static void put_text(msgpack_packer *packer, const char *name, struct bh_slice text)
{
    msgpack_pack_str_with_body(key(packer, name), text.data, text.size);
}

/* A reply's pieces add up to its text, so they hide what it hides. */
static void put_piece(msgpack_packer *packer, const struct bh_token_event *event, int32_t token)
{
    struct bh_slice piece = event->in_prompt
                                ? bh_intake_spelling(event->rules->request->intake, token)
                                : bh_rules_text(event->rules, token);
    msgpack_pack_bin_with_body(key(packer, "piece"), piece.data, piece.size);
}

static void put_timings(msgpack_packer *packer, const struct bh_timings *timings)
{
    msgpack_pack_map(key(packer, "timings"), 8);
    put_count(packer, "cache_n", timings->cached);
    put_count(packer, "prompt_n", timings->computed);
    put_milliseconds(packer, "prompt_ms", timings->prompt_microseconds);
    put_count(packer, "predicted_n", timings->predicted);
    put_milliseconds(packer, "predicted_ms", timings->predicted_microseconds);
    put_count(packer, "recomputed_n", timings->recomputed);
    put_count(packer, "draft_n", timings->drafted);
    put_count(packer, "draft_n_accepted", timings->accepted);
}

/* Starts an event of `keys` more keys, unless events are muted. */
static bool begin(struct bh_events *events, const char *type, size_t keys, msgpack_packer *packer)
{
    if (events->muted)
        return false;
    events->count++;
    *packer = bh_packer(&events->bytes);
    msgpack_pack_map(packer, 2 + keys);
    put_text(packer, "type", bh_slice_of(type));
    put_count(packer, "choice", events->choice);
    return true;
}

void bh_events_progress(struct bh_events *events, size_t total, const struct bh_timings *timings)
{
    msgpack_packer packer;
    if (!begin(events, "progress", 4, &packer))
        return;
    put_count(&packer, "total", total);
    put_count(&packer, "cached", timings->cached);
    put_count(&packer, "processed", timings->cached + timings->computed);
    put_milliseconds(&packer, "ms", timings->prompt_microseconds);
}

static void put_scores(msgpack_packer *packer, const struct bh_token_event *token)
{
    const struct bh_scores *scores = token->scores;
    if (!scores) {
        msgpack_pack_nil(key(packer, "logprob"));
        msgpack_pack_array(key(packer, "top"), 0);
        return;
    }
    msgpack_pack_double(key(packer, "logprob"), scores->logit - scores->normalizer);
    msgpack_pack_array(key(packer, "top"), scores->top_count);
    for (size_t at = 0; at < scores->top_count; at++) {
        msgpack_pack_map(packer, 3);
        put_count(packer, "id", (uint64_t)scores->top[at].id);
        put_piece(packer, token, scores->top[at].id);
        msgpack_pack_double(key(packer, "logprob"), scores->top[at].logit - scores->normalizer);
    }
}

void bh_events_token(struct bh_events *events, const struct bh_token_event *token)
{
    size_t keys =
        1 + token->in_prompt + token->with_piece + 2 * token->with_scores + !!token->timings;
    msgpack_packer packer;
    if (!begin(events, "token", keys, &packer))
        return;
    put_count(&packer, "id", (uint64_t)token->id);
    if (token->in_prompt)
        put_boolean(&packer, "in_prompt", true);
    if (token->with_piece)
        put_piece(&packer, token, token->id);
    if (token->with_scores)
        put_scores(&packer, token);
    if (token->timings)
        put_timings(&packer, token->timings);
}

void bh_events_text(struct bh_events *events, const char *type, struct bh_slice text)
{
    msgpack_packer packer;
    if (begin(events, type, 1, &packer))
        put_text(&packer, "text", text);
}

void bh_events_call(struct bh_events *events, uint32_t index, struct bh_slice id,
                    struct bh_slice name)
{
    msgpack_packer packer;
    if (!begin(events, "call", 3, &packer))
        return;
    put_count(&packer, "index", index);
    put_text(&packer, "id", id);
    put_text(&packer, "name", name);
}

void bh_events_arguments(struct bh_events *events, uint32_t index, struct bh_slice text)
{
    msgpack_packer packer;
    if (!begin(events, "arguments", 2, &packer))
        return;
    put_count(&packer, "index", index);
    put_text(&packer, "text", text);
}

void bh_events_finish(struct bh_events *events, const struct bh_finish_event *finish)
{
    msgpack_packer packer;
    if (!begin(events, "finish", 6 + !!finish->stop, &packer))
        return;
    put_text(&packer, "reason", bh_slice_of(finish->reason));
    if (finish->stop)
        put_text(&packer, "stop", *finish->stop);
    put_count(&packer, "generated_tokens", finish->timings->predicted);
    put_count(&packer, "reasoning_tokens", finish->reasoning_tokens);
    put_boolean(&packer, "truncated", finish->truncated);
    put_count(&packer, "dropped_tokens", finish->dropped_tokens);
    put_timings(&packer, finish->timings);
}
