/* `bulkhead completion`: scripts for bash, zsh and fish, from the tables of commands and flags.
 * Only the flags that work are offered. */
#include <ctype.h>
#include <stdio.h>

#include "base/check.h"
#include "base/memory.h"
#include "tools/command/command.h"
#include "tools/command/flags/lookup.h"
#include "tools/command/flags/tables.h"

const struct bh_syntax bh_completion_syntax = {
    "completion",
    "bash|zsh|fish",
    "Prints a script that makes that shell complete Bulkhead's commands, flags and values. An "
    "installed Bulkhead has all three in place.",
    .takes_words = true,
};

enum value {
    NO_VALUE,
    ANY_VALUE,
    A_CHOICE,
    A_FILE,
    A_FOLDER,
};

/* One spelling of a flag or, with no name, the arguments that are not flags. */
struct option {
    char name[64];
    enum value value;
    char choices[256]; /* separated by spaces */
    struct bh_slice summary;
};

typedef BH_LIST(struct option) option_list;

/* In `N|auto|all`, the capitals stand for what cannot be offered. */
static void take_choices(struct option *option, const char *value)
{
    struct bh_slice word;
    option->value = A_CHOICE;
    while (bh_next_word(&value, "|", &word)) {
        size_t used = strlen(option->choices);
        if (!isupper((unsigned char)word.data[0]))
            snprintf(option->choices + used, sizeof option->choices - used, "%s%.*s",
                     used ? " " : "", (int)word.size, word.data);
    }
}

static struct option describe(const struct bh_flag *flag)
{
    const char *end = strstr(flag->help, ". ");
    struct option option = {
        .summary = {flag->help, end ? (size_t)(end - flag->help) : strlen(flag->help)}};
    option.summary.size -= flag->help[option.summary.size - 1] == '.';
    if (!flag->value)
        option.value = NO_VALUE;
    else if (strchr(flag->value, '|'))
        take_choices(&option, flag->value);
    else if (strstr(flag->value, "FILE") || strstr(flag->value, "PATH"))
        option.value = A_FILE;
    else
        option.value = strstr(flag->value, "FOLDER") ? A_FOLDER : ANY_VALUE;
    return option;
}

static void add_table(option_list *options, const struct bh_syntax *syntax,
                      const struct bh_flag_table *table)
{
    for (size_t at = 0; at < table->count; at++) {
        const struct bh_flag *flag = &table->flags[at];
        const char *lists[] = {flag->names, flag->negations};
        for (int negated = 0; negated < 2 && flag->effect == BH_FLAG_WORKS; negated++) {
            struct option option = describe(flag);
            if (negated)
                option.summary = bh_slice_of("Turns that switch off");
            for (struct bh_slice name; bh_next_word(&lists[negated], " ", &name);) {
                snprintf(option.name, sizeof option.name, "%.*s", (int)name.size, name.data);
                if (bh_flag_find(syntax, BH_SPELLING_FLAG, name).flag == flag) /* not hidden */
                    BH_LIST_PUSH(options, option);
            }
        }
    }
}

static option_list options_of(const struct bh_syntax *syntax)
{
    option_list options = {0};
    add_table(&options, syntax, &syntax->own);
    for (const struct bh_flag_table *const *table = bh_serve_tables; syntax->serves && *table;
         table++)
        add_table(&options, syntax, *table);
    struct option help = {"--help", .summary = bh_slice_of("Lists the flags")};
    BH_LIST_PUSH(&options, help);
    return options;
}

static struct option words_of(const struct bh_syntax *syntax)
{
    struct option words = {.value = syntax->takes_words ? A_FILE : NO_VALUE};
    if (syntax->takes_words && islower((unsigned char)syntax->usage[0]))
        take_choices(&words, syntax->usage);
    return words;
}

/* For the inside of single quotes, which all three shells let one leave and enter again. */
static void print_escaped(struct bh_slice text, const char *special, FILE *file)
{
    for (size_t at = 0; at < text.size; at++) {
        if (text.data[at] == '\'')
            fputs("'\\''", file);
        else if (text.data[at] != '`')
            fprintf(file, "%s%c", strchr(special, text.data[at]) ? "\\" : "", text.data[at]);
    }
}

static void print_bash_action(const struct option *option, FILE *file)
{
    static const char *const actions[] = {
        [NO_VALUE] = "words=$flags",        [ANY_VALUE] = ":",
        [A_CHOICE] = "words='%s'",          [A_FILE] = "compopt -o default",
        [A_FOLDER] = "compopt -o dirnames",
    };
    fprintf(file, actions[option->value], option->choices);
}

static void print_bash_command(const struct bh_syntax *syntax, FILE *file)
{
    option_list options = options_of(syntax);
    fprintf(file, "    %s)\n        flags='", syntax->command);
    for (size_t at = 0; at < options.count; at++)
        fprintf(file, " %s", options.items[at].name);
    fputs("'\n        case $flag in\n", file);
    for (size_t at = 0; at < options.count; at++) {
        if (options.items[at].value == NO_VALUE)
            continue;
        fprintf(file, "        %s) ", options.items[at].name);
        print_bash_action(&options.items[at], file);
        fputs(" ;;\n", file);
    }
    struct option words = words_of(syntax);
    fputs("        *) if [[ $word == -* ]]; then words=$flags; else ", file);
    print_bash_action(&words, file);
    fputs("; fi ;;\n        esac ;;\n", file);
    free(options.items);
}

void bh_completion_print_bash(FILE *file)
{
    fputs("_bulkhead() {\n"
          "    local word=$2 flag=${COMP_WORDS[COMP_CWORD - 1]} command=${COMP_WORDS[1]} flags "
          "words=\n"
          "    [[ $flag == = ]] && flag=${COMP_WORDS[COMP_CWORD - 2]}\n"
          "    ((COMP_CWORD == 1)) && command=\n"
          "    [[ ${COMP_WORDS[1]} == -* ]] && command=serve\n"
          "    case $command in\n"
          "    '') words='",
          file);
    for (size_t at = 0; at < bh_command_count; at++)
        fprintf(file, " %s", bh_commands[at].syntax->command);
    fputs("' ;;\n", file);
    for (size_t at = 0; at < bh_command_count; at++)
        print_bash_command(bh_commands[at].syntax, file);
    fputs("    esac\n"
          "    mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$word\")\n"
          "}\n"
          "complete -F _bulkhead bulkhead\n",
          file);
}

static void print_zsh_action(const struct option *option, FILE *file)
{
    static const char *const actions[] = {
        [NO_VALUE] = "",           [ANY_VALUE] = ":value: ",         [A_CHOICE] = ":value:(%s)",
        [A_FILE] = ":file:_files", [A_FOLDER] = ":folder:_files -/",
    };
    fprintf(file, actions[option->value], option->choices);
    fputc('\'', file);
}

static void print_zsh_command(const struct bh_syntax *syntax, FILE *file)
{
    option_list options = options_of(syntax);
    fprintf(file, "    %s) _arguments", syntax->command);
    for (const struct option *option = options.items; option < options.items + options.count;
         option++) {
        bool takes_equals = option->value != NO_VALUE && option->name[1] == '-';
        fprintf(file, " \\\n        '*%s%s[", option->name, takes_equals ? "=" : "");
        print_escaped(option->summary, "\\[]:", file);
        fputc(']', file);
        print_zsh_action(option, file);
    }
    struct option words = words_of(syntax);
    if (words.value != NO_VALUE) {
        fputs(" \\\n        '*", file);
        print_zsh_action(&words, file);
    }
    fputs(" ;;\n", file);
    free(options.items);
}

static void print_zsh(FILE *file)
{
    fputs("#compdef bulkhead\n_bulkhead() {\n    local -a known=(\n", file);
    for (size_t at = 0; at < bh_command_count; at++) {
        fprintf(file, "        '%s:", bh_commands[at].syntax->command);
        print_escaped(bh_slice_of(bh_commands[at].summary), "\\", file);
        fputs("'\n", file);
    }
    fputs("    )\n"
          "    if [[ $words[2] == -* ]]; then\n"
          "        words[1]=serve\n"
          "    elif ((CURRENT == 2)); then\n"
          "        _describe command known\n"
          "        return\n"
          "    else\n"
          "        shift words\n"
          "        ((CURRENT--))\n"
          "    fi\n"
          "    case $words[1] in\n",
          file);
    for (size_t at = 0; at < bh_command_count; at++)
        print_zsh_command(bh_commands[at].syntax, file);
    fputs("    esac\n"
          "}\n"
          "if [[ $funcstack[1] == _bulkhead ]]; then _bulkhead; else compdef _bulkhead bulkhead; "
          "fi\n",
          file);
}

static void print_fish_option(const char *command, const struct option *option, FILE *file)
{
    static const char *const actions[] = {
        [NO_VALUE] = "",
        [ANY_VALUE] = " -x",
        [A_CHOICE] = " -x -a '%s'",
        [A_FILE] = " -r -F",
        [A_FOLDER] = " -x -a '(__fish_complete_directories)'",
    };
    size_t dashes = strspn(option->name, "-");
    fprintf(file, "complete -c bulkhead -n '__bulkhead_runs %s'", command);
    if (dashes)
        fprintf(file, " -%c %s", dashes == 2 ? 'l' : 'o', option->name + dashes);
    fprintf(file, actions[option->value], option->choices);
    fputs(" -d '", file);
    print_escaped(option->summary, "\\", file);
    fputs("'\n", file);
}

static void print_fish(FILE *file)
{
    fputs("function __bulkhead_runs\n"
          "    set -l words (commandline -opc) (commandline -ct)\n"
          "    string match -q -- '-*' $words[2]; and set words bulkhead serve ''\n"
          "    test (count $words) -gt 2; and test \"$words[2]\" = $argv[1]\n"
          "end\n"
          "complete -c bulkhead -f\n",
          file);
    for (size_t index = 0; index < bh_command_count; index++) {
        const struct bh_syntax *syntax = bh_commands[index].syntax;
        fprintf(file, "complete -c bulkhead -n 'test (count (commandline -opc)) = 1' -a %s -d '",
                syntax->command);
        print_escaped(bh_slice_of(bh_commands[index].summary), "\\", file);
        fputs("'\n", file);
        option_list options = options_of(syntax);
        BH_LIST_PUSH(&options, words_of(syntax));
        for (size_t at = 0; at < options.count; at++)
            print_fish_option(syntax->command, &options.items[at], file);
        free(options.items);
    }
}

static bool print_script(const json_t *words, struct bh_error *error)
{
    static const struct {
        const char *name;
        void (*print)(FILE *file);
    } shells[] = {{"bash", bh_completion_print_bash}, {"zsh", print_zsh}, {"fish", print_fish}};
    for (size_t at = 0; at < BH_COUNT(shells) && json_array_size(words) == 1; at++) {
        if (strcmp(json_string_value(json_array_get(words, 0)), shells[at].name) == 0) {
            shells[at].print(stdout);
            return true;
        }
    }
    return bh_fail(error, BH_ERROR_INVALID, "name one shell: bash, zsh or fish");
}

int bh_command_completion(int argc, char **argv)
{
    struct bh_error error;
    struct bh_arguments arguments;
    bool good = bh_arguments_parse(&arguments, &bh_completion_syntax, argc, argv, &error) &&
                print_script(arguments.words, &error);
    bh_arguments_release(&arguments);
    return good ? EXIT_SUCCESS : bh_command_fail(&error);
}
