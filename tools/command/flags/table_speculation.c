/* The flags that say how replies are drafted (docs/speculation.md). */
#include <stdint.h>

#include "base/check.h"
#include "tools/command/flags/convert.h"
#include "tools/command/flags/tables.h"

static const struct bh_flag speculation[] = {
    {"--spec-type", "TYPE,...", BH_FLAG_TEXT, .target = "defaults.draft_lookup",
     .variables = "LLAMA_ARG_SPEC_TYPE", .convert = bh_convert_draft_types,
     .help = "`none` turns off the lookup of drafts in the request's own text, which any of "
             "llama-server's `ngram-` types turns on, as it is by default."},
    {"--spec-default", .target = "defaults.draft_lookup", .help = "Turns lookup on."},
    {"--spec-draft-n-max --draft --draft-n --draft-max", "N", BH_INTEGER(0, INT32_MAX),
     .target = "defaults.draft_max", .variables = "LLAMA_ARG_SPEC_DRAFT_N_MAX LLAMA_ARG_DRAFT_MAX",
     .help = "The most tokens in a draft of either kind: 31 by default, and never more. 0 turns "
             "all speculation off."},
    {"--spec-draft-n-min --draft-min --draft-n-min", "N", BH_INTEGER(0, INT32_MAX),
     .target = "defaults.draft_min", .variables = "LLAMA_ARG_SPEC_DRAFT_N_MIN LLAMA_ARG_DRAFT_MIN",
     .help = "A shorter draft is left out."},
    {"--spec-draft-p-min --draft-p-min", "P", BH_NUMBER(0, 1), .target = "defaults.draft_p_min",
     .variables = "LLAMA_ARG_SPEC_DRAFT_P_MIN LLAMA_ARG_DRAFT_P_MIN",
     .help = "The draft model stops before a token that it finds less likely than this."},
    {"--spec-adaptive", .negations = "--no-spec-adaptive", .target = "defaults.draft_adaptive",
     .help = "Makes each draft as long as measured costs and odds say that it pays, as by default. "
             "Turned off, drafts are as long as the other flags allow, and no step depends on a "
             "clock."},

    {"--spec-draft-model -md --model-draft", "PATH", BH_FLAG_TEXT, .target = "model.draft",
     .variables = "LLAMA_ARG_SPEC_DRAFT_MODEL LLAMA_ARG_MODEL_DRAFT",
     .help = "A small model with the same vocabulary, which drafts where lookup cannot."},
    {"--spec-draft-hf -hfd -hfrd --hf-repo-draft", "OWNER/NAME[:QUANT]", BH_FLAG_TEXT,
     .target = "input.draft_repository",
     .variables = "LLAMA_ARG_SPEC_DRAFT_HF_REPO LLAMA_ARG_HFD_REPO",
     .help = "The same, from Hugging Face."},
    {"-cd --ctx-size-draft", "N", BH_INTEGER(0, 1 << 30), .target = "settings.draft_context",
     .variables = "LLAMA_ARG_CTX_SIZE_DRAFT", .convert = bh_convert_automatic,
     .help = "The draft model helps no longer sequence. Without it, as -c, or as far as the draft "
             "model and memory allow."},
    {"--spec-draft-type-k -ctkd --cache-type-k-draft", "f16|q8_0|q4_0", BH_FLAG_TEXT,
     .target = "settings.draft_key_type", .convert = bh_convert_cache_type,
     .variables = "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_K LLAMA_ARG_CACHE_TYPE_K_DRAFT",
     .help = "As -ctk, for the draft model."},
    {"--spec-draft-type-v -ctvd --cache-type-v-draft", "f16|q8_0|q4_0", BH_FLAG_TEXT,
     .target = "settings.draft_value_type", .convert = bh_convert_cache_type,
     .variables = "LLAMA_ARG_SPEC_DRAFT_CACHE_TYPE_V LLAMA_ARG_CACHE_TYPE_V_DRAFT",
     .help = "As -ctv, for the draft model."},
};
const struct bh_flag_table bh_speculation_flags = {"Speculation", speculation,
                                                   BH_COUNT(speculation)};
