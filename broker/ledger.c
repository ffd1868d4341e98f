/* Keeps the counts, and describes them for `status`. */
#include "broker/ledger.h"

#include <string.h>
#include <time.h>

/* From a GPU's step to a CPU's long prompt. */
static const double bounds[BH_HISTOGRAM_BOUNDS] = {
    0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600,
};

void bh_histogram_add(struct bh_histogram *histogram, double seconds)
{
    size_t at = 0;
    while (at < BH_HISTOGRAM_BOUNDS && seconds > bounds[at])
        at++;
    histogram->counts[at]++;
    histogram->seconds += seconds;
}

static json_t *describe_histogram(const struct bh_histogram *histogram)
{
    json_t *buckets = json_array();
    json_int_t count = 0;
    for (size_t at = 0; at <= BH_HISTOGRAM_BOUNDS; at++) {
        count += (json_int_t)histogram->counts[at];
        if (at < BH_HISTOGRAM_BOUNDS)
            json_array_append_new(buckets, json_pack("[fI]", bounds[at], count));
    }
    return json_pack("{so sI sf}", "buckets", buckets, "count", count, "sum", histogram->seconds);
}

struct bh_account *bh_ledger_account(struct bh_ledger *ledger, const char *model)
{
    for (size_t at = 0; at < ledger->accounts.count; at++)
        if (strcmp(ledger->accounts.items[at]->model, model) == 0)
            return ledger->accounts.items[at];
    struct bh_account *account = bh_allocate(1, sizeof *account);
    account->model = bh_duplicate(model);
    BH_LIST_PUSH(&ledger->accounts, account);
    return account;
}

json_t *bh_account_describe(const struct bh_account *account)
{
    json_t *ended = json_pack("{sI}", "cancelled", (json_int_t)account->cancelled);
    for (enum bh_error_code code = BH_OK; code < BH_ERROR_CODE_COUNT; code++)
        json_object_set_new(ended, code == BH_OK ? "completed" : bh_error_code_name(code),
                            json_integer((json_int_t)account->ended[code]));
    /* clang-format off */
    return json_pack("{so sI so so so}",
                     "ended", ended,
                     "resumed", (json_int_t)account->resumed,
                     "first_token", describe_histogram(&account->first_token),
                     "between_tokens", describe_histogram(&account->between_tokens),
                     "duration", describe_histogram(&account->duration));
    /* clang-format on */
}

void bh_ledger_note_exit(struct bh_ledger *ledger, int pid, const char *model, const char *device,
                         const char *reason)
{
    if (!ledger->exits)
        ledger->exits = json_array();
    if (json_array_size(ledger->exits) == BH_MOST_EXITS)
        json_array_remove(ledger->exits, 0);
    json_array_append_new(ledger->exits,
                          json_pack("{sI si ss? ss? so}", "time", (json_int_t)time(NULL), "pid",
                                    pid, "model", model, "device", device, "reason",
                                    json_string_nocheck(reason)));
}

void bh_ledger_release(struct bh_ledger *ledger)
{
    for (size_t at = 0; at < ledger->accounts.count; at++) {
        free(ledger->accounts.items[at]->model);
        free(ledger->accounts.items[at]);
    }
    free(ledger->accounts.items);
    json_decref(ledger->exits);
}
