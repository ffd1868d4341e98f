/* Reads the values that have a syntax or a unit of their own. */
#include "tools/command/flags/convert.h"

#include <ctype.h>
#include <fnmatch.h>
#include <math.h>
#include <sched.h>
#include <stdint.h>
#include <strings.h>

#include "base/check.h"
#include "base/log.h"
#include "ipc/keys.h"

static json_t *reject(const char *found, const char *expected, struct bh_error *error)
{
    bh_fail(error, BH_ERROR_INVALID, "got \"%.80s\", but expected %s", found, expected);
    return NULL;
}

json_t *bh_convert_automatic(json_t *value, struct bh_error *error)
{
    (void)error;
    return json_number_value(value) > 0 ? json_incref(value) : json_null();
}

json_t *bh_convert_mebibytes(json_t *value, struct bh_error *error)
{
    (void)error;
    json_int_t count = json_integer_value(value);
    return json_integer(count < 0 ? count : count << 20);
}

json_t *bh_convert_reciprocal(json_t *value, struct bh_error *error)
{
    (void)error;
    return json_real(1 / json_real_value(value));
}

json_t *bh_convert_seed(json_t *value, struct bh_error *error)
{
    (void)error;
    /* llama-server holds seeds in 32 bits, where this is -1. */
    return json_integer_value(value) == UINT32_MAX ? json_integer(-1) : json_incref(value);
}

json_t *bh_convert_never(json_t *value, struct bh_error *error)
{
    (void)error;
    return json_real(BH_MAX(json_number_value(value), 0));
}

json_t *bh_convert_verbosity(json_t *value, struct bh_error *error)
{
    static const enum bh_log_level levels[] = {BH_LOG_ERROR, BH_LOG_ERROR, BH_LOG_WARNING,
                                               BH_LOG_INFO};
    (void)error;
    size_t verbosity = (size_t)BH_MAX(json_integer_value(value), 0);
    return json_integer(verbosity < BH_COUNT(levels) ? levels[verbosity] : BH_LOG_DEBUG);
}

json_t *bh_convert_verbose(json_t *value, struct bh_error *error)
{
    (void)error;
    return json_integer(json_is_true(value) ? BH_LOG_DEBUG : BH_LOG_INFO);
}

json_t *bh_convert_quiet(json_t *value, struct bh_error *error)
{
    (void)error;
    return json_integer(json_is_true(value) ? BH_LOG_ERROR : BH_LOG_INFO);
}

/* In llama-server, -1 is auto and any lower number is all. */
json_t *bh_convert_layers(json_t *value, struct bh_error *error)
{
    const char *text = json_string_value(value);
    char *end = NULL;
    long long count = strtoll(text, &end, 10);
    bool is_number = end != text && !*end;
    if (is_number ? count == -1 : strcmp(text, "auto") == 0)
        return json_null();
    if (!is_number && strcmp(text, "all") != 0)
        return reject(text, "a number of layers, auto or all", error);
    return json_integer(is_number && count >= 0 ? BH_MIN(count, INT32_MAX) : INT32_MAX);
}

json_t *bh_convert_cpu_mask(json_t *value, struct bh_error *error)
{
    const char *text = json_string_value(value);
    const char *digits = text + (strncasecmp(text, "0x", 2) == 0 ? 2 : 0);
    size_t size = strlen(digits);
    if (size > CPU_SETSIZE / 4 || strspn(digits, "0123456789abcdefABCDEF") != size)
        return reject(text, "a hexadecimal mask of CPUs, such as 0xff", error);
    json_t *cpus = json_array();
    for (size_t cpu = 0; cpu < size * 4; cpu++) {
        char digit[] = {digits[size - 1 - cpu / 4], '\0'};
        if (strtol(digit, NULL, 16) >> cpu % 4 & 1)
            json_array_append_new(cpus, json_integer((json_int_t)cpu));
    }
    return cpus;
}

json_t *bh_convert_cpu_range(json_t *value, struct bh_error *error)
{
    const char *text = json_string_value(value);
    char *end = (char *)text;
    long first = isdigit((unsigned char)*end) ? strtol(end, &end, 10) : 0;
    bool has_dash = *end == '-';
    end += has_dash;
    long last = isdigit((unsigned char)*end) ? strtol(end, &end, 10) : CPU_SETSIZE - 1;
    if (!has_dash || *end || first > last || last >= CPU_SETSIZE)
        return reject(text, "a range of CPUs, such as 0-7", error);
    json_t *cpus = json_array();
    for (long cpu = first; cpu <= last; cpu++)
        json_array_append_new(cpus, json_integer(cpu));
    return cpus;
}

json_t *bh_convert_host(json_t *value, struct bh_error *error)
{
    const char *host = json_string_value(value);
    if (!*host)
        return reject(host, "an address, such as 127.0.0.1 or 0.0.0.0", error);
    if (fnmatch("*.sock", host, 0) != 0)
        return json_incref(value);
    bh_fail(error, BH_ERROR_UNSUPPORTED,
            "HTTP is served over TCP only; give an address, such as 127.0.0.1");
    return NULL;
}

json_t *bh_convert_route_prefix(json_t *value, struct bh_error *error)
{
    const char *prefix = json_string_value(value);
    size_t size = strlen(prefix);
    if (size && prefix[0] != '/')
        return reject(prefix, "a path that starts with /", error);
    while (size && prefix[size - 1] == '/')
        size--;
    return json_stringn(prefix, size);
}

json_t *bh_convert_keys(json_t *value, struct bh_error *error)
{
    /* An unset shell variable must not leave the server open. */
    if (json_array_size(value))
        return json_incref(value);
    bh_fail(error, BH_ERROR_INVALID, "it holds no key; to serve without keys, leave the flag out");
    return NULL;
}

json_t *bh_convert_key_lines(json_t *value, struct bh_error *error)
{
    json_t *keys = json_array();
    struct bh_slice line;
    for (const char *text = json_string_value(value); bh_next_word(&text, "\r\n", &line);) {
        size_t start = strspn(line.data, " \t");
        while (line.size > start && isblank((unsigned char)line.data[line.size - 1]))
            line.size--;
        if (line.size > start && line.data[start] != '#')
            json_array_append_new(keys, json_stringn(line.data + start, line.size - start));
    }
    json_t *checked = bh_convert_keys(keys, error);
    json_decref(keys);
    return checked;
}

json_t *bh_convert_public_keys(json_t *value, struct bh_error *error)
{
    json_t *keys = json_array();
    struct bh_slice text = {json_string_value(value), json_string_length(value)};
    bool is_blank = !text.data[strspn(text.data, " \t\r\n")];
    struct bh_key key;
    bool good = true;
    while ((good = bh_key_next(&text, BH_KEY_PUBLIC, &key, error)) && key.text[0])
        json_array_append_new(keys, json_string(key.text));
    if (good && (is_blank || json_array_size(keys)))
        return keys;
    if (good)
        bh_fail(error, BH_ERROR_INVALID,
                "no line has a public-key; join the clients' NAME.key files, or empty the file to "
                "admit nobody");
    json_decref(keys);
    return NULL;
}

json_t *bh_convert_quantize(json_t *value, struct bh_error *error)
{
    (void)error;
    return json_boolean(strcmp(json_string_value(value), "none") != 0);
}

static json_t *parse_json(const json_t *value, struct bh_error *error)
{
    json_error_t problem;
    json_t *parsed = json_loads(json_string_value(value), JSON_DECODE_ANY, &problem);
    if (!parsed)
        bh_fail(error, BH_ERROR_INVALID, "this is not JSON: line %d, column %d: %s", problem.line,
                problem.column, problem.text);
    return parsed;
}

json_t *bh_convert_json_text(json_t *value, struct bh_error *error)
{
    json_t *parsed = parse_json(value, error);
    if (!parsed)
        return NULL;
    json_decref(parsed);
    return json_incref(value);
}

json_t *bh_convert_json_object(json_t *value, struct bh_error *error)
{
    json_t *parsed = parse_json(value, error);
    if (!parsed || json_is_object(parsed))
        return parsed;
    json_decref(parsed);
    return reject(json_string_value(value), "a JSON object", error);
}

/* Each sampler's letter, its name in a request, and llama-server's other names for it. */
static const struct {
    char letter;
    const char *name;
    const char *synonyms;
} samplers[] = {
    {'e', "penalties"},
    {'d', "dry"},
    {'s', "top_n_sigma", "top-n-sigma"},
    {'k', "top_k", "top-k"},
    {'y', "typ_p", "typ-p typ typical typical-p typical_p"},
    {'p', "top_p", "top-p nucleus"},
    {'m', "min_p", "min-p"},
    {'x', "xtc"},
    {'t', "temperature", "temp"},
};

static bool add_sampler(json_t *names, struct bh_slice word, bool is_letter, struct bh_error *error)
{
    struct bh_buffer known = {0};
    const char *found = NULL;
    for (size_t at = 0; at < BH_COUNT(samplers); at++) {
        bool matches =
            is_letter ? word.data[0] == samplers[at].letter : bh_slice_is(word, samplers[at].name);
        struct bh_slice synonym;
        for (const char *list = samplers[at].synonyms; bh_next_word(&list, " ", &synonym);)
            matches = matches || bh_slice_equal(word, synonym);
        found = matches ? samplers[at].name : found;
        bh_buffer_format(&known, "%s%s (%c)", at ? ", " : "", samplers[at].name,
                         samplers[at].letter);
    }
    if (found)
        json_array_append_new(names, json_string(found));
    else
        bh_fail(error, BH_ERROR_INVALID, "there is no sampler \"%.*s\"; the samplers are %s",
                (int)BH_MIN(word.size, 80), word.data, known.data);
    bh_buffer_release(&known);
    return found;
}

json_t *bh_convert_sampler_names(json_t *value, struct bh_error *error)
{
    json_t *names = json_array();
    struct bh_slice word;
    for (const char *list = json_string_value(value); bh_next_word(&list, ";, ", &word);) {
        if (!add_sampler(names, word, false, error)) {
            json_decref(names);
            return NULL;
        }
    }
    return names;
}

json_t *bh_convert_sampler_letters(json_t *value, struct bh_error *error)
{
    json_t *names = json_array();
    for (const char *letter = json_string_value(value); *letter; letter++) {
        if (!add_sampler(names, (struct bh_slice){letter, 1}, true, error)) {
            json_decref(names);
            return NULL;
        }
    }
    return names;
}

json_t *bh_convert_logit_bias(json_t *value, struct bh_error *error)
{
    const char *text = json_string_value(json_array_get(value, 0));
    char *sign = NULL;
    char *end = NULL;
    long long token = strtoll(text, &sign, 10);
    double bias = strtod(sign, &end);
    bool bans = isinf(bias) && bias < 0;
    if (!isdigit((unsigned char)*text) || token > INT32_MAX || (*sign != '+' && *sign != '-') ||
        *end || !(bans || isfinite(bias)))
        return reject(text, "a token's id, a sign and a bias, such as 123+1.5 or 123-inf", error);
    return json_pack("[[Io]]", (json_int_t)token, bans ? json_false() : json_real(bias));
}

json_t *bh_convert_draft_types(json_t *value, struct bh_error *error)
{
    static const char *const lookups[] = {"ngram-simple", "ngram-map-k", "ngram-map-k4v",
                                          "ngram-mod", "ngram-cache"};
    bool has_lookup = false;
    struct bh_slice word;
    for (const char *list = json_string_value(value); bh_next_word(&list, ", ", &word);) {
        bool is_lookup = false;
        for (size_t at = 0; at < BH_COUNT(lookups); at++)
            is_lookup |= bh_slice_is(word, lookups[at]);
        has_lookup |= is_lookup;
        if (is_lookup || bh_slice_is(word, "none") || bh_slice_is(word, "draft-simple"))
            continue;
        if (strncmp(word.data, "draft-", strlen("draft-")) != 0)
            return reject(word.data, "none, draft-simple or a type such as ngram-simple", error);
        bh_fail(error, BH_ERROR_UNSUPPORTED,
                "drafting heads such as %.*s are not run; use ngram-simple, or a whole model with "
                "-md",
                (int)BH_MIN(word.size, 80), word.data);
        return NULL;
    }
    return json_boolean(has_lookup);
}

json_t *bh_convert_cache_type(json_t *value, struct bh_error *error)
{
    /* Each of ours, and the other types of llama-server that it stands in for. */
    static const char *const types[][3] = {
        {"f16", "f32", "bf16"}, {"q8_0", "q5_0", "q5_1"}, {"q4_0", "q4_1", "iq4_nl"}};
    const char *name = json_string_value(value);
    for (size_t row = 0; row < BH_COUNT(types); row++) {
        if (strcasecmp(name, types[row][0]) == 0)
            return json_string(types[row][0]);
        if (strcasecmp(name, types[row][1]) == 0 || strcasecmp(name, types[row][2]) == 0) {
            bh_fail(error, BH_ERROR_UNSUPPORTED,
                    "the cache cannot be of type %s; the nearest is %s", name, types[row][0]);
            return NULL;
        }
    }
    bh_fail(error, BH_ERROR_INVALID, "got \"%.80s\", but expected one of f16|q8_0|q4_0", name);
    return NULL;
}
