/* Gathers each reply's draft, and has their lengths chosen together. */
#include "worker/speculate/speculator.h"

#include "base/check.h"

void bh_speculator_init(struct bh_speculator *speculator)
{
    *speculator = (struct bh_speculator){0};
    bh_costs_init(&speculator->costs);
}

void bh_speculator_release(struct bh_speculator *speculator)
{
    free(speculator->drafts.items);
}

void bh_guesser_release(struct bh_guesser *guesser)
{
    bh_ngrams_release(&guesser->ngrams);
}

static void look_up(struct bh_guesser *guesser)
{
    const struct bh_choice *choice = bh_job_choice(guesser->job, guesser->index);
    guesser->draft.count = 0;
    if (!guesser->draft.wishes.lookup)
        return;
    bh_ngrams_follow(&guesser->ngrams, choice->tokens, choice->count);
    bh_ngrams_propose(&guesser->ngrams, choice->tokens, &guesser->draft);
}

bool bh_speculator_draft(struct bh_speculator *speculator, struct bh_offer offer,
                         struct bh_guesser *const *guessers, size_t count, struct bh_error *error)
{
    (void)error;
    speculator->drafts.count = 0;
    for (size_t at = 0; at < count; at++) {
        look_up(guessers[at]);
        BH_LIST_PUSH(&speculator->drafts, &guessers[at]->draft);
    }
    bh_lengths_choose(&offer, speculator->drafts.items, count);
    return true;
}
