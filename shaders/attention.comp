// Flash-style attention. A query is one head of one row. A workgroup takes QUADS times four queries
// that share a head of the slot, so that each key and value is fetched once for them all, and goes
// through its split of the tokens in rounds, with a running softmax. A component of a vector is a
// query, and LANES threads work on each quad:
//
//     scores   KEY_LANES of them share four tokens, and take turns at their octets
//     values   VALUE_LANES of them take an octet each, and PHASES such teams share the tokens
#version 460
#define ARGUMENTS bh_attention_arguments
#include "shaders/common.glsl"

#include "shaders/activation.glsl"
#include "shaders/reduce.glsl"

#include "shaders/cache.glsl"

const uint LANES = THREADS / QUADS;
const uint FOURS = LANES / KEY_LANES; // of tokens, in a round
const uint PHASES = LANES / VALUE_LANES;
const uint SLICES = (VALUE_OCTETS + VALUE_LANES - 1) / VALUE_LANES; // each a workgroup's
const float UNSEEN = -1e30;

shared vec4 queries[QUERIES_FIT != 0 ? 8 * QUADS * KEY_OCTETS : 1]; // [element][quad][octet]
shared vec4 weights[4 * QUADS * FOURS];                             // [token][quad][four]
shared uint64_t pages[FOURS];

uint quad;
uint lane;
uvec4 rows;
uvec4 heads;
uvec4 indexes;
uvec4 starts;
uvec4 ends;
vec4 scales;
vec4 slopes;

vec4 highest;
vec4 total;
vec4 sums[8];

uvec2 span_of(Row row)
{
    if (LOCAL != 0)
        return uvec2(row.span_start, row.span_end);
    if (TABLE == BH_GPU_TRANSIENT_TABLE)
        return uvec2(0, Sequences(op.sequences).at[row.sequence].row_count);
    return uvec2(WINDOW != 0 ? row.index + 1 - min(WINDOW, row.index + 1) : 0, row.index + 1);
}

// The sink is a token of the first split.
void start_queries(uint split)
{
    [[unroll]] for (uint at = 0; at < 4; at++) {
        Row row = Rows(op.rows).at[rows[at]];
        uvec2 span = span_of(row);
        indexes[at] = row.index;
        starts[at] = span.x;
        ends[at] = span.y;
        scales[at] = op.scale;
        if (SHARPENING != 0)
            scales[at] *= 1 + uintBitsToFloat(SHARPENING) * log(1.0 + row.index / max(PERIOD, 1));
        slopes[at] = load_or(op.slopes, heads[at], 0);
        highest[at] = split == 0 ? load_or(op.sinks, heads[at], UNSEEN) : UNSEEN;
    }
    total = vec4(split == 0 && op.sinks != 0 && lane == 0 ? 1 : 0);
    [[unroll]] for (uint at = 0; at < 8; at++)
        sums[at] = vec4(0);
}

vec4 fetch_query(uint element)
{
    vec4 query;
    [[unroll]] for (uint at = 0; at < 4; at++)
        query[at] = load(op.q, rows[at], heads[at] * KEY_WIDTH + min(element, KEY_WIDTH - 1));
    return element < KEY_WIDTH ? query : vec4(0);
}

uint query_place(uint octet, uint element)
{
    return (element * QUADS + quad) * KEY_OCTETS + octet;
}

// Tokens outside `seen` may never have been written, so their neighbours stand in for them.
mat4 multiply_keys(uint64_t page, uint first, uvec2 seen)
{
    mat4 scores = mat4(0);
    [[dont_unroll]] for (uint octet = lane % KEY_LANES; octet < KEY_OCTETS; octet += KEY_LANES) {
        mat2x4 keys[4];
        [[unroll]] for (uint at = 0; at < 4; at++)
            keys[at] = read_octet(KEYS, page, clamp(first + at, seen.x, seen.y - 1), octet);
        [[unroll]] for (uint element = 0; element < 8; element++) {
            vec4 query = QUERIES_FIT != 0 ? queries[query_place(octet, element)]
                                          : fetch_query(8 * octet + element);
            [[unroll]] for (uint at = 0; at < 4; at++)
                scores[at] = fma(query, vec4(keys[at][element / 4][element % 4]), scores[at]);
        }
    }
    return scores;
}

// Turns the scores of four tokens into weights, and scales what earlier rounds gave.
mat4 weigh(mat4 scores, uint first)
{
    bvec4 is_seen[4];
    vec4 best = highest;
    [[unroll]] for (uint at = 0; at < 4; at++) {
        vec4 score = reduce_in_subgroup(scores[at], 1, KEY_LANES, false) * scales;
        float cap = uintBitsToFloat(SOFT_CAP);
        [[unroll]] for (uint query = 0; query < 4; query++)
            score[query] = SOFT_CAP != 0 ? cap * safe_tanh(score[query] / cap) : score[query];
        score -= slopes * abs(vec4(ivec4(indexes - (first + at))));
        is_seen[at] = lessThan(first + at - starts, ends - starts);
        scores[at] = mix(vec4(UNSEEN), score, is_seen[at]);
        best = max(best, scores[at]);
    }
    best = reduce(best, KEY_LANES, LANES, true);
    vec4 fading = exp(highest - best);
    highest = best;
    total *= fading;
    [[unroll]] for (uint at = 0; at < 8; at++)
        sums[at] *= fading;
    [[unroll]] for (uint at = 0; at < 4; at++) {
        scores[at] = mix(vec4(0), exp(scores[at] - best), is_seen[at]);
        total += lane % KEY_LANES == 0 ? scores[at] : vec4(0);
    }
    return scores;
}

void add_values(uint four, uint first, uvec2 seen, uint octet)
{
    [[unroll]] for (uint at = 0; at < 4; at++) {
        mat2x4 value =
            read_octet(VALUES, pages[four], clamp(first + at, seen.x, seen.y - 1), octet);
        vec4 weight = weights[(at * QUADS + quad) * FOURS + four];
        [[unroll]] for (uint element = 0; element < 8; element++)
            sums[element] = fma(weight, vec4(value[element / 4][element % 4]), sums[element]);
    }
}

// `octet` is past the last for a thread that has none.
void attend(uint table, uint head, uvec2 seen, uint split, uint octet, bool has_queries)
{
    uint start = seen.x / 4 * 4;
    uint share = divide_up(divide_up(seen.y - start, op.splits), 4 * FOURS) * 4 * FOURS;
    uint end = min(seen.y, start + (split + 1) * share);
    for (uint round = start + split * share; round < end; round += 4 * FOURS) {
        uint own = lane / KEY_LANES;
        uint first = round + 4 * own;
        uint64_t page = find_head(table, min(first, end - 1), head);
        mat4 scores = mat4(0);
        if (has_queries && first < end)
            scores = multiply_keys(page, first, seen);
        scores = weigh(scores, first);

        barrier();
        if (lane % KEY_LANES == 0) {
            [[unroll]] for (uint at = 0; at < 4; at++)
                weights[(at * QUADS + quad) * FOURS + own] = scores[at];
            if (quad == 0)
                pages[own] = page;
        }
        barrier();
        uint fours =
            has_queries && octet < VALUE_OCTETS ? min(FOURS, divide_up(end - round, 4)) : 0;
        for (uint four = lane / 4 % PHASES; four < fours; four += PHASES)
            add_values(four, round + 4 * four, seen, octet);
    }
}

// `partial` is that of the quad's first query. The loops rotate what they work on: an index that
// varies would move it out of registers, and unrolling them multiplies the time to compile.
void finish(uint count, uint octet, uint partial)
{
    total = reduce(total, 1, LANES, false);
    [[dont_unroll]] for (uint turn = 0; turn < 8 && PHASES > 1; turn++) {
        vec4 sum = reduce(sums[0], 4, 4 * PHASES, false);
        [[unroll]] for (uint at = 0; at < 7; at++)
            sums[at] = sums[at + 1];
        sums[7] = sum;
    }
    if (lane / 4 % PHASES != 0)
        return;
    [[dont_unroll]] for (uint query = 0; query < count; query++) {
        OutFloats target =
            OutFloats(op.result.address + 4 * (rows.x * op.result.stride + heads.x * VALUE_WIDTH));
        float factor = 1 / total.x;
        if (op.splits > 1) {
            uint64_t place = op.partials + 4 * (partial + query * op.splits) * (2 + VALUE_WIDTH);
            if (lane == 0) {
                OutFloats(place).at[0] = highest.x;
                OutFloats(place).at[1] = total.x;
            }
            target = OutFloats(place + 8);
            factor = 1;
        }
        [[unroll]] for (uint at = 0; at < 8; at++) {
            if (8 * octet + at < VALUE_WIDTH)
                target.at[8 * octet + at] = sums[at].x * factor;
            sums[at] = sums[at].yzwx;
        }
        rows = rows.yzwx;
        heads = heads.yzwx;
        highest = highest.yzwx;
        total = total.yzwx;
    }
}

void main()
{
    uint number = group_number();
    uint first_query = 4 * QUADS * take_digit(number, divide_up(op.queries, 4 * QUADS));
    uint slice = take_digit(number, SLICES);
    uint split = take_digit(number, op.splits);
    uint head = number % HEADS;
    uvec2 tile = Words2(op.tiles).at[number / HEADS];
    uint end_query = min(tile.y * SHARING, first_query + 4 * QUADS);
    if (first_query >= end_query)
        return;

    quad = thread_number() / LANES;
    lane = thread_number() % LANES;
    uint own_query = first_query + 4 * quad;
    uvec4 own = min(own_query + uvec4(0, 1, 2, 3), end_query - 1);
    rows = tile.x + own / SHARING;
    heads = head * SHARING + own % SHARING;
    start_queries(split);
    if (QUERIES_FIT != 0) {
        for (uint element = lane; element < 8 * KEY_OCTETS; element += LANES)
            queries[query_place(element / 8, element % 8)] = fetch_query(element);
        barrier();
    }

    Row first_row = Rows(op.rows).at[tile.x + first_query / SHARING];
    uvec2 seen = uvec2(span_of(first_row).x,
                       span_of(Rows(op.rows).at[tile.x + (end_query - 1) / SHARING]).y);
    uint octet = slice * VALUE_LANES + lane / (4 * PHASES) * 4 + lane % 4;
    attend(Sequences(op.sequences).at[first_row.sequence].page_table[TABLE], head, seen, split,
           octet, own_query < end_query);
    finish(min(4, end_query - min(own_query, end_query)), octet,
           (number * op.queries + own_query) * op.splits + split);
}
