/* Builds requests. A request keeps its first error and ignores later calls. Only the envelope's
 * fields are checked here: the body is the server's to judge, which may know more fields than we.
 */
#include <stdlib.h>

#include "base/check.h"
#include "ipc/library/parts.h"

enum {
    MOST_HASHES = 256,
    HASHED_BYTES = 512, /* of a raw prompt, for each hash */
};

struct bulkhead_request {
    struct bulkhead_value envelope;
    struct bulkhead_value body;
    struct bh_error error;
};

static const struct {
    const char *name;
    enum bh_value_kind kind;
    int64_t least, most;
} envelope_fields[] = {
    {"model", BH_VALUE_TEXT},
    {"name", BH_VALUE_TEXT},
    {"client", BH_VALUE_TEXT},
    {"priority", BH_VALUE_INTEGER, INT32_MIN, INT32_MAX},
    {"deadline_ms", BH_VALUE_INTEGER, 0, UINT32_MAX},
};

/* The field, made nil, or NULL if the request has failed. */
static struct bulkhead_value *open_field(struct bulkhead_request *request, const char *path)
{
    if (!request || request->error.code)
        return NULL;
    path = path ? path : "";
    struct bulkhead_value *root = &request->body;
    for (size_t at = 0; at < BH_COUNT(envelope_fields); at++)
        if (strcmp(path, envelope_fields[at].name) == 0)
            root = &request->envelope;
    struct bulkhead_value *field = bh_value_reach(root, path, &request->error);
    if (field)
        bh_value_clear(field);
    return field;
}

static void set_string(struct bulkhead_request *request, const char *path, enum bh_value_kind kind,
                       struct bh_slice bytes)
{
    struct bulkhead_value *field = open_field(request, path);
    if (field && bytes.size > INT32_MAX)
        bh_fail(&request->error, BH_ERROR_TOO_LARGE, "%s has %zu bytes, and the limit is 2 GiB",
                path, bytes.size);
    else if (field && bytes.data && !bh_value_append(field, kind, bytes))
        bh_fail_memory(&request->error);
}

void bulkhead_set_text(struct bulkhead_request *request, const char *path, const char *text)
{
    set_string(request, path, BH_VALUE_TEXT, (struct bh_slice){text, text ? strlen(text) : 0});
}

void bulkhead_set_bytes(struct bulkhead_request *request, const char *path, const void *bytes,
                        size_t size)
{
    set_string(request, path, BH_VALUE_BYTES, (struct bh_slice){bytes, size});
}

void bulkhead_set_integer(struct bulkhead_request *request, const char *path, int64_t integer)
{
    bh_value_move(open_field(request, path),
                  &(struct bulkhead_value){BH_VALUE_INTEGER, .integer = integer});
}

void bulkhead_set_number(struct bulkhead_request *request, const char *path, double number)
{
    bh_value_move(open_field(request, path),
                  &(struct bulkhead_value){BH_VALUE_NUMBER, .number = number});
}

void bulkhead_set_boolean(struct bulkhead_request *request, const char *path, bool boolean)
{
    bh_value_move(open_field(request, path),
                  &(struct bulkhead_value){BH_VALUE_BOOLEAN, .integer = boolean});
}

void bulkhead_add_message(struct bulkhead_request *request, const char *role, const char *content)
{
    bulkhead_set_text(request, "messages[].role", role);
    bulkhead_set_text(request, "messages[-1].content", content);
}

void bulkhead_add_picture(struct bulkhead_request *request, const void *file, size_t size)
{
    if (!request || request->error.code)
        return;
    if (!bulkhead_get(&request->body, "messages[-1]"))
        bulkhead_add_message(request, "user", NULL);
    struct bulkhead_value *content =
        bh_value_reach(&request->body, "messages[-1].content", &request->error);
    if (content && content->kind == BH_VALUE_TEXT) {
        struct bulkhead_value text = {0};
        bh_value_move(&text, content);
        bulkhead_set_text(request, "messages[-1].content[].type", "text");
        bh_value_move(open_field(request, "messages[-1].content[-1].text"), &text);
        bh_value_clear(&text);
    }
    bulkhead_set_text(request, "messages[-1].content[].type", "image");
    bulkhead_set_bytes(request, "messages[-1].content[-1].data", file, size);
}

struct bulkhead_request *bulkhead_request_new(const char *op)
{
    struct bulkhead_request *request = calloc(1, sizeof *request);
    bulkhead_set_text(request, "op", op);
    return request;
}

struct bulkhead_request *bulkhead_chat(const char *message)
{
    struct bulkhead_request *request = bulkhead_request_new("generate");
    if (message)
        bulkhead_add_message(request, "user", message);
    return request;
}

struct bulkhead_request *bulkhead_complete(const char *prompt)
{
    struct bulkhead_request *request = bulkhead_request_new("generate");
    bulkhead_set_text(request, "prompts[]", prompt);
    return request;
}

struct bulkhead_request *bulkhead_embed(const char *const *texts, size_t count)
{
    struct bulkhead_request *request = bulkhead_request_new("embed");
    for (size_t at = 0; texts && at < count; at++)
        bulkhead_set_text(request, "inputs[]", texts[at]);
    return request;
}

void bulkhead_request_free(struct bulkhead_request *request)
{
    if (!request)
        return;
    bh_value_clear(&request->envelope);
    bh_value_clear(&request->body);
    free(request);
}

/* FNV-1a, since xxHash would be one more library for every user. */
static uint64_t hash_bytes(uint64_t hash, struct bh_slice bytes)
{
    for (size_t at = 0; at < bytes.size; at++)
        hash = (hash ^ (unsigned char)bytes.data[at]) * UINT64_C(0x100000001b3);
    return hash;
}

static uint64_t hash_value(uint64_t hash, const struct bulkhead_value *value)
{
    for (size_t at = 0; at < bulkhead_count(value); at++)
        hash = hash_value(hash, &value->items[at]);
    return hash_bytes(hash, bh_value_slice(value));
}

/* These bring a request to the worker that has its start in the cache. Returns their number. */
static size_t hash_prefix(const struct bulkhead_value *body, uint64_t hashes[MOST_HASHES])
{
    uint64_t hash = hash_value(UINT64_C(0xcbf29ce484222325), bulkhead_get(body, "tools"));
    const struct bulkhead_value *messages = bulkhead_get(body, "messages");
    struct bh_slice prompt = bh_value_slice(bulkhead_get(body, "prompts[0]"));
    size_t count = messages ? bulkhead_count(messages) : prompt.size / HASHED_BYTES;
    count = BH_MIN(count, (size_t)MOST_HASHES);
    for (size_t at = 0; at < count; at++)
        hashes[at] = hash =
            messages ? hash_value(hash, bulkhead_item(messages, at))
                     : hash_bytes(hash,
                                  (struct bh_slice){prompt.data + at * HASHED_BYTES, HASHED_BYTES});
    return count;
}

static bool check_envelope(const struct bulkhead_value *envelope, struct bh_error *error)
{
    for (size_t at = 0; at < BH_COUNT(envelope_fields); at++) {
        const char *name = envelope_fields[at].name;
        const struct bulkhead_value *value = bulkhead_get(envelope, name);
        long long least = envelope_fields[at].least;
        long long most = envelope_fields[at].most;
        if (!value || (value->kind == envelope_fields[at].kind &&
                       bulkhead_integer(value) >= least && bulkhead_integer(value) <= most))
            continue;
        return most ? bh_fail_field(error, name, "expected an integer from %lld to %lld", least,
                                    most)
                    : bh_fail_field(error, name, "expected text");
    }
    return true;
}

bool bh_request_pack(const struct bulkhead_request *request, uint64_t id, bool is_whole,
                     struct bh_packed *envelope, struct bh_packed *body, struct bh_error *error)
{
    if (!request)
        return bh_fail_memory(error);
    *error = request->error;
    const struct bulkhead_value *given = &request->envelope;
    if (error->code || !check_envelope(given, error))
        return false;

    uint64_t hashes[MOST_HASHES];
    bool is_status = bh_slice_is(bh_value_slice(bulkhead_get(&request->body, "op")), "status");
    struct bh_envelope fields = {
        .type = is_status ? BH_MESSAGE_STATUS : BH_MESSAGE_REQUEST,
        .id = id,
        .whole = is_whole,
        .model = bh_value_slice(bulkhead_get(given, "model")),
        .name = bh_value_slice(bulkhead_get(given, "name")),
        .client = bh_value_slice(bulkhead_get(given, "client")),
        .prefix = {(const char *)hashes, hash_prefix(&request->body, hashes) * sizeof *hashes},
        .priority = (int32_t)bulkhead_integer(bulkhead_get(given, "priority")),
        .deadline_ms = (uint32_t)bulkhead_integer(bulkhead_get(given, "deadline_ms")),
    };
    msgpack_packer packer = bh_packed_packer(envelope);
    bh_envelope_pack(&fields, &packer);
    packer = bh_packed_packer(body);
    if (!is_status)
        bh_value_pack(&request->body, &packer);
    if (envelope->has_failed || body->has_failed)
        return bh_fail_memory(error);
    /* The broker could not tell which request such an envelope was, and we would wait for ever. */
    return envelope->bytes.size <= BH_WIRE_MOST_ENVELOPE_BYTES ||
           bh_fail(error, BH_ERROR_TOO_LARGE, "model, name and client may have 1 MiB in all");
}
