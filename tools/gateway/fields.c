/* The fields that every dialect takes. llama-server accepts its own fields on OpenAI's routes, and
 * clients rely on that, so here they work on all routes that generate. */
#include "tools/gateway/fields.h"

#include <stdint.h>
#include <stdlib.h>

void bh_convert_stop(struct bh_translation *translation, json_t *stop)
{
    bh_set_native(translation, "stop",
                  json_is_string(stop) ? json_pack("[O]", stop) : json_incref(stop));
}

void bh_convert_stream_options(struct bh_translation *translation, json_t *options)
{
    json_object_set(translation->wishes, "include_usage",
                    bh_take(translation, options, "include_usage", BH_IS_BOOLEAN));
}

static json_t *convert_one_prompt(struct bh_translation *translation, json_t *prompt)
{
    if (!bh_expect(translation, prompt, BH_IS_STRING | BH_IS_ARRAY | BH_IS_OBJECT))
        return NULL;
    if (!json_is_object(prompt))
        return prompt;
    if (json_array_size(json_object_get(prompt, "multimodal_data")))
        bh_reject(translation, "multimodal_data",
                  "a raw prompt takes no pictures; send them in a chat");
    return bh_take(translation, prompt, "prompt_string", BH_IS_STRING | BH_REQUIRED);
}

/* An array with a token id in it is one prompt; any other array is several. */
void bh_convert_prompts(struct bh_translation *translation, json_t *prompt, const char *name)
{
    bool several = json_array_size(prompt) > 0;
    size_t at;
    json_t *item;
    json_array_foreach (prompt, at, item)
        several &= !json_is_number(item);

    json_t *prompts = json_array();
    bh_set_native(translation, name, prompts);
    if (!several) {
        json_array_append(prompts, convert_one_prompt(translation, prompt));
        bh_note_origin(translation, "%s[0]", name);
        return;
    }
    json_array_foreach (prompt, at, item) {
        size_t mark = bh_path_enter_item(translation, at);
        json_array_append(prompts, convert_one_prompt(translation, item));
        bh_path_leave(translation, mark);
    }
}

void bh_convert_prompt(struct bh_translation *translation, json_t *prompt)
{
    bh_convert_prompts(translation, prompt, "prompts");
}

static void convert_logit_bias(struct bh_translation *translation, json_t *biases)
{
    json_t *pairs = json_is_array(biases) ? json_incref(biases) : json_array();
    const char *key;
    json_t *bias;
    json_object_foreach (biases, key, bias) {
        char *end;
        json_int_t id = strtoll(key, &end, 10);
        bool is_id = end != key && !*end && (*key == '-' || (*key >= '0' && *key <= '9'));
        json_array_append_new(pairs,
                              json_pack("[oO]", is_id ? json_integer(id) : json_string(key), bias));
    }
    bh_set_native(translation, "logit_bias", pairs);
}

/* llama-server's seeds are unsigned, and its clients send its -1 in that form too. */
static void convert_seed(struct bh_translation *translation, json_t *seed)
{
    bool draws = json_number_value(seed) == UINT32_MAX;
    bh_set_native(translation, "seed", draws ? json_integer(-1) : json_incref(seed));
}

static void convert_json_schema(struct bh_translation *translation, json_t *schema)
{
    bh_set_native(translation, "json_schema", bh_json_text_of(schema));
}

static void convert_grammar(struct bh_translation *translation, json_t *grammar)
{
    if (json_string_length(grammar))
        bh_set_native(translation, "grammar", json_incref(grammar));
}

void bh_convert_response_format(struct bh_translation *translation, json_t *format)
{
    const char *type = bh_json_bytes(bh_take(translation, format, "type", BH_IS_STRING)).data;
    if (!*type || strcmp(type, "text") == 0)
        return;
    if (strcmp(type, "json_object") != 0 && strcmp(type, "json_schema") != 0) {
        bh_reject(translation, "type", "expected text, json_object or json_schema, found \"%.40s\"",
                  type);
        return;
    }

    json_t *wrapper = bh_take(translation, format, "json_schema", BH_IS_OBJECT);
    size_t mark = wrapper ? bh_path_enter(translation, "json_schema") : strlen(translation->path);
    json_t *schema =
        bh_take(translation, wrapper ? wrapper : format, "schema", BH_IS_OBJECT | BH_IS_BOOLEAN);
    bh_path_enter(translation, "schema");
    bh_set_native(translation, "json_schema",
                  schema ? bh_json_text_of(schema) : json_string("{\"type\":\"object\"}"));
    bh_path_leave(translation, mark);
}

static void convert_n_probs(struct bh_translation *translation, json_t *count)
{
    if (json_integer_value(count) != 0)
        bh_set_native(translation, "logprobs", json_incref(count));
}

static void keep_within(struct bh_translation *translation, json_t *value, json_int_t lowest)
{
    json_int_t found = json_integer_value(value);
    if (found < lowest || found > INT32_MAX)
        bh_reject(translation, NULL, "expected %lld to %d, found %lld", lowest, INT32_MAX, found);
    json_object_set(translation->wishes, translation->path, value);
}

static void convert_priority(struct bh_translation *translation, json_t *priority)
{
    keep_within(translation, priority, INT32_MIN);
}

static void convert_deadline(struct bh_translation *translation, json_t *deadline)
{
    keep_within(translation, deadline, 0);
}

/* Open WebUI can send a whole account. */
static void convert_user(struct bh_translation *translation, json_t *user)
{
    json_object_set(translation->wishes, "user",
                    json_is_object(user) ? json_object_get(user, "id") : user);
}

static void convert_draft_type(struct bh_translation *translation, json_t *type)
{
    bh_set_native(translation, "draft_lookup",
                  json_boolean(strstr(bh_json_bytes(type).data, "ngram")));
}

static const struct bh_field envelope_fields[] = {
    {"model", BH_IS_STRING, BH_FIELD_WISH, "A name or alias; anything while there is one model."},
    {"user", BH_IS_STRING | BH_IS_OBJECT, BH_FIELD_CONVERTED,
     "A name, or an object with an `id`. Users of one key or address take turns in the queue.",
     .convert = convert_user},
    {"priority", BH_IS_INTEGER, BH_FIELD_CONVERTED, "Higher goes first; 0 by default.",
     .convert = convert_priority},
    {"deadline_ms", BH_IS_INTEGER, BH_FIELD_CONVERTED,
     "The request fails with 504 unless it has ended by then.", .convert = convert_deadline},
    {0},
};

static const struct bh_field generation_fields[] = {
    {"stream", BH_IS_BOOLEAN, BH_FIELD_WISH, "Server-sent events."},
    {"max_tokens", BH_IS_INTEGER, BH_FIELD_NATIVE,
     "-1 ends after one context's worth; 0 only computes the prompt."},
    {"max_completion_tokens", BH_IS_INTEGER, BH_FIELD_NATIVE, "The same.", "max_tokens"},
    {"n_predict", BH_IS_INTEGER, BH_FIELD_NATIVE, "The same.", "max_tokens"},
    {"stop", BH_IS_STRING | BH_IS_ARRAY, BH_FIELD_CONVERTED, .convert = bh_convert_stop},
    {"ignore_eos", BH_IS_BOOLEAN},
    {"seed", BH_IS_NUMBER, BH_FIELD_CONVERTED, "-1 and 4294967295 draw one.",
     .convert = convert_seed},
    {"logit_bias", BH_IS_ARRAY | BH_IS_OBJECT, BH_FIELD_CONVERTED,
     "Pairs or a map, of token id or text and bias. `false` bans.", .convert = convert_logit_bias},
    {"grammar", BH_IS_STRING, BH_FIELD_CONVERTED, "GBNF.", .convert = convert_grammar},
    {"json_schema", BH_IS_OBJECT | BH_IS_BOOLEAN, BH_FIELD_CONVERTED,
     .convert = convert_json_schema},
    {"cache_prompt", BH_IS_BOOLEAN, BH_FIELD_NATIVE, "False computes the whole prompt."},
    {"context_shift", BH_IS_BOOLEAN, BH_FIELD_NATIVE,
     "Whether what does not fit is cut. It overrides the flag."},
    {"n_keep", BH_IS_INTEGER, BH_FIELD_NATIVE, "The leading tokens that a cut keeps.", "keep"},
    {"speculative.n_max", BH_IS_INTEGER, BH_FIELD_NATIVE,
     "The most tokens in a [draft](speculation.md); 0 for no drafts.", "draft_max"},
    {"speculative.n_min", BH_IS_INTEGER, BH_FIELD_NATIVE, "The fewest.", "draft_min"},
    {"speculative.p_min", BH_IS_NUMBER, BH_FIELD_NATIVE,
     "The draft model stops before a token that it finds less likely.", "draft_p_min"},
    {"speculative.type", BH_IS_STRING, BH_FIELD_CONVERTED,
     "An `ngram` type turns lookup on, and any other off.", .convert = convert_draft_type},
    {"n_discard", BH_IS_ANY, BH_FIELD_INERT, "A cut drops half."},
    {"id_slot", BH_IS_ANY, BH_FIELD_INERT, "All requests share one cache."},
    {"n_cache_reuse", BH_IS_ANY, BH_FIELD_INERT, "Cached keys are never moved."},
    {"backend_sampling", BH_IS_ANY, BH_FIELD_INERT},
    {"t_max_prompt_ms", BH_IS_ANY, BH_FIELD_INERT},
    {"t_max_predict_ms", BH_IS_ANY, BH_FIELD_INERT, "See `deadline_ms`."},
    {"n_indent", BH_IS_ANY, BH_FIELD_INERT},
    {"preserved_tokens", BH_IS_ANY, BH_FIELD_INERT},
    {"grammar_triggers", BH_IS_ANY, BH_FIELD_INERT},
    {"grammar_lazy", BH_IS_ANY, BH_FIELD_REFUSED, "A grammar holds from the first token."},
    {"lora", BH_IS_ANY, BH_FIELD_REFUSED, "Adapters cannot be loaded."},
    {"image_data", BH_IS_ANY, BH_FIELD_REFUSED, "Pictures go in a chat's messages."},
    {0},
};

static const struct bh_field sampler_fields[] = {
    {"temperature", BH_IS_NUMBER},
    {"dynatemp_range", BH_IS_NUMBER},
    {"dynatemp_exponent", BH_IS_NUMBER},
    {"top_k", BH_IS_INTEGER},
    {"top_p", BH_IS_NUMBER},
    {"min_p", BH_IS_NUMBER},
    {"min_keep", BH_IS_INTEGER},
    {"typ_p", BH_IS_NUMBER, BH_FIELD_NATIVE, "`typical_p`.", "typical_p"},
    {"typical_p", BH_IS_NUMBER},
    {"top_n_sigma", BH_IS_NUMBER},
    {"xtc_probability", BH_IS_NUMBER},
    {"xtc_threshold", BH_IS_NUMBER},
    {"repetition_penalty", BH_IS_NUMBER, BH_FIELD_NATIVE, "`repeat_penalty`.", "repeat_penalty"},
    {"repeat_penalty", BH_IS_NUMBER},
    {"repeat_last_n", BH_IS_INTEGER},
    {"presence_penalty", BH_IS_NUMBER},
    {"frequency_penalty", BH_IS_NUMBER},
    {"dry_multiplier", BH_IS_NUMBER},
    {"dry_base", BH_IS_NUMBER},
    {"dry_allowed_length", BH_IS_INTEGER},
    {"dry_penalty_last_n", BH_IS_INTEGER},
    {"dry_sequence_breakers", BH_IS_ARRAY},
    {"mirostat", BH_IS_INTEGER},
    {"mirostat_tau", BH_IS_NUMBER},
    {"mirostat_eta", BH_IS_NUMBER},
    {"samplers", BH_IS_STRING | BH_IS_ARRAY, BH_FIELD_NATIVE, "Their order."},
    {"adaptive_decay", BH_IS_ANY, BH_FIELD_INERT},
    {"adaptive_target", BH_IS_ANY, BH_FIELD_REFUSED, "There is no adaptive-p sampler."},
    {0},
};

static const struct bh_field choice_fields[] = {
    {"n", BH_IS_INTEGER, BH_FIELD_NATIVE, "Replies to each prompt."},
    {"n_cmpl", BH_IS_INTEGER, BH_FIELD_NATIVE, "The same.", "n"},
    {"n_probs", BH_IS_INTEGER, BH_FIELD_CONVERTED,
     "Each token's log-probability, with this many alternatives.", .convert = convert_n_probs},
    {"post_sampling_probs", BH_IS_BOOLEAN, BH_FIELD_NATIVE,
     "`prob` and `top_probs` after the samplers instead."},
    {"return_progress", BH_IS_BOOLEAN, BH_FIELD_NATIVE, "`prompt_progress` in a stream."},
    {"timings_per_token", BH_IS_BOOLEAN, BH_FIELD_NATIVE, "`timings` in each chunk of a stream."},
    {"response_format", BH_IS_OBJECT, BH_FIELD_CONVERTED, "`text`, `json_object` or `json_schema`.",
     .convert = bh_convert_response_format},
    {0},
};

const struct bh_field_table bh_envelope_fields = {"Routing", envelope_fields};
const struct bh_field_table bh_generation_fields = {"Generation", generation_fields};
const struct bh_field_table bh_sampler_fields = {"Samplers", sampler_fields};
const struct bh_field_table bh_choice_fields = {"Choices", choice_fields};
