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
};
const struct bh_flag_table bh_speculation_flags = {"Speculation", speculation,
                                                   BH_COUNT(speculation)};
