/* What kernels need in order to be templates over the forms of the quantized types. */
#pragma once

#include "engine/format/forms.h"

typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));

#define BH_TEMPLATE static inline __attribute__((always_inline))
/* Loops over registers, whose bounds are constants once a template is instantiated. */
#define BH_UNROLLED(index, count) BH_UNROLL_FULLY for (int(index) = 0; (index) < (count); (index)++)
#if defined(__clang__) /* which, given a count, leaves tiles' sums in memory, at half the speed */
#define BH_UNROLL_FULLY _Pragma("clang loop unroll(full)")
#else
#define BH_UNROLL_FULLY _Pragma("GCC unroll 32")
#endif
