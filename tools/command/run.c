/* `bulkhead run`: gathers the prompt, and chooses between a running broker and a private one. */
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/check.h"
#include "base/log.h"
#include "base/memory.h"
#include "tools/command/command.h"
#include "tools/command/configuration.h"
#include "tools/command/conversation.h"
#include "tools/command/flags/text.h"

enum {
    MOST_PROMPT_BYTES = 64 << 20,
    EXIT_INTERRUPTED = 128 + SIGINT,
};

static const struct bh_flag flags[] = {
    {"-p --prompt", "TEXT", BH_FLAG_TEXT, .target = "prompt", .help = "The prompt."},
    {"-f --file", "FILE", BH_FLAG_FILE, .target = "prompt", .help = "The same, from a file."},
    {"-sys --system-prompt --system", "TEXT", BH_FLAG_TEXT, .target = "system",
     .help = "The system message."},
    {"-sysf --system-prompt-file", "FILE", BH_FLAG_FILE, .target = "system",
     .help = "The same, from a file."},
    {"--raw -no-cnv", .target = "raw",
     .help = "Continues the prompt as it is, with no chat template."},
    {"--timings", .target = "timings", .help = "Reports tokens and speed after each reply."},
};

const struct bh_syntax bh_run_syntax = {
    "run",
    "[FLAG]... [PROMPT]...",
    "Answers a prompt, or what is piped in; with neither, it opens a chat. A lone `-` among the "
    "words stands for what is piped in. It asks the server on --port or --socket, where -m picks a "
    "model by name or path. If none runs there, or it lacks that model, or a flag such as -c needs "
    "another set-up, the model is loaded for this run alone.",
    {"Flags", flags, BH_COUNT(flags)},
    .serves = true,
    .takes_words = true,
};

static const char *given_text(const struct bh_arguments *arguments, const char *target)
{
    return json_string_value(bh_arguments_given(arguments, target));
}

static bool append_input(struct bh_buffer *prompt, struct bh_error *error)
{
    return bh_text_read(stdin, "stdin", MOST_PROMPT_BYTES, prompt, error);
}

/* Leaves the prompt empty for a chat. */
static bool gather_prompt(const struct bh_arguments *arguments, struct bh_buffer *prompt,
                          struct bh_error *error)
{
    const char *flagged = given_text(arguments, "prompt");
    size_t word_count = json_array_size(arguments->words);
    bool raw = json_is_true(bh_arguments_given(arguments, "raw"));
    if (raw && given_text(arguments, "system"))
        return bh_fail(error, BH_ERROR_INVALID, "--raw has no system message; drop one of them");
    if (!flagged && !word_count && isatty(STDIN_FILENO))
        return true;

    bh_buffer_append_string(prompt, flagged ? flagged : "");
    bool good = flagged || word_count || append_input(prompt, error);
    for (size_t at = 0; good && at < word_count; at++) {
        const char *word = json_string_value(json_array_get(arguments->words, at));
        if (prompt->size)
            bh_buffer_append_byte(prompt, ' ');
        if (strcmp(word, "-") == 0)
            good = append_input(prompt, error);
        else
            bh_buffer_append_string(prompt, word);
    }
    return good && (prompt->size || bh_fail(error, BH_ERROR_INVALID,
                                            "the prompt is empty; give one as an argument or on "
                                            "stdin, or chat from a terminal"));
}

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

static bool is_wanted(json_t *model, const char *wanted, const char *folder)
{
    const char *name = "";
    const char *path = "";
    json_t *aliases = NULL;
    json_unpack(model, "{ss ss so}", "name", &name, "path", &path, "aliases", &aliases);
    /* A file of ours is meant before a served one that merely has its name. */
    if (access(wanted, F_OK) == 0)
        return is_same_file(wanted, path, folder);
    bool found = strcmp(name, wanted) == 0;
    for (size_t at = 0; at < json_array_size(aliases); at++)
        found = found || strcmp(json_string_value(json_array_get(aliases, at)), wanted) == 0;
    return found;
}

/* The served model that is wanted, or with no wish the only one. */
static json_t *find_model(json_t *status, const char *wanted)
{
    const char *folder = ".";
    json_unpack(status, "{s{ss}}", "origin", "folder", &folder);
    json_t *models = json_object_get(status, "models");
    for (size_t at = 0; at < json_array_size(models); at++) {
        json_t *model = json_array_get(models, at);
        if (wanted ? is_wanted(model, wanted, folder) : json_array_size(models) == 1)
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

/* Whether the command line sets something that is fixed when a model is loaded. */
static bool needs_own_set_up(const struct bh_arguments *arguments)
{
    const char *target = NULL;
    json_t *value = NULL;
    json_object_foreach (arguments->from_command_line, target, value)
        if ((strncmp(target, "settings.", strlen("settings.")) == 0 &&
             strcmp(target, "settings.context_shift") != 0) ||
            strcmp(target, "input.repository_file") == 0)
            return true;
    return false;
}

/* Leaves conversation->model NULL if the running server will not do. */
static bool try_server(struct bh_conversation *conversation, const struct bh_arguments *arguments,
                       const char *wanted, struct bh_error *error)
{
    json_t *status = bh_connection_status(&conversation->connection, error);
    if (!status)
        return false;
    json_t *model = find_model(status, wanted);
    bool can_load =
        wanted && (given_text(arguments, "input.repository") || access(wanted, F_OK) == 0);
    bool good = true;
    if (!model && !can_load) {
        good = fail_to_choose(status, wanted, error);
    } else if (needs_own_set_up(arguments) && !can_load) {
        good = bh_fail(error, BH_ERROR_UNSUPPORTED,
                       "flags such as -c and -t cannot change a running server; leave them out, "
                       "or give the model's path with -m to load it for this run");
    } else if (model && !needs_own_set_up(arguments)) {
        conversation->model = json_incref(json_object_get(model, "name"));
        conversation->fields = bh_configuration_request_fields(arguments, error);
        good = conversation->fields;
    }
    json_decref(status);
    return good;
}

static bool connect_to_model(struct bh_conversation *conversation, struct bh_arguments *arguments,
                             struct bh_error *error)
{
    if (json_object_get(arguments->from_command_line, "catalog.preset") ||
        json_object_get(arguments->from_command_line, "catalog.folder"))
        return bh_fail(error, BH_ERROR_UNSUPPORTED,
                       "run talks to one model; start `bulkhead serve` with the others, then "
                       "choose one with -m NAME");
    const char *wanted = given_text(arguments, "input.repository");
    wanted = wanted ? wanted : given_text(arguments, "model.path");
    if (bh_connection_open(&conversation->connection, arguments, error)) {
        if (!try_server(conversation, arguments, wanted, error))
            return false;
        if (conversation->model)
            return true;
    } else if (!wanted) {
        return bh_error_prefix(error, "no model is named with -m PATH or -hf OWNER/NAME");
    }
    bh_connection_close(&conversation->connection);
    json_object_del(arguments->from_variables, "catalog.preset");
    json_object_del(arguments->from_variables, "catalog.folder");
    return bh_connection_start_private(&conversation->connection, arguments, error);
}

static int converse(struct bh_conversation *conversation, struct bh_slice prompt,
                    struct bh_error *error)
{
    bh_conversation_catch_interrupts();
    if (!prompt.size)
        return bh_conversation_chat(conversation, error) ? EXIT_SUCCESS : bh_command_fail(error);
    enum bh_turn turn = bh_conversation_ask(conversation, prompt, error);
    return turn == BH_TURN_ANSWERED      ? EXIT_SUCCESS
           : turn == BH_TURN_INTERRUPTED ? EXIT_INTERRUPTED
                                         : bh_command_fail(error);
}

int bh_command_run(int argc, char **argv)
{
    struct bh_error error;
    struct bh_arguments arguments;
    struct bh_buffer prompt = {0};
    struct bh_conversation conversation = {.messages = json_array()};
    bool good = bh_arguments_parse(&arguments, &bh_run_syntax, argc, argv, &error) &&
                gather_prompt(&arguments, &prompt, &error) &&
                connect_to_model(&conversation, &arguments, &error);

    const char *system = given_text(&arguments, "system");
    if (system)
        json_array_append_new(conversation.messages,
                              json_pack("{ss ss}", "role", "system", "content", system));
    conversation.raw = json_is_true(bh_arguments_given(&arguments, "raw"));
    conversation.shows_timings = json_is_true(bh_arguments_given(&arguments, "timings"));
    int status =
        good ? converse(&conversation, bh_buffer_slice(&prompt), &error) : bh_command_fail(&error);
    bh_conversation_release(&conversation);
    bh_buffer_release(&prompt);
    bh_arguments_release(&arguments);
    return status;
}
