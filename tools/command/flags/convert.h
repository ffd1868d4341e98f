/* Converters (see struct bh_flag) for the values that have a syntax or a unit of their own. One
 * that fails with BH_ERROR_UNSUPPORTED refuses its flag. */
#pragma once

#include "tools/command/flags/flag.h"

/* Numbers. */
bh_flag_converter bh_convert_automatic; /* zero and less become null */
bh_flag_converter bh_convert_mebibytes; /* to bytes; -1 stays */
bh_flag_converter bh_convert_reciprocal;
bh_flag_converter bh_convert_seed;
bh_flag_converter bh_convert_never; /* any negative number becomes 0 */

/* To an enum bh_log_level. */
bh_flag_converter bh_convert_verbosity;
bh_flag_converter bh_convert_verbose;
bh_flag_converter bh_convert_quiet;

/* The machine. */
bh_flag_converter bh_convert_layers;   /* to a number, or null for auto */
bh_flag_converter bh_convert_cpu_mask; /* to an array of CPU numbers */
bh_flag_converter bh_convert_cpu_range;

/* The network. */
bh_flag_converter bh_convert_host;
bh_flag_converter bh_convert_route_prefix;
bh_flag_converter bh_convert_keys;
bh_flag_converter bh_convert_key_lines;
bh_flag_converter bh_convert_public_keys; /* certificates, to an array of their keys */

/* Models and requests. */
bh_flag_converter bh_convert_quantize;
bh_flag_converter bh_convert_json_text;   /* checks it, and keeps the text */
bh_flag_converter bh_convert_json_object; /* parses it */
bh_flag_converter bh_convert_sampler_names;
bh_flag_converter bh_convert_sampler_letters;
bh_flag_converter bh_convert_logit_bias;
bh_flag_converter bh_convert_draft_types; /* to whether lookup is among them */
/* A type of the cache. For one that is missing, the error names the nearest. */
bh_flag_converter bh_convert_cache_type;
