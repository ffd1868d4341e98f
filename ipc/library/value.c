/* Trees of values, which serve for requests and for events. A decoded one owns copies of its
 * strings, so each ends in a NUL and is aligned for the numbers that it may hold. */
#include <stdlib.h>

#include "base/check.h"
#include "ipc/library/parts.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "vectors are handed out as they arrive");

static bool is_string(const struct bulkhead_value *value)
{
    return value && (value->kind == BH_VALUE_TEXT || value->kind == BH_VALUE_BYTES);
}

static bool is_container(const struct bulkhead_value *value)
{
    return value && (value->kind == BH_VALUE_ARRAY || value->kind == BH_VALUE_MAP);
}

void bh_value_clear(struct bulkhead_value *value)
{
    if (is_string(value)) {
        free(value->bytes);
    } else if (is_container(value)) {
        for (size_t at = 0; at < value->size; at++) {
            bh_value_clear(&value->items[at]);
            free(value->items[at].key);
        }
        free(value->items);
    }
    *value = (struct bulkhead_value){.key = value->key};
}

void bulkhead_value_free(struct bulkhead_value *reply)
{
    if (reply)
        bh_value_clear(reply);
    free(reply);
}

bool bh_value_move(struct bulkhead_value *to, struct bulkhead_value *from)
{
    if (!to)
        return false;
    bh_value_clear(to);
    char *key = to->key;
    *to = *from;
    to->key = key;
    *from = (struct bulkhead_value){.key = from->key};
    return true;
}

static bool become(struct bulkhead_value *value, enum bh_value_kind kind)
{
    if (value && value->kind != kind) {
        bh_value_clear(value);
        value->kind = kind;
    }
    return value;
}

/* Makes room for `count` bytes or items, and one more. */
static bool reserve(struct bulkhead_value *value, size_t count)
{
    if (count < value->capacity)
        return true;
    size_t capacity = BH_MAX(count + 1, 2 * value->capacity);
    void *moved = count < SIZE_MAX ? reallocarray(value->bytes, capacity,
                                                  is_string(value) ? 1 : sizeof *value->items)
                                   : NULL;
    if (!moved)
        return false;
    value->bytes = moved;
    value->capacity = capacity;
    return true;
}

bool bh_value_append(struct bulkhead_value *value, enum bh_value_kind kind, struct bh_slice bytes)
{
    size_t size = 0;
    if (!become(value, kind) || !bh_checked_add(value->size, bytes.size, &size) ||
        !reserve(value, size))
        return false;
    if (bytes.size)
        memcpy(value->bytes + value->size, bytes.data, bytes.size);
    value->size = size;
    value->bytes[size] = '\0';
    return true;
}

struct bulkhead_value *bh_value_item(struct bulkhead_value *array, size_t index)
{
    if (!become(array, BH_VALUE_ARRAY) || !reserve(array, index))
        return NULL;
    while (array->size <= index)
        array->items[array->size++] = (struct bulkhead_value){0};
    return &array->items[index];
}

static struct bulkhead_value *find_member(const struct bulkhead_value *map, struct bh_slice key)
{
    for (size_t at = 0; map->kind == BH_VALUE_MAP && at < map->size; at++)
        if (bh_slice_is(key, map->items[at].key))
            return &map->items[at];
    return NULL;
}

static struct bulkhead_value *add_member(struct bulkhead_value *map, struct bh_slice key)
{
    char *copy = reserve(map, map->size) ? strndup(key.data, key.size) : NULL;
    if (!copy)
        return NULL;
    map->items[map->size] = (struct bulkhead_value){.key = copy};
    return &map->items[map->size++];
}

struct bulkhead_value *bh_value_member(struct bulkhead_value *map, struct bh_slice key)
{
    if (!become(map, BH_VALUE_MAP))
        return NULL;
    return find_member(map, key) ?: add_member(map, key);
}

/* One step of a path, from a value that has `count` items. */
struct step {
    struct bh_slice key; /* or empty for an index */
    size_t index;        /* `count` for "[]" */
};

static bool take_step(const char **path, size_t count, struct step *step)
{
    const char *at = *path;
    *step = (struct step){{at, strcspn(at, ".[")}, count};
    at += step->key.size;
    if (!step->key.size) {
        if (*at++ != '[')
            return false;
        char *end = NULL;
        long long index = strtoll(at, &end, 10);
        if (*end != ']' || index < -(long long)count || index > (long long)count)
            return false;
        if (end > at)
            step->index = (size_t)(index < 0 ? index + (long long)count : index);
        at = end + 1;
    }
    *path = at + (*at == '.');
    return true;
}

const struct bulkhead_value *bulkhead_get(const struct bulkhead_value *value, const char *path)
{
    while (value && path && *path) {
        struct step step;
        if (!take_step(&path, bulkhead_count(value), &step) ||
            (!step.key.size && value->kind != BH_VALUE_ARRAY))
            return NULL;
        value = step.key.size ? find_member(value, step.key) : bulkhead_item(value, step.index);
    }
    return value && value->kind != BH_VALUE_NIL ? value : NULL;
}

struct bulkhead_value *bh_value_reach(struct bulkhead_value *root, const char *path,
                                      struct bh_error *error)
{
    struct bulkhead_value *value = root;
    const char *rest = path;
    for (int depth = 1; value && (*rest || depth == 1); depth++) {
        struct step step;
        bool is_good = depth < BH_PACK_MOST_DEPTH && take_step(&rest, bulkhead_count(value), &step);
        if (!is_good || (value->kind != BH_VALUE_NIL &&
                         value->kind != (step.key.size ? BH_VALUE_MAP : BH_VALUE_ARRAY))) {
            bh_fail_field(error, path,
                          "this path leads nowhere in the request; expected one such as stop[] or "
                          "messages[-1].name");
            return NULL;
        }
        value = step.key.size ? bh_value_member(value, step.key) : bh_value_item(value, step.index);
    }
    if (!value)
        bh_fail_memory(error);
    return value;
}

size_t bulkhead_count(const struct bulkhead_value *value)
{
    return is_container(value) ? value->size : 0;
}

const struct bulkhead_value *bulkhead_item(const struct bulkhead_value *value, size_t index)
{
    bool is_present = index < bulkhead_count(value) && value->items[index].kind != BH_VALUE_NIL;
    return is_present ? &value->items[index] : NULL;
}

const char *bulkhead_key(const struct bulkhead_value *value, size_t index)
{
    return index < bulkhead_count(value) && value->items[index].key ? value->items[index].key : "";
}

const char *bulkhead_text(const struct bulkhead_value *value, size_t *size)
{
    if (size)
        *size = is_string(value) ? value->size : 0;
    return is_string(value) && value->bytes ? value->bytes : "";
}

static const void *words_of(const struct bulkhead_value *value, size_t *count)
{
    if (count)
        *count = is_string(value) ? value->size / sizeof(uint32_t) : 0;
    return is_string(value) ? value->bytes : NULL;
}

const float *bulkhead_floats(const struct bulkhead_value *value, size_t *count)
{
    return words_of(value, count);
}

const int32_t *bulkhead_tokens(const struct bulkhead_value *value, size_t *count)
{
    return words_of(value, count);
}

int64_t bulkhead_integer(const struct bulkhead_value *value)
{
    return value && value->kind == BH_VALUE_INTEGER ? value->integer : 0;
}

double bulkhead_number(const struct bulkhead_value *value)
{
    return value && value->kind == BH_VALUE_NUMBER ? value->number
                                                   : (double)bulkhead_integer(value);
}

bool bulkhead_boolean(const struct bulkhead_value *value)
{
    return value && value->kind == BH_VALUE_BOOLEAN && value->integer;
}

static bool convert(const msgpack_object *from, struct bulkhead_value *to);

static bool convert_array(const msgpack_object_array *from, struct bulkhead_value *to)
{
    bool good = become(to, BH_VALUE_ARRAY) && reserve(to, from->size);
    for (uint32_t at = 0; good && at < from->size; at++)
        good = convert(&from->ptr[at], bh_value_item(to, at));
    return good;
}

static bool convert_map(const msgpack_object_map *from, struct bulkhead_value *to)
{
    bool good = become(to, BH_VALUE_MAP) && reserve(to, from->size);
    struct bh_slice key;
    for (uint32_t at = 0; good && at < from->size; at++)
        if (bh_unpack_slice(&from->ptr[at].key, &key))
            good = convert(&from->ptr[at].val, add_member(to, key));
    return good;
}

/* What a later protocol may add, such as an extension type, is absent. */
static bool convert(const msgpack_object *from, struct bulkhead_value *to)
{
    struct bh_slice bytes;
    if (!to)
        return false;
    if (bh_unpack_slice(from, &bytes))
        return bh_value_append(to, BH_VALUE_TEXT, bytes);
    switch (from->type) {
    case MSGPACK_OBJECT_ARRAY:
        return convert_array(&from->via.array, to);
    case MSGPACK_OBJECT_MAP:
        return convert_map(&from->via.map, to);
    case MSGPACK_OBJECT_BOOLEAN:
        to->kind = BH_VALUE_BOOLEAN;
        to->integer = from->via.boolean;
        return true;
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        to->kind = BH_VALUE_INTEGER;
        to->integer = from->via.i64;
        return true;
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        to->kind = BH_VALUE_NUMBER;
        to->number = from->via.f64;
        return true;
    default:
        return true;
    }
}

bool bh_value_decode(struct bh_slice bytes, struct bulkhead_value *value, struct bh_error *error)
{
    msgpack_unpacked unpacked;
    bool decoded = bh_unpack(&bytes, &unpacked, error) &&
                   (convert(&unpacked.data, value) || bh_fail_memory(error));
    msgpack_unpacked_destroy(&unpacked);
    return decoded;
}

void bh_value_pack(const struct bulkhead_value *value, msgpack_packer *packer)
{
    switch (value->kind) {
    case BH_VALUE_NIL:
        msgpack_pack_nil(packer);
        break;
    case BH_VALUE_BOOLEAN:
        (value->integer ? msgpack_pack_true : msgpack_pack_false)(packer);
        break;
    case BH_VALUE_INTEGER:
        msgpack_pack_int64(packer, value->integer);
        break;
    case BH_VALUE_NUMBER:
        msgpack_pack_double(packer, value->number);
        break;
    case BH_VALUE_TEXT:
        bh_pack_text(packer, bh_value_slice(value));
        break;
    case BH_VALUE_BYTES:
        msgpack_pack_bin_with_body(packer, value->bytes, value->size);
        break;
    case BH_VALUE_ARRAY:
        msgpack_pack_array(packer, value->size);
        break;
    case BH_VALUE_MAP:
        msgpack_pack_map(packer, value->size);
        break;
    }
    for (size_t at = 0; at < bulkhead_count(value); at++) {
        if (value->kind == BH_VALUE_MAP)
            bh_pack_text(packer, bh_slice_of(value->items[at].key));
        bh_value_pack(&value->items[at], packer);
    }
}

static int append_packed(void *context, const char *data, size_t size)
{
    struct bh_packed *packed = context;
    packed->has_failed = packed->has_failed || !bh_value_append(&packed->bytes, BH_VALUE_BYTES,
                                                                (struct bh_slice){data, size});
    return 0;
}

msgpack_packer bh_packed_packer(struct bh_packed *packed)
{
    return (msgpack_packer){.data = packed, .callback = append_packed};
}
