/* Prints the tables of flags as --help and as Markdown. */
#include "tools/command/flags/help.h"

#include "tools/command/flags/tables.h"

enum {
    WIDTH = 100,
    INDENT = 6,
};

bool bh_help_is_asked(const char *argument)
{
    return strcmp(argument, "-h") == 0 || strcmp(argument, "--help") == 0 ||
           strcmp(argument, "--usage") == 0;
}

/* Appends each word between two quotes, after a comma unless the text is empty. */
static void append_list(struct bh_buffer *text, const char *list, const char *quote)
{
    struct bh_slice word;
    while (bh_next_word(&list, " ", &word))
        bh_buffer_format(text, "%s%s%.*s%s", text->size ? ", " : "", quote, (int)word.size,
                         word.data, quote);
}

void bh_help_append_names(struct bh_buffer *text, const struct bh_flag *flag, const char *quote)
{
    append_list(text, flag->names, quote);
    append_list(text, flag->negations, quote);
    const char *value = flag->kind == BH_FLAG_TRISTATE ? "[on|off|auto]" : flag->value;
    if (value)
        bh_buffer_format(text, " %s%s%s", quote, value, quote);
}

void bh_help_append_meaning(struct bh_buffer *text, const struct bh_flag *flag)
{
    bh_buffer_append_string(text, flag->help);
    if (flag->initial && *flag->initial)
        bh_buffer_format(text, " Default: %s.", flag->initial);
    if (flag->harmless)
        bh_buffer_format(text, " Accepted: %s.", flag->harmless);
}

static void print_wrapped(const char *text, int first_indent, int indent, FILE *file)
{
    int column = fprintf(file, "%*s", first_indent, "");
    struct bh_slice word;
    for (bool first = true; bh_next_word(&text, " ", &word); first = false) {
        if (!first && column + 1 + (int)word.size > WIDTH)
            column = fprintf(file, "\n%*s", indent, "") - 1;
        else if (!first)
            column += fprintf(file, " ");
        column += fprintf(file, "%.*s", (int)word.size, word.data);
    }
    fputc('\n', file);
}

/* Neighbours that have one reason in common state it once. */
static bool shares_help_with_next(const struct bh_flag_table *table, size_t at)
{
    const struct bh_flag *flag = &table->flags[at];
    return at + 1 < table->count && flag->effect != BH_FLAG_WORKS && !flag[0].harmless &&
           !flag[1].harmless && strcmp(flag[0].help, flag[1].help) == 0;
}

static void print_table(const struct bh_flag_table *table, FILE *file)
{
    if (table->count)
        fprintf(file, "\n%s:\n", table->title);
    struct bh_buffer text = {0};
    for (size_t at = 0; at < table->count; at++) {
        const struct bh_flag *flag = &table->flags[at];
        bh_buffer_truncate(&text, 0);
        bh_help_append_names(&text, flag, "");
        if (flag->variables)
            bh_buffer_format(&text, " (%s)", flag->variables);
        print_wrapped(text.data, 2, 4, file);
        if (shares_help_with_next(table, at))
            continue;
        bh_buffer_truncate(&text, 0);
        bh_help_append_meaning(&text, flag);
        print_wrapped(text.data, INDENT, INDENT, file);
    }
    bh_buffer_release(&text);
}

void bh_help_print(const struct bh_syntax *syntax, FILE *file)
{
    fprintf(file, "Usage: bulkhead %s%s%s\n\n", syntax->command, *syntax->usage ? " " : "",
            syntax->usage);
    print_wrapped(syntax->description, 0, 0, file);
    print_table(&syntax->own, file);
    if (syntax == &bh_serve_syntax)
        for (const struct bh_flag_table *const *table = bh_serve_tables; *table; table++)
            print_table(*table, file);
    else if (syntax->serves)
        fputs("\nThe flags of `bulkhead serve --help` work here too.\n", file);
}

/* Prints the text as a table's cell, and empties it. */
static void print_cell(struct bh_buffer *text, FILE *file)
{
    fputc(' ', file);
    for (size_t at = 0; at < text->size; at++) {
        if (text->data[at] == '|')
            fputc('\\', file);
        fputc(text->data[at], file);
    }
    fputs(" |", file);
    bh_buffer_truncate(text, 0);
}

static void print_markdown_table(const struct bh_flag_table *table, FILE *file)
{
    fprintf(file, "\n## %s\n\n| flag | variable | meaning |\n|---|---|---|\n", table->title);
    struct bh_buffer text = {0};
    for (size_t at = 0; at < table->count; at++) {
        fputc('|', file);
        bh_help_append_names(&text, &table->flags[at], "`");
        print_cell(&text, file);
        append_list(&text, table->flags[at].variables, "`");
        print_cell(&text, file);
        bh_help_append_meaning(&text, &table->flags[at]);
        print_cell(&text, file);
        fputc('\n', file);
    }
    bh_buffer_release(&text);
}

void bh_help_print_reference(FILE *file)
{
    fputs("# Flags\n\n"
          "<!-- Made by: build/bulkhead serve --help-markdown > docs/flags.md -->\n\n",
          file);
    print_wrapped(bh_serve_syntax.description, 0, 0, file);
    for (const struct bh_flag_table *const *table = bh_serve_tables; *table; table++)
        print_markdown_table(*table, file);
    print_markdown_table(&bh_serve_syntax.own, file);
}
