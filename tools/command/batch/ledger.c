/* Reads back what earlier runs wrote, and appends to it under a lock. */
#include "tools/command/batch/ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <xxhash.h>

#include "base/check.h"
#include "base/memory.h"
#include "tools/gateway/json.h"

enum {
    FIRST_CAPACITY = 1024,
    COPY_BYTES = 1 << 20,
};

enum standing {
    UNANSWERED,
    ANSWERED,
    FAILED,
};

struct bh_ledger_entry {
    uint64_t key; /* 0: the slot is empty */
    uint32_t digest;
    uint32_t superseded : 29; /* so many of its first failures in the file */
    uint32_t standing : 2;    /* by its last record, when this run began */
    uint32_t is_claimed : 1;
};

uint64_t bh_ledger_key(const json_t *custom_id, uint64_t item)
{
    struct bh_slice text = bh_json_bytes(custom_id);
    uint64_t number = json_is_integer(custom_id) ? (uint64_t)json_integer_value(custom_id) : item;
    uint64_t key = json_is_string(custom_id) ? XXH3_64bits(text.data, text.size)
                                             : XXH3_64bits_withSeed(&number, sizeof number,
                                                                    1 + json_is_integer(custom_id));
    return key ? key : 1;
}

static struct bh_ledger_entry *slot_of(const struct bh_ledger *ledger, uint64_t key)
{
    size_t at = key & (ledger->capacity - 1);
    while (ledger->entries[at].key && ledger->entries[at].key != key)
        at = (at + 1) & (ledger->capacity - 1);
    return &ledger->entries[at];
}

static struct bh_ledger_entry *entry_of(struct bh_ledger *ledger, uint64_t key)
{
    if (ledger->count >= ledger->capacity / 8 * 7) {
        struct bh_ledger_entry *old = ledger->entries;
        size_t old_capacity = ledger->capacity;
        ledger->capacity = old ? 2 * old_capacity : FIRST_CAPACITY;
        ledger->entries = bh_allocate(ledger->capacity, sizeof *old);
        for (size_t at = 0; old && at < old_capacity; at++)
            if (old[at].key)
                *slot_of(ledger, old[at].key) = old[at];
        free(old);
    }
    struct bh_ledger_entry *entry = slot_of(ledger, key);
    ledger->count += !entry->key;
    entry->key = key;
    return entry;
}

static void supersede(struct bh_ledger *ledger, struct bh_ledger_entry *entry)
{
    if (entry->standing != FAILED)
        return;
    entry->standing = UNANSWERED;
    entry->superseded++;
    ledger->superseded++;
}

enum bh_claim bh_ledger_claim(struct bh_ledger *ledger, uint64_t key, uint32_t digest, bool retries)
{
    struct bh_ledger_entry *entry = entry_of(ledger, key);
    if (entry->is_claimed)
        return BH_CLAIM_DUPLICATE;
    entry->is_claimed = true;
    if (retries || entry->digest != digest)
        supersede(ledger, entry);
    if (entry->standing == ANSWERED)
        return entry->digest == digest ? BH_CLAIM_ANSWERED : BH_CLAIM_CONFLICT;
    return entry->standing == FAILED ? BH_CLAIM_FAILED : BH_CLAIM_OPEN;
}

void bh_ledger_withdraw(struct bh_ledger *ledger, uint64_t item)
{
    if (ledger->failures)
        supersede(ledger, slot_of(ledger, bh_ledger_key(NULL, item)));
}

/* The file's lines, one at a time. */
struct reading {
    FILE *file;
    char *line;
    size_t capacity;
    size_t size;
    size_t number;
    off_t offset; /* of the line */

    /* Of the record on it. The version is 0 if it holds none. */
    json_int_t version;
    uint64_t key;
    uint32_t digest;
    bool is_failure;
};

static bool begin_reading(const struct bh_ledger *ledger, struct reading *reading,
                          struct bh_error *error)
{
    int copy = fcntl(ledger->descriptor, F_DUPFD_CLOEXEC, 0);
    *reading = (struct reading){copy < 0 ? NULL : fdopen(copy, "r")};
    if (reading->file)
        rewind(reading->file);
    return reading->file || bh_fail_errno(error, "cannot read %s", ledger->name);
}

static bool read_line(struct reading *reading)
{
    reading->offset += (off_t)reading->size;
    ssize_t size = getline(&reading->line, &reading->capacity, reading->file);
    reading->size = (size_t)BH_MAX(size, 0);
    if (size <= 0)
        return false;
    reading->number++;
    json_t *record = json_loadb(reading->line, reading->size, JSON_ALLOW_NUL, NULL);
    const json_t *ours = json_object_get(record, "bulkhead");
    reading->version = bh_member_integer(ours, "version");
    reading->key = bh_ledger_key(json_object_get(record, "custom_id"),
                                 (uint64_t)bh_member_integer(ours, "item"));
    reading->digest = (uint32_t)bh_member_integer(ours, "digest");
    reading->is_failure = json_object_size(json_object_get(record, "error")) > 0;
    json_decref(record);
    return true;
}

static bool end_reading(const struct bh_ledger *ledger, struct reading *reading, bool good,
                        struct bh_error *error)
{
    good = good && (feof(reading->file) || bh_fail_errno(error, "cannot read %s", ledger->name));
    if (reading->file)
        fclose(reading->file);
    free(reading->line);
    return good;
}

/* Whether a kill, or a loss of power with its zeros, could have left this at the file's end. */
static bool is_torn(const struct reading *reading)
{
    static const char start[] = BH_LEDGER_RECORD_START;
    size_t size = strlen(reading->line);
    for (size_t at = size; at < reading->size; at++)
        if (reading->line[at])
            return false;
    return reading->line[reading->size - 1] != '\n' &&
           strncmp(reading->line, start, BH_MIN(size, strlen(start))) == 0;
}

static bool take_line(struct bh_ledger *ledger, const struct reading *reading,
                      struct bh_error *error)
{
    if (!reading->version && is_torn(reading))
        return ftruncate(ledger->descriptor, reading->offset) == 0 ||
               bh_fail_errno(error, "cannot mend the end of %s", ledger->name);
    if (reading->line[reading->size - 1] != '\n')
        bh_buffer_append_byte(&ledger->pending, '\n');
    if (strspn(reading->line, " \t\r\n") == reading->size)
        return true;
    if (reading->version > BH_LEDGER_VERSION)
        return bh_fail(error, BH_ERROR_UNSUPPORTED,
                       "%s has records of version %lld, and this Bulkhead knows up to %d; resume "
                       "with the one that wrote it, or give another -o",
                       ledger->name, reading->version, BH_LEDGER_VERSION);
    if (reading->version < 1)
        return bh_fail(error, BH_ERROR_INVALID,
                       "line %zu of %s is not a record of `bulkhead batch`, so nothing was added; "
                       "remove that line, or give another -o or --overwrite",
                       reading->number, ledger->name);
    struct bh_ledger_entry *entry = entry_of(ledger, reading->key);
    supersede(ledger, entry);
    entry->standing = reading->is_failure ? FAILED : ANSWERED;
    entry->digest = reading->digest;
    ledger->failures += reading->is_failure;
    return true;
}

bool bh_ledger_empty(struct bh_ledger *ledger, struct bh_error *error)
{
    return !ledger->is_file || ftruncate(ledger->descriptor, 0) == 0 ||
           bh_fail_errno(error, "cannot empty %s", ledger->name);
}

bool bh_ledger_load(struct bh_ledger *ledger, struct bh_error *error)
{
    if (!ledger->is_file)
        return true;
    struct reading reading;
    bool good = begin_reading(ledger, &reading, error);
    while (good && read_line(&reading))
        good = take_line(ledger, &reading, error);
    return end_reading(ledger, &reading, good, error);
}

static bool is_same_file(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A run that has just ended may have put another file in the place of the one that we opened. A
 * file system that has no locks is no reason to refuse. */
static bool lock(const struct bh_ledger *ledger, const struct stat *opened, struct bh_error *error)
{
    struct stat named;
    return ((flock(ledger->descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) &&
            stat(ledger->name, &named) == 0 && is_same_file(opened, &named)) ||
           bh_fail(error, BH_ERROR_BUSY,
                   "another batch is writing to %s; wait for it, or give another -o", ledger->name);
}

bool bh_ledger_open(struct bh_ledger *ledger, const char *path, int input, struct bh_error *error)
{
    bool is_stdout = strcmp(path, "-") == 0 || strcmp(path, "/dev/stdout") == 0;
    struct stat ours;
    struct stat theirs;
    *ledger = (struct bh_ledger){
        .name = is_stdout ? "stdout" : path,
        .is_file = !is_stdout && (stat(path, &ours) != 0 || S_ISREG(ours.st_mode)),
    };
    int mode = ledger->is_file ? O_RDWR | O_CREAT | O_APPEND : O_WRONLY;
    ledger->descriptor =
        is_stdout ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, mode | O_CLOEXEC, 0666);
    if (ledger->descriptor < 0 || fstat(ledger->descriptor, &ours) != 0)
        return bh_fail_errno(error, "cannot open %s", ledger->name);
    if (S_ISREG(ours.st_mode) && fstat(input, &theirs) == 0 && is_same_file(&ours, &theirs))
        return bh_fail(error, BH_ERROR_INVALID, "%s is the input too; give another -o",
                       ledger->name);
    return !ledger->is_file || lock(ledger, &ours, error);
}

/* Empties the buffer whatever the result, so that nothing follows a record that was cut off. */
static bool write_all(int descriptor, struct bh_buffer *bytes)
{
    size_t done = 0;
    while (done < bytes->size) {
        ssize_t size = write(descriptor, bytes->data + done, bytes->size - done);
        if (size < 0 && errno == EAGAIN)
            poll(&(struct pollfd){descriptor, POLLOUT}, 1, -1);
        else if (size < 0 && errno != EINTR)
            break;
        done += (size_t)BH_MAX(size, 0);
    }
    bool is_whole = done == bytes->size;
    bh_buffer_truncate(bytes, 0);
    return is_whole;
}

bool bh_ledger_flush(struct bh_ledger *ledger, struct bh_error *error)
{
    return write_all(ledger->descriptor, &ledger->pending) ||
           bh_fail_errno(error, "cannot write to %s", ledger->name);
}

static bool copy_current(struct bh_ledger *ledger, int copy, const char *name,
                         struct bh_error *error)
{
    struct reading reading;
    bool good = begin_reading(ledger, &reading, error);
    bool has_more = true;
    while (good && has_more) {
        has_more = read_line(&reading);
        struct bh_ledger_entry *entry = slot_of(ledger, reading.key);
        if (has_more && reading.is_failure && entry->superseded)
            entry->superseded--;
        else if (has_more)
            bh_buffer_append(&ledger->pending, reading.line, reading.size);
        if (!has_more || ledger->pending.size >= COPY_BYTES)
            good =
                write_all(copy, &ledger->pending) || bh_fail_errno(error, "cannot write %s", name);
    }
    return end_reading(ledger, &reading, good, error);
}

/* Until the rename, the old file is whole and the next run would come to the same conclusions. */
static bool rewrite(struct bh_ledger *ledger, struct bh_error *error)
{
    char *path = realpath(ledger->name, NULL);
    char *name = bh_format("%s.bulkhead-new", path ? path : ledger->name);
    unlink(name);
    struct stat status = {0};
    int copy = open(name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    bool good = (path && copy >= 0 && fstat(ledger->descriptor, &status) == 0) ||
                bh_fail_errno(error, "cannot make %s", name);
    if (good && path) {
        fchmod(copy, status.st_mode & 0777);
        good = copy_current(ledger, copy, name, error) &&
               ((fdatasync(copy) == 0 && rename(name, path) == 0) ||
                bh_fail_errno(error, "cannot replace %s", path));
    }
    if (!good)
        unlink(name);
    if (copy >= 0)
        close(copy);
    free(name);
    free(path);
    return good || bh_error_prefix(error, "%s still holds the old errors", ledger->name);
}

bool bh_ledger_finish(struct bh_ledger *ledger, struct bh_error *error)
{
    if (!bh_ledger_flush(ledger, error))
        return false;
    if (ledger->superseded)
        return rewrite(ledger, error);
    return !ledger->is_file || fdatasync(ledger->descriptor) == 0 || errno == EINVAL ||
           bh_fail_errno(error, "cannot write to %s", ledger->name);
}

void bh_ledger_close(struct bh_ledger *ledger)
{
    if (ledger->name && ledger->descriptor >= 0)
        close(ledger->descriptor);
    bh_buffer_release(&ledger->pending);
    free(ledger->entries);
    *ledger = (struct bh_ledger){0};
}
