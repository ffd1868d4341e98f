/* `bulkhead reload`: makes a running broker's configuration again from its origin, and hands it
 * over. The broker reads no preset itself, so a mistake in one is found here and never reaches it.
 */
#include <stdio.h>

#include "base/check.h"
#include "base/log.h"
#include "tools/command/command.h"
#include "tools/command/configuration.h"
#include "tools/command/connection.h"

static const struct bh_flag flags[] = {BH_CONNECTION_FLAGS};

const struct bh_syntax bh_reload_syntax = {
    "reload",
    "[FLAG]...",
    "Makes a running server read its preset file, its folder of models and the models' files "
    "again. Workers are replaced one by one, and no stream is lost. If anything new cannot be "
    "loaded, the server stays as it is.",
    {"Flags", flags, BH_COUNT(flags)},
};

static json_t *resolve_again(struct bh_connection *connection, struct bh_error *error)
{
    json_t *status = bh_connection_status(connection, error);
    if (!status)
        return NULL;
    struct bh_arguments arguments;
    json_t *configuration = NULL;
    if (bh_arguments_restore(&arguments, json_object_get(status, "origin"), error))
        configuration = bh_configuration_make(&arguments, error);
    if (!configuration)
        bh_error_prefix(error, "nothing was reloaded");
    bh_arguments_release(&arguments);
    json_decref(status);
    return configuration;
}

static void print_outcome(json_t *outcome)
{
    json_t *models = json_object_get(outcome, "models");
    for (size_t at = 0; at < json_array_size(models); at++) {
        const char *name = NULL;
        const char *action = NULL;
        if (json_unpack(json_array_get(models, at), "{ss ss}", "name", &name, "action", &action) ==
            0)
            printf("%s: %s\n", name, action);
    }
    json_t *notes = json_object_get(outcome, "notes");
    for (size_t at = 0; at < json_array_size(notes); at++)
        bh_log(BH_LOG_INFO, "note: %s", json_string_value(json_array_get(notes, at)));
}

static bool reload(struct bh_connection *connection, struct bh_error *error)
{
    json_t *configuration = resolve_again(connection, error);
    struct bh_envelope envelope = {BH_MESSAGE_RELOAD};
    bool sent = configuration && bh_connection_send(connection, &envelope, configuration, error);
    json_decref(configuration);

    /* Loading takes as long as it takes, and the broker watches over it. */
    enum bh_receipt reply = sent ? BH_REPLY_NONE : BH_REPLY_FAILED;
    while (reply != BH_REPLY_LAST && reply != BH_REPLY_FAILED) {
        json_t *outcome = NULL;
        reply = bh_connection_receive(connection, envelope.id, -1, &outcome, error);
        print_outcome(outcome);
        json_decref(outcome);
    }
    return reply == BH_REPLY_LAST;
}

int bh_command_reload(int argc, char **argv)
{
    struct bh_error error;
    struct bh_arguments arguments;
    struct bh_connection connection = {0};
    bool good = bh_arguments_parse(&arguments, &bh_reload_syntax, argc, argv, &error) &&
                bh_connection_open(&connection, &arguments, &error) && reload(&connection, &error);
    bh_connection_close(&connection);
    bh_arguments_release(&arguments);
    return good ? EXIT_SUCCESS : bh_command_fail(&error);
}
