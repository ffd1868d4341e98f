/* Writes and reads the resume record. */
#include "worker/request/record.h"

#include <stddef.h>

#include "base/check.h"

enum {
    VERSION = 1,
    KIND_BITS = 3,
};

static const size_t header_members[] = {
    offsetof(struct bh_record_header, model[0]),  offsetof(struct bh_record_header, model[1]),
    offsetof(struct bh_record_header, prompts),   offsetof(struct bh_record_header, seed),
    offsetof(struct bh_record_header, call_seed), offsetof(struct bh_record_header, now),
    offsetof(struct bh_record_header, context),
};

static const size_t value_counts[BH_ENTRY_KINDS] = {
    [BH_ENTRY_TOKEN] = 3,      [BH_ENTRY_MU] = 1,    [BH_ENTRY_PROMPT] = 3,
    [BH_ENTRY_RECOMPUTED] = 1, [BH_ENTRY_DRAFT] = 2,
};

static void write_number(struct bh_buffer *record, uint64_t number)
{
    for (; number >= 0x80; number >>= 7)
        bh_buffer_append_byte(record, (char)(number | 0x80));
    bh_buffer_append_byte(record, (char)number);
}

bool bh_record_fail(struct bh_error *error, const char *reason)
{
    return bh_fail(error, BH_ERROR_UNAVAILABLE,
                   "the reply was interrupted and cannot be resumed, since %s; send the request "
                   "again",
                   reason);
}

static bool read_number(struct bh_slice *record, uint64_t *number, struct bh_error *error)
{
    *number = 0;
    for (int shift = 0; shift < 64 && record->size; shift += 7) {
        uint8_t byte = (uint8_t)*record->data++;
        record->size--;
        *number |= (uint64_t)(byte & 0x7F) << shift;
        if (byte < 0x80)
            return true;
    }
    return bh_record_fail(error, "its record is damaged");
}

void bh_record_write_header(struct bh_buffer *record, const struct bh_record_header *header)
{
    write_number(record, VERSION);
    for (size_t at = 0; at < BH_COUNT(header_members); at++)
        write_number(record, *(const uint64_t *)((const char *)header + header_members[at]));
}

bool bh_record_read_header(struct bh_slice *record, struct bh_record_header *header,
                           struct bh_error *error)
{
    uint64_t version = 0;
    if (!read_number(record, &version, error))
        return false;
    if (version != VERSION)
        return bh_record_fail(error, "another version of Bulkhead began it");
    for (size_t at = 0; at < BH_COUNT(header_members); at++)
        if (!read_number(record, (uint64_t *)((char *)header + header_members[at]), error))
            return false;
    return true;
}

void bh_record_write_entry(struct bh_buffer *record, const struct bh_entry *entry)
{
    write_number(record, (uint64_t)entry->choice << KIND_BITS | entry->kind);
    for (size_t at = 0; at < value_counts[entry->kind]; at++)
        write_number(record, entry->values[at]);
}

bool bh_record_read_entry(struct bh_slice *record, struct bh_entry *entry, struct bh_error *error)
{
    uint64_t tag = 0;
    if (!read_number(record, &tag, error))
        return false;
    *entry = (struct bh_entry){tag % (1 << KIND_BITS), (uint32_t)(tag >> KIND_BITS)};
    if (entry->kind >= BH_ENTRY_KINDS)
        return bh_record_fail(error, "its record is damaged");
    for (size_t at = 0; at < value_counts[entry->kind]; at++)
        if (!read_number(record, &entry->values[at], error))
            return false;
    return true;
}
