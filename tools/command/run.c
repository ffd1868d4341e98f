/* `bulkhead run`: gathers the prompt, and has it answered or opens a chat. */
#include <signal.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/check.h"
#include "base/log.h"
#include "tools/command/command.h"
#include "tools/command/conversation.h"
#include "tools/command/input/input.h"
#include "tools/command/outcome.h"

enum {
    MOST_PROMPT_BYTES = 64 << 20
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
    {"--json", .target = "json",
     .help = "Prints the whole reply on one line, as /v1/chat/completions gives it, or with --raw "
             "/v1/completions."},
    {"--timings", .target = "timings", .help = "Reports tokens and speed after each reply."},
    BH_SERVER_KEY_FLAG,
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

static bool append_input(struct bh_buffer *prompt, struct bh_error *error)
{
    return bh_input_read_all("-", MOST_PROMPT_BYTES, prompt, error);
}

/* It is left alone, since in a shell's `while read` loop it is not ours. */
static void warn_of_unread_input(void)
{
    int waiting = 0;
    if (!isatty(STDIN_FILENO) && ioctl(STDIN_FILENO, FIONREAD, &waiting) == 0 && waiting > 0)
        bh_log(BH_LOG_INFO, "note: stdin is not part of the prompt; a lone `-` would add it");
}

/* Leaves the prompt empty for a chat. */
static bool gather_prompt(const struct bh_arguments *arguments, struct bh_buffer *prompt,
                          struct bh_error *error)
{
    const char *flagged = bh_arguments_text(arguments, "prompt");
    size_t word_count = json_array_size(arguments->words);
    bool raw = bh_arguments_on(arguments, "raw");
    if (raw && bh_arguments_text(arguments, "system"))
        return bh_fail(error, BH_ERROR_INVALID, "--raw has no system message; drop one of them");
    if (!flagged && !word_count && isatty(STDIN_FILENO))
        return !bh_arguments_on(arguments, "json") ||
               bh_fail(error, BH_ERROR_INVALID,
                       "--json needs a prompt, as an argument or on a pipe");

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
    if (flagged || word_count)
        warn_of_unread_input();
    return good && (prompt->size || bh_fail(error, BH_ERROR_INVALID,
                                            "the prompt is empty; give one as an argument or on "
                                            "stdin, or chat from a terminal"));
}

static int converse(struct bh_conversation *conversation, struct bh_slice prompt,
                    struct bh_error *error)
{
    bh_conversation_catch_interrupts();
    if (!prompt.size)
        return bh_conversation_chat(conversation, error) ? BH_OUTCOME_DONE : bh_outcome_of(error);
    enum bh_turn turn = bh_conversation_ask(conversation, prompt, error);
    return turn == BH_TURN_ANSWERED      ? BH_OUTCOME_DONE
           : turn == BH_TURN_INTERRUPTED ? BH_OUTCOME_SIGNAL + SIGINT
                                         : bh_outcome_of(error);
}

int bh_command_run(int argc, char **argv)
{
    struct bh_error error;
    struct bh_arguments arguments;
    struct bh_buffer prompt = {0};
    struct bh_conversation conversation = {.messages = json_array()};
    bool good = bh_arguments_parse(&arguments, &bh_run_syntax, argc, argv, &error) &&
                gather_prompt(&arguments, &prompt, &error) &&
                bh_target_open(&conversation.target, &arguments, 0, &error);

    const char *system = bh_arguments_text(&arguments, "system");
    if (system)
        json_array_append_new(conversation.messages,
                              json_pack("{ss ss}", "role", "system", "content", system));
    conversation.raw = bh_arguments_on(&arguments, "raw");
    conversation.prints_json = bh_arguments_on(&arguments, "json");
    conversation.shows_timings = bh_arguments_on(&arguments, "timings");
    int status =
        good ? converse(&conversation, bh_buffer_slice(&prompt), &error) : bh_outcome_of(&error);
    bh_conversation_release(&conversation);
    bh_buffer_release(&prompt);
    bh_arguments_release(&arguments);
    return status;
}
