/* What kernels need in order to be templates over the forms of the quantized types. */
#pragma once

#include "engine/format/forms.h"

typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));

#define BH_TEMPLATE static inline __attribute__((always_inline))
/* Loops over registers, whose bounds are constants once a template is instantiated. */
#define BH_UNROLLED(index, count) \
    _Pragma("GCC unroll 32") for (int(index) = 0; (index) < (count); (index)++)
