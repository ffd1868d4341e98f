/* Chooses between a running broker and a private one. */
#include "tools/command/target.h"

#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"
#include "tools/command/configuration.h"

/* `served` may be relative to the folder in which the server was started. */
static bool is_same_file(const char *path, const char *served, const char *folder)
{
    char *whole = served[0] == '/' ? bh_duplicate(served) : bh_format("%s/%s", folder, served);
    struct stat ours;
    struct stat theirs;
    bool same = stat(path, &ours) == 0 && stat(whole, &theirs) == 0 &&
                ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino;
    free(whole);
    return same;
}

/* `folder` is NULL for a server on another machine. */
static bool is_wanted(json_t *model, const char *wanted, const char *folder)
{
    const char *name = "";
    const char *path = "";
    json_t *aliases = NULL;
    json_unpack(model, "{ss ss so}", "name", &name, "path", &path, "aliases", &aliases);
    /* A file of ours is meant before a served one that merely has its name. */
    if (folder && access(wanted, F_OK) == 0)
        return is_same_file(wanted, path, folder);
    bool found = strcmp(name, wanted) == 0;
    for (size_t at = 0; at < json_array_size(aliases); at++)
        found = found || strcmp(json_string_value(json_array_get(aliases, at)), wanted) == 0;
    return found;
}

/* The served model that is wanted, or with no wish the only one. */
static json_t *find_model(json_t *status, const char *wanted, bool is_remote)
{
    const char *folder = ".";
    json_unpack(status, "{s{ss}}", "origin", "folder", &folder);
    json_t *models = json_object_get(status, "models");
    for (size_t at = 0; at < json_array_size(models); at++) {
        json_t *model = json_array_get(models, at);
        if (wanted ? is_wanted(model, wanted, is_remote ? NULL : folder)
                   : json_array_size(models) == 1)
            return model;
    }
    return NULL;
}

static bool fail_to_choose(json_t *status, const char *wanted, struct bh_error *error)
{
    struct bh_buffer names = {0};
    json_t *models = json_object_get(status, "models");
    for (size_t at = 0; at < json_array_size(models); at++)
        bh_buffer_format(&names, "%s%s", at ? ", " : "",
                         json_string_value(json_object_get(json_array_get(models, at), "name")));
    if (wanted)
        bh_fail(error, BH_ERROR_NOT_FOUND,
                "the model %s does not exist, as a file or on the server, which has %s", wanted,
                bh_buffer_slice(&names).data);
    else
        bh_fail(error, BH_ERROR_INVALID, "the server has several models; choose one with -m: %s",
                bh_buffer_slice(&names).data);
    bh_buffer_release(&names);
    return false;
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Whether the command line sets something that is fixed when a model is loaded. */
static bool needs_own_set_up(const struct bh_arguments *arguments)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (arguments->from_command_line, key, value)
        if ((starts_with(key, "settings.") && strcmp(key, "settings.context_shift") != 0) ||
            (starts_with(key, "model.") && strcmp(key, "model.path") != 0) ||
            strcmp(key, "input.repository_file") == 0)
            return true;
    return false;
}

/* What -m or -hf names, and where to look for it. */
struct wanted {
    const char *name; /* or NULL */
    bool is_remote;
    bool can_load;
    bool takes_any;
};

/* Leaves target->fields NULL if the running server will not do. */
static bool try_server(struct bh_target *target, const struct bh_arguments *arguments,
                       struct wanted wanted, struct bh_error *error)
{
    json_t *status = bh_connection_status(&target->connection, error);
    if (!status)
        return false;
    json_t *model = find_model(status, wanted.name, wanted.is_remote);
    bool will_do = model || wanted.takes_any;
    bool good = true;
    if (!will_do && !wanted.can_load) {
        good = fail_to_choose(status, wanted.name, error);
    } else if (needs_own_set_up(arguments) && !wanted.can_load) {
        good = bh_fail(error, BH_ERROR_UNSUPPORTED,
                       "flags such as -c and -t cannot change a running server; leave them out, "
                       "or give the model's path with -m to load it for this run");
    } else if (will_do && !needs_own_set_up(arguments)) {
        target->model = json_incref(json_object_get(model, "name"));
        target->fields = bh_configuration_request_fields(arguments, error);
        good = target->fields;
    }
    json_decref(status);
    return good;
}

static bool load(struct bh_target *target, struct bh_arguments *arguments, bool embeds,
                 struct bh_error *error)
{
    bh_connection_close(&target->connection);
    json_object_del(arguments->from_variables, "catalog.preset");
    json_object_del(arguments->from_variables, "catalog.folder");
    if (embeds)
        json_object_set_new(arguments->from_command_line, "settings.embeddings", json_true());
    if (!bh_connection_start_private(&target->connection, arguments, error))
        return false;
    json_t *status = bh_connection_status(&target->connection, error);
    target->model = json_incref(json_object_get(find_model(status, NULL, false), "name"));
    json_decref(status);
    return target->model;
}

bool bh_target_open(struct bh_target *target, struct bh_arguments *arguments,
                    enum bh_target_wishes wishes, struct bh_error *error)
{
    const json_t *given = arguments->from_command_line;
    if (json_object_get(given, "catalog.preset") || json_object_get(given, "catalog.folder"))
        return bh_fail(error, BH_ERROR_UNSUPPORTED,
                       "this command loads one model; start `bulkhead serve` with the others, then "
                       "choose one with -m NAME");
    const char *repository = bh_arguments_text(arguments, "input.repository");
    struct wanted wanted = {repository ? repository : bh_arguments_text(arguments, "model.path"),
                            bh_arguments_text(arguments, "broker.tcp")};
    wanted.can_load =
        wanted.name && !wanted.is_remote && (repository || access(wanted.name, F_OK) == 0);
    wanted.takes_any = !wanted.name && wishes & BH_TARGET_ANY_MODEL;

    bool names_server =
        json_object_get(given, "broker.port") || json_object_get(given, "broker.socket");
    if (wishes & BH_TARGET_OWN_POOL && wanted.can_load && !names_server)
        return load(target, arguments, wishes & BH_TARGET_EMBEDS, error);
    if (bh_connection_open(&target->connection, arguments, error)) {
        if (!try_server(target, arguments, wanted, error))
            return false;
    } else if (wanted.is_remote || (!wanted.name && names_server)) {
        return false;
    } else if (!wanted.name) {
        return bh_error_prefix(error, "no model is named with -m PATH or -hf OWNER/NAME");
    }
    return target->fields || load(target, arguments, wishes & BH_TARGET_EMBEDS, error);
}

void bh_target_close(struct bh_target *target)
{
    bh_connection_close(&target->connection);
    json_decref(target->model);
    json_decref(target->fields);
    *target = (struct bh_target){0};
}
