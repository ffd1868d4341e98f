/* Builds raw, infill and chat prompts, and cuts or refuses those that are too long. */
#include "worker/request/prompt.h"

#include "base/check.h"
#include "ipc/body.h"
#include "worker/request/fit.h"

enum {
    SMALLEST_SHIFTED_PART = 4,
    LONGEST_HEADER = 4, /* the most tokens between two control tokens of one message's header */
};

bool bh_prompt_report_length(const struct bh_request *request, size_t count, struct bh_error *error)
{
    json_t *details = json_pack("{sIsI}", "prompt_tokens", (json_int_t)count, "context",
                                (json_int_t)request->context);
    bool encoded = bh_body_encode(details, request->details, error);
    json_decref(details);
    return encoded;
}

static bool refuse_length(const struct bh_request *request, size_t count, struct bh_error *error)
{
    return bh_prompt_report_length(request, count, error) &&
           bh_fail(error, BH_ERROR_CONTEXT,
                   "the request (%zu tokens) exceeds the available context size (%u tokens)%s; "
                   "shorten it, or raise -c",
                   count, request->context,
                   request->context_shift ? ", even without all that may be cut" : "");
}

static bool append_text(const struct bh_request *request, json_t *value, const char *path,
                        unsigned flags, bh_token_list *tokens, struct bh_error *error)
{
    bh_request_report_progress(request);
    return bh_check_text(value, path, error) &&
           bh_tokenizer_encode(request->intake->tokenizer,
                               (struct bh_marked_text){bh_text_of(value)}, flags, request->progress,
                               tokens, error);
}

static void remove_tokens(bh_token_list *tokens, size_t start, size_t count)
{
    if (count)
        memmove(tokens->items + start, tokens->items + start + count,
                (tokens->count - start - count) * sizeof *tokens->items);
    tokens->count -= count;
}

/* The leading tokens that the request asks to keep. As in llama-server, BOS does not count. */
static size_t kept_by_request(const struct bh_request *request, const bh_token_list *tokens)
{
    size_t bos = tokens->count && tokens->items[0] == request->intake->vocabulary->bos;
    return request->keep < 0 ? tokens->count : bos + (size_t)request->keep;
}

bool bh_prompt_read_raw(const struct bh_request *request, json_t *value, const char *path,
                        bh_token_list *tokens, struct bh_error *error)
{
    const unsigned first = BH_ENCODE_ADD_SPECIAL | BH_ENCODE_PARSE_SPECIAL;
    if (json_is_string(value))
        return append_text(request, value, path, first, tokens, error);
    if (json_is_object(value))
        return bh_read_tokens(request->intake, bh_member(value, "tokens"), path, tokens, error);
    if (!json_is_array(value))
        return bh_fail_type(error, path, "a string or an array", value);
    for (size_t at = 0; at < json_array_size(value); at++) {
        json_t *item = json_array_get(value, at);
        int32_t token = 0;
        if (json_is_string(item)) {
            if (!append_text(request, item, path, at ? BH_ENCODE_PARSE_SPECIAL : first, tokens,
                             error))
                return false;
        } else {
            if (!bh_read_token(request->intake, item, path, &token, error))
                return false;
            BH_LIST_PUSH(tokens, token);
        }
    }
    return true;
}

static bool build_raw(const struct bh_request *request, size_t index, struct bh_prompt *prompt,
                      struct bh_error *error)
{
    bh_token_list *tokens = &prompt->tokens;
    struct bh_path path = bh_path("prompts[%zu]", index);
    if (!bh_prompt_read_raw(request, json_array_get(request->prompts, index), path.text, tokens,
                            error))
        return false;
    if (tokens->count == 0)
        return bh_fail_field(error, path.text, "the prompt is empty");
    if (tokens->count + (request->max_tokens != 0) <= request->context)
        return true;
    if (!request->context_shift)
        return refuse_length(request, tokens->count, error);
    size_t kept = BH_MIN(kept_by_request(request, tokens), request->context / 2);
    prompt->dropped = bh_round_up(tokens->count - bh_cut_target(request), bh_cut_step(request));
    remove_tokens(tokens, kept, prompt->dropped);
    return true;
}

/* The parts of an infill prompt, without their markers. */
struct infill {
    bh_token_list extra;
    bh_token_list prefix;
    bh_token_list suffix;
};

static bool append_member(const struct bh_request *request, json_t *object, const char *key,
                          const char *path, bh_token_list *tokens, struct bh_error *error)
{
    json_t *value = bh_member(object, key);
    return !value ||
           append_text(request, value, bh_path("%s.%s", path, key).text, 0, tokens, error);
}

/* Starts a section in the repository-level form of Qwen2.5-Coder (arXiv:2409.12186). */
static bool append_heading(const struct bh_request *request, int32_t marker, struct bh_slice name,
                           bh_token_list *tokens, struct bh_error *error)
{
    struct bh_buffer line = {0};
    if (marker != BH_NO_TOKEN) {
        BH_LIST_PUSH(tokens, marker);
        bh_buffer_append(&line, name.data, name.size);
    }
    bh_buffer_append_byte(&line, '\n');
    bool encoded = bh_tokenizer_encode(request->intake->tokenizer,
                                       (struct bh_marked_text){bh_buffer_slice(&line)}, 0,
                                       request->progress, tokens, error);
    bh_buffer_release(&line);
    return encoded;
}

static bool read_extra(const struct bh_request *request, bh_token_list *tokens,
                       struct bh_error *error)
{
    const struct bh_vocabulary *vocabulary = request->intake->vocabulary;
    int32_t separator = vocabulary->fim_separator;
    json_t *chunks = bh_member(request->infill, "extra");
    if (chunks && !json_is_array(chunks))
        return bh_fail_type(error, "infill.extra", "an array", chunks);
    if (vocabulary->fim_repository != BH_NO_TOKEN &&
        !append_heading(request, vocabulary->fim_repository, bh_slice_of("myproject"), tokens,
                        error))
        return false;
    for (size_t at = 0; at < json_array_size(chunks); at++) {
        json_t *chunk = json_array_get(chunks, at);
        json_t *name = bh_member(chunk, "filename");
        struct bh_path path = bh_path("infill.extra[%zu]", at);
        if (!bh_member(chunk, "text"))
            return bh_fail_type(error, path.text, "an object with text", chunk);
        if ((name && !bh_check_text(name, bh_path("%s.filename", path.text).text, error)) ||
            !append_heading(request, separator, bh_text_of(name), tokens, error) ||
            !append_member(request, chunk, "text", path.text, tokens, error))
            return false;
    }
    return (separator == BH_NO_TOKEN && json_array_size(chunks) == 0) ||
           append_heading(request, separator, bh_slice_of("filename"), tokens, error);
}

/* What is farthest from the gap goes first: other files, then both ends of this one. */
static void shorten_infill(struct infill *parts, size_t room)
{
    size_t suffix = BH_MAX(room / 4, room - BH_MIN(parts->prefix.count, room));
    parts->suffix.count = BH_MIN(parts->suffix.count, suffix);
    room -= parts->suffix.count;
    remove_tokens(&parts->prefix, 0, parts->prefix.count - BH_MIN(parts->prefix.count, room));
    room -= parts->prefix.count;
    remove_tokens(&parts->extra, 0, parts->extra.count - BH_MIN(parts->extra.count, room));
}

static void append_part(bh_token_list *tokens, const bh_token_list *part, int32_t next_marker)
{
    for (size_t at = 0; at < part->count; at++)
        BH_LIST_PUSH(tokens, part->items[at]);
    BH_LIST_PUSH(tokens, next_marker);
}

static bool join_infill(const struct bh_request *request, struct infill *parts,
                        struct bh_prompt *prompt, struct bh_error *error)
{
    const struct bh_vocabulary *vocabulary = request->intake->vocabulary;
    if (vocabulary->add_bos && vocabulary->bos != BH_NO_TOKEN)
        BH_LIST_PUSH(&prompt->tokens, vocabulary->bos);
    size_t markers = prompt->tokens.count + 3;
    size_t count = markers + parts->extra.count + parts->prefix.count + parts->suffix.count;
    if (count >= request->context && !request->context_shift)
        return refuse_length(request, count, error);
    if (count >= request->context)
        shorten_infill(parts, bh_cut_target(request) - markers);
    append_part(&prompt->tokens, &parts->extra, vocabulary->fim_prefix);
    append_part(&prompt->tokens, &parts->prefix, vocabulary->fim_suffix);
    append_part(&prompt->tokens, &parts->suffix, vocabulary->fim_middle);
    prompt->dropped = count - prompt->tokens.count;
    return true;
}

static bool build_infill(const struct bh_request *request, struct bh_prompt *prompt,
                         struct bh_error *error)
{
    const struct bh_vocabulary *vocabulary = request->intake->vocabulary;
    if (vocabulary->fim_prefix == BH_NO_TOKEN || vocabulary->fim_suffix == BH_NO_TOKEN ||
        vocabulary->fim_middle == BH_NO_TOKEN)
        return bh_fail(error, BH_ERROR_UNSUPPORTED,
                       "infill needs a model with fill-in-the-middle tokens; this one has none");
    struct infill parts = {0};
    bool built =
        read_extra(request, &parts.extra, error) &&
        append_member(request, request->infill, "prefix", "infill", &parts.prefix, error) &&
        append_member(request, request->infill, "prompt", "infill", &parts.prefix, error) &&
        append_member(request, request->infill, "suffix", "infill", &parts.suffix, error) &&
        join_infill(request, &parts, prompt, error);
    free(parts.extra.items);
    free(parts.prefix.items);
    free(parts.suffix.items);
    return built;
}

/* The leading tokens that spell no more than the text's first `bytes`. */
static size_t tokens_within(const struct bh_intake *intake, const struct bh_rendering *rendering,
                            size_t bytes)
{
    struct bh_slice text = rendering->text.text;
    size_t offset = 0;
    for (size_t at = 0; at < rendering->tokens.count; at++) {
        struct bh_slice piece = bh_intake_spelling(intake, rendering->tokens.items[at]);
        /* A tokenizer may add BOS, and a space after each control token. */
        bool spelled = piece.size <= text.size - offset &&
                       memcmp(text.data + offset, piece.data, piece.size) == 0;
        if (!spelled && at == 0 && rendering->tokens.items[0] == intake->vocabulary->bos)
            continue;
        offset += piece.size - (!spelled && piece.size && piece.data[0] == ' ');
        if (offset > bytes)
            return at;
    }
    return rendering->tokens.count;
}

/* The tokens before the first message that may be cut: those that the prompt shares with a
 * conversation of the same instructions and another first question. */
static size_t instruction_tokens(const struct bh_request *request,
                                 const struct bh_rendering *rendering)
{
    json_t *messages = json_array();
    for (size_t at = 0, count = bh_messages_instructions(request->messages); at < count; at++)
        json_array_append(messages, json_array_get(request->messages, at));
    json_array_append_new(messages, json_pack("{ssss}", "role", "user", "content", "\x7F"));
    struct bh_rendering other = {0};
    struct bh_error ignored;
    size_t shared = 0;
    if (bh_render_text(request, messages, &other, &ignored)) {
        size_t size = BH_MIN(other.text.text.size, rendering->text.text.size);
        while (shared < size && other.text.text.data[shared] == rendering->text.text.data[shared])
            shared++;
    }
    bh_rendering_release(&other);
    json_decref(messages);
    return tokens_within(request->intake, rendering, shared);
}

/* The first control token that opens something, after the last text that came from the request. */
static size_t generation_prompt_start(const struct bh_intake *intake,
                                      const struct bh_rendering *rendering)
{
    const struct bh_marked_text *text = &rendering->text;
    size_t tail = text->plain_count ? text->text.size - text->plain[text->plain_count - 1].end : 0;
    size_t at = rendering->tokens.count;
    size_t start = 0;
    for (size_t bytes = 0; at > 0 && bytes < tail;) {
        int32_t token = rendering->tokens.items[--at];
        bytes += bh_intake_spelling(intake, token).size;
        if (bh_tokenizer_is_end(intake->tokenizer, token))
            return start ? start : at + 1;
        if (bh_tokenizer_is_control(intake->tokenizer, token))
            start = at;
    }
    return start ? start : at;
}

/* A message ends with an end token or, in templates that close only replies, where the next
 * message's header begins. */
static void find_boundaries(const struct bh_intake *intake, const struct bh_rendering *rendering,
                            struct bh_prompt *prompt)
{
    size_t last = generation_prompt_start(intake, rendering);
    size_t previous_control = 0;
    for (size_t at = 1; at + 1 < last; at++) {
        int32_t token = rendering->tokens.items[at];
        if (bh_tokenizer_is_end(intake->tokenizer, token))
            BH_LIST_PUSH(&prompt->boundaries, (uint32_t)at + 1);
        else if (!bh_tokenizer_is_control(intake->tokenizer, token))
            continue;
        else if (at - previous_control > LONGEST_HEADER)
            BH_LIST_PUSH(&prompt->boundaries, (uint32_t)at);
        previous_control = at;
    }
    if (last > 0 && last < rendering->tokens.count)
        BH_LIST_PUSH(&prompt->boundaries, (uint32_t)last);
}

static bool build_chat(const struct bh_request *request, struct bh_prompt *prompt,
                       struct bh_rendering *rendering, struct bh_error *error)
{
    if (!bh_render(request, request->messages, rendering, error))
        return false;
    size_t whole = rendering->tokens.count;
    if (whole >= request->context && request->context_shift &&
        !bh_fit_conversation(request, rendering, error))
        return false;
    if (rendering->tokens.count >= request->context)
        return refuse_length(request, whole, error);
    if (rendering->tokens.count == 0)
        return bh_fail_field(error, "messages", "the template makes an empty prompt of these");

    prompt->dropped = whole - rendering->tokens.count;
    bool may_fill = request->max_tokens < 0 ||
                    rendering->tokens.count + (size_t)request->max_tokens > request->context;
    if (request->context_shift && may_fill)
        prompt->pinned = (uint32_t)instruction_tokens(request, rendering);
    find_boundaries(request->intake, rendering, prompt);
    prompt->tokens = rendering->tokens;
    rendering->tokens = (bh_token_list){0};
    prompt->pictures = rendering->pictures;
    rendering->pictures = (bh_placed_pictures){0};
    return true;
}

size_t bh_prompt_count(const struct bh_request *request)
{
    return request->prompts ? json_array_size(request->prompts) : 1;
}

bool bh_prompt_check_known(const struct bh_request *request, const bh_token_list *tokens,
                           struct bh_error *error)
{
    for (size_t at = 0; at < tokens->count; at++)
        if (tokens->items[at] >= request->intake->token_count)
            return bh_fail(error, BH_ERROR_INVALID,
                           "the prompt holds '%s', which the tokenizer knows but the model lacks",
                           bh_excerpt(bh_intake_spelling(request->intake, tokens->items[at])).text);
    return true;
}

bool bh_prompt_build(const struct bh_request *request, size_t index, struct bh_prompt *prompt,
                     struct bh_rendering *rendering, struct bh_error *error)
{
    bool built = request->prompts  ? build_raw(request, index, prompt, error)
                 : request->infill ? build_infill(request, prompt, error)
                                   : build_chat(request, prompt, rendering, error);
    bh_token_list *tokens = &prompt->tokens;
    if (!built || !bh_prompt_check_known(request, tokens, error))
        return false;
    /* A prompt that was cut may hold on to far more memory than it needs. */
    tokens->items = bh_reallocate(tokens->items, tokens->count, sizeof *tokens->items);
    tokens->capacity = tokens->count;

    size_t pinned = BH_MAX(prompt->pinned, kept_by_request(request, tokens));
    prompt->pinned = (uint32_t)BH_MIN(pinned, request->context - SMALLEST_SHIFTED_PART);
    return true;
}

void bh_prompt_release(struct bh_prompt *prompt)
{
    free(prompt->tokens.items);
    free(prompt->boundaries.items);
    free(prompt->pictures.items);
}
