/* Tells the encoding by the first bytes, and leaves the conversion to iconv. */
#include "tools/command/input/input.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/check.h"
#include "base/log.h"

enum {
    BLOCK_BYTES = 64 << 10
};

/* In a pattern, ? is any byte but zero: without a mark, the first character is taken as Latin. */
static const struct signature {
    const char *pattern;
    size_t size;
    const char *name;
    size_t unit; /* 0: not text */
    bool is_mark;
} signatures[] = {
    {"\xEF\xBB\xBF", 3, "UTF-8", 1, true},
    {"\xFF\xFE\0\0", 4, "UTF-32LE", 4, true},
    {"\0\0\xFE\xFF", 4, "UTF-32BE", 4, true},
    {"\xFF\xFE", 2, "UTF-16LE", 2, true},
    {"\xFE\xFF", 2, "UTF-16BE", 2, true},
    {"?\0\0\0", 4, "UTF-32LE", 4},
    {"\0\0\0?", 4, "UTF-32BE", 4},
    {"?\0", 2, "UTF-16LE", 2},
    {"\0?", 2, "UTF-16BE", 2},
    {"\x1F\x8B", 2, "gzip"},
    {"\x28\xB5\x2F\xFD", 4, "zstd"},
    {"\xFD\x37\x7A\x58", 4, "xz"},
    {"PK\3\4", 4, "zip"},
    {"", 0, "UTF-8", 1},
};

bool bh_input_open(struct bh_input *input, const char *path, struct bh_error *error)
{
    bool is_stdin = strcmp(path, "-") == 0;
    int descriptor =
        is_stdin ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    *input = (struct bh_input){is_stdin ? "stdin" : path, descriptor};
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status) != 0)
        return bh_fail_errno(error, "cannot open %s", input->name);
    input->size = S_ISREG(status.st_mode) ? (uint64_t)status.st_size : 0;
    return !S_ISDIR(status.st_mode) ||
           bh_fail(error, BH_ERROR_INVALID, "%s is a folder; give a file", input->name);
}

void bh_input_close(struct bh_input *input)
{
    if (input->unit > 1)
        iconv_close(input->converter);
    if (input->name && input->descriptor >= 0)
        close(input->descriptor);
    bh_buffer_release(&input->raw);
    *input = (struct bh_input){0};
}

bool bh_input_is_ready(const struct bh_input *input)
{
    return input->size || poll(&(struct pollfd){input->descriptor, POLLIN}, 1, 0) > 0;
}

/* Whether the bytes agree with the pattern, as far as both go. */
static bool agrees(const struct signature *signature, struct bh_slice start)
{
    for (size_t at = 0; at < BH_MIN(signature->size, start.size); at++)
        if (signature->pattern[at] == '?' ? !start.data[at]
                                          : signature->pattern[at] != start.data[at])
            return false;
    return true;
}

/* Waits for more bytes only while they could change the outcome, as a short line on a pipe that
 * stays open must get its answer. */
static bool choose_encoding(struct bh_input *input, struct bh_error *error)
{
    struct bh_slice start = bh_buffer_slice(&input->raw);
    const struct signature *signature = signatures;
    while (!agrees(signature, start) || (input->has_ended && start.size < signature->size))
        signature++;
    if (start.size < signature->size)
        return true;
    if (!signature->unit)
        return bh_fail(error, BH_ERROR_INVALID,
                       "%s is a %s file; unpack it, or pipe it in unpacked", input->name,
                       signature->name);
    if (signature->unit > 1) {
        input->converter = iconv_open("UTF-8", signature->name);
        if ((intptr_t)input->converter == -1)
            return bh_fail(error, BH_ERROR_UNSUPPORTED,
                           "%s is in %s, which this system's iconv lacks; save it as UTF-8",
                           input->name, signature->name);
    }
    input->unit = signature->unit;
    if (signature->is_mark)
        bh_buffer_consume(&input->raw, signature->size);
    return true;
}

/* Leaves an unfinished character for the next time. */
static void convert(struct bh_input *input, struct bh_buffer *text)
{
    char *from = input->raw.data;
    size_t left = input->raw.size;
    size_t room = 2 * left;
    char *to = bh_buffer_extend(text, room);
    while (left && iconv(input->converter, &from, &left, &to, &room) == (size_t)-1 &&
           (errno == EILSEQ || input->has_ended)) {
        size_t skipped = BH_MIN(input->unit, left);
        from += skipped;
        left -= skipped;
        *to++ = '\xFF';
        room--;
    }
    bh_buffer_truncate(text, text->size - room);
    bh_buffer_consume(&input->raw, input->raw.size - left);
}

bool bh_input_read(struct bh_input *input, struct bh_buffer *text, struct bh_error *error)
{
    struct bh_buffer *raw = &input->raw;
    size_t before = raw->size;
    ssize_t size = read(input->descriptor, bh_buffer_extend(raw, BLOCK_BYTES), BLOCK_BYTES);
    bh_buffer_truncate(raw, before + (size_t)BH_MAX(size, 0));
    /* Whoever shares the pipe may have made it non-blocking. */
    if (size < 0 && errno == EAGAIN)
        poll(&(struct pollfd){input->descriptor, POLLIN}, 1, -1);
    else if (size < 0 && errno != EINTR)
        return bh_fail_errno(error, "cannot read %s", input->name);
    input->has_ended = size == 0;
    input->bytes_read += raw->size - before;
    if (!input->unit && !choose_encoding(input, error))
        return false;
    if (input->unit > 1) {
        convert(input, text);
    } else if (input->unit) {
        bh_buffer_append(text, raw->data, raw->size);
        bh_buffer_truncate(raw, 0);
    }
    return true;
}

bool bh_input_read_all(const char *path, size_t most, struct bh_buffer *text,
                       struct bh_error *error)
{
    struct bh_input input;
    bool good = bh_input_open(&input, path, error);
    while (good && !input.has_ended)
        good = bh_input_read(&input, text, error) &&
               (text->size <= most ||
                bh_fail(error, BH_ERROR_TOO_LARGE, "%s is longer than the limit of %s", input.name,
                        bh_size_text(most).text));
    bh_input_close(&input);
    return good;
}
