/* A connection to a broker, for any number of requests at once. Not thread-safe.
 *
 * The public library is built on this, so what it calls must report a lack of memory and not abort.
 * That is all but bh_client_default_socket() and bh_client_send(). */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "ipc/wire.h"

struct bh_client;

/* Where the broker of an HTTP port listens by default. Release with free(). */
char *bh_client_default_socket(int port);

/* Fails with BH_ERROR_UNAVAILABLE, at once, if no broker listens there. */
BH_MUST_USE struct bh_client *bh_client_connect(const char *socket_path, struct bh_error *error);
/* `address` is HOST:PORT. The files are certificates (ipc/keys.h): our secret one, and the server's
 * public one. Waits until the server has admitted us, or fails with BH_ERROR_DENIED. */
BH_MUST_USE struct bh_client *bh_client_connect_tcp(const char *address, const char *key_file,
                                                    const char *server_key_file,
                                                    struct bh_error *error);
void bh_client_destroy(struct bh_client *client);

BH_MUST_USE bool bh_client_send(struct bh_client *client, const struct bh_envelope *envelope,
                                struct bh_slice body, struct bh_error *error);
BH_MUST_USE bool bh_client_send_encoded(struct bh_client *client, struct bh_slice envelope,
                                        struct bh_slice body, struct bh_error *error);

/* Waits up to `timeout_ms` (-1: until a signal arrives) for an output or an error. Returns
 * BH_WIRE_GONE once the broker has ended. Release the message whatever the result. */
BH_MUST_USE enum bh_wire_result bh_client_receive(struct bh_client *client, int timeout_ms,
                                                  struct bh_message *message);

/* Whether a receive might give something now. If not, the descriptor will tell when. */
bool bh_client_is_readable(struct bh_client *client);

/* For the caller's own event loop. Before each wait on it, receive until BH_WIRE_AGAIN, and do so
 * after the last send. */
int bh_client_descriptor(const struct bh_client *client);
