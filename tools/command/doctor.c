/* `bulkhead doctor`: resolves its flags, then becomes the probe, which may load drivers. */
#include "base/check.h"
#include "base/utf8.h"
#include "ipc/launch.h"
#include "tools/command/command.h"
#include "tools/command/configuration.h"

static const struct bh_flag flags[] = {
    {"--json", .target = "json", .help = "Prints the report as JSON, for a bug report."},
    {"--only", "OP", BH_FLAG_TEXT, .target = "only",
     .help = "Checks just this op, such as matmul, attention or conv; or `model`."},
    {"--hang-timeout", "SECONDS", BH_NUMBER(0.1, 1e6), .target = "patience", .initial = "30",
     .help = "How long one check may take before it counts as hung."},
};

const struct bh_syntax bh_doctor_syntax = {
    "doctor",
    "[-dev NAME] [-m FILE] [FLAG]...",
    "Checks this installation: lists the build, the machine and its drivers, and runs every op and "
    "a tiny model on each device, or on those of -dev, against the CPU. With -m, and any flags of "
    "`bulkhead serve`, says whether that model is supported and fits. Exits with 0 only if every "
    "check has passed.",
    {"Flags", flags, BH_COUNT(flags)},
    .serves = true,
};

static bool names_model(const struct bh_arguments *arguments)
{
    static const char *const targets[] = {"model.path", "input.repository", "catalog.preset",
                                          "catalog.folder"};
    bool found = false;
    for (size_t at = 0; at < BH_COUNT(targets); at++)
        found |= json_is_string(bh_arguments_given(arguments, targets[at]));
    return found;
}

/* A model that cannot be found is one failed check among the others. */
static void add_models(const struct bh_arguments *arguments, json_t *launch)
{
    struct bh_error error;
    json_t *configuration = bh_configuration_make(arguments, &error);
    if (configuration)
        json_object_set(launch, "models", json_object_get(configuration, "models"));
    else
        json_object_set_new(launch, "model_error",
                            json_stringn(error.message, bh_utf8_valid_prefix(
                                                            error.message, strlen(error.message))));
    json_decref(configuration);
}

/* Returns only on failure. */
static void become_probe(const struct bh_arguments *arguments, struct bh_error *error)
{
    /* This is what finds a refused flag, such as a -dev that names no device. */
    json_t *fields =
        names_model(arguments) ? json_null() : bh_configuration_request_fields(arguments, error);
    if (!fields)
        return;
    json_decref(fields);
    json_t *launch = json_pack("{ss sO*}", "task", "doctor", "devices",
                               bh_arguments_given(arguments, "model.devices"));
    json_object_update(launch, arguments->own);
    if (names_model(arguments))
        add_models(arguments, launch);
    bh_launch_exec("bulkhead-probe", launch, error);
    json_decref(launch);
}

int bh_command_doctor(int argc, char **argv)
{
    struct bh_error error;
    struct bh_arguments arguments;
    if (bh_arguments_parse(&arguments, &bh_doctor_syntax, argc, argv, &error))
        become_probe(&arguments, &error);
    bh_arguments_release(&arguments);
    return bh_command_fail(&error);
}
