/* The wide kernel with 16-bit integer products, for AVX-VNNI. */
#include "simd_avx2.h"

#define BLOCK_LINES 5 /* with 6, GCC 12 spills */

INLINE vec multiply_add(vec a, vec b, vec sum)
{
    add_dots_i16_vex(sum, a, b);
    return sum;
}

#include "core/kernels/generic/wide_int16.h"

const struct kernel wide_int16_avx2_vnni = WIDE_INT16_KERNEL("wide_int16_avx2_vnni");
