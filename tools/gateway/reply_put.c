/* The pieces of a reply that several dialects write alike. */
#include <float.h>
#include <math.h>

#include "base/check.h"
#include "tools/gateway/reply.h"

json_int_t bh_reply_prompt_tokens(const struct bh_reply *reply, size_t prompt)
{
    const json_t *counts = json_object_get(reply->start, "prompt_tokens");
    return json_integer_value(json_array_get(counts, prompt));
}

struct bh_usage bh_reply_usage(const struct bh_reply *reply)
{
    struct bh_usage usage = {0};
    json_int_t cached = 0;
    for (size_t at = 0; at < reply->choice_count; at++) {
        const struct bh_reply_choice *choice = &reply->choices[at];
        const json_t *finish = choice->finish;
        json_int_t own = bh_member_integer(json_object_get(finish, "timings"), "cache_n");
        if (at == 0 || choice->prompt != choice[-1].prompt) {
            cached = bh_reply_prompt_tokens(reply, choice->prompt);
            usage.prompt += cached;
            usage.cached += cached;
        }
        /* What one choice computed, its siblings find in the cache: the least counts. */
        usage.cached -= cached - BH_MIN(cached, own);
        cached = BH_MIN(cached, own);

        usage.generated += bh_member_integer(finish, "generated_tokens");
        usage.reasoning += bh_member_integer(finish, "reasoning_tokens");
        usage.dropped = BH_MAX(usage.dropped, bh_member_integer(finish, "dropped_tokens"));
        usage.truncated |= bh_member_true(finish, "truncated");
    }
    return usage;
}

struct bh_slice bh_token_piece(const struct bh_reply_choice *choice,
                               const struct bh_reply_token *token)
{
    return (struct bh_slice){bh_buffer_slice(&choice->pieces).data + token->piece_at,
                             token->piece_size};
}

size_t bh_count_characters(struct bh_slice bytes)
{
    size_t count = 0;
    for (size_t at = 0; at < bytes.size; at++)
        count += (bytes.data[at] & 0xC0) != 0x80;
    return count;
}

size_t bh_put_joined(struct bh_buffer *out, const struct bh_reply_choice *choice,
                     enum bh_part_kind kind)
{
    struct bh_buffer joined = {0};
    for (size_t at = 0; at < choice->parts.count; at++) {
        const struct bh_part *part = &choice->parts.items[at];
        if (part->kind == kind)
            bh_buffer_append(&joined, part->text.data, part->text.size);
    }
    size_t size = joined.size;
    bh_json_put(out, "%.*s", BH_SLICE(bh_buffer_slice(&joined)));
    bh_buffer_release(&joined);
    return size;
}

void bh_put_bytes(struct bh_buffer *out, struct bh_slice bytes)
{
    bh_json_put(out, "[");
    for (size_t at = 0; at < bytes.size; at++)
        bh_json_put(out, at ? ",%d" : "%d", (unsigned char)bytes.data[at]);
    bh_json_put(out, "]");
}

/* JSON has no infinity, and clients take the value for a number. */
void bh_put_logprob(struct bh_buffer *out, const struct bh_reply_token *token)
{
    bh_json_put(out, "%g", isfinite(token->logprob) ? token->logprob : -FLT_MAX);
}

/* Leaves the object open. */
static void put_token(struct bh_reply *reply, const struct bh_reply_choice *choice,
                      const struct bh_reply_token *token)
{
    struct bh_buffer *out = &reply->out;
    struct bh_slice piece = bh_token_piece(choice, token);
    bh_json_put_comma(out);
    bh_json_put(out, "{'id':%d,'token':%.*s,'bytes':", token->id, BH_SLICE(piece));
    bh_put_bytes(out, piece);
    if (reply->after_samplers) {
        bh_json_put(out, ",'prob':%g", isnan(token->logprob) ? 0 : expf(token->logprob));
    } else {
        bh_json_put(out, ",'logprob':");
        bh_put_logprob(out, token);
    }
}

void bh_put_probabilities(struct bh_reply *reply, const struct bh_reply_choice *choice)
{
    struct bh_buffer *out = &reply->out;
    const struct bh_reply_token *tokens = choice->tokens.items;
    bh_json_put(out, "[");
    for (size_t at = 0; at < choice->tokens.count; at += 1 + tokens[at].alternatives) {
        if (tokens[at].in_prompt)
            continue;
        put_token(reply, choice, &tokens[at]);
        bh_json_put(out, ",%s:[", reply->after_samplers ? "top_probs" : "top_logprobs");
        for (size_t rank = 1; rank <= tokens[at].alternatives; rank++) {
            put_token(reply, choice, &tokens[at + rank]);
            bh_json_put(out, "}");
        }
        bh_json_put(out, "]}");
    }
    bh_json_put(out, "]");
}

static double ratio(double dividend, double divisor)
{
    return divisor > 0 ? dividend / divisor : 0;
}

void bh_put_timings(struct bh_buffer *out, const json_t *timings)
{
    if (!json_is_object(timings))
        return;
    json_int_t prompt = bh_member_integer(timings, "prompt_n");
    json_int_t predicted = bh_member_integer(timings, "predicted_n");
    double prompt_ms = bh_member_number(timings, "prompt_ms");
    double predicted_ms = bh_member_number(timings, "predicted_ms");
    bh_json_put(out, ",'timings':{'cache_n':%lld,'recomputed_n':%lld",
                bh_member_integer(timings, "cache_n"), bh_member_integer(timings, "recomputed_n"));
    if (bh_member_integer(timings, "draft_n") > 0)
        bh_json_put(out, ",'draft_n':%lld,'draft_n_accepted':%lld",
                    bh_member_integer(timings, "draft_n"),
                    bh_member_integer(timings, "draft_n_accepted"));
    bh_json_put(out,
                ",'prompt_n':%lld,'prompt_ms':%g,'prompt_per_token_ms':%g,'prompt_per_second':%g",
                prompt, prompt_ms, ratio(prompt_ms, prompt), ratio(1e3 * prompt, prompt_ms));
    bh_json_put(out,
                ",'predicted_n':%lld,'predicted_ms':%g,'predicted_per_token_ms':%g,"
                "'predicted_per_second':%g}",
                predicted, predicted_ms, ratio(predicted_ms, predicted),
                ratio(1e3 * predicted, predicted_ms));
}

void bh_put_progress(struct bh_buffer *out, const json_t *progress)
{
    if (progress)
        bh_json_put(out,
                    ",'prompt_progress':{'total':%lld,'cache':%lld,'processed':%lld,"
                    "'time_ms':%lld}",
                    bh_member_integer(progress, "total"), bh_member_integer(progress, "cached"),
                    bh_member_integer(progress, "processed"),
                    llround(bh_member_number(progress, "ms")));
}

void bh_put_arguments(struct bh_buffer *out, struct bh_slice text)
{
    struct bh_error ignored;
    json_t *arguments = bh_json_parse(text, &ignored);
    if (json_is_object(arguments))
        bh_json_put_value(out, arguments);
    else
        bh_json_put(out, "{}");
    json_decref(arguments);
}

void bh_put_truncation(struct bh_buffer *out, bool truncated, json_int_t dropped)
{
    bh_json_put(out, ",'truncated':%i,'dropped_tokens':%lld", truncated, dropped);
}

void bh_open_event(struct bh_buffer *out, const char *type)
{
    bh_buffer_append_string(out, "event: ");
    bh_buffer_append_string(out, type);
    bh_json_put(out, "\ndata: {'type':%s", type);
}

void bh_put_input_usage(struct bh_reply *reply)
{
    json_int_t tokens = bh_member_integer(reply->result, "prompt_tokens");
    json_int_t dropped = bh_member_integer(reply->result, "dropped_tokens");
    bh_json_put(&reply->out, ",'model':%.*s,'usage':{'prompt_tokens':%lld,'total_tokens':%lld}",
                BH_SLICE(bh_buffer_slice(&reply->model)), tokens, tokens);
    bh_put_truncation(&reply->out, dropped > 0, dropped);
    bh_json_put(&reply->out, "}");
}
