/* A register of floats, for the sources that are compiled once per instruction set. BH_VARIANT
 * names the set. Nothing here depends on an element's place in its vector, except the reductions.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "engine/cpu/forms.h"
#include "engine/format/half.h"
#include "engine/format/panel.h"

#define BH_JOIN(name, variant) name##_##variant
#define BH_EXPAND_AND_JOIN(name, variant) BH_JOIN(name, variant)
#define BH_FOR_VARIANT(name) BH_EXPAND_AND_JOIN(name, BH_VARIANT)

/* Compilers keep a vector that is wider than the registers in memory. */
enum {
#if defined(__AVX512F__)
    LANES = 16,
#elif defined(__AVX2__)
    LANES = 8,
#else
    LANES = 4,
#endif
    PANEL_VECTORS = BH_PANEL_ROWS / LANES,
};

typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t lane_bits __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t words __attribute__((vector_size(LANES * sizeof(float))));

BH_TEMPLATE lanes lanes_of(float value)
{
    return value - (lanes){0}; /* which, unlike a sum, changes not even -0 */
}

BH_TEMPLATE lanes lanes_load(const void *floats)
{
    lanes values;
    memcpy(&values, floats, sizeof values);
    return values;
}

/* Up to a vector of floats, and `padding` after them. */
BH_TEMPLATE lanes lanes_load_some(const float *floats, size_t count, float padding)
{
    if (__builtin_expect(count >= LANES, 1))
        return lanes_load(floats);
    float padded[LANES];
    for (size_t at = 0; at < LANES; at++)
        padded[at] = at < count ? floats[at] : padding;
    return lanes_load(padded);
}

BH_TEMPLATE void lanes_store_some(float *floats, size_t count, lanes values)
{
    if (__builtin_expect(count >= LANES, 1)) {
        memcpy(floats, &values, sizeof values);
        return;
    }
    for (size_t at = 0; at < count; at++)
        floats[at] = values[at];
}

/* a * b + c, fused where the instruction set can. */
BH_TEMPLATE lanes lanes_multiply_add(lanes a, lanes b, lanes c)
{
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

BH_TEMPLATE lanes lanes_choose(lane_bits condition, lanes if_true, lanes if_false)
{
    return (lanes)((condition & (lane_bits)if_true) | (~condition & (lane_bits)if_false));
}

/* These two give b if either is a NaN. */
BH_TEMPLATE lanes lanes_larger(lanes a, lanes b)
{
#if defined(__AVX2__) && !defined(__AVX512F__)
    return _mm256_max_ps(a, b);
#else
    return lanes_choose(a > b, a, b);
#endif
}

BH_TEMPLATE lanes lanes_smaller(lanes a, lanes b)
{
#if defined(__AVX2__) && !defined(__AVX512F__)
    return _mm256_min_ps(a, b);
#else
    return lanes_choose(a < b, a, b);
#endif
}

BH_TEMPLATE float lanes_sum(lanes v)
{
    float sums[LANES];
    memcpy(sums, &v, sizeof v);
    BH_UNROLLED (round, __builtin_ctz(LANES)) {
        int half = LANES / 2 >> round;
        BH_UNROLLED (at, half)
            sums[at] += sums[at + half];
    }
    return sums[0];
}

BH_TEMPLATE lanes lanes_from_halves(const void *halves)
{
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256(halves));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(_mm_loadu_si128(halves));
#elif defined(__aarch64__)
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(halves)));
#else
    lanes values;
    for (int at = 0; at < LANES; at++)
        values[at] = bh_float_from_half(((const uint16_t *)halves)[at]);
    return values;
#endif
}

BH_TEMPLATE lane_bits lane_bits_from_uint16(const void *values)
{
#if defined(__AVX512F__)
    return (lane_bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256(values));
#elif defined(__AVX2__)
    return (lane_bits)_mm256_cvtepu16_epi32(_mm_loadu_si128(values));
#elif defined(__aarch64__)
    return (lane_bits)vmovl_u16(vreinterpret_u16_u8(vld1_u8(values)));
#else
    uint16_t narrow __attribute__((vector_size(LANES * sizeof(uint16_t))));
    memcpy(&narrow, values, sizeof narrow);
    return __builtin_convertvector(narrow, lane_bits);
#endif
}

BH_TEMPLATE lanes lanes_from_bf16(const void *halves)
{
    return (lanes)((words)lane_bits_from_uint16(halves) << 16);
}

/* The bytes are signed. */
BH_TEMPLATE lane_bits lane_bits_from_bytes(const void *bytes)
{
#if defined(__AVX512F__)
    return (lane_bits)_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes));
#elif defined(__AVX2__)
    return (lane_bits)_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes));
#elif defined(__aarch64__)
    uint32_t four;
    memcpy(&four, bytes, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(four)))));
#else
    int8_t narrow __attribute__((vector_size(LANES)));
    memcpy(&narrow, bytes, sizeof narrow);
    return __builtin_convertvector(narrow, lane_bits);
#endif
}

BH_TEMPLATE void lanes_to_halves(lanes values, uint16_t *halves)
{
#if defined(__AVX2__) && !defined(__AVX512F__)
    _mm_storeu_si128((__m128i *)halves, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
    vst1_u16(halves, vreinterpret_u16_f16(vcvt_f16_f32(values)));
#else
    for (int at = 0; at < LANES; at++)
        halves[at] = bh_half_from_float(values[at]);
#endif
}

/* e^x to two units in the last place, held at e^88 above. It is 0 below e^-60, so that no product
 * with it is subnormal, which some CPUs take a hundred cycles for. A NaN stays one. */
BH_TEMPLATE lanes lanes_exp(lanes x)
{
    lane_bits vanishes = x < -60.0F;
    x = lanes_smaller(lanes_of(88.0F), x);

    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits. */
    lanes shifted = lanes_multiply_add(x, lanes_of(1.44269504F), lanes_of(0x1.8p23F + 127));
    lanes n = shifted - (0x1.8p23F + 127);
    lanes r = lanes_multiply_add(n, lanes_of(-0.693359375F), x);
    r = lanes_multiply_add(n, lanes_of(2.12194440e-4F), r);

    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    lanes series = lanes_of(1.0F / 5040);
    BH_UNROLLED (at, 7)
        series = lanes_multiply_add(series, r, lanes_of(taylor[at]));

    lanes power_of_two = (lanes)((words)shifted << 23);
    return (lanes)(~vanishes & (lane_bits)(series * power_of_two));
}
