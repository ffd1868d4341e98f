/* bulkhead-probe: all that has to load a GPU's driver but is no worker. It does one task of those
 * in ipc/launch.h, and ends. */
#include <stdio.h>

#include "base/buffer.h"
#include "base/check.h"
#include "base/log.h"
#include "base/utf8.h"
#include "ipc/launch.h"
#include "probe/choice.h"
#include "probe/doctor/doctor.h"

static const double usual_patience = 60;

static int list(struct bh_survey *survey, json_t *launch)
{
    (void)launch;
    bh_survey_print(survey);
    return EXIT_SUCCESS;
}

static int choose(struct bh_survey *survey, json_t *launch)
{
    struct bh_error error = {0};
    json_t *answer = bh_choose_layout(survey, launch, &error);
    const char *summary = json_string_value(json_object_get(answer, "summary"));
    if (summary)
        bh_log(BH_LOG_INFO, "devices for %s: %s",
               json_string_value(json_object_get(launch, "model")), summary);
    if (!answer)
        answer =
            json_pack("{ss ss%}", "code", bh_error_code_name(error.code), "message", error.message,
                      bh_utf8_valid_prefix(error.message, strlen(error.message)));
    int descriptor = (int)json_integer_value(json_object_get(launch, "answer"));
    bool written = json_dumpfd(answer, descriptor, JSON_COMPACT) == 0;
    json_decref(answer);
    return written ? EXIT_SUCCESS : EXIT_FAILURE;
}

static const struct {
    const char *name;
    int (*run)(struct bh_survey *survey, json_t *launch);
} tasks[] = {
    {"list", list},
    {"choose", choose},
    {"doctor", bh_doctor_run},
};

int main(void)
{
    struct bh_error error;
    json_t *launch = bh_launch_read(&error);
    if (!launch) {
        bh_log(BH_LOG_ERROR, "%s", error.message);
        return EXIT_FAILURE;
    }
    const json_t *level = json_object_get(launch, "log_level");
    bh_log_configure("bulkhead", level ? json_integer_value(level) : BH_LOG_INFO);
    const json_t *patience = json_object_get(launch, "patience");
    struct bh_survey *survey =
        bh_survey_create(patience ? json_number_value(patience) : usual_patience);

    int status = EXIT_FAILURE;
    for (size_t at = 0; at < BH_COUNT(tasks); at++)
        if (strcmp(tasks[at].name, json_string_value(json_object_get(launch, "task")) ?: "") == 0)
            status = tasks[at].run(survey, launch);
    /* A driver's exit handlers can take seconds, and a load waits for this process to end. */
    fflush(NULL);
    _Exit(status);
}
