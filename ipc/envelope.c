/* Encodes and decodes envelopes, both from one table of keys. */
#include <stddef.h>
#include <stdio.h>

#include "base/check.h"
#include "base/utf8.h"
#include "ipc/pack.h"
#include "ipc/wire.h"

static const char *const type_names[] = {
    [BH_MESSAGE_UNKNOWN] = "unknown", [BH_MESSAGE_REQUEST] = "request",
    [BH_MESSAGE_CREDIT] = "credit",   [BH_MESSAGE_CANCEL] = "cancel",
    [BH_MESSAGE_OUTPUT] = "output",   [BH_MESSAGE_ERROR] = "error",
    [BH_MESSAGE_STATUS] = "status",   [BH_MESSAGE_RELOAD] = "reload",
    [BH_MESSAGE_PING] = "ping",       [BH_MESSAGE_READY] = "ready",
    [BH_MESSAGE_FAILED] = "failed",   [BH_MESSAGE_CLEARED] = "cleared",
    [BH_MESSAGE_DISCARD] = "discard",
};

enum kind {
    VERSION,
    TYPE,
    CODE,
    TEXT,  /* a slice */
    BYTES, /* a slice that is always sent as bin */
    ARRAY, /* of char, with a NUL */
    FLAG,
    INT32,
    UINT32,
    INT64,
    UINT64,
};

static const char *const expectations[] = {
    [VERSION] = "1, the only version that this server speaks",
    [TYPE] = "a string",
    [CODE] = "a string",
    [TEXT] = "a string",
    [BYTES] = "bin",
    [ARRAY] = "a string",
    [FLAG] = "a boolean",
    [INT32] = "a signed integer of 32 bits",
    [UINT32] = "an integer from 0 to 4294967295",
    [INT64] = "a signed integer of 64 bits",
    [UINT64] = "an integer that is not negative",
};

struct key {
    const char *name;
    enum kind kind;
    size_t offset;
    size_t size;
};

#define MEMBER(name) offsetof(struct bh_envelope, name), sizeof((struct bh_envelope){0}.name)

static const struct key keys[] = {
    {"v", VERSION, 0, 0},
    {"type", TYPE, MEMBER(type)},
    {"id", UINT64, MEMBER(id)},
    {"model", TEXT, MEMBER(model)},
    {"last", FLAG, MEMBER(last)},
    {"credits", INT64, MEMBER(credits)},
    {"work_done", UINT64, MEMBER(work_done)},
    {"has_tokens", FLAG, MEMBER(has_tokens)},
    {"name", TEXT, MEMBER(name)},
    {"client", TEXT, MEMBER(client)},
    {"prefix", BYTES, MEMBER(prefix)},
    {"priority", INT32, MEMBER(priority)},
    {"deadline_ms", UINT32, MEMBER(deadline_ms)},
    {"whole", FLAG, MEMBER(whole)},
    {"suspect", FLAG, MEMBER(suspect)},
    {"suspect_until", UINT64, MEMBER(suspect_until)},
    {"code", CODE, MEMBER(error.code)},
    {"message", ARRAY, MEMBER(error.message)},
    {"field", ARRAY, MEMBER(error.field)},
};

static bool is_present(const struct key *key, const struct bh_envelope *envelope)
{
    static const char zeros[sizeof(uint64_t)];
    const void *member = (const char *)envelope + key->offset;
    if (key->kind == VERSION || key->offset == offsetof(struct bh_envelope, id))
        return true;
    if (key->kind == TEXT || key->kind == BYTES)
        return ((const struct bh_slice *)member)->size > 0;
    return memcmp(member, zeros, key->kind == ARRAY ? 1 : key->size) != 0;
}

static void encode_value(msgpack_packer *packer, enum kind kind, const void *member)
{
    const struct bh_slice *slice = NULL;
    switch (kind) {
    case VERSION:
        msgpack_pack_int(packer, BH_WIRE_VERSION);
        break;
    case TYPE:
        bh_pack_text(packer, bh_slice_of(type_names[*(const enum bh_message_type *)member]));
        break;
    case CODE:
        bh_pack_text(packer, bh_slice_of(bh_error_code_name(*(const enum bh_error_code *)member)));
        break;
    case TEXT:
        bh_pack_text(packer, *(const struct bh_slice *)member);
        break;
    case BYTES:
        slice = member;
        msgpack_pack_bin_with_body(packer, slice->data, slice->size);
        break;
    case ARRAY:
        bh_pack_text(packer, bh_slice_of(member));
        break;
    case FLAG:
        msgpack_pack_true(packer);
        break;
    case INT32:
        msgpack_pack_int32(packer, *(const int32_t *)member);
        break;
    case UINT32:
        msgpack_pack_uint32(packer, *(const uint32_t *)member);
        break;
    case INT64:
        msgpack_pack_int64(packer, *(const int64_t *)member);
        break;
    case UINT64:
        msgpack_pack_uint64(packer, *(const uint64_t *)member);
        break;
    }
}

void bh_envelope_pack(const struct bh_envelope *envelope, msgpack_packer *packer)
{
    size_t count = 0;
    for (size_t at = 0; at < BH_COUNT(keys); at++)
        count += is_present(&keys[at], envelope);
    msgpack_pack_map(packer, count);
    for (const struct key *key = keys; key < keys + BH_COUNT(keys); key++) {
        if (!is_present(key, envelope))
            continue;
        bh_pack_text(packer, bh_slice_of(key->name));
        encode_value(packer, key->kind, (const char *)envelope + key->offset);
    }
}

void bh_envelope_encode(const struct bh_envelope *envelope, struct bh_buffer *bytes)
{
    msgpack_packer packer = bh_packer(bytes);
    bh_envelope_pack(envelope, &packer);
}

/* Keeps what fits and is UTF-8, as an error's strings promise. */
static void copy_text(char *target, size_t size, struct bh_slice text)
{
    size_t kept = bh_utf8_valid_prefix(text.data, BH_MIN(text.size, size - 1));
    memcpy(target, text.data, kept);
    target[kept] = '\0';
}

static bool decode_text(const struct key *key, struct bh_slice text, void *member)
{
    char name[32];
    switch (key->kind) {
    case TYPE:
        for (size_t type = 0; type < BH_COUNT(type_names); type++)
            if (bh_slice_is(text, type_names[type]))
                *(enum bh_message_type *)member = type;
        return true;
    case CODE:
        copy_text(name, sizeof name, text);
        *(enum bh_error_code *)member = bh_error_code_from_name(name);
        return true;
    case TEXT:
    case BYTES:
        *(struct bh_slice *)member = text;
        return true;
    case ARRAY:
        copy_text(member, key->size, text);
        return true;
    default:
        return false;
    }
}

/* Holds every integer that msgpack can carry. */
static bool decode_integer(enum kind kind, __int128 number, void *member)
{
    switch (kind) {
    case VERSION:
        return number == BH_WIRE_VERSION;
    case INT32:
        return bh_checked_add(number, 0, (int32_t *)member);
    case UINT32:
        return bh_checked_add(number, 0, (uint32_t *)member);
    case INT64:
        return bh_checked_add(number, 0, (int64_t *)member);
    case UINT64:
        return number >= 0 && bh_checked_add(number, 0, (uint64_t *)member);
    default:
        return false;
    }
}

static bool decode_value(const struct key *key, const msgpack_object *value, void *member)
{
    struct bh_slice text;
    if (bh_unpack_slice(value, &text))
        return decode_text(key, text, member);
    if (value->type == MSGPACK_OBJECT_POSITIVE_INTEGER)
        return decode_integer(key->kind, value->via.u64, member);
    if (value->type == MSGPACK_OBJECT_NEGATIVE_INTEGER)
        return decode_integer(key->kind, value->via.i64, member);
    if (value->type != MSGPACK_OBJECT_BOOLEAN || key->kind != FLAG)
        return false;
    *(bool *)member = value->via.boolean;
    return true;
}

static const struct key *find_key(const msgpack_object *name)
{
    struct bh_slice text;
    if (!bh_unpack_slice(name, &text))
        return NULL;
    for (size_t at = 0; at < BH_COUNT(keys); at++)
        if (bh_slice_is(text, keys[at].name))
            return &keys[at];
    return NULL;
}

static bool decode_map(const msgpack_object_map *map, struct bh_envelope *envelope)
{
    /* It reads on after a bad value, so that the answer can carry the id wherever that stands. */
    const struct key *bad = NULL;
    bool has_version = false;
    for (uint32_t at = 0; at < map->size; at++) {
        const struct key *key = find_key(&map->ptr[at].key);
        if (!key || map->ptr[at].val.type == MSGPACK_OBJECT_NIL)
            continue;
        has_version |= key->kind == VERSION;
        if (!decode_value(key, &map->ptr[at].val, (char *)envelope + key->offset) && !bad)
            bad = key;
    }
    if (!has_version)
        bad = &keys[0];
    return !bad ||
           bh_fail_field(&envelope->error, bad->name, "expected %s", expectations[bad->kind]);
}

bool bh_envelope_decode(struct bh_slice bytes, struct bh_envelope *envelope)
{
    *envelope = (struct bh_envelope){0};
    if (bytes.size > BH_WIRE_MOST_ENVELOPE_BYTES)
        return bh_fail(&envelope->error, BH_ERROR_TOO_LARGE,
                       "the envelope has %zu bytes, and the limit is %d", bytes.size,
                       BH_WIRE_MOST_ENVELOPE_BYTES);
    msgpack_unpacked unpacked;
    bool decoded = false;
    if (!bh_unpack(&bytes, &unpacked, &envelope->error))
        bh_error_prefix(&envelope->error, "envelope");
    else if (unpacked.data.type != MSGPACK_OBJECT_MAP || bytes.size > 0)
        bh_fail(&envelope->error, BH_ERROR_INVALID, "an envelope must be one msgpack map");
    else
        decoded = decode_map(&unpacked.data.via.map, envelope);
    msgpack_unpacked_destroy(&unpacked);
    return decoded;
}
