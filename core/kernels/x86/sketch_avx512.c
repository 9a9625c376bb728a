/* Reads sketches with AVX-512. Codes are so small that a run adds up in 16 bits. */
#include "simd_avx512.h"

INLINE uvec add_dots(uvec sum, uvec codes, uvec query)
{
    __m512i pairs = _mm512_maddubs_epi16((__m512i)codes, (__m512i)query);
    return (uvec)_mm512_add_epi16((__m512i)sum, pairs);
}

INLINE ivec total_dots(uvec sum)
{
    return (ivec)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1));
}

#include "core/kernels/generic/sketch_kernels.h"

const struct sketch_ops sketch_ops_avx512 = SKETCH_OPS;
