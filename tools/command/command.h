/* The commands of `bulkhead`. Each gets its own name as argv[0], and returns the exit status. */
#pragma once

#include <stdio.h>

#include "tools/command/flags/arguments.h"

struct bh_command {
    const struct bh_syntax *syntax; /* has its name, and its flags for completion and the manual */
    int (*run)(int argc, char **argv);
    const char *summary;
};

extern const struct bh_command bh_commands[];
extern const size_t bh_command_count;

int bh_command_serve(int argc, char **argv);
extern const struct bh_syntax bh_run_syntax;
int bh_command_run(int argc, char **argv);
extern const struct bh_syntax bh_doctor_syntax;
int bh_command_doctor(int argc, char **argv);
extern const struct bh_syntax bh_batch_syntax;
int bh_command_batch(int argc, char **argv);
extern const struct bh_syntax bh_embed_syntax;
int bh_command_embed(int argc, char **argv);
extern const struct bh_syntax bh_inspect_syntax;
int bh_command_inspect(int argc, char **argv);
extern const struct bh_syntax bh_status_syntax;
int bh_command_status(int argc, char **argv);
extern const struct bh_syntax bh_reload_syntax;
int bh_command_reload(int argc, char **argv);
extern const struct bh_syntax bh_keygen_syntax;
int bh_command_keygen(int argc, char **argv);
extern const struct bh_syntax bh_tokenize_syntax;
int bh_command_tokenize(int argc, char **argv);
extern const struct bh_syntax bh_perplexity_syntax;
int bh_command_perplexity(int argc, char **argv);
extern const struct bh_syntax bh_bench_syntax;
int bh_command_bench(int argc, char **argv);

extern const struct bh_syntax bh_completion_syntax, bh_manual_syntax;
int bh_command_completion(int argc, char **argv);
int bh_command_manual(int argc, char **argv);
void bh_completion_print_bash(FILE *file);

/* Logs the error, if it has a message, and returns the exit status for it. */
int bh_command_fail(const struct bh_error *error);
