/* A file or a pipe that a user hands to a command, as UTF-8 whether it was saved as that, as UTF-16
 * or as UTF-32. What is not valid in its encoding comes out as bytes that are not UTF-8. */
#pragma once

#include <iconv.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

struct bh_input {
    const char *name; /* NULL until it has been opened */
    int descriptor;
    uint64_t size; /* 0 if unknown */
    uint64_t bytes_read;
    bool has_ended;

    size_t unit; /* bytes in a code unit; 0 until the encoding is known */
    iconv_t converter;
    struct bh_buffer raw;
};

/* "-" is stdin. Close the input whatever the result. */
BH_MUST_USE bool bh_input_open(struct bh_input *input, const char *path, struct bh_error *error);
/* All zeros may be closed too. */
void bh_input_close(struct bh_input *input);

/* Whether reading would not wait. */
bool bh_input_is_ready(const struct bh_input *input);
/* Waits for more, and appends it. That may be nothing. */
BH_MUST_USE bool bh_input_read(struct bh_input *input, struct bh_buffer *text,
                               struct bh_error *error);

/* Appends a whole file. Fails once the buffer holds more than `most` bytes. */
BH_MUST_USE bool bh_input_read_all(const char *path, size_t most, struct bh_buffer *text,
                                   struct bh_error *error);
