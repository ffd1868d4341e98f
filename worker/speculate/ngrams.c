/* Hash chains over pairs of tokens, as in LZ77. A match is kept for as long as it goes on, so a
 * long copy needs no search, and cannot be led astray by a nearer one. It also bridges one token
 * that differs, as where a name is changed. */
#include "worker/speculate/ngrams.h"

#include "base/check.h"

enum {
    PAIR = 2,
    LONGEST = 48,       /* a longer match predicts no better */
    MOST_COMPARED = 64, /* places in one search */
    SHORTEST_BRIDGED = 6,
    BRIDGE_CLASS = 0,
    FIRST_CAPACITY = 1024,
};

/* The longer a match, the likelier it is to go on. */
static const struct {
    uint32_t length; /* from here up */
    float expected;
} classes[BH_MATCH_CLASSES] = {
    [BRIDGE_CLASS] = {0, 0.3f},
    {2, 0.25f},
    {3, 0.4f},
    {4, 0.5f},
    {5, 0.6f},
    {7, 0.7f},
    {10, 0.8f},
    {16, 0.85f},
    {28, 0.9f},
    {LONGEST, 0.94f},
};

/* Of the token so far `ahead` of the next. */
static size_t class_of(const struct bh_ngrams *ngrams, uint32_t ahead)
{
    if (ngrams->is_bridge && ahead == 0)
        return BRIDGE_CLASS;
    size_t kind = BH_MATCH_CLASSES - 1;
    while (classes[kind].length > ngrams->length + ahead)
        kind--;
    return kind;
}

static float chance_of(const struct bh_ngrams *ngrams, size_t kind)
{
    float miss = 1 - classes[kind].expected;
    float scaled = miss * (ngrams->misses + 2) / (ngrams->expected_misses + 2);
    return bh_odds_chance(ngrams->odds[kind], 1 - BH_MIN(scaled, (1 + miss) / 2));
}

static void note(struct bh_ngrams *ngrams, size_t kind, bool hit)
{
    const float kept = 1 - 1.0f / 32;
    bh_odds_note(&ngrams->odds[kind], hit);
    ngrams->misses = kept * ngrams->misses + (float)!hit;
    ngrams->expected_misses = kept * ngrams->expected_misses + 1 - classes[kind].expected;
}

void bh_ngrams_release(struct bh_ngrams *ngrams)
{
    free(ngrams->latest);
    free(ngrams->earlier);
}

static uint32_t *chain_of(const struct bh_ngrams *ngrams, const int32_t *text, uint32_t place)
{
    uint64_t pair = (uint64_t)text[place - 2] << 32 | (uint32_t)text[place - 1];
    uint64_t hash = (pair * 0x9E3779B97F4A7C15) >> 32;
    return &ngrams->latest[hash * ngrams->capacity >> 32];
}

static void add_place(struct bh_ngrams *ngrams, const int32_t *text, uint32_t place)
{
    if (place < PAIR)
        return;
    uint32_t *chain = chain_of(ngrams, text, place);
    ngrams->earlier[place] = *chain;
    *chain = place;
}

static void grow(struct bh_ngrams *ngrams, const int32_t *text, uint32_t count)
{
    bh_ngrams_release(ngrams);
    ngrams->capacity = count + BH_MAX(count / 2, FIRST_CAPACITY);
    ngrams->latest = bh_allocate(ngrams->capacity, sizeof *ngrams->latest);
    ngrams->earlier = bh_allocate(ngrams->capacity, sizeof *ngrams->earlier);
    for (uint32_t place = 0; place < ngrams->count; place++)
        add_place(ngrams, text, place);
}

/* Takes the longest match for the text's end, if it beats the one at hand; of equals, the latest.
 */
static void search(struct bh_ngrams *ngrams, const int32_t *text)
{
    uint32_t end = ngrams->count;
    uint32_t place = end >= PAIR ? *chain_of(ngrams, text, end) : 0;
    for (int tried = 0; place && tried < MOST_COMPARED && ngrams->length < LONGEST; tried++) {
        uint32_t length = 0;
        while (length < BH_MIN(place, LONGEST) &&
               text[place - 1 - length] == text[end - 1 - length])
            length++;
        if (length >= PAIR && length > ngrams->length) {
            ngrams->source = place;
            ngrams->length = length;
            ngrams->is_bridge = false;
        }
        place = ngrams->earlier[place];
    }
}

static void take_token(struct bh_ngrams *ngrams, const int32_t *text)
{
    if (ngrams->length) {
        bool hit = text[ngrams->source++] == text[ngrams->count];
        note(ngrams, class_of(ngrams, 0), hit);
        ngrams->is_bridge = !hit && !ngrams->is_bridge && ngrams->length >= SHORTEST_BRIDGED;
        if (hit)
            ngrams->length++;
        else
            ngrams->length = ngrams->is_bridge ? BH_MIN(ngrams->length, LONGEST) / 2 : 0;
    }
    add_place(ngrams, text, ngrams->count++);
    search(ngrams, text);
}

void bh_ngrams_follow(struct bh_ngrams *ngrams, const int32_t *text, uint32_t count)
{
    /* How a prompt repeats itself says little of how the model will. */
    if (ngrams->count == 0)
        ngrams->count = count - 1;
    if (count > ngrams->capacity)
        grow(ngrams, text, count);
    while (ngrams->count < count)
        take_token(ngrams, text);
}

void bh_ngrams_propose(const struct bh_ngrams *ngrams, const int32_t *text, struct bh_draft *draft)
{
    draft->count = ngrams->length ? draft->wishes.most : 0;
    for (uint32_t at = 0; at < draft->count; at++) {
        /* A source that runs into the draft itself repeats. */
        uint32_t place = ngrams->source + at;
        draft->tokens[at] =
            place < ngrams->count ? text[place] : draft->tokens[place - ngrams->count];
        draft->chances[at] = chance_of(ngrams, class_of(ngrams, at));
    }
}
