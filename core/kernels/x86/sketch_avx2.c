/* Reads sketches with AVX2. Codes are so small that a run adds up in 16 bits. */
#include "simd_avx2.h"

INLINE uvec add_dots(uvec sum, uvec codes, uvec query)
{
    add_i16(sum, _mm256_maddubs_epi16((__m256i)codes, (__m256i)query));
    return sum;
}

INLINE ivec total_dots(uvec sum)
{
    return (ivec)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1));
}

#include "core/kernels/generic/sketch_kernels.h"

const struct sketch_ops sketch_ops_avx2 = SKETCH_OPS;
