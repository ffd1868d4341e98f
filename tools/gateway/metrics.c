/* /metrics, in Prometheus's text format: series for each worker, under llama-server's names where
 * it has one, for each model, and for the whole server. Workers' counters are not summed, since
 * one's restart would look like a reset of them all. */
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
    {"bulkhead:cache_limit_bytes", "gauge", "The most memory that the cache may commit.",
     "cache_limit", 1},
    {"bulkhead:cache_kept_ratio", "gauge", "The share of the cache that is kept for later prompts.",
     "pages_cached", 1, "pages_total"},
    {"bulkhead:cache_damaged_pages_total", "counter", "Inherited pages that failed their check.",
     "pages_damaged", 1},
    {"bulkhead:worker_ready", "gauge", "1 if the worker takes requests.", "ready", 1},
};

/* Without labels: a load balancer reads one series of a name, and adds nothing up. */
static const struct metric server_metrics[] = {
    {"bulkhead:num_requests_waiting", "gauge", "Sequences and requests that wait.", "waiting", 1},
    {"bulkhead:num_requests_running", "gauge", "Sequences that are running.", "running", 1},
    {"bulkhead:kv_cache_usage_ratio", "gauge", "The share of all caches that open requests hold.",
     "pages_in_use", 1, "pages_total"},
    {"bulkhead:healthy", "gauge", "1 if /health gives 200.", "healthy", 1},
    {"bulkhead:gateway_restarts_total", "counter", "Times that the gateway was started again.",
     "gateway_restarts", 1},
};

static double value_of(const struct metric *metric, const json_t *counts)
{
    double divisor = metric->divisor ? bh_member_number(counts, metric->divisor) : 1;
    return divisor > 0 ? bh_member_number(counts, metric->source) * metric->scale / divisor : 0;
}

static void put_heading(struct bh_buffer *out, const struct metric *metric)
{
    bh_buffer_format(out, "# HELP %s %s\n# TYPE %s %s\n", metric->name, metric->help, metric->name,
                     metric->type);
}

/* Leaves the braces open for more labels. */
static void open_series(struct bh_buffer *out, const char *name, const char *suffix,
                        const json_t *model_name)
{
    bh_buffer_format(out, "%s%s{model=\"", name, suffix);
    for (const char *at = bh_json_bytes(model_name).data; *at; at++) {
        if (strchr("\\\"\n", *at))
            bh_buffer_append_string(out, "\\");
        bh_buffer_append(out, *at == '\n' ? "n" : at, 1);
    }
    bh_buffer_append_string(out, "\"");
}

/* Each worker's metrics, with `model`, its `number` there, `restarts` and `ready`. Requests that
 * the broker still holds are counted as waiting at their model's first worker. */
static json_t *gather_workers(const json_t *status)
{
    json_t *series = json_array();
    size_t index;
    json_t *model;
    json_array_foreach (json_object_get(status, "models"), index, model) {
        json_int_t number = 0;
        size_t at;
        json_t *worker;
        json_array_foreach (json_object_get(status, "workers"), at, worker) {
            if (!json_equal(json_object_get(worker, "model"), json_object_get(model, "name")))
                continue;
            json_t *counts = json_copy(json_object_get(worker, "metrics"));
            double waiting = bh_member_number(counts, "waiting") +
                             (number == 0 ? bh_member_number(model, "held") : 0);
            json_object_set_new(counts, "waiting", json_real(waiting));
            json_object_set(counts, "restarts", json_object_get(worker, "restarts"));
            json_object_set_new(counts, "ready",
                                json_integer(bh_member_is(worker, "state", "ready")));
            json_object_set(counts, "model", json_object_get(model, "name"));
            json_object_set_new(counts, "number", json_integer(number++));
            json_array_append_new(series, counts);
        }
    }
    return series;
}

static void put_workers(struct bh_buffer *out, const json_t *status)
{
    json_t *series = gather_workers(status);
    /* llama-server writes no labels, and scripts that read it by hand expect none. */
    bool is_alone =
        json_array_size(series) == 1 && json_array_size(json_object_get(status, "models")) == 1;
    for (const struct metric *metric = metrics; metric < metrics + BH_COUNT(metrics); metric++) {
        put_heading(out, metric);
        size_t at;
        json_t *counts;
        json_array_foreach (series, at, counts) {
            if (is_alone) {
                bh_buffer_append_string(out, metric->name);
            } else {
                open_series(out, metric->name, "", json_object_get(counts, "model"));
                bh_buffer_format(out, ",worker=\"%lld\"}", bh_member_integer(counts, "number"));
            }
            bh_buffer_format(out, " %.15g\n", value_of(metric, counts));
        }
    }
    json_decref(series);
}

static void add_to(json_t *totals, const char *key, double value)
{
    json_object_set_new(totals, key, json_real(bh_member_number(totals, key) + value));
}

static void put_server(struct bh_buffer *out, const json_t *status)
{
    json_t *totals = json_object();
    size_t at;
    json_t *part;
    json_array_foreach (json_object_get(status, "workers"), at, part) {
        const char *key;
        json_t *value;
        json_object_foreach (json_object_get(part, "metrics"), key, value)
            add_to(totals, key, json_number_value(value));
    }
    json_array_foreach (json_object_get(status, "models"), at, part)
        add_to(totals, "waiting", bh_member_number(part, "held"));
    add_to(totals, "healthy", bh_member_true(status, "healthy"));
    add_to(totals, "gateway_restarts",
           bh_member_number(json_object_get(status, "gateway"), "restarts"));
    for (at = 0; at < BH_COUNT(server_metrics); at++) {
        put_heading(out, &server_metrics[at]);
        bh_buffer_format(out, "%s %.15g\n", server_metrics[at].name,
                         value_of(&server_metrics[at], totals));
    }
    json_decref(totals);
}

static void put_count(struct bh_buffer *out, const char *name, const json_t *model, json_t *count)
{
    open_series(out, name, "", model);
    bh_buffer_format(out, "} %lld\n", json_integer_value(count));
}

static void put_outcomes(struct bh_buffer *out, const char *name, const json_t *model,
                         json_t *counts)
{
    const char *outcome;
    json_t *count;
    json_object_foreach (counts, outcome, count) {
        open_series(out, name, "", model);
        bh_buffer_format(out, ",outcome=\"%s\"} %lld\n", outcome, json_integer_value(count));
    }
}

static void put_histogram(struct bh_buffer *out, const char *name, const json_t *model,
                          json_t *histogram)
{
    json_int_t count = bh_member_integer(histogram, "count");
    size_t at;
    json_t *bucket;
    json_array_foreach (json_object_get(histogram, "buckets"), at, bucket) {
        open_series(out, name, "_bucket", model);
        bh_buffer_format(out, ",le=\"%g\"} %lld\n", json_number_value(json_array_get(bucket, 0)),
                         json_integer_value(json_array_get(bucket, 1)));
    }
    open_series(out, name, "_bucket", model);
    bh_buffer_format(out, ",le=\"+Inf\"} %lld\n", count);
    open_series(out, name, "_sum", model);
    bh_buffer_format(out, "} %.15g\n", bh_member_number(histogram, "sum"));
    open_series(out, name, "_count", model);
    bh_buffer_format(out, "} %lld\n", count);
}

/* The broker's own counts, which last as long as the server. */
static const struct {
    struct metric metric;
    void (*put)(struct bh_buffer *out, const char *name, const json_t *model, json_t *value);
} model_metrics[] = {
    {{"bulkhead:requests_total", "counter", "Requests that have ended, by outcome.", "ended"},
     put_outcomes},
    {{"bulkhead:requests_resumed_total", "counter", "Times that a request went on in a new worker.",
      "resumed"},
     put_count},
    {{"bulkhead:time_to_first_token_seconds", "histogram",
      "From a request's arrival to its first token.", "first_token"},
     put_histogram},
    {{"bulkhead:inter_token_latency_seconds", "histogram",
      "From one step's tokens of a request to the next's.", "between_tokens"},
     put_histogram},
    {{"bulkhead:request_duration_seconds", "histogram",
      "From a completed request's arrival to its end.", "duration"},
     put_histogram},
};

static void put_models(struct bh_buffer *out, const json_t *status)
{
    for (size_t row = 0; row < BH_COUNT(model_metrics); row++) {
        const struct metric *metric = &model_metrics[row].metric;
        put_heading(out, metric);
        size_t at;
        json_t *model;
        json_array_foreach (json_object_get(status, "models"), at, model)
            model_metrics[row].put(
                out, metric->name, json_object_get(model, "name"),
                json_object_get(json_object_get(model, "metrics"), metric->source));
    }
}

static bool put_metrics(struct bh_reply *reply, struct bh_error *error)
{
    if (!bh_member_true(reply->wishes, "metrics_route"))
        return bh_fail(error, BH_ERROR_UNSUPPORTED,
                       "/metrics is off; start the server with --metrics");
    put_server(&reply->out, reply->result);
    put_models(&reply->out, reply->result);
    put_workers(&reply->out, reply->result);
    return true;
}

const struct bh_route bh_route_metrics = {
    "GET",
    {"/metrics"},
    "With `--metrics`, [series for Prometheus](operations.md#metrics), llama-server's among them.",
    .dialect = {bh_put_openai_error, put_metrics, .content_type = "text/plain; version=0.0.4"},
};
