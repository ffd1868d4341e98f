/* A connection and its open requests.
 *
 * Messages move from the socket to their request's queue, and are decoded, and their credits
 * returned, only when the caller takes their events. So the server bounds what is held here.
 *
 * ZeroMQ's descriptor signals only changes, and any send may silence it. Every public function
 * therefore ends by setting an eventfd to whether there is news, which gives the caller an ordinary
 * level-triggered descriptor. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "base/check.h"
#include "base/clock.h"
#include "ipc/client.h"
#include "ipc/library/parts.h"
#include "ipc/socket_path.h"

enum {
    USUAL_PORT = 8080,
    BUCKETS = 1024, /* ids count up, so the requests that a server admits spread evenly */
};

_Static_assert((int)BULKHEAD_ERROR_DENIED == (int)BH_ERROR_DENIED &&
                   BH_ERROR_DENIED + 1 == BH_ERROR_CODE_COUNT,
               "the public codes are ours, by number");

struct output {
    STAILQ_ENTRY(output) link;
    size_t size;
    char body[];
};

struct call {
    uint64_t id;
    void *context;
    LIST_ENTRY(call) in_bucket;
    TAILQ_ENTRY(call) in_turn;
    bool has_turn; /* it is among those that may have an event */

    STAILQ_HEAD(, output) outputs;
    struct bulkhead_value current; /* the output whose events are being given */
    size_t given;
    int64_t credits_owed;

    bool has_ended;                /* all that will come has come */
    struct bulkhead_value summary; /* the fields of the last event */
    struct bh_error error;
};

struct bulkhead_client {
    struct bh_client *wire;
    bool is_gone;
    int poller; /* an epoll set of the wire's descriptor and `news` */
    int news;
    bool has_news;

    uint64_t last_id;
    size_t call_count;
    LIST_HEAD(, call) buckets[BUCKETS];
    TAILQ_HEAD(, call) turns;

    /* The last event belongs to no call, so that cancelling leaves it valid. */
    struct bulkhead_event event;
    struct bulkhead_value fields;
    struct bulkhead_error error;
};

const char *bulkhead_version(void)
{
    return BH_VERSION;
}

void bh_error_export(const struct bh_error *error, struct bulkhead_error *exported)
{
    if (!exported)
        return;
    exported->code = (enum bulkhead_error_code)error->code;
    snprintf(exported->field, sizeof exported->field, "%s", error->field);
    snprintf(exported->message, sizeof exported->message, "%s", error->message);
}

static bool watch(int poller, int descriptor)
{
    return epoll_ctl(poller, EPOLL_CTL_ADD, descriptor, &(struct epoll_event){EPOLLIN}) == 0;
}

/* Takes over the wire. If that is NULL, `failure` says why. */
static struct bulkhead_client *create(struct bh_client *wire, struct bh_error *failure,
                                      struct bulkhead_error *error)
{
    struct bulkhead_client *client = wire ? calloc(1, sizeof *client) : NULL;
    if (client) {
        client->wire = wire;
        TAILQ_INIT(&client->turns);
        client->poller = epoll_create1(EPOLL_CLOEXEC);
        client->news = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
        if (client->poller >= 0 && client->news >= 0 && watch(client->poller, client->news) &&
            watch(client->poller, bh_client_descriptor(wire)))
            return client;
    }
    if (wire)
        bh_fail_errno(failure, "cannot connect");
    if (client)
        bulkhead_close(client);
    else
        bh_client_destroy(wire);
    bh_error_export(failure, error);
    return NULL;
}

struct bulkhead_client *bulkhead_connect(const char *address, struct bulkhead_error *error)
{
    char path[BH_SOCKET_PATH_BYTES];
    size_t digits = address ? strspn(address, "0123456789") : 0;
    if (!address || (digits > 0 && digits <= strlen("65535") && !address[digits])) {
        bh_socket_path_default(address ? (int)strtol(address, NULL, 10) : USUAL_PORT, path);
        address = path;
    }
    struct bh_error failure;
    return create(bh_client_connect(address, &failure), &failure, error);
}

struct bulkhead_client *bulkhead_connect_tcp(const char *address, const char *key_file,
                                             const char *server_key_file,
                                             struct bulkhead_error *error)
{
    struct bh_error failure;
    struct bh_client *wire = NULL;
    if (address && key_file && server_key_file)
        wire = bh_client_connect_tcp(address, key_file, server_key_file, &failure);
    else
        bh_fail(&failure, BH_ERROR_INVALID, "TCP needs an address, our key and the server's");
    return create(wire, &failure, error);
}

bool bulkhead_is_connected(const struct bulkhead_client *client)
{
    return client && !client->is_gone;
}

int bulkhead_descriptor(const struct bulkhead_client *client)
{
    return client ? client->poller : -1;
}

static struct call *find_call(const struct bulkhead_client *client, uint64_t id)
{
    struct call *call = LIST_FIRST(&client->buckets[id % BUCKETS]);
    while (call && call->id != id)
        call = LIST_NEXT(call, in_bucket);
    return call;
}

/* Puts the call last among those that may have an event, or takes it out. */
static void set_turn(struct bulkhead_client *client, struct call *call, bool has_turn)
{
    if (call->has_turn)
        TAILQ_REMOVE(&client->turns, call, in_turn);
    if (has_turn)
        TAILQ_INSERT_TAIL(&client->turns, call, in_turn);
    call->has_turn = has_turn;
}

static void drop_outputs(struct call *call)
{
    for (struct output *next = STAILQ_FIRST(&call->outputs), *output; (output = next);) {
        next = STAILQ_NEXT(output, link);
        free(output);
    }
    STAILQ_INIT(&call->outputs);
    bh_value_clear(&call->current);
}

static void destroy_call(struct bulkhead_client *client, struct call *call)
{
    set_turn(client, call, false);
    LIST_REMOVE(call, in_bucket);
    client->call_count--;
    drop_outputs(call);
    bh_value_clear(&call->summary);
    free(call);
}

void bulkhead_close(struct bulkhead_client *client)
{
    if (!client)
        return;
    for (size_t at = 0; at < BUCKETS; at++) {
        for (struct call *next = LIST_FIRST(&client->buckets[at]), *call; (call = next);) {
            next = LIST_NEXT(call, in_bucket);
            destroy_call(client, call);
        }
    }
    bh_client_destroy(client->wire);
    if (client->poller >= 0)
        close(client->poller);
    if (client->news >= 0)
        close(client->news);
    bh_value_clear(&client->fields);
    free(client);
}

static void update_descriptor(struct bulkhead_client *client)
{
    bool has_news =
        !TAILQ_EMPTY(&client->turns) || (!client->is_gone && bh_client_is_readable(client->wire));
    eventfd_t count = 0;
    if (has_news && !client->has_news)
        eventfd_write(client->news, 1);
    else if (!has_news && client->has_news)
        eventfd_read(client->news, &count);
    client->has_news = has_news;
}

struct notice {
    char bytes[64];
    size_t size;
};

static int append_notice(void *context, const char *data, size_t size)
{
    struct notice *notice = context;
    size = BH_MIN(size, sizeof notice->bytes - notice->size);
    memcpy(notice->bytes + notice->size, data, size);
    notice->size += size;
    return 0;
}

/* A credit or a cancellation, which must get through even when memory has run out. It fails only if
 * the server has ended, and the next receive reports that. */
static void send_notice(struct bulkhead_client *client, struct bh_envelope envelope)
{
    struct notice notice = {0};
    bh_envelope_pack(&envelope, &(msgpack_packer){&notice, append_notice});
    struct bh_slice bytes = {notice.bytes, notice.size};
    if (!bh_client_send_encoded(client->wire, bytes, (struct bh_slice){0}, &envelope.error))
        return;
}

uint64_t bh_call_open(struct bulkhead_client *client, const struct bulkhead_request *request,
                      void *context, bool is_whole, struct bulkhead_error *error)
{
    struct bh_error failure;
    if (!client) {
        bh_fail(&failure, BH_ERROR_INVALID, "the client is NULL; check what connecting returned");
        bh_error_export(&failure, error);
        return 0;
    }
    struct bh_packed envelope = {0};
    struct bh_packed body = {0};
    uint64_t id = ++client->last_id;
    struct call *call = calloc(1, sizeof *call);
    bool sent = (call || bh_fail_memory(&failure)) &&
                bh_request_pack(request, id, is_whole, &envelope, &body, &failure) &&
                bh_client_send_encoded(client->wire, bh_value_slice(&envelope.bytes),
                                       bh_value_slice(&body.bytes), &failure);
    if (sent) {
        call->id = id;
        call->context = context;
        STAILQ_INIT(&call->outputs);
        LIST_INSERT_HEAD(&client->buckets[id % BUCKETS], call, in_bucket);
        client->call_count++;
    } else {
        free(call);
        bh_error_export(&failure, error);
    }
    bh_value_clear(&envelope.bytes);
    bh_value_clear(&body.bytes);
    update_descriptor(client);
    return sent ? id : 0;
}

uint64_t bulkhead_send(struct bulkhead_client *client, const struct bulkhead_request *request,
                       void *context, struct bulkhead_error *error)
{
    return bh_call_open(client, request, context, false, error);
}

void bulkhead_cancel(struct bulkhead_client *client, uint64_t id)
{
    struct call *call = client ? find_call(client, id) : NULL;
    if (!call)
        return;
    if (!call->has_ended)
        send_notice(client, (struct bh_envelope){BH_MESSAGE_CANCEL, id});
    destroy_call(client, call);
    update_descriptor(client);
}

/* For a failure on our side, which is in call->error. */
static void give_up(struct bulkhead_client *client, struct call *call)
{
    if (!call->has_ended)
        send_notice(client, (struct bh_envelope){BH_MESSAGE_CANCEL, call->id});
    call->has_ended = true;
    drop_outputs(call);
}

static bool keep_output(struct call *call, const struct bh_message *message)
{
    if (message->body.size) {
        struct output *output = malloc(sizeof *output + message->body.size);
        if (!output)
            return false;
        output->size = message->body.size;
        memcpy(output->body, message->body.data, output->size);
        STAILQ_INSERT_TAIL(&call->outputs, output, link);
    }
    call->has_ended = message->envelope.last;
    return !call->has_ended || !message->envelope.model.size ||
           bh_value_append(bh_value_member(&call->summary, bh_slice_of("model")), BH_VALUE_TEXT,
                           message->envelope.model);
}

static void take_message(struct bulkhead_client *client, const struct bh_message *message,
                         bool is_malformed)
{
    struct call *call = find_call(client, message->envelope.id);
    if (!call || call->has_ended)
        return;
    if (is_malformed) {
        call->error = message->envelope.error;
        give_up(client, call);
    } else if (message->envelope.type == BH_MESSAGE_ERROR) {
        if (message->body.size && !bh_value_decode(message->body, &call->summary, &call->error))
            bh_value_clear(&call->summary);
        call->error = message->envelope.error;
        call->error.code = call->error.code ? call->error.code : BH_ERROR_SYSTEM;
        call->has_ended = true;
    } else if (!keep_output(call, message)) {
        bh_fail_memory(&call->error);
        give_up(client, call);
    }
    if (!call->has_turn)
        set_turn(client, call, true);
}

static void lose_server(struct bulkhead_client *client, const struct bh_error *error)
{
    client->is_gone = true;
    epoll_ctl(client->poller, EPOLL_CTL_DEL, bh_client_descriptor(client->wire), NULL);
    for (size_t at = 0; at < BUCKETS; at++) {
        for (struct call *call = LIST_FIRST(&client->buckets[at]); call;
             call = LIST_NEXT(call, in_bucket)) {
            if (!call->has_ended)
                call->error = *error;
            call->has_ended = true;
            set_turn(client, call, true);
        }
    }
}

/* Takes one message, or the news of the server's end. False if neither came. */
static bool receive(struct bulkhead_client *client, int timeout_ms)
{
    if (client->is_gone)
        return false;
    struct bh_message message;
    enum bh_wire_result result = bh_client_receive(client->wire, timeout_ms, &message);
    if (result == BH_WIRE_GONE)
        lose_server(client, &message.envelope.error);
    else if (result != BH_WIRE_AGAIN)
        take_message(client, &message, result == BH_WIRE_MALFORMED);
    bh_message_release(&message);
    return result != BH_WIRE_AGAIN;
}

/* The answer to `status` has no events, so it is made into one. */
static bool wrap_answer(struct bulkhead_value *body, struct bh_error *error)
{
    struct bulkhead_value answer = {0};
    bh_value_move(&answer, body);
    struct bulkhead_value *type = bh_value_member(&answer, bh_slice_of("type"));
    bool good =
        (bh_value_append(type, BH_VALUE_TEXT, bh_slice_of("result")) || bh_fail_memory(error)) &&
        bh_value_move(bh_value_reach(body, "events[]", error), &answer);
    bh_value_clear(&answer);
    return good;
}

static void open_output(struct bulkhead_client *client, struct call *call)
{
    struct output *output = STAILQ_FIRST(&call->outputs);
    STAILQ_REMOVE_HEAD(&call->outputs, link);
    bh_value_clear(&call->current);
    call->given = 0;
    call->credits_owed += (int64_t)output->size;
    struct bh_error error;
    if (!bh_value_decode((struct bh_slice){output->body, output->size}, &call->current, &error) ||
        (!bulkhead_get(&call->current, "events") && !wrap_answer(&call->current, &error))) {
        call->error = error;
        give_up(client, call);
    }
    free(output);
    /* A message for each token would double the traffic. */
    if (!call->has_ended && call->credits_owed >= BH_WIRE_MOST_CREDITS / 256) {
        send_notice(client, (struct bh_envelope){BH_MESSAGE_CREDIT, call->id,
                                                 .credits = call->credits_owed});
        call->credits_owed = 0;
    }
}

static enum bulkhead_event_type type_of(const struct bulkhead_value *fields)
{
    static const char *const names[] = {
        [BULKHEAD_EVENT_START] = "start",         [BULKHEAD_EVENT_PROGRESS] = "progress",
        [BULKHEAD_EVENT_TOKEN] = "token",         [BULKHEAD_EVENT_TEXT] = "text",
        [BULKHEAD_EVENT_REASONING] = "reasoning", [BULKHEAD_EVENT_CALL] = "call",
        [BULKHEAD_EVENT_ARGUMENTS] = "arguments", [BULKHEAD_EVENT_FINISH] = "finish",
        [BULKHEAD_EVENT_EMBEDDING] = "embedding", [BULKHEAD_EVENT_SCORE] = "score",
        [BULKHEAD_EVENT_RESULT] = "result",
    };
    const char *name = bulkhead_text(bulkhead_get(fields, "type"), NULL);
    for (size_t type = BULKHEAD_EVENT_START; type < BH_COUNT(names); type++)
        if (strcmp(name, names[type]) == 0)
            return (enum bulkhead_event_type)type;
    return BULKHEAD_EVENT_OTHER;
}

static void fill_event(struct bulkhead_client *client, const struct call *call,
                       struct bulkhead_value *fields)
{
    bh_value_move(&client->fields, fields);
    fields = &client->fields;
    client->event = (struct bulkhead_event){
        .type = type_of(fields),
        .id = call->id,
        .context = call->context,
        .choice = (size_t)bulkhead_integer(bulkhead_get(fields, "choice")),
        .index = (size_t)bulkhead_integer(bulkhead_get(fields, "index")),
        .fields = fields,
    };
    client->event.text = bulkhead_text(bulkhead_get(fields, "text"), &client->event.text_size);
}

/* Fills client->event if the call has one. Calls take turns by outputs. */
static bool take_event(struct bulkhead_client *client, struct call *call)
{
    for (;;) {
        const struct bulkhead_value *events = bulkhead_get(&call->current, "events");
        if (call->given < bulkhead_count(events)) {
            fill_event(client, call, &events->items[call->given++]);
            if (call->given == events->size)
                set_turn(client, call, call->has_ended || !STAILQ_EMPTY(&call->outputs));
            return true;
        }
        if (STAILQ_EMPTY(&call->outputs))
            break;
        open_output(client, call);
    }
    if (!call->has_ended) {
        set_turn(client, call, false);
        return false;
    }
    fill_event(client, call, &call->summary);
    client->event.type = call->error.code ? BULKHEAD_EVENT_ERROR : BULKHEAD_EVENT_DONE;
    client->event.error = call->error.code ? &client->error : NULL;
    bh_error_export(&call->error, &client->error);
    destroy_call(client, call);
    return true;
}

/* Returns 0, or the value for errno. */
static int await_event(struct bulkhead_client *client, uint64_t id, int timeout_ms)
{
    struct call *wanted = id == BULKHEAD_ANY ? NULL : find_call(client, id);
    if (id == BULKHEAD_ANY ? client->call_count == 0 : !wanted) {
        /* What comes for cancelled requests would keep the descriptor readable. */
        while (client->call_count == 0 && receive(client, 0))
            continue;
        return ENOENT;
    }
    double deadline = bh_now() + timeout_ms / 1e3;
    for (;;) {
        for (struct call *call = NULL;
             (call = wanted ? wanted : TAILQ_FIRST(&client->turns)) && call->has_turn;)
            if (take_event(client, call))
                return 0;
        double left = (deadline - bh_now()) * 1e3;
        if (!receive(client, timeout_ms < 0 ? -1 : left > 0 ? (int)BH_MIN(left + 1, INT32_MAX) : 0))
            return timeout_ms < 0 || bh_now() < deadline ? EINTR : EAGAIN;
    }
}

const struct bulkhead_event *bulkhead_next(struct bulkhead_client *client, uint64_t id,
                                           int timeout_ms)
{
    int failure = client ? await_event(client, id, timeout_ms) : ENOENT;
    if (client)
        update_descriptor(client);
    if (!failure)
        return &client->event;
    errno = failure;
    return NULL;
}
