/* /metrics: the workers' counters in Prometheus's text format, under llama-server's names where it
 * has one. Workers are not summed, since one's restart would look like a reset of them all. */
#include "base/check.h"
#include "tools/gateway/routes.h"

static const struct metric {
    const char *name;
    const char *type;
    const char *help;
    const char *source; /* among a worker's metrics */
    double scale;
    const char *divisor; /* another of them, or NULL */
} metrics[] = {
    {"llamacpp:prompt_tokens_total", "counter", "Prompt tokens computed.", "prompt_tokens_computed",
     1},
    {"llamacpp:prompt_seconds_total", "counter", "Time in steps, summed over prompts.",
     "prompt_microseconds", 1e-6},
    {"llamacpp:tokens_predicted_total", "counter", "Tokens generated.", "tokens_generated", 1},
    {"llamacpp:tokens_predicted_seconds_total", "counter", "Time in steps, summed over replies.",
     "generation_microseconds", 1e-6},
    {"llamacpp:n_decode_total", "counter", "Steps run.", "steps", 1},
    {"llamacpp:n_tokens_max", "counter", "Tokens in the longest sequence so far.",
     "longest_sequence", 1},
    {"llamacpp:n_busy_slots_per_decode", "gauge", "Sequences in a step, on average.",
     "sequences_stepped", 1, "steps"},
    {"llamacpp:prompt_tokens_seconds", "gauge", "A prompt's tokens per second, on average.",
     "prompt_tokens_computed", 1e6, "prompt_microseconds"},
    {"llamacpp:predicted_tokens_seconds", "gauge", "A reply's tokens per second, on average.",
     "tokens_generated", 1e6, "generation_microseconds"},
    {"llamacpp:requests_processing", "gauge", "Sequences that are running.", "running", 1},
    {"llamacpp:requests_deferred", "gauge", "Sequences and requests that wait.", "waiting", 1},
    {"llamacpp:kv_cache_usage_ratio", "gauge", "The share of the cache that open requests hold.",
     "pages_in_use", 1, "pages_total"},
    {"bulkhead:prompt_tokens_cached_total", "counter", "Prompt tokens taken from the cache.",
     "prompt_tokens_cached", 1},
    {"bulkhead:preemptions_total", "counter", "Times that a sequence gave up its pages.",
     "preemptions", 1},
    {"bulkhead:drafts_total", "counter", "Drafts checked.", "draft_steps", 1},
    {"bulkhead:draft_tokens_total", "counter", "Tokens in those drafts.", "draft_tokens", 1},
    {"bulkhead:draft_tokens_accepted_total", "counter", "Drafted tokens that were right.",
     "draft_tokens_accepted", 1},
    {"bulkhead:cache_bytes", "gauge", "Memory that the cache has committed.", "cache_bytes", 1},
    {"bulkhead:worker_restarts_total", "counter", "Times that the worker was started again.",
     "restarts", 1},
};

static double value_of(const struct metric *metric, const json_t *counts)
{
    double divisor = metric->divisor ? bh_member_number(counts, metric->divisor) : 1;
    return divisor > 0 ? bh_member_number(counts, metric->source) * metric->scale / divisor : 0;
}

static json_t *labels_of(const json_t *model, size_t number)
{
    struct bh_buffer text = {0};
    bh_buffer_append_string(&text, "{model=\"");
    for (const char *at = bh_member_bytes(model, "name").data; *at; at++) {
        if (strchr("\\\"\n", *at))
            bh_buffer_append_string(&text, "\\");
        bh_buffer_append(&text, *at == '\n' ? "n" : at, 1);
    }
    bh_buffer_format(&text, "\",worker=\"%zu\"}", number);
    json_t *labels = json_stringn_nocheck(text.data, text.size);
    bh_buffer_release(&text);
    return labels;
}

/* Each worker's metrics, with its `restarts` and `labels`. Requests that the broker still holds
 * are counted as waiting at their model's first worker. */
static json_t *gather(const json_t *status)
{
    json_t *series = json_array();
    size_t index;
    json_t *model;
    json_array_foreach (json_object_get(status, "models"), index, model) {
        size_t number = 0;
        size_t at;
        json_t *worker;
        json_array_foreach (json_object_get(status, "workers"), at, worker) {
            if (!json_equal(json_object_get(worker, "model"), json_object_get(model, "name")))
                continue;
            json_t *counts = json_copy(json_object_get(worker, "metrics"));
            double waiting = bh_member_number(counts, "waiting") +
                             (number == 0 ? bh_member_number(model, "waiting") : 0);
            json_object_set_new(counts, "waiting", json_real(waiting));
            json_object_set(counts, "restarts", json_object_get(worker, "restarts"));
            json_object_set_new(counts, "labels", labels_of(model, number++));
            json_array_append_new(series, counts);
        }
    }
    return series;
}

static bool put_metrics(struct bh_reply *reply, struct bh_error *error)
{
    if (!bh_member_true(reply->wishes, "metrics_route"))
        return bh_fail(error, BH_ERROR_UNSUPPORTED,
                       "/metrics is off; start the server with --metrics");
    json_t *series = gather(reply->result);
    /* llama-server writes no labels, and scripts that read it by hand expect none. */
    bool is_alone = json_array_size(series) == 1 &&
                    json_array_size(json_object_get(reply->result, "models")) == 1;
    for (const struct metric *metric = metrics; metric < metrics + BH_COUNT(metrics); metric++) {
        bh_buffer_format(&reply->out, "# HELP %s %s\n# TYPE %s %s\n", metric->name, metric->help,
                         metric->name, metric->type);
        size_t at;
        json_t *counts;
        json_array_foreach (series, at, counts)
            bh_buffer_format(&reply->out, "%s%s %.15g\n", metric->name,
                             is_alone ? "" : bh_member_bytes(counts, "labels").data,
                             value_of(metric, counts));
    }
    json_decref(series);
    return true;
}

const struct bh_route bh_route_metrics = {
    "GET",
    {"/metrics"},
    "With `--metrics`, counters for Prometheus under llama-server's names. Several workers are "
    "told "
    "apart by the labels `model` and `worker`.",
    .dialect = {bh_put_openai_error, put_metrics, .content_type = "text/plain; version=0.0.4"},
};
