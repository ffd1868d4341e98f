/* Who may use the native socket, beside the server's own user: the members of a group, and over TCP
 * the holders of certain keys. They may do all but reload, since a configuration names files that
 * the server then reads and writes. */
#pragma once

#include "broker/configuration.h"
#include "ipc/wire.h"

/* The socket on which ZeroMQ asks whether to admit a key. Without one it would admit them all, so
 * this must exist before anything listens on TCP. */
BH_MUST_USE void *bh_admission_open(void *context, struct bh_error *error);
/* Answers the questions that wait on that socket. */
void bh_admission_answer(void *socket, const struct bh_configuration *configuration);

/* Whether its sender may open what this message asks for. A key that a reload has withdrawn may
 * still have a connection. */
BH_MUST_USE bool bh_admission_check(const struct bh_configuration *configuration,
                                    const struct bh_message *message, struct bh_error *error);
