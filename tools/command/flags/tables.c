/* The order of serve's tables, and the flags that print something in place of serving. */
#include "tools/command/flags/tables.h"

#include "base/check.h"

const struct bh_flag_table *const bh_serve_tables[] = {
    &bh_model_flags,     &bh_device_flags,      &bh_memory_flags,
    &bh_network_flags,   &bh_supervision_flags, &bh_catalog_flags,
    &bh_chat_flags,      &bh_sampling_flags,    &bh_speculation_flags,
    &bh_embedding_flags, &bh_picture_flags,     &bh_rope_flags,
    &bh_noted_flags,     &bh_refused_flags,     NULL,
};

static const struct bh_flag printing[] = {
    {"--version", .target = "version", .help = "The version."},
    {"--license", .target = "licence", .help = "The licence."},
    {"--list-devices", .target = "devices", .help = "The devices that -dev can name."},
    {"--print-configuration", .target = "configuration",
     .help = "As JSON, what the flags, variables and presets come to. API keys are hidden."},
    {"--completion-bash", .target = "completion",
     .help = "The same as `bulkhead completion bash`."},
    {"--help-markdown", .target = "reference", .help = "The text of --help, as Markdown."},
};

const struct bh_syntax bh_serve_syntax = {
    "serve",
    "[FLAG]...",
    "`bulkhead serve` serves models over HTTP and the native socket. It takes llama-server's flags "
    "and variables: each one works, is accepted with a note in the log, or is refused with the "
    "reason. A value follows its flag after a space or `=`. The command line overrides a preset "
    "file, which overrides variables. A switch that has a `--no-` form is also turned off by "
    "`LLAMA_ARG_NO_NAME=1`.",
    {"Print and exit", printing, BH_COUNT(printing)},
    .serves = true,
};
