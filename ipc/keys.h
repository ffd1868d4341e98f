/* CURVE keys, in ZeroMQ's certificate files, which its bindings for other languages read too. Only
 * two lines of such a file matter:
 *
 *     public-key = "40 characters of Z85"
 *     secret-key = "40 more"
 *
 * Nothing here allocates. */
#pragma once

#include "base/buffer.h"
#include "base/error.h"

enum {
    BH_KEY_BYTES = 32,
    BH_KEY_CHARACTERS = 40,
};

struct bh_key {
    char text[BH_KEY_CHARACTERS + 1];
};

enum bh_key_kind {
    BH_KEY_PUBLIC,
    BH_KEY_SECRET,
};

/* Finds the next key of that kind in a text, and moves past its line. At the end of the text, the
 * key is empty. Fails on a key that is damaged. */
BH_MUST_USE bool bh_key_next(struct bh_slice *text, enum bh_key_kind kind, struct bh_key *key,
                             struct bh_error *error);

/* The first key of that kind in a file. */
BH_MUST_USE bool bh_key_read(const char *path, enum bh_key_kind kind, struct bh_key *key,
                             struct bh_error *error);
