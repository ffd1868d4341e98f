/* What the library's files share. They run inside other people's programs, so they use none of
 * base/'s allocators, which abort: here, whatever allocates can fail, and says so. */
#pragma once

#include "ipc/library/bulkhead.h"
#include "ipc/pack.h"
#include "ipc/wire.h"

enum bh_value_kind {
    BH_VALUE_NIL,
    BH_VALUE_BOOLEAN,
    BH_VALUE_INTEGER,
    BH_VALUE_NUMBER,
    BH_VALUE_TEXT,
    BH_VALUE_BYTES,
    BH_VALUE_ARRAY,
    BH_VALUE_MAP,
};

/* All zeros is nil. No tree is deeper than BH_PACK_MOST_DEPTH, which bounds every recursion. */
struct bulkhead_value {
    enum bh_value_kind kind;
    char *key;   /* of a map's member */
    size_t size; /* in bytes or in items */
    size_t capacity;
    union {
        int64_t integer; /* also a boolean */
        double number;
        char *bytes;                  /* followed by a NUL */
        struct bulkhead_value *items; /* these move when one is added */
    };
};

/* value.c. Those that change a value fail for NULL, so that calls can be nested. */

/* Makes it nil, and keeps its key. */
void bh_value_clear(struct bulkhead_value *value);
/* The same for `to`, which then takes over the contents of `from`. */
bool bh_value_move(struct bulkhead_value *to, struct bulkhead_value *from);
/* Adds to text or bytes. A value of another kind is cleared first; so it is for the next two. */
BH_MUST_USE bool bh_value_append(struct bulkhead_value *value, enum bh_value_kind kind,
                                 struct bh_slice bytes);
/* These add what is missing, as nil. */
struct bulkhead_value *bh_value_member(struct bulkhead_value *map, struct bh_slice key);
struct bulkhead_value *bh_value_item(struct bulkhead_value *array, size_t index);
struct bulkhead_value *bh_value_reach(struct bulkhead_value *root, const char *path,
                                      struct bh_error *error);

/* Fills a value that is nil. Clear it whatever the result. */
BH_MUST_USE bool bh_value_decode(struct bh_slice bytes, struct bulkhead_value *value,
                                 struct bh_error *error);
void bh_value_pack(const struct bulkhead_value *value, msgpack_packer *packer);

/* Bytes on their way out. Start with all zeros, and clear `bytes` in the end. */
struct bh_packed {
    struct bulkhead_value bytes;
    bool has_failed;
};
msgpack_packer bh_packed_packer(struct bh_packed *packed);

static inline struct bh_slice bh_value_slice(const struct bulkhead_value *value)
{
    struct bh_slice slice;
    slice.data = bulkhead_text(value, &slice.size);
    return slice;
}

static inline bool bh_fail_memory(struct bh_error *error)
{
    bh_fail(error, BH_ERROR_MEMORY, "the client is out of memory");
    return false;
}

/* request.c */

/* Packs a request's two frames. */
BH_MUST_USE bool bh_request_pack(const struct bulkhead_request *request, uint64_t id, bool is_whole,
                                 struct bh_packed *envelope, struct bh_packed *body,
                                 struct bh_error *error);

/* connection.c */

/* bulkhead_send(), which can also say that nobody waits for single events. */
uint64_t bh_call_open(struct bulkhead_client *client, const struct bulkhead_request *request,
                      void *context, bool is_whole, struct bulkhead_error *error);

/* `exported` may be NULL. */
void bh_error_export(const struct bh_error *error, struct bulkhead_error *exported);
