// A workgroup finds one row's BH_MOST_BEST largest logits, mostly in two passes. The first gives
// each thread's largest, and that many of those set a bar. The second collects what reaches it.
#version 460
#define ARGUMENTS bh_best_arguments
#include "shaders/common.glsl"

const uint ROOM = 1024; // at least THREADS

// A logit and then its token's complement, so that no two are equal and the first wins.
shared uint64_t keys[ROOM];
shared uint64_t bar;
shared uint collected;

// Eight at a time, since one workgroup has little else to hide a load's latency with.
void read_keys(uint first, out uint64_t read[8])
{
    [[unroll]] for (uint at = 0; at < 8; at++) {
        uint token = first + at * THREADS;
        uint rank = ordered(load(op.logits, group_number(), min(token, op.logits.width - 1)));
        read[at] = token < op.logits.width ? packUint2x32(uvec2(~token, rank)) : 0ul;
    }
}

uint place_of(uint64_t key, uint count)
{
    uint above = 0;
    for (uint other = 0; other < count; other++)
        above += uint(keys[other] > key);
    return above;
}

void main()
{
    uint thread = gl_LocalInvocationID.x;
    uint64_t read[8];
    uint64_t largest = 0;
    for (uint first = thread; first < op.logits.width; first += 8 * THREADS) {
        read_keys(first, read);
        [[unroll]] for (uint at = 0; at < 8; at++)
            largest = max(largest, read[at]);
    }
    keys[thread] = largest;
    barrier();

    // If too many reach the bar, those that found room set a higher one.
    uint count = THREADS;
    do {
        count = min(count, ROOM);
        for (uint at = thread; at < count; at += THREADS)
            if (place_of(keys[at], count) == BH_MOST_BEST - 1)
                bar = keys[at];
        barrier();
        if (thread == 0)
            collected = 0;
        barrier();
        uint64_t least = bar;
        for (uint first = thread; first < op.logits.width; first += 8 * THREADS) {
            read_keys(first, read);
            [[unroll]] for (uint at = 0; at < 8; at++) {
                uint place = read[at] >= least ? atomicAdd(collected, 1) : ROOM;
                if (place < ROOM)
                    keys[place] = read[at];
            }
        }
        barrier();
        count = collected;
    } while (count > ROOM);

    for (uint at = thread; at < count; at += THREADS) {
        uint place = place_of(keys[at], count);
        uint token = ~uint(keys[at]);
        if (place < BH_MOST_BEST)
            OutWords2(op.candidates).at[group_number() * BH_MOST_BEST + place] =
                uvec2(token, floatBitsToUint(load(op.logits, group_number(), token)));
    }
}
