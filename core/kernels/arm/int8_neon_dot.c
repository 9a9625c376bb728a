/* The wide kernel with 8-bit products, for sdot. Both its operands are signed, so weights keep
 * 7 bits. */
#include "simd_neon.h"

enum { QUERY_ZERO = 0, QUERY_TOP = 127, WEIGHT_TOP = 127 };

INLINE vec multiply_add(vec a, vec b, vec sum)
{
    return (vec)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}

#include "core/kernels/generic/wide_int8_products.h"

const struct kernel wide_int8_neon_dot = WIDE_INT8_KERNEL("wide_int8_neon_dot");
