/* Lays each model's flags over one another (initial values, variables, the preset's [*] section,
 * its own section, the command line), and gives the result the configuration's shape. Everything
 * is checked before anything is downloaded. */
#include "tools/command/configuration.h"

#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include "base/check.h"
#include "base/file_set.h"
#include "base/log.h"
#include "base/utf8.h"
#include "tools/command/catalog.h"
#include "tools/command/flags/tables.h"
#include "tools/command/flags/text.h"
#include "tools/hub/hub.h"

static const char *text_of(const json_t *layer, const char *target)
{
    return json_string_value(json_object_get(layer, target));
}

static const char *after(const char *key, const char *prefix)
{
    return strncmp(key, prefix, strlen(prefix)) == 0 ? key + strlen(prefix) : NULL;
}

/* The layer's values whose keys start with the prefix, under the rest of their keys. */
static json_t *part_of(json_t *layer, const char *prefix, bool with_nulls)
{
    json_t *part = json_object();
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (layer, key, value) {
        const char *rest = after(key, prefix);
        if (rest && !strchr(rest, '.') && (with_nulls || !json_is_null(value)))
            json_object_set(part, rest, value);
    }
    return part;
}

static void lay_over(json_t *flags, json_t *layer)
{
    /* A layer that says where a model comes from overrides both ways of saying so. */
    static const char *const ways[][2] = {{"model.path", "input.repository"},
                                          {"model.draft", "input.draft_repository"}};
    for (size_t at = 0; at < BH_COUNT(ways); at++) {
        if (json_object_get(layer, ways[at][0]) || json_object_get(layer, ways[at][1])) {
            json_object_del(flags, ways[at][0]);
            json_object_del(flags, ways[at][1]);
        }
    }
    json_object_update(flags, layer);
}

/* `entry` is a layer from the catalog, or NULL for the server and the model that -m names. */
static json_t *merge(const struct bh_arguments *arguments, json_t *entry)
{
    static const char identity[] =
        "model.path model.projector model.draft model.aliases input.repository "
        "input.repository_file input.draft_repository";
    json_t *flags = json_object();
    json_t *layers[] = {arguments->from_variables, entry, arguments->from_command_line};
    for (size_t at = 0; at < 3; at++) {
        json_t *layer = json_copy(layers[at]);
        struct bh_slice key;
        for (const char *list = identity; entry && at != 1 && bh_next_word(&list, " ", &key);)
            json_object_deln(layer, key.data, key.size);
        lay_over(flags, layer);
        json_decref(layer);
    }
    for (const struct bh_flag_table *const *table = bh_serve_tables; *table; table++)
        bh_flag_store_initials(*table, flags);
    return flags;
}

static json_t *unescaped(const json_t *value)
{
    struct bh_buffer bytes = {0};
    struct bh_buffer mended = {0};
    bh_buffer_append_string(&bytes, json_string_value(value));
    bh_text_unescape(&bytes);
    bh_utf8_append_mended(&mended, bytes.data, bytes.size, true);
    json_t *result = json_string(bh_buffer_slice(&mended).data);
    bh_buffer_release(&bytes);
    bh_buffer_release(&mended);
    return result;
}

static void unescape_list(json_t *defaults, const char *field)
{
    json_t *list = json_object_get(defaults, field);
    if (!list)
        return;
    json_t *plain = json_array();
    for (size_t at = 0; at < json_array_size(list); at++)
        json_array_append_new(plain, unescaped(json_array_get(list, at)));
    json_object_set_new(defaults, field, plain);
}

static json_t *make_defaults(json_t *flags)
{
    json_t *defaults = part_of(flags, "defaults.", false);
    json_t *breakers = json_object_get(defaults, "dry_sequence_breakers");
    if (json_array_size(breakers) == 1 &&
        strcmp(json_string_value(json_array_get(breakers, 0)), "none") == 0)
        json_object_set_new(defaults, "dry_sequence_breakers", json_array());
    if (json_is_true(json_object_get(flags, "input.escape"))) {
        unescape_list(defaults, "stop");
        unescape_list(defaults, "dry_sequence_breakers");
    }

    json_t *variables = json_object();
    json_object_update(variables, json_object_get(flags, "input.template_variables"));
    json_t *thinking = json_object_get(flags, "input.thinking");
    if (json_is_boolean(thinking))
        json_object_set(variables, "enable_thinking", thinking);
    if (json_object_size(variables)) {
        char *text = json_dumps(variables, JSON_COMPACT);
        json_object_set_new(defaults, "template_variables", json_string(text));
        free(text);
    }
    json_decref(variables);
    return defaults;
}

static json_t *last_name_in(const char *path)
{
    struct bh_slice name = bh_slice_of(path);
    struct bh_slice word;
    while (bh_next_word(&path, "/", &word))
        name = word;
    return json_stringn(name.data, name.size);
}

static bool wants_projector(const json_t *flags)
{
    return json_is_true(json_object_get(flags, "input.use_projector"));
}

/* One that nobody has named may be of a kind that we lack, which must not stop the model. */
static void offer_projector(json_t *flags, json_t *model, const char *path)
{
    if (!path || !wants_projector(flags) || text_of(model, "projector"))
        return;
    json_object_set_new(model, "projector", json_string(path));
    json_object_set_new(json_object_get(model, "settings"), "projector_is_optional", json_true());
}

static json_t *make_model(json_t *flags)
{
    json_t *model = part_of(flags, "model.", true);
    json_t *settings = part_of(flags, "settings.", true);
    json_object_set_new(settings, "rope", part_of(flags, "settings.rope.", true));
    json_object_set_new(settings, "defaults", make_defaults(flags));
    json_object_set_new(model, "settings", settings);
    json_object_set_new(settings, "projector_is_optional", json_false());
    if (!wants_projector(flags))
        json_object_set_new(model, "projector", json_null());
    offer_projector(flags, model, text_of(flags, "input.projector_beside"));

    /* Only the catalog's models have a name by now. */
    bool is_listed = text_of(flags, "model.name");
    json_t *at_start = json_object_get(flags, "input.load_at_start");
    bool on_use = json_is_boolean(at_start)
                      ? json_is_false(at_start)
                      : is_listed && json_is_true(json_object_get(flags, "catalog.load_on_use"));
    json_object_set_new(model, "load_on_use", json_boolean(on_use));
    if (is_listed)
        return model;

    json_t *aliases = json_copy(json_object_get(model, "aliases"));
    const char *repository = text_of(flags, "input.repository");
    json_t *name = json_array_size(aliases) ? json_incref(json_array_get(aliases, 0))
                   : repository             ? json_string(repository)
                                            : last_name_in(text_of(flags, "model.path"));
    json_array_remove(aliases, 0);
    json_object_set_new(model, "name", name);
    json_object_set_new(model, "aliases", aliases);
    return model;
}

/* Sets the model's `key` to the local path, and its setting `quantizes` if that is called for. */
static bool fetch(json_t *flags, struct bh_hub_request request, json_t *model, const char *key,
                  const char *quantizes, struct bh_error *error)
{
    bool quantize = false;
    request.token = text_of(flags, "input.repository_token");
    request.offline = json_is_true(json_object_get(flags, "input.offline"));
    request.show_progress = true;
    request.quantize = &quantize;
    char *path = bh_hub_fetch(&request, error);
    if (!path)
        return false;
    bool named = json_object_set_new(model, key, json_string(path)) == 0 ||
                 bh_fail(error, BH_ERROR_INVALID, "the path %s is not UTF-8; set HF_HOME", path);
    free(path);
    if (quantize)
        json_object_set_new(json_object_get(model, "settings"), quantizes, json_true());
    return named;
}

static bool download_model(json_t *flags, json_t *model, struct bh_error *error)
{
    char *projector = NULL;
    struct bh_hub_request request = {
        .repository = text_of(flags, "input.repository"),
        .file = text_of(flags, "input.repository_file"),
        .projector = wants_projector(flags) && !text_of(model, "projector") ? &projector : NULL,
    };
    if (!request.repository)
        return true;
    /* Older command lines name the repository's file with -m. */
    const char *old_file = text_of(flags, "model.path");
    if (old_file && !request.file)
        request.file = strrchr(old_file, '/') ? strrchr(old_file, '/') + 1 : old_file;

    bool fetched = fetch(flags, request, model, "path", "quantize", error);
    offer_projector(flags, model, projector);
    free(projector);
    return fetched;
}

static bool download(json_t *flags, json_t *model, struct bh_error *error)
{
    struct bh_hub_request draft = {.repository = text_of(flags, "input.draft_repository")};
    return download_model(flags, model, error) &&
           (!draft.repository || fetch(flags, draft, model, "draft", "draft_quantize", error) ||
            bh_error_prefix(error, "-hfd"));
}

static bool check_refusals(json_t *flags, struct bh_error *error)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (flags, key, value)
        if (after(key, "refusal.") && json_is_string(value))
            return bh_fail(error, BH_ERROR_UNSUPPORTED, "cannot honour %s",
                           json_string_value(value));
    return true;
}

static bool check_files(json_t *flags, struct bh_error *error)
{
    const char *projector = wants_projector(flags) ? text_of(flags, "model.projector") : NULL;
    struct bh_file_set files = {0};
    if (!text_of(flags, "input.repository") &&
        !bh_file_set_open(&files, text_of(flags, "model.path"), error))
        return false;
    bh_file_set_close(&files);
    const char *draft = text_of(flags, "model.draft");
    if (draft && !text_of(flags, "input.draft_repository") &&
        !bh_file_set_open(&files, draft, error))
        return bh_error_prefix(error, "-md");
    bh_file_set_close(&files);
    return !projector || access(projector, R_OK) == 0 ||
           bh_fail_errno(error, "--mmproj: cannot read %s", projector);
}

/* A missing model is reported before a refused flag, since it is the likelier mistake. */
static bool check_model(json_t *flags, struct bh_error *error)
{
    const char *place = text_of(flags, "input.place");
    if (!check_files(flags, error)) {
        if (!place)
            return false;
        /* One model's absence keeps no other from serving. */
        bh_log(BH_LOG_WARNING, "%s: %s", place, error->message);
    }
    return check_refusals(flags, error);
}

static void log_notes(json_t *all_flags)
{
    json_t *logged = json_object();
    for (size_t at = 0; at < json_array_size(all_flags); at++) {
        json_t *flags = json_array_get(all_flags, at);
        const char *key = NULL;
        json_t *value = NULL;
        json_object_foreach (flags, key, value) {
            if (after(key, "note.") && !json_object_get(logged, key)) {
                bh_log(BH_LOG_INFO, "note: %s", json_string_value(value));
                json_object_set(logged, key, value);
            }
        }
    }
    json_decref(logged);
}

static bool claim_name(json_t *owners, json_t *name, json_t *model, struct bh_error *error)
{
    json_t *owner = json_object_get(owners, json_string_value(name));
    json_object_set(owners, json_string_value(name), model);
    return !owner || owner == model ||
           bh_fail(error, BH_ERROR_INVALID,
                   "the models %s and %s are both called %s; change one's name or alias",
                   text_of(owner, "name"), text_of(model, "name"), json_string_value(name));
}

static bool check_together(json_t *models, json_int_t most, struct bh_error *error)
{
    json_t *owners = json_object();
    json_int_t at_start = 0;
    bool good = true;
    size_t index = 0;
    json_t *model = NULL;
    json_array_foreach (models, index, model) {
        at_start += json_is_false(json_object_get(model, "load_on_use"));
        json_t *aliases = json_object_get(model, "aliases");
        good = good && claim_name(owners, json_object_get(model, "name"), model, error);
        for (size_t at = 0; good && at < json_array_size(aliases); at++)
            good = claim_name(owners, json_array_get(aliases, at), model, error);
    }
    json_decref(owners);
    if (good && most && at_start > most)
        return bh_fail(error, BH_ERROR_INVALID,
                       "%lld models are to be loaded at the start, but --models-max is %lld; "
                       "raise it",
                       at_start, most);
    return good;
}

/* Fills `all_flags` with the merged flags of each model. */
static bool list_models(const struct bh_arguments *arguments, json_t *server, json_t *all_flags,
                        struct bh_error *error)
{
    if (text_of(server, "model.path") || text_of(server, "input.repository"))
        json_array_append(all_flags, server);
    json_t *entries = bh_catalog_read(text_of(server, "catalog.preset"),
                                      text_of(server, "catalog.folder"), error);
    if (!entries)
        return false;
    for (size_t at = 0; at < json_array_size(entries); at++)
        json_array_append_new(all_flags, merge(arguments, json_array_get(entries, at)));
    json_decref(entries);
    return json_array_size(all_flags) ||
           bh_fail(error, BH_ERROR_INVALID,
                   "no model is named; give -m PATH, -hf OWNER/NAME or --models-preset FILE");
}

static bool add_models(const struct bh_arguments *arguments, json_t *server, json_t *models,
                       struct bh_error *error)
{
    json_t *all_flags = json_array();
    bool good = list_models(arguments, server, all_flags, error);
    for (size_t at = 0; good && at < json_array_size(all_flags); at++) {
        good = check_model(json_array_get(all_flags, at), error);
        json_array_append_new(models, make_model(json_array_get(all_flags, at)));
    }
    json_int_t most = json_integer_value(json_object_get(server, "broker.models_max"));
    good = good && check_together(models, most, error);
    if (good)
        log_notes(all_flags);
    for (size_t at = 0; good && at < json_array_size(all_flags); at++) {
        json_t *flags = json_array_get(all_flags, at);
        good = download(flags, json_array_get(models, at), error);
        if (!good && text_of(flags, "input.place"))
            bh_error_prefix(error, "%s", text_of(flags, "input.place"));
    }
    json_decref(all_flags);
    return good;
}

static bool complete_server(json_t *broker, json_t *gateway, struct bh_error *error)
{
    if (!text_of(gateway, "tls_key_file") != !text_of(gateway, "tls_certificate_file"))
        return bh_fail(error, BH_ERROR_INVALID,
                       "HTTPS needs both --ssl-key-file and --ssl-cert-file");
    if (json_is_null(json_object_get(gateway, "api_keys")))
        json_object_set_new(gateway, "api_keys", json_array());
    json_object_set_new(broker, "exit_with_parent", json_false());
    return true;
}

json_t *bh_configuration_make(const struct bh_arguments *arguments, struct bh_error *error)
{
    json_t *server = merge(arguments, NULL);
    json_t *broker = part_of(server, "broker.", true);
    json_t *gateway = part_of(server, "gateway.", true);
    json_t *models = json_array();
    json_t *configuration = json_pack("{sO so so so}", "origin", arguments->origin, "broker",
                                      broker, "gateway", gateway, "models", models);
    bh_log_configure("bulkhead", json_integer_value(json_object_get(broker, "log_level")));
    bool good =
        complete_server(broker, gateway, error) && add_models(arguments, server, models, error);
    json_decref(server);
    if (good)
        return configuration;
    json_decref(configuration);
    return NULL;
}

json_t *bh_configuration_request_fields(const struct bh_arguments *arguments,
                                        struct bh_error *error)
{
    json_t *flags = merge(arguments, NULL);
    json_t *all_flags = json_pack("[o]", flags);
    json_t *fields = check_refusals(flags, error) ? make_defaults(flags) : NULL;
    if (fields) {
        log_notes(all_flags);
        json_object_set(fields, "context_shift", json_object_get(flags, "settings.context_shift"));
    }
    json_decref(all_flags);
    return fields;
}

bool bh_configuration_prepare_process(const struct bh_arguments *arguments, struct bh_error *error)
{
    json_t *cpus = bh_arguments_given(arguments, "process.cpus");
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (size_t at = 0; at < json_array_size(cpus); at++)
        CPU_SET(json_integer_value(json_array_get(cpus, at)), &allowed);
    if (CPU_COUNT(&allowed) && sched_setaffinity(0, sizeof allowed, &allowed) != 0)
        return bh_fail(error, BH_ERROR_INVALID,
                       "--cpu-mask and --cpu-range name no CPU that this process may use");

    const char *path = json_string_value(bh_arguments_given(arguments, "process.log_file"));
    if (!path)
        return true;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    if (descriptor < 0)
        return bh_fail_errno(error, "--log-file: cannot open %s", path);
    bh_log(BH_LOG_INFO, "the log goes on in %s", path);
    dup2(descriptor, STDERR_FILENO);
    close(descriptor);
    return true;
}
