/* Lookup is free, so it goes first. Where the draft model has the better odds it takes over, one
 * token at a time, for as long as the next is expected to be worth a step of its own. */
#include "worker/speculate/speculator.h"

#include "base/check.h"
#include "base/clock.h"

static const float expected_overall = 0.7f;
/* Odds that are not put to the test fade, so the draft model is tried again now and then. */
static const float idle_fading = 1.0f / 256;

static const struct {
    float confidence; /* from here up */
    float expected;
} classes[BH_CONFIDENCE_CLASSES] = {
    {0, 0.35f}, {0.3f, 0.5f}, {0.5f, 0.65f}, {0.7f, 0.8f}, {0.9f, 0.93f},
};

/* Those for whom the draft model is still guessing. */
struct team {
    struct bh_guesser *members[BH_MOST_FOLLOWERS];
    size_t count;
};

void bh_speculator_init(struct bh_speculator *speculator, struct bh_drafter *drafter)
{
    *speculator = (struct bh_speculator){.drafter = drafter};
    bh_costs_init(&speculator->costs);
}

void bh_speculator_release(struct bh_speculator *speculator)
{
    bh_drafter_destroy(speculator->drafter);
    free(speculator->drafts.items);
}

struct bh_guesser *bh_guesser_create(struct bh_job *job, uint32_t index)
{
    struct bh_guesser *guesser = bh_allocate(1, sizeof *guesser);
    guesser->follower = (struct bh_follower){job, index, &guesser->draft};
    return guesser;
}

void bh_guesser_destroy(struct bh_guesser *guesser)
{
    if (!guesser)
        return;
    bh_follower_leave(&guesser->follower);
    bh_ngrams_release(&guesser->ngrams);
    free(guesser);
}

static void score_guesses(struct bh_guesser *guesser, const struct bh_choice *choice)
{
    if (guesser->guess_count == 0)
        bh_odds_fade(&guesser->overall, idle_fading);
    uint32_t known = BH_MIN(guesser->guess_count, choice->count - guesser->guessed_from);
    bool hit = true;
    for (uint32_t at = 0; at < known && hit; at++) {
        hit = guesser->draft.tokens[at] == choice->tokens[guesser->guessed_from + at];
        bh_odds_note(&guesser->by_class[guesser->classes[at]], hit);
        bh_odds_note(&guesser->overall, hit);
    }
    guesser->guessed_from = choice->count;
    guesser->guess_count = 0;
}

static void look_up(struct bh_guesser *guesser, const struct bh_choice *choice)
{
    guesser->draft.count = 0;
    if (!guesser->draft.wishes.lookup)
        return;
    bh_ngrams_follow(&guesser->ngrams, choice->tokens, choice->count);
    bh_ngrams_propose(&guesser->ngrams, choice->tokens, &guesser->draft);
}

static float next_chance(const struct bh_guesser *guesser)
{
    return bh_odds_chance(guesser->overall, expected_overall);
}

/* Lets the draft model have the reply, if it can do better than lookup. */
static bool enlist(struct bh_speculator *speculator, struct bh_guesser *guesser)
{
    struct bh_draft *draft = &guesser->draft;
    if (draft->count > 0 && draft->chances[0] >= next_chance(guesser))
        return false;
    guesser->looked_up = *draft;
    draft->count = 0;
    if (bh_follower_join(&guesser->follower, speculator->drafter))
        return true;
    *draft = guesser->looked_up;
    return false;
}

static void dismiss(struct team *team, size_t at)
{
    struct bh_guesser *guesser = team->members[at];
    if (guesser->guess_count == 0)
        *guesser->follower.draft = guesser->looked_up;
    team->members[at] = team->members[--team->count];
}

static double choose_lengths(const struct bh_speculator *speculator, struct bh_offer offer)
{
    return bh_lengths_choose(&offer, speculator->drafts.items, speculator->drafts.count);
}

/* Pretends that each member has its next guess, or as many as it needs for a draft, and dismisses
 * those for whom no step would check them. */
static void keep_the_promising(const struct bh_speculator *speculator, struct bh_offer offer,
                               struct team *team)
{
    double without = choose_lengths(speculator, offer);
    uint32_t steps = 0;
    for (size_t at = 0; at < team->count; at++) {
        struct bh_guesser *guesser = team->members[at];
        struct bh_draft *draft = &guesser->draft;
        do
            draft->chances[draft->count++] = next_chance(guesser);
        while (draft->count < draft->wishes.least);
        steps = BH_MAX(steps, draft->count - guesser->guess_count);
    }
    offer.spent += steps * bh_costs_of_guess(offer.costs, offer.company.replies);
    bool pays = choose_lengths(speculator, offer) > without;
    for (size_t at = team->count; at-- > 0;) {
        struct bh_draft *draft = &team->members[at]->draft;
        bool is_wanted = draft->chosen == draft->count && (pays || !draft->wishes.adaptive);
        draft->count = team->members[at]->guess_count;
        if (!is_wanted)
            dismiss(team, at);
    }
}

/* Returns whether it can go on to another. */
static bool take_guess(struct bh_guesser *guesser)
{
    struct bh_follower *follower = &guesser->follower;
    struct bh_draft *draft = &guesser->draft;
    if (!follower->has_guessed)
        return false;
    if (follower->guess.token == BH_NO_TOKEN) {
        bh_odds_note(&guesser->overall, false);
        return false;
    }
    if (follower->guess.confidence < draft->wishes.least_confidence)
        return false;
    uint8_t kind = BH_CONFIDENCE_CLASSES - 1;
    while (kind > 0 && classes[kind].confidence > follower->guess.confidence)
        kind--;
    guesser->classes[draft->count] = kind;
    draft->tokens[draft->count] = follower->guess.token;
    draft->chances[draft->count] = bh_odds_chance(guesser->by_class[kind], classes[kind].expected);
    guesser->guess_count = ++draft->count;
    return draft->count < draft->wishes.most && bh_follower_join(follower, follower->drafter);
}

static bool guess_once(struct bh_speculator *speculator, struct bh_offer *offer, struct team *team,
                       struct bh_error *error)
{
    struct bh_follower *followers[BH_MOST_FOLLOWERS];
    for (size_t at = 0; at < team->count; at++)
        followers[at] = &team->members[at]->follower;
    bool is_typical = false;
    double began = bh_now();
    if (!bh_drafter_step(speculator->drafter, followers, team->count, &is_typical, error))
        return false;
    if (is_typical)
        bh_costs_note_guess(&speculator->costs, offer->company, bh_now() - began);
    offer->spent += bh_costs_of_guess(offer->costs, offer->company.replies);
    for (size_t at = team->count; at-- > 0;)
        if (!take_guess(team->members[at]))
            dismiss(team, at);
    return true;
}

bool bh_speculator_draft(struct bh_speculator *speculator, struct bh_offer offer,
                         struct bh_guesser *const *guessers, size_t count, struct bh_error *error)
{
    struct team team = {0};
    speculator->drafts.count = 0;
    for (size_t at = 0; at < count; at++) {
        struct bh_guesser *guesser = guessers[at];
        const struct bh_choice *choice =
            bh_job_choice(guesser->follower.job, guesser->follower.index);
        score_guesses(guesser, choice);
        look_up(guesser, choice);
        if (speculator->drafter && enlist(speculator, guesser))
            team.members[team.count++] = guesser;
        BH_LIST_PUSH(&speculator->drafts, &guesser->draft);
    }
    while (team.count > 0) {
        keep_the_promising(speculator, offer, &team);
        if (team.count > 0 && !guess_once(speculator, &offer, &team, error))
            return false;
    }
    choose_lengths(speculator, offer);
    return true;
}
