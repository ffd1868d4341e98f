/* What the tables of flags say to people. */
#pragma once

#include <stdio.h>

#include "tools/command/flags/arguments.h"

bool bh_help_is_asked(const char *argument);
void bh_help_print(const struct bh_syntax *syntax, FILE *file);
/* The text of docs/flags.md. */
void bh_help_print_reference(FILE *file);

/* A flag's spellings and its value, each between two quotes, for a text that is empty. */
void bh_help_append_names(struct bh_buffer *text, const struct bh_flag *flag, const char *quote);
void bh_help_append_meaning(struct bh_buffer *text, const struct bh_flag *flag);
