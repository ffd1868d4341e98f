/* Included before a kernel's source, so that AVX2 can run what was written for later instruction
 * sets. Their intrinsics become SIMDe's, and the few that Debian's lacks are done in two halves.
 * None is inlined, which would take long to compile. EMULATE_AVX512 chooses the wider vectors. */
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/shuffle.h>

#define EMULATED __attribute__((noinline, unused)) static

EMULATED __m256i emulated_dpbusd_256(__m256i sums, __m256i a, __m256i b)
{
    return simde_mm256_dpbusd_epi32(sums, a, b);
}

EMULATED __m512i emulated_dpbusd(__m512i sums, __m512i a, __m512i b)
{
    return simde_mm512_dpbusd_epi32(sums, a, b);
}

EMULATED __m512 emulated_fmadd(__m512 a, __m512 b, __m512 c)
{
    return simde_mm512_fmadd_ps(a, b, c);
}

EMULATED __m512i emulated_shuffle(__m512i table, __m512i indices)
{
    return simde_mm512_shuffle_epi8(table, indices);
}

EMULATED __m512i joined(__m256i low, __m256i high)
{
    return (__m512i){low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
}

#define IN_HALVES(convert, values)                           \
    joined((__m256i)convert(_mm256_castsi256_si128(values)), \
           (__m256i)convert(_mm256_extracti128_si256(values, 1)))

#define _mm256_dpbusd_avx_epi32 emulated_dpbusd_256
#define _mm512_dpbusd_epi32 emulated_dpbusd
#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_shuffle_epi8 emulated_shuffle
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_cvtph_ps(halves) ((__m512)IN_HALVES(_mm256_cvtph_ps, halves))
#define _mm512_cvtepu16_epi32(values) IN_HALVES(_mm256_cvtepu16_epi32, values)
#define _mm512_cvtepi8_epi32(bytes) \
    joined(_mm256_cvtepi8_epi32(bytes), _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8)))

#if defined(EMULATE_AVX512)
#define __AVX512F__ 1
#endif
