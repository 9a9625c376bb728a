/* The wide kernel with 8-bit products, for AVX-VNNI. */
#include "simd_avx2.h"

enum { QUERY_ZERO = 128, QUERY_TOP = 127, WEIGHT_TOP = 255 };

INLINE vec multiply_add(vec a, vec b, vec sum)
{
    add_dots_u8_i8_vex(sum, b, a);
    return sum;
}

#include "core/kernels/generic/wide_int8_products.h"

const struct kernel wide_int8_avx2_vnni = WIDE_INT8_KERNEL("wide_int8_avx2_vnni");
