/* Text to tokens and back. A tokenizer never changes once created, so any thread may use it. It
 * borrows from its source. Time and memory are linear in the text. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/progress.h"
#include "engine/format/source.h"
#include "engine/text/marked.h"

enum {
    BH_NO_TOKEN = -1
};

typedef BH_LIST(int32_t) bh_token_list;

struct bh_vocabulary {
    int32_t size; /* a model may have more rows of logits than this; they are never sampled */
    int32_t bos;  /* each of these is BH_NO_TOKEN if the model has none */
    int32_t eos;
    int32_t fim_prefix;
    int32_t fim_suffix;
    int32_t fim_middle;
    int32_t fim_repository;
    int32_t fim_separator;
    bool add_bos;
    bool add_eos;
    const int32_t *end_tokens; /* all that end a reply */
    size_t end_token_count;
};

enum bh_encode_flags {
    BH_ENCODE_ADD_SPECIAL = 1,   /* BOS and EOS as the model asks, but never a second BOS */
    BH_ENCODE_PARSE_SPECIAL = 2, /* control tokens may match outside the plain ranges */
};

struct bh_tokenizer;

BH_MUST_USE struct bh_tokenizer *bh_tokenizer_create(const struct bh_source *source,
                                                     struct bh_error *error);
void bh_tokenizer_destroy(struct bh_tokenizer *tokenizer);
const struct bh_vocabulary *bh_tokenizer_vocabulary(const struct bh_tokenizer *tokenizer);

/* Appends to `tokens`. The text may be any bytes. Added tokens that are not control tokens, such
 * as <think>, match everywhere. `progress` may be NULL. */
BH_MUST_USE bool bh_tokenizer_encode(const struct bh_tokenizer *tokenizer,
                                     struct bh_marked_text text, unsigned flags,
                                     const struct bh_progress *progress, bh_token_list *tokens,
                                     struct bh_error *error);

/* A token's bytes in the middle of a text; for a control token, its spelling. */
struct bh_slice bh_tokenizer_piece(const struct bh_tokenizer *tokenizer, int32_t token);
bool bh_tokenizer_is_control(const struct bh_tokenizer *tokenizer, int32_t token);
bool bh_tokenizer_is_end(const struct bh_tokenizer *tokenizer, int32_t token);
/* The control or added token with this spelling, or BH_NO_TOKEN. */
int32_t bh_tokenizer_find_special(const struct bh_tokenizer *tokenizer, struct bh_slice spelling);

/* Appends a whole text, without the space that encoding puts at its start. Ids are in range. */
void bh_tokenizer_decode(const struct bh_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                         bool spell_control, struct bh_buffer *text);
