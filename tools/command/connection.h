/* A command's connection to a broker: one that was running, or a private one of its own. */
#pragma once

#include <sys/types.h>

#include "ipc/client.h"
#include "tools/command/flags/arguments.h"

/* All zeros is a closed connection. Close it whatever the result of opening it. */
struct bh_connection {
    struct bh_client *client;
    char *socket;
    pid_t private_broker; /* or 0 */
    uint64_t last_id;     /* of the requests sent so far */
};

/* clang-format off */
/* The row that a command with serve's flags needs beside them to find a broker. */
#define BH_SERVER_KEY_FLAG                                                                     \
    {"--tcp-server-key", "FILE", BH_FLAG_TEXT, .target = "server_key_file",                    \
     .help = "The public key of the server on --tcp: its NAME.key."}

/* The rows that a command without them needs. */
#define BH_CONNECTION_FLAGS                                                                    \
    {"--port", "N", BH_INTEGER(1, 65535), .target = "broker.port", .initial = "8080",          \
     .variables = "LLAMA_ARG_PORT", .help = "The server's HTTP port."},                        \
    {"--socket", "PATH", BH_FLAG_TEXT, .target = "broker.socket",                              \
     .help = "Its native socket, if it was given one."},                                       \
    {"--tcp", "HOST:PORT", BH_FLAG_TEXT, .target = "broker.tcp",                               \
     .help = "Its --tcp, for a server on another machine."},                                   \
    {"--tcp-key", "FILE", BH_FLAG_TEXT, .target = "broker.tcp_key_file",                       \
     .help = "Your secret key for that: a NAME.key_secret from `bulkhead keygen`."},           \
    BH_SERVER_KEY_FLAG
/* clang-format on */

/* Finds the broker by --tcp, --socket or else --port. Fails with BH_ERROR_UNAVAILABLE if none
 * runs. */
BH_MUST_USE bool bh_connection_open(struct bh_connection *connection,
                                    const struct bh_arguments *arguments, struct bh_error *error);

/* Starts a broker from serve's flags, with no HTTP and a socket of its own, and waits until the
 * model is ready. It logs only warnings and errors unless a flag says otherwise, and ends with this
 * process at the latest. Where it has logged why it cannot start, the error's message is empty.
 * Call this on the main thread. */
BH_MUST_USE bool bh_connection_start_private(struct bh_connection *connection,
                                             const struct bh_arguments *arguments,
                                             struct bh_error *error);

/* Also stops a private broker, and waits until it has ended. */
void bh_connection_close(struct bh_connection *connection);

/* Sends a message under a new id, which it puts into the envelope. `body` may be NULL. */
BH_MUST_USE bool bh_connection_send(struct bh_connection *connection, struct bh_envelope *envelope,
                                    const json_t *body, struct bh_error *error);

enum bh_receipt {
    BH_REPLY_NONE, /* the time has passed, a signal came, or the message was another request's */
    BH_REPLY_MORE,
    BH_REPLY_LAST,
    BH_REPLY_FAILED,
};

/* Waits up to `timeout_ms` for a request's next output, and returns its credits. For
 * BH_REPLY_MORE and BH_REPLY_LAST, the caller releases *body. */
BH_MUST_USE enum bh_receipt bh_connection_receive(struct bh_connection *connection, uint64_t id,
                                                  int timeout_ms, json_t **body,
                                                  struct bh_error *error);

/* The broker's status (docs/protocol.md). Fails if it does not answer within seconds. */
BH_MUST_USE json_t *bh_connection_status(struct bh_connection *connection, struct bh_error *error);
