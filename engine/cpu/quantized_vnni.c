/* Quantized matrices with vpdpbusd, in vectors of 256 bits (AVX-VNNI) or of 512 (AVX-512 VNNI).
 *
 * It takes four or five cycles, on two ports, so a tile needs about ten sums. With 256 bits, six
 * tokens have twelve, which leaves registers for a line and an input. With 512, a line is one
 * vector, and eight tokens keep both their integer and their float sums in registers. */
#include "engine/cpu/lanes.h"

#define SIGNED_CODES 0
#define PAIRED_STEPS 0
#define TILE_TOKENS 6
#define WIDE_TOKENS (LANES == 16 ? 8 : 0)

BH_TEMPLATE words look_up(sixteen_bytes table, words bytes)
{
#if defined(__AVX512F__)
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)bytes);
#else
    return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)bytes);
#endif
}

/* Broadcasting from memory costs no more than loading, so nothing is loaded ahead. */
struct quad {
    const uint8_t *bytes;
};

BH_TEMPLATE struct quad load_quad(const uint8_t *bytes)
{
    return (struct quad){bytes};
}

BH_TEMPLATE lane_bits add_step(lane_bits sums, words codes, struct quad quad, int step)
{
    int32_t four;
    memcpy(&four, quad.bytes + step * sizeof four, sizeof four);
    lane_bits inputs = (lane_bits){0} + four;
#if defined(__AVX512F__)
    return (lane_bits)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
#else
    return (lane_bits)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)inputs);
#endif
}

#include "engine/cpu/dot_tiles.h"
