/* Floats as whole numbers of 16 bits that share a power of two. */
#ifndef ATTN_QUANTISE_AVX512_H
#define ATTN_QUANTISE_AVX512_H

#include "simd_avx512.h"

#include "core/kernels/generic/vector_math.h"

/* The power of two that takes the largest magnitude to bit `top`; NaN if that is not finite. It is
 * never infinite, since vscalefps would then turn NaN into a number. */
INLINE vec shared_power(const vec x[], int vectors, int top)
{
    __m512i largest = _mm512_setzero_si512();
    for (int v = 0; v < vectors; v++)
        largest = _mm512_max_epu32(largest, (__m512i)vec_abs(x[v]));
    largest = _mm512_set1_epi32((int)_mm512_reduce_max_epu32(largest));
    vec power = vec_max(vec_splat(-200), _mm512_getexp_ps((vec)largest));
    return vec_fma(power, vec_splat(0), power - (float)top);
}

/* Narrows an even number of vectors in place, and returns the power of two that they then lack. */
INLINE float to_integers(vec x[], int vectors, int top)
{
    vec power = shared_power(x, vectors, top);
    for (int v = 0; v < vectors; v += 2) {
        __m512i low = _mm512_cvtps_epi32(_mm512_scalef_ps(x[v], -power));
        __m512i high = _mm512_cvtps_epi32(_mm512_scalef_ps(x[v + 1], -power));
        x[v / 2] = (vec)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7),
                                                 _mm512_packs_epi32(low, high));
    }
    return power[0];
}

#endif
