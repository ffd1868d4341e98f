/* Finds or starts a broker, and exchanges JSON values with it. */
#include "tools/command/connection.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "ipc/body.h"
#include "ipc/launch.h"
#include "ipc/socket_path.h"
#include "tools/command/configuration.h"

enum {
    USUAL_PORT = 8080,
    STATUS_SECONDS = 10,
    LOOK_AGAIN_MICROSECONDS = 10000,
};

static bool open_tcp(struct bh_connection *connection, const struct bh_arguments *arguments,
                     const char *address, struct bh_error *error)
{
    const char *key = bh_arguments_text(arguments, "broker.tcp_key_file");
    const char *server_key = bh_arguments_text(arguments, "server_key_file");
    *connection = (struct bh_connection){.socket = bh_duplicate(address)};
    if (!key || !server_key)
        return bh_fail(error, BH_ERROR_INVALID,
                       "--tcp needs --tcp-key and --tcp-server-key; `bulkhead keygen` makes keys");
    connection->client = bh_client_connect_tcp(address, key, server_key, error);
    return connection->client;
}

bool bh_connection_open(struct bh_connection *connection, const struct bh_arguments *arguments,
                        struct bh_error *error)
{
    const char *address = bh_arguments_text(arguments, "broker.tcp");
    if (address)
        return open_tcp(connection, arguments, address, error);
    const char *socket = bh_arguments_text(arguments, "broker.socket");
    json_t *given_port = bh_arguments_given(arguments, "broker.port");
    int port = given_port ? (int)json_integer_value(given_port) : USUAL_PORT;
    *connection = (struct bh_connection){
        .socket = socket ? bh_duplicate(socket) : bh_client_default_socket(port),
    };
    connection->client = bh_client_connect(connection->socket, error);
    return connection->client;
}

bool bh_connection_send(struct bh_connection *connection, struct bh_envelope *envelope,
                        const json_t *body, struct bh_error *error)
{
    envelope->id = ++connection->last_id;
    struct bh_buffer bytes = {0};
    bool sent = (!body || bh_body_encode(body, &bytes, error)) &&
                bh_client_send(connection->client, envelope, bh_buffer_slice(&bytes), error);
    bh_buffer_release(&bytes);
    return sent;
}

static enum bh_receipt read_output(struct bh_connection *connection,
                                   const struct bh_message *message, json_t **body,
                                   struct bh_error *error)
{
    struct bh_envelope credit = {BH_MESSAGE_CREDIT, message->envelope.id,
                                 .credits = (int64_t)message->body.size};
    bool last = message->envelope.last;
    if (!last && !bh_client_send(connection->client, &credit, (struct bh_slice){0}, error))
        return BH_REPLY_FAILED;
    struct bh_slice bytes = message->body;
    *body = bytes.size ? bh_body_decode(&bytes, error) : json_object();
    return !*body ? BH_REPLY_FAILED : last ? BH_REPLY_LAST : BH_REPLY_MORE;
}

enum bh_receipt bh_connection_receive(struct bh_connection *connection, uint64_t id, int timeout_ms,
                                      json_t **body, struct bh_error *error)
{
    struct bh_message message;
    enum bh_wire_result result = bh_client_receive(connection->client, timeout_ms, &message);
    enum bh_receipt reply = BH_REPLY_FAILED;
    if (result == BH_WIRE_GONE)
        bh_fail(error, BH_ERROR_UNAVAILABLE, "the server on %s has ended", connection->socket);
    else if (result == BH_WIRE_AGAIN || (result == BH_WIRE_OK && message.envelope.id != id))
        reply = BH_REPLY_NONE;
    else if (result == BH_WIRE_MALFORMED || message.envelope.type == BH_MESSAGE_ERROR)
        *error = message.envelope.error;
    else
        reply = read_output(connection, &message, body, error);
    bh_message_release(&message);
    return reply;
}

json_t *bh_connection_status(struct bh_connection *connection, struct bh_error *error)
{
    struct bh_envelope envelope = {BH_MESSAGE_STATUS};
    if (!bh_connection_send(connection, &envelope, NULL, error))
        return NULL;
    json_t *status = NULL;
    for (double deadline = bh_now() + STATUS_SECONDS; bh_now() < deadline;)
        if (bh_connection_receive(connection, envelope.id, 1000, &status, error) != BH_REPLY_NONE)
            return status;
    bh_fail(error, BH_ERROR_DEADLINE, "the server on %s has not answered for %d s; is it stopped?",
            connection->socket, STATUS_SECONDS);
    return NULL;
}

/* Beside the default sockets, so that the broker makes the folder and removes the file. */
static char *private_socket(void)
{
    char *usual = bh_client_default_socket(0);
    char *path = bh_format("%s/private-%d.sock", dirname(usual), (int)getpid());
    free(usual);
    return path;
}

static _Noreturn void become_broker(const struct bh_arguments *arguments, json_t *configuration)
{
    /* The terminal's Ctrl-C is meant for the command, and its input and output are the command's.
     * A session of its own would also get a scheduling group of its own, and escape `nice`. */
    setpgid(0, 0);
    signal(SIGTTOU, SIG_IGN);
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDOUT_FILENO);
    struct bh_error error;
    if (bh_configuration_prepare_process(arguments, &error))
        bh_launch_exec("bulkhead-broker", configuration, &error);
    bh_log(BH_LOG_ERROR, "%s", error.message);
    _exit(EXIT_FAILURE);
}

static bool is_ready(struct bh_connection *connection)
{
    /* Whatever fails here, the broker has not begun to listen yet or is about to end. */
    struct bh_error ignored;
    if (!connection->client)
        connection->client = bh_client_connect(connection->socket, &ignored);
    json_t *status = connection->client ? bh_connection_status(connection, &ignored) : NULL;
    bool healthy = json_is_true(json_object_get(status, "healthy"));
    json_decref(status);
    return healthy;
}

static bool wait_until_ready(struct bh_connection *connection, struct bh_error *error)
{
    int ending = 0;
    while (waitpid(connection->private_broker, &ending, WNOHANG) == 0) {
        if (is_ready(connection))
            return true;
        usleep(LOOK_AGAIN_MICROSECONDS);
    }
    connection->private_broker = 0;
    bh_socket_path_remove_if_stale(connection->socket);
    if (WIFEXITED(ending) && WEXITSTATUS(ending) == EXIT_FAILURE)
        return bh_fail(error, BH_ERROR_INVALID, "%s", "");
    return bh_fail(error, BH_ERROR_UNAVAILABLE, "the broker was stopped while the model loaded");
}

bool bh_connection_start_private(struct bh_connection *connection,
                                 const struct bh_arguments *arguments, struct bh_error *error)
{
    *connection = (struct bh_connection){.socket = private_socket()};
    json_t *configuration = bh_configuration_make(arguments, error);
    if (!configuration)
        return false;
    json_t *broker = json_object_get(configuration, "broker");
    json_object_update_new(broker, json_pack("{ss si sb sf}", "socket", connection->socket, "port",
                                             -1, "exit_with_parent", true, "drain_timeout", 0.0));
    json_object_update_new(broker, json_pack("{sn sn}", "socket_group", "tcp"));
    if (!bh_arguments_given(arguments, "broker.log_level"))
        json_object_set_new(broker, "log_level", json_integer(BH_LOG_WARNING));

    pid_t child = fork();
    if (child == 0)
        become_broker(arguments, configuration);
    bool started = child > 0 || bh_fail_errno(error, "cannot start a broker");
    json_decref(configuration);
    connection->private_broker = started ? child : 0;
    return started && wait_until_ready(connection, error);
}

void bh_connection_close(struct bh_connection *connection)
{
    bh_client_destroy(connection->client);
    if (connection->private_broker) {
        kill(connection->private_broker, SIGTERM);
        while (waitpid(connection->private_broker, NULL, 0) < 0 && errno == EINTR)
            continue;
        bh_socket_path_remove_if_stale(connection->socket);
    }
    free(connection->socket);
    *connection = (struct bh_connection){0};
}
