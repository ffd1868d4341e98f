/* The list of routes, and the ones that exist only to say what is missing. */
#include "tools/gateway/routes.h"

#include "tools/gateway/fields.h"

static const struct bh_route transcriptions = {
    "POST",
    {"/v1/audio/transcriptions", "/audio/transcriptions"},
    "Sound is not supported.",
    .dialect = {bh_put_openai_error},
};

static const struct bh_route changes = {
    "POST",
    {"/props", "/slots/", "/lora-adapters", "/models/load", "/models/unload"},
    "The server cannot be changed over HTTP; use `bulkhead reload`.",
    .dialect = {bh_put_openai_error},
};

const struct bh_route *const bh_routes[] = {
    &bh_route_chat,
    &bh_route_completions,
    &bh_route_responses,
    &bh_route_messages,
    &bh_route_count_tokens,
    &bh_route_completion,
    &bh_route_infill,
    &bh_route_embeddings,
    &bh_route_llama_embeddings,
    &bh_route_rerank,
    &bh_route_tokenize,
    &bh_route_detokenize,
    &bh_route_apply_template,
    &bh_route_health,
    &bh_route_workers,
    &bh_route_pool,
    &bh_route_models,
    &bh_route_model,
    &bh_route_props,
    &bh_route_slots,
    &bh_route_metrics,
    &bh_route_page_settings,
    &bh_route_adapters,
    &transcriptions,
    &changes,
    NULL,
};

static bool matches(const char *pattern, const char *path, const char **rest)
{
    size_t size = strlen(pattern);
    if (strncmp(pattern, path, size) != 0)
        return false;
    *rest = NULL;
    if (pattern[size - 1] != '/')
        return !path[size] || strcmp(path + size, "/") == 0;
    *rest = path + size;
    return path[size] != '\0';
}

const struct bh_route *bh_route_find(const char *method, const char *path, const char **rest)
{
    const struct bh_route *other = NULL;
    if (strcmp(method, "HEAD") == 0)
        method = "GET";
    for (const struct bh_route *const *route = bh_routes; *route; route++) {
        for (const char *const *pattern = (*route)->paths; *pattern; pattern++) {
            if (!matches(*pattern, path, rest))
                continue;
            if (strcmp((*route)->method, method) == 0)
                return *route;
            if (!other)
                other = *route;
        }
    }
    *rest = NULL;
    return other;
}

void bh_route_translate(const struct bh_route *route, struct bh_translation *translation)
{
    json_object_set_new(translation->native, "op", json_string(route->op));
    if (route->op)
        bh_translation_apply(translation, &bh_envelope_fields);
    for (const struct bh_field_table *const *table = route->tables; *table; table++)
        bh_translation_apply(translation, *table);
    if (route->complete && !translation->error.code)
        route->complete(translation);
}
