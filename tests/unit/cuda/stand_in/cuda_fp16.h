/* The stand-in's F16, which is only stored and converted. */
#pragma once

#include "engine/format/half.h"

struct __half {
    uint16_t bits;
};

struct __half2_raw {
    uint16_t x, y;
};

inline __half __ushort_as_half(unsigned short bits)
{
    return {bits};
}

inline float __half2float(__half value)
{
    return bh_float_from_half(value.bits);
}

inline __half __float2half_rn(float value)
{
    return {bh_half_from_float(value)};
}

/* Not inline, since kernels unroll it by the hundred. */
__half2_raw __floats2half2_rn(float low, float high);
