/* Reads a command's arguments: its own flags and, if it asks for them, those of `bulkhead serve`.
 *
 *     static const struct bh_flag flags[] = {
 *         {"-r --repeat", "N", BH_INTEGER(1, 100), "repeat", "5", .help = "How often to run."},
 *     };
 *     const struct bh_syntax bh_bench_syntax = {
 *         "bench", "[FLAG]...", "Measures speed.", {"Flags", flags, BH_COUNT(flags)}, .serves =
 * true,
 *     };
 *
 * After bh_arguments_parse(), json_object_get(arguments.own, "repeat") is an integer, and
 * bh_configuration_make() turns the rest into what a broker needs. */
#pragma once

#include "tools/command/flags/flag.h"

struct bh_syntax {
    const char *command;
    const char *usage; /* what follows the command's name */
    const char *description;
    struct bh_flag_table own; /* these hide serve's flags of the same name */
    bool serves;              /* takes serve's flags too */
    bool takes_words;         /* takes arguments that are not flags */
};

struct bh_arguments {
    json_t *own;   /* by target, with every target present */
    json_t *words; /* an array of strings */
    /* Serve's flags, as layers (see bh_flag_store). */
    json_t *from_variables;
    json_t *from_command_line;
    json_t *origin; /* from which bh_arguments_restore() makes the layers again, less secrets */
};

/* argv[0] is the command's name. On --help, prints it and ends the process. Release the arguments
 * whatever the result. */
BH_MUST_USE bool bh_arguments_parse(struct bh_arguments *arguments, const struct bh_syntax *syntax,
                                    int argc, char **argv, struct bh_error *error);

/* Also moves this process into the folder that relative paths in the origin start from. */
BH_MUST_USE bool bh_arguments_restore(struct bh_arguments *arguments, json_t *origin,
                                      struct bh_error *error);

/* An own target's value; for one of serve's, what the command line or else a variable gave to it,
 * or NULL. */
json_t *bh_arguments_given(const struct bh_arguments *arguments, const char *target);

static inline const char *bh_arguments_text(const struct bh_arguments *arguments,
                                            const char *target)
{
    return json_string_value(bh_arguments_given(arguments, target));
}

static inline bool bh_arguments_on(const struct bh_arguments *arguments, const char *target)
{
    const json_t *value = bh_arguments_given(arguments, target);
    return json_is_true(value);
}

void bh_arguments_release(struct bh_arguments *arguments);
