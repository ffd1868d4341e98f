/* The loop that moves a batch's lines. While one sorted window of lines is being sent, the next is
 * read, a little in each turn, so that the workers never wait for the input. */
#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/log.h"
#include "ipc/body.h"
#include "tools/command/batch/batch.h"

enum {
    WINDOW_LINES = 1024,
    WINDOW_BYTES = 32 << 20,
    MOST_OPEN_BYTES = 128 << 20,
    LINES_IN_A_TURN = 32,
    MESSAGES_IN_A_TURN = 64,
    WAIT_MS = 250,

    /* Open lines for each slot: one runs, and the others hide the way to the worker and back. */
    LINES_PER_SLOT = 3,
    LINES_PER_ENCODER = 256, /* whose step takes as many inputs as fit */
    FEWEST_OPEN = 16,
    BURSTS = 3, /* in which the limit is filled */
    CREDITS_AT_ONCE = 32 << 10,
    MOST_LOGGED_FAILURES = 10,

    /* A line's id is its place among the open ones, plus a multiple of BH_BATCH_MOST_OPEN. */
    STATUS_ID = BH_BATCH_MOST_OPEN - 1,
};

static const double status_interval = 2;
static const double busy_pause = 0.1;

typedef BH_LIST(struct bh_line *) line_list;

struct flow {
    struct bh_batch_job *job;
    struct bh_error error; /* once it has a code, no further line is sent */
    bool is_over;          /* and none is waited for */

    enum bh_cut input;
    line_list window; /* in the order read */
    size_t window_bytes;
    line_list sorted; /* the next to send is the last */

    line_list open; /* by place; NULL where free */
    BH_LIST(size_t) free_places;
    size_t open_count;
    size_t open_bytes;
    uint64_t serial;
    size_t limit; /* on open_count */
    double paused_until;
    double status_due;
    size_t logged_failures;
};

static void abort_flow(struct flow *flow, const struct bh_error *error)
{
    if (!flow->error.code)
        flow->error = *error;
    flow->is_over = true;
}

/* Destroys the line. */
static void record(struct flow *flow, struct bh_line *line, const struct bh_failure *failure)
{
    struct bh_batch_progress *progress = &flow->job->progress;
    bh_line_write(line, failure, &flow->job->ledger.pending);
    if (failure) {
        progress->failed++;
        bh_batch_progress_hide(progress);
        if (++flow->logged_failures <= MOST_LOGGED_FAILURES)
            bh_log(BH_LOG_WARNING, "line %" PRIu64 ": %s", line->number, failure->error.message);
    } else {
        struct bh_usage usage = bh_reply_usage(&line->reply);
        progress->answered++;
        progress->tokens += (uint64_t)(usage.prompt - usage.cached + usage.generated +
                                       bh_member_integer(line->reply.result, "prompt_tokens"));
    }
    bh_line_destroy(line);
}

/* A line whose id is taken loses it, so that an id never has two records. */
static enum bh_claim claim(struct bh_batch_job *job, struct bh_line *line, struct bh_error *error)
{
    if (line->custom_id) {
        enum bh_claim result = bh_ledger_claim(&job->ledger, bh_ledger_key(line->custom_id, 0),
                                               line->digest, job->retries_errors);
        if (result != BH_CLAIM_DUPLICATE) {
            bh_ledger_withdraw(&job->ledger, line->item);
            return result;
        }
        json_t *text = bh_json_text_of(line->custom_id);
        bh_fail_field(error, "custom_id", "an earlier line has %.200s too; give each its own",
                      json_string_value(text));
        json_decref(text);
        json_decref(line->custom_id);
        line->custom_id = NULL;
    }
    return bh_ledger_claim(&job->ledger, bh_ledger_key(NULL, line->item), line->digest,
                           job->retries_errors);
}

static void take_segment(struct flow *flow, const struct bh_segment *segment)
{
    struct bh_batch_job *job = flow->job;
    struct bh_failure failure = {0};
    struct bh_line *line = bh_line_create(segment, &failure.error);
    enum bh_claim result = claim(job, line, &failure.error);
    if (result == BH_CLAIM_CONFLICT) {
        bh_fail(&flow->error, BH_ERROR_INVALID,
                "line %" PRIu64
                " of %s has changed since it was answered in %s; restore it, remove "
                "its record, or give another -o or --overwrite",
                line->number, job->cutter.input.name, job->ledger.name);
        bh_line_destroy(line);
    } else if (result != BH_CLAIM_OPEN) {
        job->progress.answered += result == BH_CLAIM_ANSWERED;
        job->progress.failed += result == BH_CLAIM_FAILED;
        job->progress.earlier++;
        bh_line_destroy(line);
    } else if (failure.error.code ||
               !bh_line_prepare(line, job->route, job->target.fields, &failure.error)) {
        record(flow, line, &failure);
    } else {
        BH_LIST_PUSH(&flow->window, line);
        flow->window_bytes += line->bytes;
    }
}

static bool wants_input(const struct flow *flow)
{
    return !flow->error.code && flow->input != BH_CUT_END && flow->window.count < WINDOW_LINES &&
           flow->window_bytes < WINDOW_BYTES;
}

static void read_lines(struct flow *flow)
{
    for (int count = 0; count < LINES_IN_A_TURN && wants_input(flow); count++) {
        struct bh_segment segment;
        flow->input = bh_cutter_next(&flow->job->cutter, &segment, &flow->error);
        if (flow->input != BH_CUT_SEGMENT)
            return;
        take_segment(flow, &segment);
    }
}

static int compare_bytes(struct bh_slice a, struct bh_slice b)
{
    return memcmp(a.data, b.data, BH_MIN(a.size, b.size)) ?: (a.size > b.size) - (a.size < b.size);
}

/* Backwards: by model, so that a server with several need not swap them, then by prefix. */
static int compare_lines(const void *left, const void *right)
{
    const struct bh_line *b = *(struct bh_line *const *)left;
    const struct bh_line *a = *(struct bh_line *const *)right;
    return compare_bytes(bh_member_bytes(a->reply.wishes, "model"),
                         bh_member_bytes(b->reply.wishes, "model"))
               ?: compare_bytes(bh_buffer_slice(&a->prefix), bh_buffer_slice(&b->prefix))
                      ?: (a->item > b->item) - (a->item < b->item);
}

/* A window closes when it is full, or when more input would have to be waited for. */
static bool has_line_to_send(struct flow *flow)
{
    if (!flow->sorted.count && flow->window.count &&
        (!wants_input(flow) || flow->input == BH_CUT_WAIT)) {
        line_list empty = flow->sorted;
        flow->sorted = flow->window;
        flow->window = empty;
        flow->window_bytes = 0;
        qsort(flow->sorted.items, flow->sorted.count, sizeof *flow->sorted.items, compare_lines);
    }
    return flow->sorted.count > 0;
}

/* A failure means that the broker has ended, which the next receive reports. */
static void send_message(struct flow *flow, const struct bh_envelope *envelope,
                         struct bh_slice body)
{
    struct bh_error error;
    if (!bh_client_send(flow->job->target.connection.client, envelope, body, &error) &&
        !flow->error.code)
        flow->error = error;
}

static void open_line(struct flow *flow, struct bh_line *line)
{
    if (!flow->free_places.count) {
        BH_LIST_PUSH(&flow->free_places, flow->open.count);
        BH_LIST_PUSH(&flow->open, NULL);
    }
    size_t place = flow->free_places.items[--flow->free_places.count];
    flow->open.items[place] = line;
    flow->open_count++;
    flow->open_bytes += line->bytes;
    line->id = ++flow->serial * BH_BATCH_MOST_OPEN + place;

    const struct bh_target *target = &flow->job->target;
    const json_t *wishes = line->reply.wishes;
    const json_t *priority = json_object_get(wishes, "priority");
    char name[32];
    snprintf(name, sizeof name, "line-%" PRIu64, line->number);
    struct bh_envelope envelope = {
        .type = BH_MESSAGE_REQUEST,
        .id = line->id,
        .model = target->model ? bh_target_model(target) : bh_member_bytes(wishes, "model"),
        .name = bh_slice_of(name),
        .prefix = bh_buffer_slice(&line->prefix),
        .priority = priority ? (int32_t)json_integer_value(priority) : flow->job->priority,
        .deadline_ms = (uint32_t)bh_member_integer(wishes, "deadline_ms"),
        .whole = true,
    };
    send_message(flow, &envelope, bh_buffer_slice(&line->native));
}

static void close_line(struct flow *flow, const struct bh_line *line)
{
    size_t place = line->id % BH_BATCH_MOST_OPEN;
    flow->open.items[place] = NULL;
    BH_LIST_PUSH(&flow->free_places, place);
    flow->open_count--;
    flow->open_bytes -= line->bytes;
}

static void send_lines(struct flow *flow, double now)
{
    if (now >= flow->status_due && !flow->error.code) {
        flow->status_due = INFINITY;
        send_message(flow, &(struct bh_envelope){BH_MESSAGE_STATUS, STATUS_ID},
                     (struct bh_slice){0});
    }
    /* Lines that are sent together wake each thread on their way only once. */
    if (!flow->job->concurrency && flow->open_count > flow->limit - flow->limit / BURSTS)
        return;
    while (!flow->error.code && now >= flow->paused_until && flow->open_count < flow->limit &&
           flow->open_bytes < MOST_OPEN_BYTES && has_line_to_send(flow))
        open_line(flow, flow->sorted.items[--flow->sorted.count]);
}

static size_t lines_for_worker(const json_t *facts)
{
    const json_t *first = json_array_get(json_object_get(facts, "capabilities"), 0);
    if (facts && !bh_slice_is(bh_json_bytes(first), "generate"))
        return LINES_PER_ENCODER;
    return LINES_PER_SLOT * (size_t)bh_member_integer(facts, "parallel");
}

/* Models load and workers come and go, so the limit follows the server's status. */
static void take_status(struct flow *flow, struct bh_slice body)
{
    struct bh_error ignored;
    json_t *status = bh_body_decode(&body, &ignored);
    size_t lines = 0;
    size_t at = 0;
    size_t index = 0;
    json_t *model = NULL;
    json_t *worker = NULL;
    json_array_foreach (json_object_get(status, "models"), at, model)
        json_array_foreach (json_object_get(status, "workers"), index, worker)
            if (json_equal(json_object_get(worker, "model"), json_object_get(model, "name")))
                lines += lines_for_worker(json_object_get(model, "facts"));
    json_decref(status);
    flow->limit = flow->job->concurrency
                      ?: BH_MIN(BH_MAX(lines, (size_t)FEWEST_OPEN), (size_t)BH_BATCH_MOST_OPEN);
    flow->status_due = bh_now() + status_interval;
}

/* What is not the line's fault gets no record, so that the line is still to be answered. */
static void take_failure(struct flow *flow, struct bh_line *line, const struct bh_failure *failure)
{
    enum bh_error_code code = failure->error.code;
    if (code == BH_ERROR_BUSY) {
        BH_LIST_PUSH(&flow->sorted, line);
        flow->limit = BH_MAX(BH_MIN(flow->limit, flow->open_count), (size_t)1);
        flow->paused_until = bh_now() + busy_pause;
    } else if (code == BH_ERROR_UNAVAILABLE || code == BH_ERROR_DENIED) {
        if (!flow->error.code)
            flow->error = failure->error;
        bh_line_destroy(line);
    } else {
        record(flow, line, failure);
    }
}

static void take_message(struct flow *flow, const struct bh_message *message)
{
    const struct bh_envelope *envelope = &message->envelope;
    size_t place = envelope->id % BH_BATCH_MOST_OPEN;
    struct bh_line *line = place < flow->open.count ? flow->open.items[place] : NULL;
    if (envelope->id == STATUS_ID)
        take_status(flow, message->body);
    if (!line || line->id != envelope->id)
        return;

    struct bh_failure failure = {0};
    bool has_ended = envelope->last || envelope->type == BH_MESSAGE_ERROR;
    if (!bh_line_take(line, message, &failure)) {
        if (!has_ended)
            send_message(flow, &(struct bh_envelope){BH_MESSAGE_CANCEL, line->id},
                         (struct bh_slice){0});
        close_line(flow, line);
        take_failure(flow, line, &failure);
    } else if (has_ended) {
        close_line(flow, line);
        record(flow, line, NULL);
    } else if ((line->credits_owed += message->body.size) >= CREDITS_AT_ONCE) {
        struct bh_envelope credit = {BH_MESSAGE_CREDIT, line->id,
                                     .credits = (int64_t)line->credits_owed};
        send_message(flow, &credit, (struct bh_slice){0});
        line->credits_owed = 0;
    }
}

/* Returns whether any came. */
static bool receive(struct flow *flow)
{
    int count = 0;
    for (bool has_more = true; has_more && count < MESSAGES_IN_A_TURN; count += has_more) {
        struct bh_message message;
        enum bh_wire_result result =
            bh_client_receive(flow->job->target.connection.client, 0, &message);
        has_more = result == BH_WIRE_OK || result == BH_WIRE_MALFORMED;
        if (has_more)
            take_message(flow, &message);
        else if (result == BH_WIRE_GONE)
            abort_flow(flow, &message.envelope.error);
        bh_message_release(&message);
    }
    return count > 0;
}

static void wait_for_news(const struct flow *flow)
{
    if (flow->is_over || (wants_input(flow) && flow->input != BH_CUT_WAIT))
        return;
    struct pollfd sources[] = {
        {bh_client_descriptor(flow->job->target.connection.client), POLLIN},
        {wants_input(flow) ? flow->job->cutter.input.descriptor : -1, POLLIN},
    };
    poll(sources, BH_COUNT(sources), WAIT_MS);
}

static void show_progress(struct flow *flow)
{
    struct bh_batch_job *job = flow->job;
    bool is_estimate = flow->input != BH_CUT_END;
    double share = is_estimate ? bh_cutter_share(&job->cutter) : 1;
    bh_batch_progress_show(&job->progress,
                           share > 0 ? (double)job->cutter.segment_count / share : 0, is_estimate);
}

static bool has_work(const struct flow *flow)
{
    if (flow->is_over || *flow->job->interrupted)
        return false;
    return flow->open_count || (!flow->error.code && (flow->input != BH_CUT_END ||
                                                      flow->window.count || flow->sorted.count));
}

static void release_lines(line_list *lines)
{
    for (size_t at = 0; at < lines->count; at++)
        bh_line_destroy(lines->items[at]);
    free(lines->items);
}

bool bh_batch_job_run(struct bh_batch_job *job, struct bh_error *error)
{
    struct flow flow = {job, .input = BH_CUT_SEGMENT};
    bool can_write = true;
    while (can_write && has_work(&flow)) {
        read_lines(&flow);
        send_lines(&flow, bh_now());
        bool has_received = receive(&flow);
        can_write = bh_ledger_flush(&job->ledger, error);
        show_progress(&flow);
        if (!has_received && has_work(&flow))
            wait_for_news(&flow);
    }
    release_lines(&flow.window);
    release_lines(&flow.sorted);
    release_lines(&flow.open);
    free(flow.free_places.items);
    if (!can_write || !bh_ledger_finish(&job->ledger, error))
        return false;
    *error = flow.error;
    return !error->code;
}
