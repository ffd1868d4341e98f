/* One line of a batch, from its text to its record. Requests and replies are the gateway's own
 * translations, so a line gets the body that its route would give over HTTP. */
#pragma once

#include "ipc/wire.h"
#include "tools/command/input/cutter.h"
#include "tools/gateway/routes.h"

struct bh_line {
    uint64_t number; /* in the file */
    uint64_t item;
    json_t *source;    /* until it has been prepared */
    json_t *custom_id; /* NULL if it has none that can be used */
    uint32_t digest;
    size_t bytes; /* of its text */

    const struct bh_route *route;
    json_t *origins;
    struct bh_buffer native;
    struct bh_buffer prefix; /* chained hashes; in their order, prompts that start alike are near */
    struct bh_reply reply;

    uint64_t id; /* while it is open at the broker */
    size_t bytes_received;
    size_t credits_owed;
};

/* The route of a path, if a batch can use it. */
BH_MUST_USE const struct bh_route *bh_line_route(const char *path, struct bh_error *error);

/* Parses no more than is needed to tell whether the line has been answered. If that fails, `error`
 * gets a code, and otherwise BH_OK. */
struct bh_line *bh_line_create(const struct bh_segment *segment, struct bh_error *error);
void bh_line_destroy(struct bh_line *line);

/* Makes the native request. A line that names no route gets `route`, or if that is NULL the one
 * that its fields point to. `defaults` are native fields, or NULL. */
BH_MUST_USE bool bh_line_prepare(struct bh_line *line, const struct bh_route *route,
                                 json_t *defaults, struct bh_error *error);

/* Takes an output or an error. After a last output, the reply is whole. */
BH_MUST_USE bool bh_line_take(struct bh_line *line, const struct bh_message *message,
                              struct bh_failure *failure);

/* Appends its record: the failure, or if that is NULL the reply. */
void bh_line_write(struct bh_line *line, const struct bh_failure *failure, struct bh_buffer *out);
