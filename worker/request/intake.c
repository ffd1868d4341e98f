/* Gathers a model's tokenizer, chat templates and default fields. */
#include "worker/request/intake.h"

#include <math.h>

#include "base/check.h"
#include "base/log.h"
#include "worker/request/fields.h"

/* The GGUF specification's keys. */
static const struct {
    const char *key;
    const char *field;
} model_defaults[] = {
    {"general.sampling.sequence", "samplers"},
    {"general.sampling.top_k", "top_k"},
    {"general.sampling.top_p", "top_p"},
    {"general.sampling.min_p", "min_p"},
    {"general.sampling.xtc_probability", "xtc_probability"},
    {"general.sampling.xtc_threshold", "xtc_threshold"},
    {"general.sampling.temp", "temperature"},
    {"general.sampling.penalty_last_n", "repeat_last_n"},
    {"general.sampling.penalty_repeat", "repeat_penalty"},
    {"general.sampling.mirostat", "mirostat"},
    {"general.sampling.mirostat_tau", "mirostat_tau"},
    {"general.sampling.mirostat_eta", "mirostat_eta"},
};

struct bh_slice bh_intake_spelling(const struct bh_intake *intake, int32_t token)
{
    return token == BH_NO_TOKEN ? bh_slice_of("") : bh_tokenizer_piece(intake->tokenizer, token);
}

static json_t *value_of_meta(const struct bh_meta *meta)
{
    if (meta->is_array)
        return json_false(); /* which no sampling field accepts */
    if (meta->kind == BH_META_STRING)
        return json_stringn_nocheck(meta->strings[0].data, meta->strings[0].size);
    if (meta->kind == BH_META_FLOAT)
        return isfinite(meta->floats[0]) ? json_real(meta->floats[0]) : json_false();
    return json_integer(meta->integers[0]);
}

static bool gather_defaults(struct bh_intake *intake, struct bh_error *error)
{
    intake->defaults = bh_fields_defaults();
    for (size_t at = 0; at < BH_COUNT(model_defaults); at++) {
        const struct bh_meta *meta = bh_source_meta(intake->source, model_defaults[at].key);
        if (!meta)
            continue;
        json_t *value = value_of_meta(meta);
        struct bh_error problem = {0};
        if (bh_field_check(intake, model_defaults[at].field, value, &problem))
            json_object_set(intake->defaults, model_defaults[at].field, value);
        else
            bh_log(BH_LOG_WARNING, "the model's %s is ignored: %s", meta->key, problem.message);
        json_decref(value);
    }

    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (json_object_get(intake->settings, "defaults"), name, value) {
        if (json_is_null(value))
            continue;
        if (!bh_field_check(intake, name, value, error))
            return bh_error_prefix(error, "a flag gives a default that cannot be used");
        json_object_set(intake->defaults, name, value);
    }
    value = json_object_get(intake->settings, "context_shift");
    if (json_is_boolean(value))
        json_object_set(intake->defaults, "context_shift", value);
    return true;
}

static bool compile_template(const struct bh_intake *intake, struct bh_intake_template *chat)
{
    /* Their text was checked with the other defaults. */
    const char *text = json_string_value(json_object_get(intake->defaults, "template_variables"));
    json_t *variables = text ? json_loads(text, JSON_ALLOW_NUL, NULL) : NULL;
    chat->compiled = bh_chat_template_create(
        chat->source, bh_intake_spelling(intake, intake->vocabulary->bos),
        bh_intake_spelling(intake, intake->vocabulary->eos), variables, &chat->error);
    json_decref(variables);
    return chat->compiled;
}

static bool load_chosen_template(struct bh_intake *intake, json_t *chosen, struct bh_error *error)
{
    const char *text = json_string_value(chosen);
    const char *built_in = bh_chat_template_named(text);
    if (!built_in && !strstr(text, "{{") && !strstr(text, "{%"))
        return bh_fail(error, BH_ERROR_INVALID,
                       "--chat-template: '%.60s' is neither a built-in template nor Jinja; give "
                       "chatml, a template's source, or --chat-template-file",
                       text);
    intake->chat.source = built_in ? bh_slice_of(built_in) : bh_text_of(chosen);
    if (compile_template(intake, &intake->chat))
        return true;
    *error = intake->chat.error;
    return bh_error_prefix(error, "--chat-template");
}

/* A template of the model's own that is broken must not stop its raw completions. */
static bool load_templates(struct bh_intake *intake, struct bh_error *error)
{
    json_t *chosen = json_object_get(intake->settings, "chat_template");
    if (json_string_length(chosen))
        return load_chosen_template(intake, chosen, error);

    struct bh_intake_template *chat = &intake->chat;
    struct bh_intake_template *tool_use = &intake->tool_use;
    if (!bh_source_string(intake->source, "tokenizer.chat_template", &chat->source, error) ||
        !bh_source_string(intake->source, "tokenizer.chat_template.tool_use", &tool_use->source,
                          error))
        return false;
    if (!chat->source.size)
        chat->source = tool_use->source;
    if (!chat->source.size) {
        bh_log(BH_LOG_WARNING, "the model has no chat template, so chats use ChatML; give "
                               "--chat-template if it expects another");
        chat->source = bh_slice_of(bh_chat_template_named("chatml"));
    }
    if (!compile_template(intake, chat))
        bh_log(BH_LOG_WARNING, "chats will fail, since the model's template cannot be used: %s",
               chat->error.message);
    if (tool_use->source.size && !compile_template(intake, tool_use))
        bh_log(BH_LOG_WARNING, "the model's template for tools is ignored: %s",
               tool_use->error.message);
    return true;
}

static bool prepare_pictures(struct bh_intake *intake, struct bh_error *error)
{
    const struct bh_vision_facts *vision = intake->facts->vision;
    const char *spellings[] = {vision->start_token, vision->end_token, vision->placeholder_token};
    for (size_t at = 0; at < BH_COUNT(spellings); at++) {
        int32_t token = bh_tokenizer_find_special(intake->tokenizer, bh_slice_of(spellings[at]));
        if (token == BH_NO_TOKEN || token >= intake->token_count)
            return bh_fail(error, BH_ERROR_INVALID,
                           "%s lacks the token %s, which a %s projector needs; leave out --mmproj",
                           bh_source_path(intake->source), spellings[at], vision->encoder);
        intake->picture_token = token;
    }
    intake->picture_text =
        bh_format("%s%s%s", vision->start_token, vision->placeholder_token, vision->end_token);
    return true;
}

static bool load(struct bh_intake *intake, struct bh_error *error)
{
    if (intake->context < BH_SMALLEST_CONTEXT)
        return bh_fail(error, BH_ERROR_INVALID,
                       "a context of %u tokens is too small; give -c %d or more", intake->context,
                       BH_SMALLEST_CONTEXT);
    intake->tokenizer = bh_tokenizer_create(intake->source, error);
    if (!intake->tokenizer)
        return false;
    intake->vocabulary = bh_tokenizer_vocabulary(intake->tokenizer);
    intake->token_count =
        (int32_t)BH_MIN((uint32_t)intake->vocabulary->size, intake->facts->vocabulary_size);
    intake->grammars = bh_grammar_compiler_create(intake->tokenizer);
    intake->spell_control = json_is_true(json_object_get(intake->settings, "spell_control"));
    bh_source_identity(intake->source, intake->identity);
    return gather_defaults(intake, error) &&
           (!intake->facts->vision || prepare_pictures(intake, error)) &&
           (!intake->facts->generates || load_templates(intake, error));
}

struct bh_intake *bh_intake_create(const struct bh_source *source,
                                   const struct bh_engine_facts *facts, uint32_t context,
                                   json_t *settings, struct bh_error *error)
{
    struct bh_intake *intake = bh_allocate(1, sizeof *intake);
    intake->source = source;
    intake->facts = facts;
    intake->context = context;
    intake->pixel_bytes = bh_allocate(1, sizeof *intake->pixel_bytes);
    intake->settings = json_incref(settings);
    if (load(intake, error))
        return intake;
    bh_intake_destroy(intake);
    return NULL;
}

void bh_intake_destroy(struct bh_intake *intake)
{
    if (!intake)
        return;
    if (intake->chat.compiled)
        bh_chat_template_destroy(intake->chat.compiled);
    if (intake->tool_use.compiled)
        bh_chat_template_destroy(intake->tool_use.compiled);
    if (intake->grammars)
        bh_grammar_compiler_destroy(intake->grammars);
    if (intake->tokenizer)
        bh_tokenizer_destroy(intake->tokenizer);
    json_decref(intake->defaults);
    json_decref(intake->settings);
    free(intake->picture_text);
    free(intake->pixel_bytes);
    free(intake);
}
