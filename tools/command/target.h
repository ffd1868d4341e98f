/* The model that a command with serve's flags talks to: a running server's, or one that is loaded
 * for this command alone. */
#pragma once

#include "tools/command/connection.h"

enum bh_target_wishes {
    BH_TARGET_ANY_MODEL = 1, /* without -m, a server may have several */
    BH_TARGET_OWN_POOL = 2,  /* -m loads its model unless a flag names a server */
    BH_TARGET_EMBEDS = 4,    /* a model that is loaded gets --embeddings */
};

/* All zeros is closed. Close it whatever the result of opening it. */
struct bh_target {
    struct bh_connection connection;
    json_t *model;  /* its name; NULL if each request is to choose */
    json_t *fields; /* for every request, from the flags; may be NULL */
};

BH_MUST_USE bool bh_target_open(struct bh_target *target, struct bh_arguments *arguments,
                                enum bh_target_wishes wishes, struct bh_error *error);
void bh_target_close(struct bh_target *target);

static inline struct bh_slice bh_target_model(const struct bh_target *target)
{
    return (struct bh_slice){json_string_value(target->model), json_string_length(target->model)};
}
