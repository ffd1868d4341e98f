/* The resume record: what a worker must know, beside the request, to go on where another stopped.
 *
 * It is a header and then entries, all made of unsigned LEB128 numbers. The header is the version,
 * then the members of struct bh_record_header in order. An entry is choice * 8 + kind, then as many
 * values as its kind has. Output is a function of the tokens, so replaying them restores every
 * parser; the bytes emitted are recorded only to check that. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

struct bh_record_header {
    uint64_t model[2];
    uint64_t prompts; /* a hash of their tokens */
    uint64_t seed;
    uint64_t call_seed; /* from which the ids of tool calls come */
    uint64_t now;
    uint64_t context;
};

enum bh_entry_kind {
    BH_ENTRY_TOKEN,      /* id, bytes emitted * 2 + whether the reply ended, microseconds */
    BH_ENTRY_MU,         /* the bits of mirostat's float */
    BH_ENTRY_PROMPT,     /* more of its tokens: cached, computed, microseconds */
    BH_ENTRY_SCORED,     /* one more token of the prompt was echoed with its probability */
    BH_ENTRY_RECOMPUTED, /* tokens */
    BH_ENTRY_END,        /* the reply ended without a token; an input's vector or score was sent */
    BH_ENTRY_DRAFT,      /* more tokens: drafted, accepted */
    BH_ENTRY_KINDS,
};

struct bh_entry {
    enum bh_entry_kind kind;
    uint32_t choice;
    uint64_t values[3];
};

void bh_record_write_header(struct bh_buffer *record, const struct bh_record_header *header);
void bh_record_write_entry(struct bh_buffer *record, const struct bh_entry *entry);

/* These move *record past what they read. */
BH_MUST_USE bool bh_record_read_header(struct bh_slice *record, struct bh_record_header *header,
                                       struct bh_error *error);
BH_MUST_USE bool bh_record_read_entry(struct bh_slice *record, struct bh_entry *entry,
                                      struct bh_error *error);

/* Says why the request cannot be resumed. Returns false. */
bool bh_record_fail(struct bh_error *error, const char *reason);
