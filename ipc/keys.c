/* Reads keys from certificates. An error never quotes a file, which may hold a secret. */
#include "ipc/keys.h"

#include <ctype.h>
#include <stdint.h>
#include <stdio.h>

#include <zmq.h>

enum {
    MOST_FILE_BYTES = 8192
};

static const char *const labels[] = {
    [BH_KEY_PUBLIC] = "public-key", [BH_KEY_SECRET] = "secret-key"};

static struct bh_slice trimmed(struct bh_slice text)
{
    while (text.size && isspace((unsigned char)text.data[0]))
        text = (struct bh_slice){text.data + 1, text.size - 1};
    while (text.size && isspace((unsigned char)text.data[text.size - 1]))
        text.size--;
    return text;
}

/* Takes what comes before the separator, or all if there is none. */
static struct bh_slice take_until(struct bh_slice *text, char separator)
{
    const char *end = memchr(text->data, separator, text->size);
    struct bh_slice taken = {text->data, end ? (size_t)(end - text->data) : text->size};
    size_t used = taken.size + (end != NULL);
    *text = (struct bh_slice){text->data + used, text->size - used};
    return trimmed(taken);
}

static bool decode(struct bh_slice value, struct bh_key *key)
{
    if (value.size == BH_KEY_CHARACTERS + 2 && (value.data[0] == '"' || value.data[0] == '\''))
        value = (struct bh_slice){value.data + 1, BH_KEY_CHARACTERS};
    if (value.size != BH_KEY_CHARACTERS)
        return false;
    memcpy(key->text, value.data, value.size);
    uint8_t bytes[BH_KEY_BYTES];
    return strlen(key->text) == value.size && zmq_z85_decode(bytes, key->text);
}

bool bh_key_next(struct bh_slice *text, enum bh_key_kind kind, struct bh_key *key,
                 struct bh_error *error)
{
    *key = (struct bh_key){0};
    while (text->size) {
        struct bh_slice line = take_until(text, '\n');
        if (bh_slice_is(take_until(&line, '='), labels[kind]))
            return decode(trimmed(line), key) ||
                   bh_fail(error, BH_ERROR_INVALID,
                           "a %s is not %d characters of Z85; copy its line again", labels[kind],
                           BH_KEY_CHARACTERS);
    }
    return true;
}

bool bh_key_read(const char *path, enum bh_key_kind kind, struct bh_key *key,
                 struct bh_error *error)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return bh_fail_errno(error, "cannot open the key %s", path);
    char bytes[MOST_FILE_BYTES];
    struct bh_slice text = {bytes, fread(bytes, 1, sizeof bytes, file)};
    bool good = !ferror(file) || bh_fail_errno(error, "cannot read the key %s", path);
    fclose(file);
    good = good && (bh_key_next(&text, kind, key, error) || bh_error_prefix(error, "%s", path));
    explicit_bzero(bytes, sizeof bytes);
    return good && (key->text[0] ||
                    bh_fail(error, BH_ERROR_INVALID,
                            "%s has no %s; give the NAME.key%s that `bulkhead keygen NAME` writes",
                            path, labels[kind], kind == BH_KEY_SECRET ? "_secret" : ""));
}
