/* Runs the cases in children. When one dies, the case that it was at has failed, and a new child
 * goes on with the next. Most of the time goes into compiling shaders, which a driver does on one
 * thread, so the cases are dealt out to several lanes that run at once. */
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/check.h"
#include "base/machine.h"
#include "probe/child.h"
#include "probe/doctor/comparison.h"
#include "probe/doctor/doctor.h"

enum {
    /* A device's memory lasts until it is closed, and a module allows only so many allocations. */
    CASES_PER_OPENING = 24,
    /* Each hang takes a whole patience, and an op that hangs for two types will for the others. */
    MOST_HANGS_OF_AN_OP = 2,
    MOST_HANGS = 6,
    MOST_LANES = 4, /* each costs some hundred MiB of a GPU */
};

enum outcome {
    LEFT_OUT,
    NOT_RUN,
    PASSED,
    FAILED,
    HUNG,
};

struct record {
    _Atomic enum outcome outcome;
    struct bh_finding finding;
};

struct lane {
    struct examination *examination;
    atomic_size_t progress;
    size_t current; /* case */
    bool is_opening;
    bool has_ended;
    struct bh_error refusal; /* why the device did not open */
};

/* In shared memory. */
struct examination {
    const char *device;
    atomic_size_t next;
    struct lane lanes[MOST_LANES];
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
    return examination->records[index].outcome == NOT_RUN && hangs < MOST_HANGS &&
           of_this_op < MOST_HANGS_OF_AN_OP;
}

/* Ends early once the device is lost, since only a new process can be sure to get it back. */
static void run_cases(void *context)
{
    struct lane *lane = context;
    struct examination *examination = lane->examination;
    bool is_gpu = strcmp(examination->device, "CPU") != 0;
    struct bh_card *card = NULL;
    for (size_t count = 0; (lane->current = examination->next++) < bh_case_count();) {
        if (!is_worth_running(examination, lane->current))
            continue;
        if (is_gpu && count++ % CASES_PER_OPENING == 0) {
            lane->is_opening = true;
            bh_card_close(card);
            card = bh_card_open(examination->device, &lane->refusal);
            if (!card)
                return;
            lane->is_opening = false;
        }
        struct record *record = &examination->records[lane->current];
        struct bh_case test = bh_case_at(lane->current);
        record->outcome = bh_compare(&test, card, &record->finding) ? PASSED : FAILED;
        lane->progress++;
        if (record->outcome == FAILED && record->finding.error.code != BH_ERROR_INVALID)
            return;
    }
    lane->is_opening = true;
    bh_card_close(card);
    lane->is_opening = false;
    lane->has_ended = true;
}

static void run_lane(struct lane *lane, double patience)
{
    while (!lane->has_ended && !lane->is_opening) {
        struct bh_error death;
        lane->current = SIZE_MAX;
        if (bh_child_run(run_cases, lane, &lane->progress, patience, &death))
            continue;
        lane->is_opening |= lane->current >= bh_case_count();
        if (lane->is_opening) {
            lane->refusal = death;
            return;
        }
        struct record *record = &lane->examination->records[lane->current];
        record->finding.error = death;
        record->outcome = death.code == BH_ERROR_DEADLINE ? HUNG : FAILED;
    }
}

/* This process runs the first lane, so a fork that fails only costs time. */
static void run_lanes(struct examination *examination, size_t count, double patience)
{
    pid_t others[MOST_LANES] = {0};
    fflush(NULL);
    for (size_t at = count; at-- > 0;) {
        examination->lanes[at].examination = examination;
        if (at > 0 && (others[at] = fork()) != 0)
            continue;
        if (at > 0)
            prctl(PR_SET_PDEATHSIG, SIGKILL);
        run_lane(&examination->lanes[at], patience);
        if (at > 0)
            _exit(EXIT_SUCCESS);
    }
    for (size_t at = 1; at < count; at++)
        if (others[at] > 0)
            waitpid(others[at], NULL, 0);
}

/* A GPU that is nearly full has no room for a second process. */
static size_t count_lanes(const struct bh_gpu_info *info)
{
    size_t room = info ? (size_t)(info->free_bytes >> 30) : MOST_LANES;
    size_t threads = (size_t)bh_machine_threads();
    return BH_MAX(BH_MIN(BH_MIN(room, threads), MOST_LANES), 1);
}

/* A software device takes a good part of a second for each shader and type. It still meets every op
 * and every type, but not every pair of them. */
static json_int_t choose_cases(struct examination *examination, const struct bh_gpu_info *info,
                               const char *only)
{
    json_int_t count = 0;
    for (size_t at = 0; at < bh_case_count(); at++) {
        struct bh_case test = bh_case_at(at);
        bool is_chosen =
            only ? strstr(test.op, only) != NULL : !(test.is_extra && info && info->is_software);
        examination->records[at].outcome = is_chosen ? NOT_RUN : LEFT_OUT;
        count += is_chosen;
    }
    return count;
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

json_t *bh_doctor_examine(const char *device, const struct bh_gpu_info *info, const char *only,
                          double patience)
{
    size_t count = bh_case_count();
    struct examination *examination =
        bh_child_share(sizeof *examination + count * sizeof(struct record));
    examination->device = device;
    json_int_t chosen = choose_cases(examination, info, only);
    if (!chosen)
        return json_pack("{ss sb so}", "device", device, "passed", false, "text",
                         json_sprintf("--only: there is no op called %s", only));
    run_lanes(examination, count_lanes(info), patience);

    json_t *failures = json_array();
    json_int_t counts[HUNG + 1] = {0};
    for (size_t at = 0; at < count; at++) {
        const struct record *record = &examination->records[at];
        counts[record->outcome]++;
        if (record->outcome >= FAILED)
            json_array_append_new(failures, describe_failure(at, &record->finding));
    }
    const struct lane *refused = examination->lanes;
    while (!refused->is_opening && refused < examination->lanes + MOST_LANES - 1)
        refused++;
    if (refused->is_opening)
        json_array_append_new(failures,
                              json_pack("{ss ss sn ss so}", "op", "opening or closing the device",
                                        "variant", "", "type", "kernels", "", "message",
                                        bh_doctor_text(refused->refusal.message)));
    /* clang-format off */
    return json_pack("{ss sb sI sI sI so}",
                     "device", device,
                     "passed", counts[PASSED] == chosen && !refused->is_opening,
                     "checks", chosen,
                     "good", counts[PASSED],
                     "not_run", counts[NOT_RUN],
                     "failures", failures);
    /* clang-format on */
}
