/* The wide kernel with 8-bit products, for AVX-512 VNNI. */
#include "simd_avx512.h"

enum { QUERY_ZERO = 128, QUERY_TOP = 127, WEIGHT_TOP = 255 };

INLINE vec multiply_add(vec a, vec b, vec sum)
{
    add_dots_u8_i8(sum, b, a);
    return sum;
}

#include "core/kernels/generic/wide_int8_products.h"

const struct kernel wide_int8_avx512 = WIDE_INT8_KERNEL("wide_int8_avx512");
