/* The wide kernel with 16-bit integer products, for AVX2. */
#include "simd_avx2.h"

#define BLOCK_LINES 5 /* a multiply-add takes one more register */

INLINE vec multiply_add(vec a, vec b, vec sum)
{
    vec products; /* in one statement, or GCC 12 keeps many of these alive and spills the sums */
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
            : "+x"(sum), "=&x"(products)
            : "x"(a), "x"(b));
    return sum;
}

#include "core/kernels/generic/wide_int16.h"

const struct kernel wide_int16_avx2 = WIDE_INT16_KERNEL("wide_int16_avx2");
