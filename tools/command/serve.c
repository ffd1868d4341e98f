/* `bulkhead serve`: resolves its flags, then becomes the broker, under the same process id. */
#include "base/check.h"
#include "base/embedded.h"
#include "ipc/launch.h"
#include "tools/command/command.h"
#include "tools/command/configuration.h"
#include "tools/command/flags/help.h"
#include "tools/command/flags/tables.h"

extern const struct bh_embedded bh_licence[];

static void print_version(FILE *file)
{
    fputs("bulkhead " BH_VERSION "\n", file);
}

static void print_licence(FILE *file)
{
    fwrite(bh_licence[0].data, 1, bh_licence[0].size, file);
}

/* Returns whether one of the flags that need no model was given. */
static bool print_if_asked(const json_t *own)
{
    static const struct {
        const char *target;
        void (*print)(FILE *file);
    } printers[] = {
        {"version", print_version},
        {"licence", print_licence},
        {"completion", bh_completion_print_bash},
        {"reference", bh_help_print_reference},
    };
    for (size_t at = 0; at < BH_COUNT(printers); at++) {
        if (json_is_true(json_object_get(own, printers[at].target))) {
            printers[at].print(stdout);
            return true;
        }
    }
    return false;
}

static void print_configuration(json_t *configuration)
{
    json_t *keys = json_object_get(json_object_get(configuration, "gateway"), "api_keys");
    for (size_t at = 0; at < json_array_size(keys); at++)
        json_array_set_new(keys, at, json_string("(hidden)"));
    json_dumpf(configuration, stdout, JSON_INDENT(2) | JSON_SORT_KEYS | JSON_REAL_PRECISION(15));
    putchar('\n');
}

/* Returns only after printing the configuration, or on failure. */
static bool serve(const struct bh_arguments *arguments, struct bh_error *error)
{
    if (json_is_true(json_object_get(arguments->own, "devices"))) {
        json_t *launch = json_pack("{ss}", "task", "list");
        bh_launch_exec("bulkhead-probe", launch, error);
        json_decref(launch);
        return false;
    }
    if (json_integer_value(bh_arguments_given(arguments, "broker.port")) < 0 &&
        !bh_arguments_given(arguments, "broker.socket"))
        return bh_fail(error, BH_ERROR_INVALID, "--port -1 serves no HTTP, so it needs --socket");
    json_t *configuration = bh_configuration_make(arguments, error);
    if (!configuration)
        return false;
    bool only_prints = json_is_true(json_object_get(arguments->own, "configuration"));
    if (only_prints)
        print_configuration(configuration);
    else if (bh_configuration_prepare_process(arguments, error))
        bh_launch_exec("bulkhead-broker", configuration, error);
    json_decref(configuration);
    return only_prints;
}

int bh_command_serve(int argc, char **argv)
{
    struct bh_error error;
    struct bh_arguments arguments;
    bool good = bh_arguments_parse(&arguments, &bh_serve_syntax, argc, argv, &error) &&
                (print_if_asked(arguments.own) || serve(&arguments, &error));
    bh_arguments_release(&arguments);
    return good ? EXIT_SUCCESS : bh_command_fail(&error);
}
