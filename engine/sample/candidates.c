/* Ranks, cuts and draws from the set of candidates, in either of its two forms. */
#include "engine/sample/candidates.h"

#include <float.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "base/check.h"

enum {
    MOST_SORTED_BY_INSERTION = 96,
    DIGITS = 256,
};

static pthread_key_t set_key;
static pthread_once_t set_key_once = PTHREAD_ONCE_INIT;

static void release_scratch(struct bh_candidates *set)
{
    free(set->list);
    free(set->peaks);
    free(set->heap);
    free(set->masses);
    free(set->spare);
    free(set->saved);
    free(set->marks);
}

static void destroy_set(void *memory)
{
    struct bh_candidates *set = memory;
    release_scratch(set);
    free(set->matches.items);
    free(set);
}

static void create_set_key(void)
{
    BH_ASSERT(pthread_key_create(&set_key, destroy_set) == 0);
}

static size_t block_count(const struct bh_candidates *set)
{
    return bh_divide_up(set->size, BH_BLOCK);
}

/* Most of this memory is never touched, and so never committed. */
static struct bh_candidates *set_of_thread(size_t size)
{
    pthread_once(&set_key_once, create_set_key);
    struct bh_candidates *set = pthread_getspecific(set_key);
    if (!set) {
        set = bh_allocate(1, sizeof *set);
        BH_ASSERT(pthread_setspecific(set_key, set) == 0);
    }
    set->size = size;
    if (set->capacity >= size)
        return set;
    release_scratch(set);
    set->capacity = size;
    set->list = bh_allocate(size, sizeof *set->list);
    set->peaks = bh_allocate(block_count(set), sizeof *set->peaks);
    set->heap = bh_allocate(block_count(set), sizeof *set->heap);
    set->masses = bh_allocate(block_count(set), sizeof *set->masses);
    set->spare = bh_allocate(size, sizeof *set->spare);
    set->saved = bh_allocate(size, sizeof *set->saved);
    set->marks = bh_allocate(size, sizeof *set->marks);
    return set;
}

static void find_peak(struct bh_candidates *set)
{
    float peak = set->listed && set->count ? set->list[0].logit : -INFINITY;
    for (size_t block = 0; !set->listed && block < block_count(set); block += BH_BLOCK) {
        float highest = bh_block_peak(set->peaks + block, block_count(set) - block);
        peak = BH_MAX(peak, highest);
    }
    set->peak = peak;
}

static struct bh_candidates *open_row(float *logits, size_t size, bool may_have_gaps)
{
    struct bh_candidates *set = set_of_thread(size);
    set->logits = logits;
    set->listed = false;
    set->count = 0;
    if (!bh_row_peaks(logits, size, set->peaks) &&
        !(may_have_gaps && bh_row_is_below_infinity(logits, size)))
        return NULL;
    find_peak(set);
    return set->peak > -INFINITY ? set : NULL;
}

struct bh_candidates *bh_candidates_open(float *logits, size_t size)
{
    return open_row(logits, size, false);
}

struct bh_candidates *bh_candidates_open_best(float *logits, size_t size)
{
    return open_row(logits, size, true);
}

void bh_candidates_rescan(struct bh_candidates *set)
{
    bh_row_peaks(set->logits, set->size, set->peaks);
    find_peak(set);
}

/* Rises in the list's order. */
static uint64_t sort_key(struct bh_candidate candidate)
{
    float logit = candidate.logit + 0.0f; /* -0 ties with 0 */
    uint32_t bits;
    memcpy(&bits, &logit, sizeof bits);
    uint32_t falling = bits >> 31 ? bits : bits ^ 0x7FFFFFFF;
    return (uint64_t)falling << 32 | (uint32_t)candidate.id;
}

static void sort_by_digit(struct bh_candidates *set, size_t count, int shift)
{
    uint32_t starts[DIGITS + 1] = {0};
    for (size_t at = 0; at < count; at++)
        starts[(sort_key(set->list[at]) >> shift) % DIGITS + 1]++;
    for (size_t digit = 1; digit < DIGITS; digit++)
        starts[digit] += starts[digit - 1];
    struct bh_candidate *sorted = set->spare;
    for (size_t at = 0; at < count; at++)
        sorted[starts[(sort_key(set->list[at]) >> shift) % DIGITS]++] = set->list[at];
    set->spare = set->list;
    set->list = sorted;
}

static void sort(struct bh_candidates *set, size_t count, bool ids_rise)
{
    if (count > MOST_SORTED_BY_INSERTION) {
        for (int shift = ids_rise ? 32 : 0; shift < 64; shift += 8)
            sort_by_digit(set, count, shift);
        return;
    }
    for (size_t next = 1; next < count; next++) {
        struct bh_candidate moved = set->list[next];
        size_t at = next;
        for (; at > 0 && sort_key(set->list[at - 1]) > sort_key(moved); at--)
            set->list[at] = set->list[at - 1];
        set->list[at] = moved;
    }
}

static void restore_order(struct bh_candidates *set)
{
    size_t at = 1;
    while (at < set->count && sort_key(set->list[at - 1]) < sort_key(set->list[at]))
        at++;
    if (at < set->count)
        sort(set, set->count, false);
    find_peak(set);
}

void bh_candidates_begin_changes(struct bh_candidates *set)
{
    for (size_t at = 0; set->listed && at < set->count; at++)
        set->logits[set->list[at].id] = set->list[at].logit;
}

void bh_candidates_change(struct bh_candidates *set, int32_t token, float logit)
{
    size_t block = (size_t)token / BH_BLOCK;
    bool was_peak = set->logits[token] == set->peaks[block];
    set->logits[token] = logit;
    if (logit >= set->peaks[block])
        set->peaks[block] = logit;
    else if (was_peak)
        set->peaks[block] =
            bh_block_peak(set->logits + block * BH_BLOCK, set->size - block * BH_BLOCK);
}

void bh_candidates_end_changes(struct bh_candidates *set)
{
    if (!set->listed) {
        find_peak(set);
        return;
    }
    for (size_t at = 0; at < set->count; at++)
        set->list[at].logit = set->logits[set->list[at].id];
    restore_order(set);
}

void bh_candidates_scale(struct bh_candidates *set, float factor)
{
    if (set->listed) {
        for (size_t at = 0; at < set->count; at++)
            set->list[at].logit = bh_logit_limit(set->list[at].logit * factor);
        restore_order(set);
        return;
    }
    bh_row_scale(set->logits, set->size, factor);
    bh_row_scale(set->peaks, block_count(set), factor);
    find_peak(set);
}

/* Of the tokens that lie exactly on the floor, only the first `ties` are wanted. Padding in a
 * vocabulary gives thousands of them one logit. */
static size_t rank_from(struct bh_candidates *set, float floor, size_t ties)
{
    size_t count = 0;
    floor = floor > -FLT_MAX ? floor : -FLT_MAX;
    if (set->listed) {
        while (count < set->count && set->list[count].logit >= floor)
            count++;
        return count;
    }
    const float *logits = set->logits;
    for (size_t block = 0, blocks = block_count(set); block < blocks; block++) {
        if (set->peaks[block] < floor)
            continue;
        size_t end = BH_MIN((block + 1) * BH_BLOCK, set->size);
        for (size_t id = block * BH_BLOCK; id < end; id++) {
            if (__builtin_expect(logits[id] >= floor, 0)) {
                set->list[count++] = (struct bh_candidate){logits[id], (int32_t)id};
                if (logits[id] == floor && --ties == 0)
                    floor = nextafterf(floor, INFINITY);
            }
        }
    }
    sort(set, count, true);
    return count;
}

size_t bh_candidates_rank_above(struct bh_candidates *set, float floor)
{
    return rank_from(set, floor, SIZE_MAX);
}

/* The peak that is `count`th from the top: at least that many tokens reach it. */
static float floor_from_peaks(struct bh_candidates *set, size_t count)
{
    float *heap = set->heap; /* the highest so far, with the lowest of them at the root */
    for (size_t at = 0; at < count; at++)
        heap[at] = -INFINITY;
    for (size_t block = 0, blocks = block_count(set); block < blocks; block++) {
        float peak = set->peaks[block];
        if (peak <= heap[0])
            continue;
        size_t at = 0;
        for (size_t child = 1; child < count; at = child, child = 2 * child + 1) {
            child += child + 1 < count && heap[child + 1] < heap[child];
            if (heap[child] >= peak)
                break;
            heap[at] = heap[child];
        }
        heap[at] = peak;
    }
    return heap[0];
}

size_t bh_candidates_rank_best(struct bh_candidates *set, size_t count)
{
    if (set->listed || count == 0)
        return BH_MIN(count, set->count);
    float floor = count == 1 ? set->peak : floor_from_peaks(set, BH_MIN(count, block_count(set)));
    size_t found = rank_from(set, floor, count);
    /* More are wanted than there are blocks. */
    for (int step = 1; found < count && floor > -INFINITY; step *= 2) {
        floor = step <= 8 ? floor - (float)step : -INFINITY;
        found = bh_candidates_rank_above(set, floor);
    }
    return BH_MIN(found, count);
}

void bh_candidates_keep(struct bh_candidates *set, size_t start, size_t end)
{
    set->listed = true;
    set->count = end - start;
    if (start)
        memmove(set->list, set->list + start, set->count * sizeof *set->list);
    find_peak(set);
}

void bh_candidates_drop(struct bh_candidates *set, size_t count)
{
    if (set->listed) {
        bh_candidates_keep(set, count, set->count);
        return;
    }
    for (size_t at = 0; at < count; at++)
        bh_candidates_change(set, set->list[at].id, -INFINITY);
    find_peak(set);
}

struct bh_mass bh_candidates_mass(struct bh_candidates *set)
{
    struct bh_mass mass = {0};
    for (size_t at = 0; set->listed && at < set->count; at++) {
        double depth = (double)set->list[at].logit - set->peak;
        double weight = exp(depth);
        mass.total += weight;
        mass.weighted += weight * depth;
    }
    for (size_t block = 0; !set->listed && block < block_count(set); block++) {
        size_t start = block * BH_BLOCK;
        struct bh_mass part = {0};
        /* A whole vocabulary at this depth weighs less than a float can show beside the peak. */
        if (set->peaks[block] - set->peak > -32)
            part = bh_block_mass(set->logits + start, set->size - start, set->peak);
        set->masses[block] = part.total;
        mass.total += part.total;
        mass.weighted += part.weighted;
    }
    return mass;
}

struct bh_moments bh_candidates_moments(const struct bh_candidates *set)
{
    struct bh_moments moments = {0};
    for (size_t at = 0; set->listed && at < set->count; at++) {
        double depth = (double)set->list[at].logit - set->peak;
        moments.count++;
        moments.depths += depth;
        moments.squares += depth * depth;
    }
    for (size_t start = 0; !set->listed && start < set->size; start += BH_BLOCK) {
        struct bh_moments part =
            bh_block_moments(set->logits + start, set->size - start, set->peak);
        moments.count += part.count;
        moments.depths += part.depths;
        moments.squares += part.squares;
    }
    return moments;
}

double bh_candidates_normalizer(struct bh_candidates *set)
{
    return set->peak + log(bh_candidates_mass(set).total);
}

/* Where rounding leaves some of `mass` over, the last token that has any weight is taken. */
static struct bh_candidate draw_from_row(const struct bh_candidates *set, double mass)
{
    size_t chosen = 0;
    double within = 0;
    for (size_t block = 0; block < block_count(set) && mass >= 0; block++) {
        if (set->masses[block] > 0) {
            chosen = block;
            within = mass;
        }
        mass -= set->masses[block];
    }
    struct bh_candidate candidate = {0};
    size_t end = BH_MIN((chosen + 1) * BH_BLOCK, set->size);
    for (size_t id = chosen * BH_BLOCK; id < end && within >= 0; id++) {
        double weight = exp((double)set->logits[id] - set->peak);
        if (weight > 0)
            candidate = (struct bh_candidate){set->logits[id], (int32_t)id};
        within -= weight;
    }
    return candidate;
}

struct bh_candidate bh_candidates_draw(struct bh_candidates *set, double uniform)
{
    double mass = uniform * bh_candidates_mass(set).total;
    if (!set->listed)
        return draw_from_row(set, mass);
    for (size_t at = 0; at < set->count; at++) {
        mass -= exp((double)set->list[at].logit - set->peak);
        if (mass < 0)
            return set->list[at];
    }
    return set->list[0];
}
