/* Times requests as a client sees them, sampling and both hops included. */
#include "base/clock.h"
#include "base/memory.h"
#include "tools/command/bench/bench.h"

/* Each stream's prompt differs from its first token on, and is the same each time, so that a deep
 * line computes it only once. */
static json_t *make_request(const struct bh_engine_facts *facts, struct bh_bench_line line)
{
    uint32_t length = line.generates ? line.depth + 1 : line.tokens;
    uint64_t quarter = facts->vocabulary_size / 4; /* control tokens lie at the ends */
    json_t *prompts = json_array();
    for (uint32_t stream = 0; stream < line.streams; stream++) {
        json_t *tokens = json_array();
        for (uint64_t at = 0; at < length; at++) {
            uint64_t token = quarter + (stream + at * 7919) % (2 * quarter + 1);
            json_array_append_new(tokens, json_integer((json_int_t)token));
        }
        json_array_append_new(prompts, tokens);
    }
    return json_pack("{ss so si sb sb sb si}", "op", "generate", "prompts", prompts, "max_tokens",
                     line.generates ? line.tokens + 1 : 1, "cache_prompt", line.generates,
                     "ignore_eos", true, "context_shift", false, "seed", 1);
}

static size_t count_events(const json_t *body, const char *type)
{
    size_t count = 0;
    const json_t *events = json_object_get(body, "events");
    for (size_t at = 0; at < json_array_size(events); at++) {
        const char *found = json_string_value(json_object_get(json_array_get(events, at), "type"));
        count += found && strcmp(found, type) == 0;
    }
    return count;
}

/* Replies are timed from the first step that all streams were in. */
static bool run_request(struct bh_connection *connection, const json_t *request,
                        struct bh_bench_line line, double *speed, struct bh_error *error)
{
    struct bh_envelope envelope = {BH_MESSAGE_REQUEST};
    double start = bh_now();
    if (!bh_connection_send(connection, &envelope, request, error))
        return false;
    bool timing = !line.generates;
    size_t tokens = 0;
    for (enum bh_receipt reply = BH_REPLY_NONE; reply != BH_REPLY_LAST;) {
        json_t *body = NULL;
        reply = bh_connection_receive(connection, envelope.id, -1, &body, error);
        if (reply == BH_REPLY_FAILED)
            return false;
        size_t count = count_events(body, "token");
        json_decref(body);
        tokens += timing ? count : 0;
        if (!timing && count == line.streams) {
            timing = true;
            start = bh_now();
        }
    }
    *speed =
        (double)(line.generates ? tokens : (size_t)line.tokens * line.streams) / (bh_now() - start);
    return true;
}

bool bh_bench_time(struct bh_connection *connection, const struct bh_engine_facts *facts,
                   struct bh_bench_line line, double *speed, struct bh_error *error)
{
    json_t *request = make_request(facts, line);
    bool good = true;
    if (line.generates && line.depth > 0) {
        /* With the prompts in the cache, no stream starts long before the others. */
        json_t *prompts_alone = json_copy(request);
        json_object_set_new(prompts_alone, "max_tokens", json_integer(1));
        good = run_request(connection, prompts_alone, line, speed, error);
        json_decref(prompts_alone);
    }
    good = good && run_request(connection, request, line, speed, error);
    json_decref(request);
    if (good && *speed == 0)
        return bh_fail(error, BH_ERROR_INVALID,
                       "%u streams never ran in one step; raise -np, -ub or --cache-ram",
                       line.streams);
    return good;
}
