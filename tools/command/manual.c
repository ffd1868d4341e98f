/* `bulkhead manual`: the page for man(1), from the tables of commands and flags. */
#include <ctype.h>
#include <stdio.h>

#include "base/check.h"
#include "tools/command/command.h"
#include "tools/command/flags/help.h"
#include "tools/command/flags/tables.h"

const struct bh_syntax bh_manual_syntax = {
    "manual",
    "",
    "Prints the source of the man page. To read it without installing it: `bulkhead manual | man "
    "-l -`.",
};

static const char description[] =
    "Bulkhead serves language models over HTTP, with the APIs of llama-server, OpenAI and "
    "Anthropic, "
    "and over a local socket. Models run in worker processes. When one crashes or hangs it is "
    "replaced, and its clients see a pause and then the next token. If the first argument is a "
    "flag, "
    "the command is `serve`.";

static const char *const variables[][2] = {
    {"`LLAMA_ARG_*`", "Stand for flags, each of which names its own."},
    {"`HF_HOME`, `HF_HUB_CACHE`", "Where `-hf` keeps the models that it downloads."},
    {"`XDG_RUNTIME_DIR`", "Holds the native socket, `bulkhead/PORT.sock`."},
    {"`NOTIFY_SOCKET`, `WATCHDOG_USEC`",
     "Where a service manager hears that the server is ready, and how often that it is alive."},
};

static const char *const signals[][2] = {
    {"`SIGTERM`, `SIGINT`, `SIGHUP`", "Stop the server once its open requests have ended; see "
                                      "`--drain-timeout` and `--drain-delay`. "
                                      "A second signal stops it at once."},
};

/* One line of text, in which `code` becomes bold. It is never taken for one of roff's requests. */
static void print_text(const char *text)
{
    bool is_bold = false;
    fputs("\\&", stdout);
    for (; *text; text++) {
        is_bold ^= *text == '`';
        if (*text == '`')
            fputs(is_bold ? "\\fB" : "\\fR", stdout);
        else if (*text == '\\' || *text == '-')
            fputs(*text == '-' ? "\\-" : "\\e", stdout);
        else
            putchar(*text);
    }
    puts(is_bold ? "\\fR" : "");
}

static void print_entry(const char *term, const char *meaning)
{
    puts(".TP");
    print_text(term);
    print_text(meaning);
}

static void print_flags(const struct bh_flag_table *table)
{
    for (size_t at = 0; at < table->count; at++) {
        const struct bh_flag *flag = &table->flags[at];
        struct bh_buffer names = {0};
        struct bh_buffer meaning = {0};
        bh_help_append_names(&names, flag, "`");
        bh_help_append_meaning(&meaning, flag);
        if (flag->variables)
            bh_buffer_format(&meaning, " In the environment: `%s`.", flag->variables);
        print_entry(names.data, meaning.data);
        bh_buffer_release(&names);
        bh_buffer_release(&meaning);
    }
}

static void print_command(const struct bh_syntax *syntax)
{
    fputs(".SH BULKHEAD ", stdout);
    for (const char *letter = syntax->command; *letter; letter++)
        putchar(toupper((unsigned char)*letter));
    printf("\n.B bulkhead %s\n", syntax->command);
    print_text(syntax->usage);
    puts(".PP");
    print_text(syntax->description);
    if (syntax->serves && syntax != &bh_serve_syntax)
        print_text("The flags of `bulkhead serve` work here too.");
    print_flags(&syntax->own);
    for (const struct bh_flag_table *const *table = bh_serve_tables;
         syntax == &bh_serve_syntax && *table; table++) {
        printf(".SS %s\n", (*table)->title);
        print_flags(*table);
    }
}

static void print_manual(void)
{
    puts(".TH BULKHEAD 1 \"\" \"Bulkhead " BH_VERSION "\"\n.nh\n.ad l\n"
         ".SH NAME\nbulkhead \\- an LLM inference server that survives its workers' crashes\n"
         ".SH SYNOPSIS\n.B bulkhead\nCOMMAND [FLAG]...\n.SH DESCRIPTION");
    print_text(description);
    for (size_t at = 0; at < bh_command_count; at++) {
        printf(".TP\n.B %s\n", bh_commands[at].syntax->command);
        print_text(bh_commands[at].summary);
    }
    for (size_t at = 0; at < bh_command_count; at++)
        print_command(bh_commands[at].syntax);
    puts(".SH ENVIRONMENT");
    for (size_t at = 0; at < BH_COUNT(variables); at++)
        print_entry(variables[at][0], variables[at][1]);
    puts(".SH SIGNALS");
    for (size_t at = 0; at < BH_COUNT(signals); at++)
        print_entry(signals[at][0], signals[at][1]);
    puts(".SH SEE ALSO");
    print_text("The full manual is in `share/doc/bulkhead`, under the prefix of the installation.");
}

int bh_command_manual(int argc, char **argv)
{
    struct bh_error error;
    struct bh_arguments arguments;
    bool good = bh_arguments_parse(&arguments, &bh_manual_syntax, argc, argv, &error);
    bh_arguments_release(&arguments);
    if (good)
        print_manual();
    return good ? EXIT_SUCCESS : bh_command_fail(&error);
}
