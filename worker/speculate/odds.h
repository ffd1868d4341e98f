/* How often one kind of guess has been right in a reply, with most weight on the latest. */
#pragma once

#include <stdbool.h>

/* All zeros knows nothing. */
struct bh_odds {
    float hits;
    float trials;
};

static inline void bh_odds_fade(struct bh_odds *odds, float share)
{
    odds->hits -= share * odds->hits;
    odds->trials -= share * odds->trials;
}

static inline void bh_odds_note(struct bh_odds *odds, bool hit)
{
    bh_odds_fade(odds, 1.0f / 64);
    odds->hits += hit;
    odds->trials++;
}

/* What is expected beforehand counts as much as a few trials. */
static inline float bh_odds_chance(struct bh_odds odds, float expected)
{
    const float weight = 4;
    return (odds.hits + weight * expected) / (odds.trials + weight);
}
