// A workgroup for each row. Each expert finds its own place by counting those above it. The order
// is total, so even NaNs give `used` different experts.
#version 460
#define ARGUMENTS bh_route_arguments
#include "shaders/common.glsl"

#include "shaders/activation.glsl"
#include "shaders/reduce.glsl"

shared float scores[BH_MOST_EXPERTS];
shared uint ranks[BH_MOST_EXPERTS];
shared uint others[BH_MOST_EXPERTS]; // for each group its rank; later the chosen experts

// Among the `count` ranks from `first` on.
uint place_of(uint at, uint first, uint count)
{
    uint own = ranks[at];
    uint above = 0;
    for (uint other = first; other < first + count; other++)
        above += uint(ranks[other] > own || (ranks[other] == own && other < at));
    return above;
}

void score(uint row, uint thread, uint experts)
{
    float highest = -1e30;
    float total = 0;
    if (op.is_sigmoid == 0) {
        for (uint at = thread; at < experts; at += THREADS)
            highest = max(highest, load(op.logits, row, at));
        highest = max_of_all(highest);
        for (uint at = thread; at < experts; at += THREADS)
            total += exp(load(op.logits, row, at) - highest);
        total = sum_of_all(total);
    }
    for (uint at = thread; at < experts; at += THREADS) {
        float logit = load(op.logits, row, at);
        float value = op.is_sigmoid != 0 ? sigmoid(logit) : exp(logit - highest) / total;
        scores[at] = value;
        // Logits have the scores' order, and a driver's exp() may be too coarse to keep it.
        ranks[at] = ordered(op.bias != 0 ? value + Floats(op.bias).at[at] : logit);
    }
    barrier();
}

void drop_groups(uint thread, uint experts)
{
    uint size = experts / op.groups;
    for (uint at = thread; at < experts; at += THREADS) {
        bool counts = place_of(at, at / size * size, size) < op.group_rank_size;
        others[at] = floatBitsToUint(counts ? scores[at] + load_or(op.bias, at, 0) : 0);
    }
    barrier();
    for (uint first = thread * size; first < experts; first += THREADS * size) {
        float sum = 0;
        for (uint at = first; at < first + size; at++)
            sum += uintBitsToFloat(others[at]);
        others[first] = ordered(sum);
    }
    barrier();
    for (uint at = thread; at < experts; at += THREADS) {
        uint own = at / size * size;
        uint above = 0;
        for (uint other = 0; other < experts; other += size)
            above += uint(others[other] > others[own] ||
                          (others[other] == others[own] && other < own));
        if (above >= op.groups_used)
            ranks[at] = 0;
    }
    barrier();
}

void main()
{
    uint row = group_number();
    uint thread = thread_number();
    uint experts = op.logits.width;
    uint used = op.result.width / 2;
    score(row, thread, experts);
    if (op.groups > 1)
        drop_groups(thread, experts);

    float chosen = 0;
    for (uint at = thread; at < experts; at += THREADS) {
        uint place = place_of(at, 0, experts);
        if (place < used) {
            others[place] = at;
            chosen += scores[at];
        }
    }
    barrier();
    float scale = op.normalizes != 0 ? op.scale / sum_of_all(chosen) : op.scale;
    for (uint place = thread; place < used; place += THREADS) {
        uint expert = others[place];
        store(op.result, row, place, float(expert));
        store(op.result, row, used + place,
              scores[expert] * scale * load_or(op.expert_scales, expert, 1));
    }
}
