/* Answers ZeroMQ's authentication protocol (ZAP, its RFC 27), and checks who sent a message. */
#include "broker/admission.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/check.h"
#include "base/log.h"
#include "ipc/keys.h"

/* The frames of a question, after the two that a ROUTER needs to answer it. */
enum {
    ROUTE,
    DELIMITER,
    VERSION,
    QUESTION_ID,
    DOMAIN,
    ADDRESS,
    ROUTING_ID,
    MECHANISM,
    CREDENTIAL,
    FRAME_COUNT,
};

enum {
    QUESTIONS_IN_A_TURN = 64
};

void *bh_admission_open(void *context, struct bh_error *error)
{
    int linger = 0;
    void *socket = zmq_socket(context, ZMQ_ROUTER);
    if (socket && zmq_setsockopt(socket, ZMQ_LINGER, &linger, sizeof linger) == 0 &&
        zmq_bind(socket, "inproc://zeromq.zap.01") == 0)
        return socket;
    bh_fail(error, BH_ERROR_SYSTEM, "cannot check keys: %s", zmq_strerror(errno));
    if (socket)
        zmq_close(socket);
    return NULL;
}

static bool is_allowed(const struct bh_configuration *configuration, const char *key)
{
    for (size_t at = 0; at < json_array_size(configuration->tcp_allowed_keys); at++)
        if (!strcmp(key, json_string_value(json_array_get(configuration->tcp_allowed_keys, at))))
            return true;
    return false;
}

static struct bh_slice slice_of(zmq_msg_t *frame)
{
    return (struct bh_slice){zmq_msg_data(frame), zmq_msg_size(frame)};
}

/* The key becomes the connection's user, which each of its messages then carries. */
static void answer(void *socket, const struct bh_configuration *configuration, zmq_msg_t *frames)
{
    struct bh_key key = {0};
    if (bh_slice_is(slice_of(&frames[MECHANISM]), "CURVE") &&
        zmq_msg_size(&frames[CREDENTIAL]) == BH_KEY_BYTES)
        zmq_z85_encode(key.text, zmq_msg_data(&frames[CREDENTIAL]), BH_KEY_BYTES);
    bool admits = key.text[0] && is_allowed(configuration, key.text);
    struct bh_slice address = slice_of(&frames[ADDRESS]);
    if (!admits)
        bh_log(BH_LOG_WARNING, "refused %.*s, whose key \"%s\" is not in --tcp-allowed-keys",
               (int)address.size, address.data, key.text);

    const struct bh_slice reply[] = {
        slice_of(&frames[ROUTE]),
        bh_slice_of(""),
        bh_slice_of("1.0"),
        slice_of(&frames[QUESTION_ID]),
        bh_slice_of(admits ? "200" : "400"),
        bh_slice_of(""), /* the status in words */
        bh_slice_of(admits ? key.text : ""),
        bh_slice_of(""), /* metadata */
    };
    for (size_t at = 0; at < BH_COUNT(reply); at++)
        zmq_send(socket, reply[at].data, reply[at].size,
                 ZMQ_DONTWAIT | (at + 1 < BH_COUNT(reply) ? ZMQ_SNDMORE : 0));
}

void bh_admission_answer(void *socket, const struct bh_configuration *configuration)
{
    for (int count = 0; count < QUESTIONS_IN_A_TURN && bh_wire_readable(socket); count++) {
        zmq_msg_t frames[FRAME_COUNT + 1]; /* the last takes any that are left over */
        for (size_t at = 0; at < BH_COUNT(frames); at++)
            zmq_msg_init(&frames[at]);
        for (size_t at = 0;
             zmq_msg_recv(&frames[at], socket, ZMQ_DONTWAIT) >= 0 && zmq_msg_more(&frames[at]);)
            at += at < FRAME_COUNT;
        answer(socket, configuration, frames);
        for (size_t at = 0; at < BH_COUNT(frames); at++)
            zmq_msg_close(&frames[at]);
    }
}

/* ZeroMQ gives a local peer's address as HOST:UID:GID:PID, from the kernel's word. */
static bool is_from_owner(const zmq_msg_t *frame)
{
    const char *address = zmq_msg_gets(frame, "Peer-Address");
    const char *user = address ? strchr(address, ':') : NULL;
    char *end = NULL;
    unsigned long id = user ? strtoul(user + 1, &end, 10) : 0;
    return user && end > user + 1 && *end == ':' && (id == geteuid() || id == 0);
}

bool bh_admission_check(const struct bh_configuration *configuration,
                        const struct bh_message *message, struct bh_error *error)
{
    const zmq_msg_t *envelope = &message->frames[1];
    const char *key = configuration->tcp ? zmq_msg_gets(envelope, "User-Id") : NULL;
    if (key && !is_allowed(configuration, key))
        return bh_fail(error, BH_ERROR_DENIED,
                       "this key is no longer in the server's --tcp-allowed-keys");
    if (message->envelope.type == BH_MESSAGE_RELOAD &&
        (key || (configuration->socket_group && !is_from_owner(envelope))))
        return bh_fail(error, BH_ERROR_DENIED,
                       "only the server's own user, on its machine, may reload it");
    return true;
}
