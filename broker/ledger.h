/* What the broker counts for monitors. It sees a request from its arrival to its end, through any
 * number of workers, so these figures are the ones that clients feel, and no crash resets them. */
#pragma once

#include <stdint.h>

#include <jansson.h>

#include "base/error.h"
#include "base/memory.h"

enum {
    BH_HISTOGRAM_BOUNDS = 18,
    BH_MOST_EXITS = 32,
};

struct bh_histogram {
    uint64_t counts[BH_HISTOGRAM_BOUNDS + 1]; /* the last is for what is beyond all bounds */
    double seconds;
};

/* Of all models that have had one name, so a reload resets nothing either. */
struct bh_account {
    char *model;
    uint64_t ended[BH_ERROR_CODE_COUNT]; /* BH_OK: with a whole reply */
    uint64_t cancelled;
    uint64_t resumed;
    struct bh_histogram first_token, between_tokens, duration;
};

/* All zeros is an empty one. */
struct bh_ledger {
    BH_LIST(struct bh_account *) accounts;
    json_t *exits; /* the latest, oldest first */
};

void bh_histogram_add(struct bh_histogram *histogram, double seconds);

/* Opens the account if there is none. It lasts as long as the ledger. */
struct bh_account *bh_ledger_account(struct bh_ledger *ledger, const char *model);
json_t *bh_account_describe(const struct bh_account *account);

/* Notes the unexpected end of a worker's process or, without model and device, of a gateway's. */
void bh_ledger_note_exit(struct bh_ledger *ledger, int pid, const char *model, const char *device,
                         const char *reason);
void bh_ledger_release(struct bh_ledger *ledger);
