/* Holds a source's metadata and tensors, and finds them by binary search, which no choice of
 * names can slow down. */
#include "engine/format/catalog.h"

#include <inttypes.h>

#include "base/check.h"

struct bh_mapped_file *bh_catalog_file(const struct bh_source *source, const char *name)
{
    for (size_t at = 0; at < source->files.count; at++)
        if (strcmp(source->files.items[at].name, name) == 0)
            return &source->files.items[at];
    return NULL;
}

const struct bh_mapped_file *bh_catalog_file_holding(const struct bh_source *source,
                                                     const void *data)
{
    for (size_t at = 0; at < source->files.count; at++) {
        const struct bh_mapped_file *file = &source->files.items[at];
        if ((uintptr_t)data - (uintptr_t)file->bytes.data < file->bytes.size)
            return file;
    }
    return NULL;
}

static void add_scalar(struct bh_source *source, const char *key, enum bh_meta_kind kind,
                       const void *value, size_t size)
{
    /* The members of the union are all pointers, so setting one sets the others. */
    BH_LIST_PUSH(&source->metadata,
                 (struct bh_meta){
                     .key = bh_arena_copy(&source->arena, key, strlen(key)),
                     .kind = kind,
                     .count = 1,
                     .integers = (const void *)bh_arena_copy(&source->arena, value, size),
                 });
}

void bh_catalog_add_integer(struct bh_source *source, const char *key, int64_t value)
{
    add_scalar(source, key, BH_META_INTEGER, &value, sizeof value);
}

void bh_catalog_add_bool(struct bh_source *source, const char *key, bool value)
{
    add_scalar(source, key, BH_META_BOOL, &(int64_t){value}, sizeof(int64_t));
}

void bh_catalog_add_float(struct bh_source *source, const char *key, double value)
{
    add_scalar(source, key, BH_META_FLOAT, &value, sizeof value);
}

void bh_catalog_add_string(struct bh_source *source, const char *key, struct bh_slice value)
{
    value.data = bh_arena_copy(&source->arena, value.data, value.size);
    add_scalar(source, key, BH_META_STRING, &value, sizeof value);
}

void bh_catalog_add_bools(struct bh_source *source, const char *key, const int64_t *values,
                          size_t count)
{
    const char *kept = bh_arena_copy(&source->arena, key, strlen(key));
    BH_LIST_PUSH(&source->metadata, (struct bh_meta){kept, BH_META_BOOL, true, count, {values}});
}

bool bh_catalog_measure(struct bh_tensor *tensor, struct bh_error *error)
{
    const struct bh_type_info *info = bh_type_info(tensor->type);
    if (tensor->shape[0] % info->block_size != 0)
        return bh_fail(error, BH_ERROR_INVALID,
                       "tensor %.200s has rows of %" PRIu64 ", but %s needs a multiple of %u",
                       tensor->name, tensor->shape[0], info->name, info->block_size);

    /* A dimension of 0 does not excuse the others. */
    int64_t bound = info->block_bytes;
    size_t weights = 1;
    for (int axis = 0; axis < BH_MOST_DIMENSIONS; axis++) {
        if (!bh_checked_multiply(bound, BH_MAX(tensor->shape[axis], 1), &bound))
            return bh_fail(error, BH_ERROR_INVALID,
                           "tensor %.200s has a shape too large for any file", tensor->name);
        weights *= tensor->shape[axis];
    }
    tensor->bytes = bh_type_bytes(tensor->type, weights);
    return true;
}

static int compare_keys(const void *a, const void *b)
{
    return strcmp(((const struct bh_meta *)a)->key, ((const struct bh_meta *)b)->key);
}

bool bh_catalog_index_metadata(struct bh_source *source, struct bh_error *error)
{
    struct bh_meta *items = BH_LIST_RESERVE(&source->metadata, 0);
    qsort(items, source->metadata.count, sizeof *items, compare_keys);
    for (size_t at = 1; at < source->metadata.count; at++)
        if (compare_keys(&items[at - 1], &items[at]) == 0)
            return bh_fail(error, BH_ERROR_INVALID,
                           "%s has the key %.200s twice; download or convert the model again",
                           source->path, items[at].key);
    return true;
}

static int compare_names(const void *a, const void *b)
{
    const struct bh_tensor *const *first = a;
    const struct bh_tensor *const *second = b;
    return strcmp((*first)->name, (*second)->name);
}

static int compare_places(const void *a, const void *b)
{
    const struct bh_tensor *first = *(const struct bh_tensor *const *)a;
    const struct bh_tensor *second = *(const struct bh_tensor *const *)b;
    if (first->data != second->data)
        return (uintptr_t)first->data < (uintptr_t)second->data ? -1 : 1;
    return (first->bytes > second->bytes) - (first->bytes < second->bytes);
}

static bool fail_duplicate(const struct bh_source *source, const struct bh_tensor *first,
                           const struct bh_tensor *second, struct bh_error *error)
{
    const struct bh_mapped_file *one = bh_catalog_file_holding(source, first->data);
    const struct bh_mapped_file *other = bh_catalog_file_holding(source, second->data);
    if (one && other && one != other)
        return bh_fail(error, BH_ERROR_INVALID,
                       "tensor %.200s is in both %s and %s, so they are not shards of one model; "
                       "download all shards again from one place",
                       first->name, one->path, other->name);
    return bh_fail(error, BH_ERROR_INVALID,
                   "%s has the tensor %.200s twice; download or convert the model again",
                   source->path, first->name);
}

bool bh_catalog_index_tensors(struct bh_source *source, struct bh_error *error)
{
    size_t count = source->tensors.count;
    const struct bh_tensor **index = bh_arena_allocate(&source->arena, count, sizeof *index);
    for (size_t at = 0; at < count; at++)
        index[at] = &source->tensors.items[at];

    qsort(index, count, sizeof *index, compare_places);
    for (size_t at = 1; at < count; at++)
        if ((uintptr_t)index[at]->data - (uintptr_t)index[at - 1]->data < index[at - 1]->bytes)
            return bh_fail(error, BH_ERROR_INVALID,
                           "%s is damaged: the tensors %.200s and %.200s overlap; download or "
                           "convert the model again",
                           source->path, index[at - 1]->name, index[at]->name);

    qsort(index, count, sizeof *index, compare_names);
    for (size_t at = 1; at < count; at++)
        if (compare_names(&index[at - 1], &index[at]) == 0)
            return fail_duplicate(source, index[at - 1], index[at], error);
    source->tensors_by_name = index;
    return true;
}

const struct bh_meta *bh_source_meta(const struct bh_source *source, const char *key)
{
    return bsearch(&(struct bh_meta){.key = key}, source->metadata.items, source->metadata.count,
                   sizeof(struct bh_meta), compare_keys);
}

const struct bh_tensor *bh_source_tensor(const struct bh_source *source, const char *name)
{
    const struct bh_tensor *wanted = &(struct bh_tensor){.name = name};
    const struct bh_tensor **found = bsearch(&wanted, source->tensors_by_name,
                                             source->tensors.count, sizeof wanted, compare_names);
    return found ? *found : NULL;
}

const struct bh_meta *bh_source_metadata(const struct bh_source *source, size_t *count)
{
    *count = source->metadata.count;
    return source->metadata.items;
}

const struct bh_tensor *bh_source_tensors(const struct bh_source *source, size_t *count)
{
    *count = source->tensors.count;
    return source->tensors.items;
}
