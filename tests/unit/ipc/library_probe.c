/* The C library against running servers. Usage: library_probe SOCKET OTHER_ADDRESS CASE
 *
 * tests/system/test_library.py starts them, and runs each case. The library's allocations pass
 * through here, so that each in turn can be made to fail. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include <bulkhead.h>

enum {
    PATIENCE_MS = 120000,
    MANY = 200,
};

static const char *chat_socket;
static const char *other_address; /* of a server that embeds, or of one on TCP */
static struct bulkhead_client *client;
static struct bulkhead_error error;
static long allocations_left = -1; /* the one that finds this at 0 fails */

#define FAILING(type, name, parameters, arguments) \
    type __real_##name parameters;                 \
    type __wrap_##name parameters;                 \
    type __wrap_##name parameters                  \
    {                                              \
        if (allocations_left-- != 0)               \
            return __real_##name arguments;        \
        errno = ENOMEM;                            \
        return NULL;                               \
    }
FAILING(void *, malloc, (size_t size), (size))
FAILING(void *, calloc, (size_t count, size_t size), (count, size))
FAILING(void *, reallocarray, (void *old, size_t count, size_t size), (old, count, size))
FAILING(char *, strndup, (const char *text, size_t size), (text, size))

static int connect_client(void **state)
{
    (void)state;
    client = bulkhead_connect(chat_socket, &error);
    return client ? 0 : -1;
}

static int close_client(void **state)
{
    (void)state;
    bulkhead_close(client);
    return 0;
}

/* Its reply is so many of one letter. */
static struct bulkhead_request *letters(char letter, int64_t count)
{
    struct bulkhead_request *request = bulkhead_chat("hello");
    bulkhead_set_integer(request, "max_tokens", count);
    bulkhead_set_number(request, "temperature", 0);
    bulkhead_set_integer(request, "logit_bias[][]", letter);
    bulkhead_set_number(request, "logit_bias[-1][]", 100);
    return request;
}

static uint64_t send_once(struct bulkhead_request *request, void *context)
{
    uint64_t id = bulkhead_send(client, request, context, &error);
    bulkhead_request_free(request);
    assert_int_not_equal(id, 0);
    return id;
}

static struct bulkhead_value *call_once(struct bulkhead_request *request)
{
    struct bulkhead_value *reply = bulkhead_call(client, request, &error);
    bulkhead_request_free(request);
    return reply;
}

static const char *text_at(const struct bulkhead_value *value, const char *path)
{
    return bulkhead_text(bulkhead_get(value, path), NULL);
}

static int64_t status_number(const char *path)
{
    struct bulkhead_value *status = call_once(bulkhead_request_new("status"));
    assert_non_null(bulkhead_get(status, path));
    int64_t number = bulkhead_integer(bulkhead_get(status, path));
    bulkhead_value_free(status);
    return number;
}

static const struct bulkhead_event *await_type(uint64_t id, enum bulkhead_event_type type)
{
    const struct bulkhead_event *event = NULL;
    do
        event = bulkhead_next(client, id, PATIENCE_MS);
    while (event && event->type != type);
    assert_non_null(event);
    return event;
}

static void a_whole_reply_has_every_choice(void **state)
{
    (void)state;
    struct bulkhead_request *request = letters('x', 3);
    bulkhead_set_integer(request, "n", 2);
    bulkhead_set_integer(request, "logprobs", 2);
    struct bulkhead_value *reply = call_once(request);
    assert_string_equal(text_at(reply, "model"), "tiny");
    assert_int_equal(bulkhead_count(bulkhead_get(reply, "choices")), 2);
    assert_string_equal(text_at(reply, "choices[-1].text"), "xxx");
    assert_string_equal(text_at(reply, "choices[0].reason"), "length");
    assert_string_equal(text_at(reply, "choices[0].tokens[2].piece"), "x");
    assert_true(bulkhead_number(bulkhead_get(reply, "choices[0].tokens[0].top[1].logprob")) < 0);
    assert_string_equal(bulkhead_key(bulkhead_get(reply, "choices[0].timings"), 0), "cache_n");
    static const char *const absent[] = {"choices[2]", "choices[-3]", "choices[]", "model.x",
                                         "choices[",   "choices[a]",  "..",        "[0]"};
    for (size_t at = 0; at < sizeof absent / sizeof *absent; at++)
        assert_null(bulkhead_get(reply, absent[at]));
    bulkhead_value_free(reply);
}

static void vectors_and_tokens_come_as_numbers(void **state)
{
    (void)state;
    struct bulkhead_request *request = bulkhead_request_new("tokenize");
    bulkhead_set_text(request, "text", "qz");
    struct bulkhead_value *reply = call_once(request);
    size_t count = 0;
    const int32_t *tokens = bulkhead_tokens(bulkhead_get(reply, "tokens"), &count);
    assert_int_equal(count, 2);
    assert_memory_equal(tokens, ((int32_t[]){'q', 'z'}), 2 * sizeof *tokens);
    bulkhead_value_free(reply);

    bulkhead_close(client);
    client = bulkhead_connect(other_address, NULL);
    reply = call_once(bulkhead_embed((const char *[]){"one", "two", "one"}, 3));
    const float *first = bulkhead_floats(bulkhead_get(reply, "items[0].vector"), &count);
    assert_int_equal(count, 64);
    double squares = 0;
    for (size_t at = 0; at < count; at++)
        squares += first[at] * first[at];
    assert_true(fabs(squares - 1) < 1e-5);
    assert_memory_equal(first, text_at(reply, "items[2].vector"), count * sizeof *first);
    assert_memory_not_equal(first, text_at(reply, "items[1].vector"), count * sizeof *first);
    bulkhead_value_free(reply);
}

static void assert_refused(struct bulkhead_request *request, enum bulkhead_error_code code,
                           const char *field)
{
    assert_null(call_once(request));
    assert_int_equal(error.code, code);
    assert_string_equal(error.field, field);
}

static void mistakes_name_their_field(void **state)
{
    (void)state;
    static const char *const paths[] = {"",     "stop[3]",  "messages.role",
                                        "op[]", "priority", "top_k"};
    for (size_t at = 0; at < sizeof paths / sizeof *paths; at++) {
        struct bulkhead_request *request = letters('x', 1);
        bulkhead_set_text(request, paths[at], "word");
        bulkhead_set_integer(request, "seed", 1);
        assert_refused(request, BULKHEAD_ERROR_INVALID, paths[at]);
    }
    struct bulkhead_request *request = bulkhead_chat("What is this?");
    bulkhead_add_picture(request, "\x89PNG", 4);
    assert_refused(request, BULKHEAD_ERROR_INVALID, "messages[0].content[1]");
    assert_non_null(strstr(error.message, "a picture, but"));

    assert_null(bulkhead_wait(client, 0, &error));
    assert_null(bulkhead_next(client, BULKHEAD_ANY, BULKHEAD_FOREVER));
    assert_int_equal(errno, ENOENT);
    assert_null(bulkhead_call(NULL, NULL, NULL));
    assert_null(bulkhead_connect("/nonexistent/native.sock", &error));
    assert_int_equal(error.code, BULKHEAD_ERROR_UNAVAILABLE);
}

/* One event for each wake-up, with sends in between: a descriptor that signalled only changes
 * would leave this waiting. */
static void many_requests_share_a_connection_and_a_descriptor(void **state)
{
    (void)state;
    size_t sizes[MANY] = {0};
    struct pollfd source = {bulkhead_descriptor(client), POLLIN};
    for (size_t sent = 0, ended = 0; ended < MANY;) {
        if (sent < MANY) {
            send_once(letters((char)('a' + sent % 26), 1 + (int64_t)sent % 7), &sizes[sent]);
            sent++;
        }
        assert_int_equal(poll(&source, 1, PATIENCE_MS), 1);
        const struct bulkhead_event *event = bulkhead_next(client, BULKHEAD_ANY, 0);
        if (!event)
            continue;
        size_t index = (size_t)((size_t *)event->context - sizes);
        assert_null(event->error);
        if (event->type == BULKHEAD_EVENT_TEXT)
            assert_int_equal(event->text[0], 'a' + index % 26);
        sizes[index] += event->text_size;
        if (event->type == BULKHEAD_EVENT_DONE)
            assert_int_equal(sizes[index], 1 + index % 7);
        ended += event->type == BULKHEAD_EVENT_DONE;
    }
    while (poll(&source, 1, 0) == 1)
        assert_null(bulkhead_next(client, BULKHEAD_ANY, 0));
}

static void cancelling_stops_the_work_and_the_events(void **state)
{
    (void)state;
    uint64_t endless = send_once(letters('x', INT32_MAX), NULL);
    const struct bulkhead_event *event = await_type(endless, BULKHEAD_EVENT_TEXT);
    bulkhead_cancel(client, endless);
    assert_int_equal(event->text[0], 'x');
    assert_null(bulkhead_next(client, endless, PATIENCE_MS));
    assert_int_equal(status_number("workers[0].requests"), 0);
}

/* Its events exceed the credits several times, and another request's wait behind them. */
static void a_long_stream_survives_its_worker(void **state)
{
    (void)state;
    pid_t worker = (pid_t)status_number("workers[0].pid");
    uint64_t other = send_once(letters('y', 2), NULL);
    struct bulkhead_request *request = letters('x', 300);
    bulkhead_set_integer(request, "logprobs", 200);
    uint64_t id = send_once(request, NULL);
    size_t size = await_type(id, BULKHEAD_EVENT_TEXT)->text_size;
    assert_int_equal(kill(worker, SIGKILL), 0);
    struct bulkhead_value *reply = bulkhead_wait(client, id, &error);
    assert_int_equal(size + strlen(text_at(reply, "choices[0].text")), 300);
    bulkhead_value_free(reply);
    reply = bulkhead_wait(client, other, &error);
    assert_string_equal(text_at(reply, "choices[0].text"), "yy");
    bulkhead_value_free(reply);
}

static void ignore_signal(int number)
{
    (void)number;
}

static void waiting_ends_with_its_timeout_or_a_signal(void **state)
{
    (void)state;
    pid_t broker = (pid_t)status_number("pid");
    assert_int_equal(kill(broker, SIGSTOP), 0);
    uint64_t id = send_once(letters('x', 1), NULL);
    int timed_out = bulkhead_next(client, id, 20) ? 0 : errno;
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    int interrupted = bulkhead_next(client, id, BULKHEAD_FOREVER) ? 0 : errno;
    kill(broker, SIGCONT);
    struct bulkhead_value *reply = bulkhead_wait(client, id, &error);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    assert_int_equal(timed_out, EAGAIN);
    assert_int_equal(interrupted, EINTR);
    assert_string_equal(text_at(reply, "choices[0].text"), "x");
    bulkhead_value_free(reply);
}

static void any_allocation_may_fail(void **state)
{
    (void)state;
    for (long allowed = 0; allocations_left < 0; allowed++) {
        allocations_left = allowed;
        struct bulkhead_value *reply = call_once(letters('x', 1));
        if (allocations_left < 0)
            assert_true(!reply && error.code == BULKHEAD_ERROR_MEMORY);
        else
            assert_true(allowed > 50 && strcmp(text_at(reply, "choices[0].text"), "x") == 0);
        bulkhead_value_free(reply);
    }
    for (long allowed = 0; allowed < 2; allowed++) {
        allocations_left = allowed;
        assert_null(bulkhead_connect(chat_socket, &error));
        assert_int_equal(error.code, BULKHEAD_ERROR_MEMORY);
    }
}

static void descriptors_may_run_out(void **state)
{
    (void)state;
    struct rlimit usual;
    getrlimit(RLIMIT_NOFILE, &usual);
    struct bulkhead_client *another = NULL;
    for (rlim_t most = 3; !another; most++) {
        assert_true(most < 100);
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){most, usual.rlim_max});
        another = bulkhead_connect(chat_socket, &error);
        bulkhead_close(another);
        setrlimit(RLIMIT_NOFILE, &usual);
        assert_true(another || strstr(error.message, "Too many open files"));
    }
}

static void the_end_of_the_server_ends_every_request(void **state)
{
    (void)state;
    pid_t broker = (pid_t)status_number("pid");
    uint64_t ids[] = {send_once(letters('x', INT32_MAX), NULL),
                      send_once(letters('y', INT32_MAX), NULL)};
    await_type(ids[0], BULKHEAD_EVENT_TEXT);
    assert_true(bulkhead_is_connected(client));
    assert_int_equal(kill(broker, SIGKILL), 0);
    for (size_t at = 0; at < 2; at++)
        assert_int_equal(await_type(ids[at], BULKHEAD_EVENT_ERROR)->error->code,
                         BULKHEAD_ERROR_UNAVAILABLE);
    assert_false(bulkhead_is_connected(client));
    assert_refused(letters('x', 1), BULKHEAD_ERROR_UNAVAILABLE, "");
    assert_int_equal(poll(&(struct pollfd){bulkhead_descriptor(client), POLLIN}, 1, 0), 0);
}

/* The keys are in the current folder. */
static void tcp_takes_keys(void **state)
{
    (void)state;
    assert_null(bulkhead_connect_tcp(other_address, "stranger.key_secret", "server.key", &error));
    assert_int_equal(error.code, BULKHEAD_ERROR_DENIED);
    bulkhead_close(client);
    client = bulkhead_connect_tcp(other_address, "friend.key_secret", "server.key", &error);
    struct bulkhead_value *reply = call_once(letters('x', 2));
    assert_string_equal(text_at(reply, "choices[0].text"), "xx");
    bulkhead_value_free(reply);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, connect_client, close_client)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_whole_reply_has_every_choice),
        CASE(vectors_and_tokens_come_as_numbers),
        CASE(mistakes_name_their_field),
        CASE(many_requests_share_a_connection_and_a_descriptor),
        CASE(cancelling_stops_the_work_and_the_events),
        CASE(a_long_stream_survives_its_worker),
        CASE(waiting_ends_with_its_timeout_or_a_signal),
        CASE(any_allocation_may_fail),
        CASE(descriptors_may_run_out),
        CASE(the_end_of_the_server_ends_every_request),
        CASE(tcp_takes_keys),
    };
    if (argc != 4)
        return 2;
    chat_socket = argv[1];
    other_address = argv[2];
    cmocka_set_test_filter(argv[3]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
