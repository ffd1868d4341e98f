/* Runs the cases in a child. When that dies, the case that it was at has failed, and a new child
 * goes on with the next. */
#include "base/buffer.h"
#include "probe/child.h"
#include "probe/doctor/comparison.h"
#include "probe/doctor/doctor.h"

enum {
    /* A device's memory lasts until it is closed, and a module allows only so many allocations. */
    CASES_PER_OPENING = 24,
    /* Each hang takes a whole patience, and an op that hangs for two types will for the others. */
    MOST_HANGS_OF_AN_OP = 2,
    MOST_HANGS = 6,
};

enum outcome {
    NOT_RUN,
    PASSED,
    FAILED,
    HUNG,
};

struct record {
    enum outcome outcome;
    struct bh_finding finding;
};

/* In shared memory. */
struct examination {
    const char *device;
    atomic_size_t next;
    bool is_opening;
    struct bh_error refusal; /* why the device did not open */
    struct record records[];
};

static bool is_worth_running(const struct examination *examination, size_t index)
{
    size_t hangs = 0;
    size_t of_this_op = 0;
    for (size_t at = 0; at < index; at++) {
        if (examination->records[at].outcome == HUNG) {
            hangs++;
            of_this_op += strcmp(bh_case_at(at).op, bh_case_at(index).op) == 0;
        }
    }
    return hangs < MOST_HANGS && of_this_op < MOST_HANGS_OF_AN_OP;
}

/* Ends early once the device is lost, since only a new process can be sure to get it back. */
static void run_cases(void *context)
{
    struct examination *examination = context;
    bool is_gpu = strcmp(examination->device, "CPU") != 0;
    struct bh_card *card = NULL;
    for (size_t count = 0; examination->next < bh_case_count(); examination->next++) {
        if (!is_worth_running(examination, examination->next))
            continue;
        if (is_gpu && count++ % CASES_PER_OPENING == 0) {
            examination->is_opening = true;
            bh_card_close(card);
            card = bh_card_open(examination->device, &examination->refusal);
            if (!card)
                return;
            examination->is_opening = false;
        }
        struct record *record = &examination->records[examination->next];
        struct bh_case test = bh_case_at(examination->next);
        record->outcome = bh_compare(&test, card, &record->finding) ? PASSED : FAILED;
        if (record->outcome == FAILED && record->finding.error.code != BH_ERROR_INVALID) {
            examination->next++;
            return;
        }
    }
    examination->is_opening = true;
    bh_card_close(card);
    examination->is_opening = false;
}

static void run_children(struct examination *examination, double patience)
{
    while (examination->next < bh_case_count() && !examination->is_opening) {
        struct bh_error death;
        if (bh_child_run(run_cases, examination, &examination->next, patience, &death))
            continue;
        if (examination->is_opening || examination->next >= bh_case_count()) {
            examination->is_opening = true;
            bh_fail(&examination->refusal, death.code, "%s", death.message);
            return;
        }
        struct record *record = &examination->records[examination->next++];
        record->outcome = death.code == BH_ERROR_DEADLINE ? HUNG : FAILED;
        record->finding.error = death;
    }
}

static json_t *describe_failure(size_t index, const struct bh_finding *finding)
{
    struct bh_case test = bh_case_at(index);
    /* clang-format off */
    return json_pack("{ss ss ss? so so}",
                     "op", test.op,
                     "variant", test.variant,
                     "type", test.has_type ? bh_type_info(test.type)->name : NULL,
                     "kernels", bh_doctor_text(finding->kernels),
                     "message", bh_doctor_text(finding->error.message));
    /* clang-format on */
}

json_t *bh_doctor_examine(const char *device, double patience)
{
    size_t count = bh_case_count();
    struct examination *examination =
        bh_child_share(sizeof *examination + count * sizeof(struct record));
    examination->device = device;
    run_children(examination, patience);

    json_t *failures = json_array();
    json_int_t counts[HUNG + 1] = {0};
    for (size_t at = 0; at < count; at++) {
        const struct record *record = &examination->records[at];
        counts[record->outcome]++;
        if (record->outcome >= FAILED)
            json_array_append_new(failures, describe_failure(at, &record->finding));
    }
    if (examination->is_opening)
        json_array_append_new(failures,
                              json_pack("{ss ss sn ss so}", "op", "opening or closing the device",
                                        "variant", "", "type", "kernels", "", "message",
                                        bh_doctor_text(examination->refusal.message)));
    /* clang-format off */
    return json_pack("{ss sb sI sI sI so}",
                     "device", device,
                     "passed", json_array_size(failures) == 0,
                     "checks", (json_int_t)count,
                     "good", counts[PASSED],
                     "not_run", counts[NOT_RUN],
                     "failures", failures);
    /* clang-format on */
}
