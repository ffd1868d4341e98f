/* Every reply waits for every row of a step. So the aim is the product of their speeds rather than
 * the sum: one reply may gain a tenth only where the others together lose less than that. */
#include "worker/speculate/lengths.h"

#include <math.h>

#include "base/check.h"

enum {
    MOST_MOVES = 64
};

struct outlook {
    double tokens; /* that the step is expected to yield */
    double debt;   /* the rows that it is expected to leave for the next */
};

/* Some more tokens of one draft. */
struct move {
    struct bh_draft *draft;
    uint32_t tokens;
    double gain;
    double debt;
};

static struct outlook outlook_of(const struct bh_draft *draft, uint32_t length)
{
    struct outlook outlook = {1, 0};
    double all_right = 1;
    for (uint32_t at = 0; at < length; at++) {
        if (draft->rows_at_stake)
            outlook.debt += all_right * (1 - draft->chances[at]) * (draft->rows_at_stake + at);
        all_right *= draft->chances[at];
        outlook.tokens += all_right;
    }
    return outlook;
}

static struct move lengthen(struct bh_draft *draft, uint32_t tokens)
{
    struct outlook before = outlook_of(draft, draft->chosen);
    struct outlook after = outlook_of(draft, draft->chosen + tokens);
    return (struct move){draft, tokens, log(after.tokens / before.tokens),
                         after.debt - before.debt};
}

/* A draft that pays no heed to costs goes first, and whole. */
static struct move best_move(const struct bh_offer *left, struct bh_draft *const *drafts,
                             size_t count)
{
    struct move best = {0};
    for (size_t at = 0; at < count; at++) {
        struct bh_draft *draft = drafts[at];
        uint32_t possible = BH_MIN(draft->count - draft->chosen, left->rows);
        uint32_t fewest = draft->chosen ? 1 : BH_MAX(draft->wishes.least, 1);
        if (possible < fewest || (!draft->chosen && !left->drafts))
            continue;
        if (!draft->wishes.adaptive)
            return lengthen(draft, possible);
        if (bh_costs_need_plain_step(left->costs, left->company.replies))
            continue;
        struct move move = lengthen(draft, fewest);
        if (!best.draft ||
            move.gain / (move.tokens + move.debt) > best.gain / (best.tokens + best.debt))
            best = move;
    }
    return best;
}

/* The next step may have few rows or many, so a debt is priced at whichever is dearer. */
static double worth(const struct bh_offer *offer, double gain, uint32_t drafted, double debt)
{
    const struct bh_costs *costs = offer->costs;
    uint32_t replies = offer->company.replies;
    double rows = offer->extra_rows + drafted;
    double cost = bh_costs_of_step(costs, replies, rows);
    if (debt > 0)
        cost = fmax(cost + bh_costs_of_step(costs, replies, debt) - 1,
                    bh_costs_of_step(costs, replies, rows + debt));
    return gain - replies * log(cost + offer->spent);
}

/* Later rows may be cheaper than the first, so it goes all the way, and then back to the best. */
double bh_lengths_choose(const struct bh_offer *offer, struct bh_draft *const *drafts, size_t count)
{
    for (size_t at = 0; at < count; at++)
        drafts[at]->chosen = 0;
    struct bh_offer left = *offer;
    struct move moves[MOST_MOVES];
    size_t made = 0;
    size_t kept = 0;
    double gain = 0;
    double debt = 0;
    double best = worth(offer, 0, 0, 0);
    for (struct move move; made < MOST_MOVES && (move = best_move(&left, drafts, count)).draft;) {
        moves[made++] = move;
        left.drafts -= !move.draft->chosen;
        left.rows -= move.tokens;
        move.draft->chosen += move.tokens;
        gain += move.gain;
        debt += move.debt;
        double value = worth(offer, gain, offer->rows - left.rows, debt);
        if (value > best || !move.draft->wishes.adaptive) {
            best = value;
            kept = made;
        }
    }
    while (made-- > kept)
        moves[made].draft->chosen -= moves[made].tokens;
    return best;
}
