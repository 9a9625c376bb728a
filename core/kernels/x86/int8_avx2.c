/* The wide kernel with 8-bit products, for AVX2. vpmaddubsw adds two products in 16 bits and would
 * saturate, so queries and weights keep 7 bits. */
#include "simd_avx2.h"

enum { QUERY_ZERO = 64, QUERY_TOP = 64, WEIGHT_TOP = 128 };

#define BLOCK_LINES 4 /* a multiply-add takes two more registers */

INLINE vec multiply_add(vec a, vec b, vec sum)
{
    __m256i pairs = _mm256_maddubs_epi16((__m256i)b, (__m256i)a);
    return (vec)((uvec)sum + (uvec)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

#include "core/kernels/generic/wide_int8_products.h"

const struct kernel wide_int8_avx2 = WIDE_INT8_KERNEL("wide_int8_avx2");
