/* The wide kernel with 16-bit integer products, for AVX-512 VNNI. */
#include "simd_avx512.h"

INLINE vec multiply_add(vec a, vec b, vec sum)
{
    add_dots_i16(sum, a, b);
    return sum;
}

#include "core/kernels/generic/wide_int16.h"

const struct kernel wide_int16_avx512 = WIDE_INT16_KERNEL("wide_int16_avx512");
