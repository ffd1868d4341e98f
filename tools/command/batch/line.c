/* Reads OpenAI's batch lines and bare bodies, and writes OpenAI's batch records. */
#include "tools/command/batch/line.h"

#include <endian.h>
#include <inttypes.h>
#include <strings.h>

#include <xxhash.h>

#include "base/log.h"
#include "base/utf8.h"
#include "ipc/body.h"
#include "tools/command/batch/ledger.h"

enum {
    HASHED_BYTES = 128, /* about a page of the cache */
    MOST_HASHES = 1024,
    MOST_NAME_BYTES = 4096,
    MOST_REPLY_BYTES = 256 << 20,
};

/* Stored in records, so it must never change. Spacing, escapes and the order of keys do not count.
 * The recursion is as deep as the value, which the parser bounds. */
static uint64_t digest_of(json_t *value)
{
    struct bh_slice text = bh_json_bytes(value);
    uint64_t sum = XXH3_64bits(text.data, text.size);
    double number = json_number_value(value);
    if (json_is_number(value))
        memcpy(&sum, &number, sizeof sum);
    size_t at = 0;
    const char *key = NULL;
    json_t *member = NULL;
    json_array_foreach (value, at, member)
        sum = sum * 0x100000001b3 + digest_of(member);
    json_object_keylen_foreach (value, key, at, member)
        sum += XXH3_64bits_withSeed(key, at, digest_of(member));
    sum = htole64(sum);
    return XXH3_64bits_withSeed(&sum, sizeof sum,
                                json_is_number(value) ? JSON_REAL : json_typeof(value));
}

static json_t *parse(struct bh_slice text, struct bh_error *error)
{
    size_t valid = bh_utf8_valid_prefix(text.data, text.size);
    if (valid < text.size) {
        bh_fail(error, BH_ERROR_INVALID, "byte %zu is not valid text; save the file as UTF-8",
                valid + 1);
        return NULL;
    }
    json_t *value = bh_json_parse(text, error);
    /* The parser counts from the value's start, which would contradict the record. */
    char *place = value ? NULL : strstr(error->message, "(line 1, ");
    if (place)
        memmove(place + 1, place + strlen("(line 1, "), strlen(place + strlen("(line 1, ")) + 1);
    return value;
}

struct bh_line *bh_line_create(const struct bh_segment *segment, struct bh_error *error)
{
    struct bh_line *line = bh_allocate(1, sizeof *line);
    *line = (struct bh_line){segment->line, segment->number, .bytes = segment->text.size};
    error->code = BH_OK;
    if (segment->flaw.code)
        *error = segment->flaw;
    else
        line->source = parse(segment->text, error);
    line->digest = (uint32_t)(line->source ? digest_of(line->source)
                                           : XXH3_64bits(segment->text.data, segment->text.size));
    if (!line->source)
        return line;

    json_t *given = json_object_get(line->source, "custom_id");
    if (!json_is_object(line->source))
        bh_fail(error, BH_ERROR_INVALID, "expected a JSON object: a request, or a batch line");
    else if (json_is_string(given) || json_is_integer(given))
        line->custom_id = json_incref(given);
    else if (given && !json_is_null(given))
        bh_fail_field(error, "custom_id", "expected a string");
    else
        line->custom_id = json_sprintf("item-%" PRIu64, line->item);
    return line;
}

void bh_line_destroy(struct bh_line *line)
{
    if (!line)
        return;
    json_decref(line->source);
    json_decref(line->custom_id);
    json_decref(line->origins);
    bh_buffer_release(&line->native);
    bh_buffer_release(&line->prefix);
    bh_reply_release(&line->reply);
    free(line);
}

const struct bh_route *bh_line_route(const char *path, struct bh_error *error)
{
    const char *rest = NULL;
    const struct bh_route *route = path ? bh_route_find("POST", path, &rest) : NULL;
    if (route && route->op && route->dialect.whole && strcmp(route->method, "POST") == 0)
        return route;
    bh_fail_field(error, "url",
                  "expected a route such as /v1/chat/completions, /v1/completions or "
                  "/v1/embeddings, found %.80s",
                  path ? path : "no string");
    return NULL;
}

static const struct bh_route *guess_route(const json_t *body, struct bh_error *error)
{
    static const struct {
        const char *field;
        const struct bh_route *route;
    } signs[] = {
        {"messages", &bh_route_chat},          {"prompt", &bh_route_completions},
        {"instructions", &bh_route_responses}, {"max_output_tokens", &bh_route_responses},
        {"input", &bh_route_embeddings},       {"query", &bh_route_rerank},
    };
    for (size_t at = 0; at < BH_COUNT(signs); at++) {
        const json_t *value = json_object_get(body, signs[at].field);
        if (value && !json_is_null(value))
            return signs[at].route;
    }
    bh_fail(error, BH_ERROR_INVALID,
            "expected `url` and `body`, or a request with `messages`, `prompt` or `input`");
    return NULL;
}

/* Sets the line's route too. */
static json_t *find_body(struct bh_line *line, const struct bh_route *route, struct bh_error *error)
{
    const json_t *method = json_object_get(line->source, "method");
    const json_t *url = json_object_get(line->source, "url");
    json_t *body = json_object_get(line->source, "body");
    bool has_url = url && !json_is_null(url);
    if (json_is_string(method) && strcasecmp(json_string_value(method), "POST") != 0) {
        bh_fail_field(error, "method", "expected POST, found %.20s", json_string_value(method));
        return NULL;
    }
    if ((body || has_url) && !json_is_object(body)) {
        bh_fail_field(error, "body", "expected an object");
        return NULL;
    }
    body = body ? body : line->source;
    line->route = has_url ? bh_line_route(json_string_value(url), error)
                  : route ? route
                          : guess_route(body, error);
    return line->route ? body : NULL;
}

/* Takes in a prompt's text, and gives a chained hash for each whole run of HASHED_BYTES. */
struct hashing {
    struct bh_buffer *hashes;
    uint64_t hash;
    char run[HASHED_BYTES];
    size_t filled;
};

static void hash_bytes(struct hashing *hashing, struct bh_slice bytes)
{
    while (bytes.size && hashing->hashes->size < MOST_HASHES * sizeof hashing->hash) {
        size_t size = BH_MIN(bytes.size, HASHED_BYTES - hashing->filled);
        memcpy(hashing->run + hashing->filled, bytes.data, size);
        bytes = (struct bh_slice){bytes.data + size, bytes.size - size};
        hashing->filled = (hashing->filled + size) % HASHED_BYTES;
        if (hashing->filled == 0) {
            hashing->hash = XXH3_64bits_withSeed(hashing->run, HASHED_BYTES, hashing->hash);
            bh_buffer_append(hashing->hashes, &hashing->hash, sizeof hashing->hash);
        }
    }
}

static void hash_value(struct hashing *hashing, json_t *value)
{
    size_t at = 0;
    const char *key = NULL;
    json_t *member = NULL;
    json_array_foreach (value, at, member)
        hash_value(hashing, member);
    json_object_foreach (value, key, member)
        hash_value(hashing, member);
    int32_t token = (int32_t)json_integer_value(value);
    hash_bytes(hashing, json_is_integer(value) ? (struct bh_slice){(char *)&token, sizeof token}
                                               : bh_json_bytes(value));
}

/* The gateway hashes whole messages. Batches often share the start of one: a document, followed by
 * different questions. */
static void hash_prefix(const json_t *native, struct bh_buffer *hashes)
{
    static const char *const fields[] = {"tools", "messages", "prompts", "inputs", "query"};
    struct hashing hashing = {hashes};
    for (size_t at = 0; at < BH_COUNT(fields); at++)
        hash_value(&hashing, json_object_get(native, fields[at]));
}

bool bh_line_prepare(struct bh_line *line, const struct bh_route *route, json_t *defaults,
                     struct bh_error *error)
{
    json_t *body = find_body(line, route, error);
    if (!body)
        return false;
    struct bh_translation translation;
    bh_translation_begin(&translation, json_incref(body));
    bh_route_translate(line->route, &translation);
    json_t *wishes = translation.wishes;
    json_object_del(wishes, "stream");
    json_object_update_missing(translation.native, defaults);
    if (bh_member_bytes(wishes, "model").size > MOST_NAME_BYTES)
        bh_reject(&translation, "model", "expected at most %d bytes", MOST_NAME_BYTES);
    bool good = !translation.error.code &&
                bh_body_encode(translation.native, &line->native, &translation.error);
    if (good) {
        hash_prefix(translation.native, &line->prefix);
        bh_reply_begin(&line->reply, &line->route->dialect, wishes, translation.native);
        line->origins = json_incref(translation.origins);
    } else {
        *error = translation.error;
    }
    bh_translation_release(&translation);
    json_decref(line->source);
    line->source = NULL;
    return good;
}

bool bh_line_take(struct bh_line *line, const struct bh_message *message,
                  struct bh_failure *failure)
{
    struct bh_error *error = &failure->error;
    struct bh_slice bytes = message->body;
    json_t *body = bytes.size ? bh_body_decode(&bytes, error) : json_object();
    line->bytes_received += message->body.size;
    bool good = false;
    if (message->envelope.error.code || message->envelope.type == BH_MESSAGE_ERROR) {
        *error = message->envelope.error;
        failure->prompt_tokens = bh_member_integer(body, "prompt_tokens");
        failure->context = bh_member_integer(body, "context");
        bh_translation_rename(line->origins, error);
    } else if (line->bytes_received > MOST_REPLY_BYTES) {
        bh_fail(error, BH_ERROR_TOO_LARGE, "the reply has passed the limit of %s; ask for less",
                bh_size_text(MOST_REPLY_BYTES).text);
    } else if (body) {
        struct bh_slice model = message->envelope.model;
        if (!line->reply.model.size)
            bh_buffer_append(&line->reply.model, model.data, model.size);
        good = bh_reply_add(&line->reply, json_object_get(body, "events"), error) &&
               (!message->envelope.last || bh_reply_end(&line->reply, error));
    }
    json_decref(body);
    return good;
}

void bh_line_write(struct bh_line *line, const struct bh_failure *failure, struct bh_buffer *out)
{
    uint64_t key = bh_ledger_key(line->custom_id, line->item);
    bh_buffer_format(out, BH_LEDGER_RECORD_START "%016" PRIx64 "\"", key);
    bh_json_put(out, ",'custom_id':%p,'line':%zu,'response':", line->custom_id,
                (size_t)line->number);
    if (line->route) {
        bh_json_put(out, "{'status_code':%d,", failure ? bh_failure_status(failure) : 200);
        bh_buffer_format(out, "\"request_id\":\"req_%016" PRIx64 "\",\"body\":", key);
        if (failure)
            line->route->dialect.put_error(out, failure);
        else
            bh_buffer_append(out, line->reply.out.data, line->reply.out.size);
    }
    bh_json_put(out, line->route ? "},'error':" : "null,'error':");
    if (failure) {
        struct bh_error error = failure->error;
        bh_error_prefix(&error, "line %" PRIu64, line->number);
        bh_json_put(out, "{'code':%s,'message':%s,'param':%s,'line':%zu}",
                    bh_error_code_name(error.code), error.message,
                    error.field[0] ? error.field : NULL, (size_t)line->number);
    } else {
        bh_json_put(out, "null");
    }
    bh_json_put(out, ",'bulkhead':{'version':%d,'item':%zu,'digest':%zu}}\n", BH_LEDGER_VERSION,
                (size_t)line->item, (size_t)line->digest);
}
