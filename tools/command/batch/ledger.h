/* A batch's output, which is also its only record of what has been answered (docs/batch.md).
 *
 * Records are only appended, so a kill can leave nothing worse than an unfinished last line, which
 * the next run removes. A record is known by a key, and holds a digest of its input. The ledger
 * keeps just those two in memory. */
#pragma once

#include <stdint.h>

#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"

enum {
    BH_LEDGER_VERSION = 1
};

#define BH_LEDGER_RECORD_START "{\"id\":\"batch_req_"

/* All zeros is closed. Close it whatever the result of opening it. */
struct bh_ledger {
    const char *name;
    int descriptor;
    bool is_file;             /* otherwise it is written and never read */
    struct bh_buffer pending; /* whole records, for the next flush */

    struct bh_ledger_entry *entries;
    size_t capacity;
    size_t count;
    size_t failures;   /* that earlier runs recorded */
    size_t superseded; /* those of them that are to go */
};

enum bh_claim {
    BH_CLAIM_OPEN, /* the caller is to add a record */
    BH_CLAIM_ANSWERED,
    BH_CLAIM_FAILED,
    BH_CLAIM_DUPLICATE, /* this run has claimed the key before */
    BH_CLAIM_CONFLICT,  /* the key has an answer, but to another input */
};

/* "-" is stdout. Refuses the file that `input` is a descriptor of. */
BH_MUST_USE bool bh_ledger_open(struct bh_ledger *ledger, const char *path, int input,
                                struct bh_error *error);
/* One of these follows: go on from the records that the file has, or drop them. */
BH_MUST_USE bool bh_ledger_load(struct bh_ledger *ledger, struct bh_error *error);
BH_MUST_USE bool bh_ledger_empty(struct bh_ledger *ledger, struct bh_error *error);
void bh_ledger_close(struct bh_ledger *ledger);

/* By its id, or where `custom_id` is NULL or null by its place in the input. */
uint64_t bh_ledger_key(const json_t *custom_id, uint64_t item);

/* A failure is superseded, and the key is open again, if its input has changed or `retries`. */
enum bh_claim bh_ledger_claim(struct bh_ledger *ledger, uint64_t key, uint32_t digest,
                              bool retries);
/* Supersedes the failure, if any, that was recorded for this item while it had no usable id. */
void bh_ledger_withdraw(struct bh_ledger *ledger, uint64_t item);

BH_MUST_USE bool bh_ledger_flush(struct bh_ledger *ledger, struct bh_error *error);
/* Flushes, takes the superseded records out of the file, and has it written to its disk. */
BH_MUST_USE bool bh_ledger_finish(struct bh_ledger *ledger, struct bh_error *error);
