/* Sums of the lanes of sixteen vectors, four at a time. With ATTN_I8 the lanes hold int32s. */
#ifndef ATTN_SUMS_AVX512_H
#define ATTN_SUMS_AVX512_H

#include "simd_avx512.h"

INLINE vec add(attn_dtype dtype, vec a, vec b)
{
    if (dtype == ATTN_I8)
        return (vec)((uvec)a + (uvec)b);
    return a + b;
}

/* In each quarter, the sums of that quarter of x[0] to x[3]. */
INLINE vec sum_in_quarters(attn_dtype dtype, const vec x[4])
{
    vec even = add(dtype, _mm512_unpacklo_ps(x[0], x[2]), _mm512_unpackhi_ps(x[0], x[2]));
    vec odd = add(dtype, _mm512_unpacklo_ps(x[1], x[3]), _mm512_unpackhi_ps(x[1], x[3]));
    return add(dtype, _mm512_unpacklo_ps(even, odd), _mm512_unpackhi_ps(even, odd));
}

/* In quarter i, the sum of the quarters of x[i]. */
INLINE vec sum_of_quarters(attn_dtype dtype, const vec x[4])
{
    vec low =
        add(dtype, _mm512_shuffle_f32x4(x[0], x[1], 0x88), _mm512_shuffle_f32x4(x[0], x[1], 0xdd));
    vec high =
        add(dtype, _mm512_shuffle_f32x4(x[2], x[3], 0x88), _mm512_shuffle_f32x4(x[2], x[3], 0xdd));
    return add(dtype, _mm512_shuffle_f32x4(low, high, 0x88), _mm512_shuffle_f32x4(low, high, 0xdd));
}

#endif
