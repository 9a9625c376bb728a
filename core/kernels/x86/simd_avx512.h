/* AVX-512 F, BW, DQ and VL. See simd.h. */
#ifndef ATTN_SIMD_AVX512_H
#define ATTN_SIMD_AVX512_H

#define LANES     16
#define REGISTERS 32

#include "core/kernels/generic/simd.h"
#include "intrinsics.h"

INLINE vec vec_splat(float x)
{
    return _mm512_set1_ps(x);
}
INLINE vec in_register(vec x)
{
    return x;
}
INLINE vec vec_fma(vec a, vec b, vec c)
{
    return _mm512_fmadd_ps(a, b, c);
}
INLINE vec vec_max(vec a, vec b)
{
    return _mm512_max_ps(a, b);
}
INLINE vec vec_sqrt(vec x)
{
    return _mm512_sqrt_ps(x);
}
INLINE vec vec_min(vec a, vec b)
{
    return _mm512_min_ps(a, b);
}

INLINE vec vec_keep(vec x, uvec words, uvec bits)
{
    return _mm512_mask_mov_ps(vec_splat(-INFINITY),
                              _mm512_test_epi32_mask((__m512i)words, (__m512i)bits), x);
}

INLINE unsigned vec_reaches(vec x, vec floor)
{
    return _mm512_cmp_ps_mask(x, floor, _CMP_NLT_UQ);
}

INLINE vec vec_zip_low(vec a, vec b)
{
    return _mm512_permutex2var_ps(
        a, (__m512i)(ivec){0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, b);
}

INLINE vec vec_zip_high(vec a, vec b)
{
    return _mm512_permutex2var_ps(
        a, (__m512i)(ivec){8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31}, b);
}

INLINE quad vec_sum4(vec a, vec b, vec c, vec d)
{
    vec ac = _mm512_unpacklo_ps(a, c) + _mm512_unpackhi_ps(a, c);
    vec bd = _mm512_unpacklo_ps(b, d) + _mm512_unpackhi_ps(b, d);
    vec all = _mm512_unpacklo_ps(ac, bd) + _mm512_unpackhi_ps(ac, bd);
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
}

/* vreduceps gives 0 for -inf, and vscalefps takes the floor itself. */
INLINE vec vec_exp2_split(vec *t)
{
    return _mm512_reduce_ps(*t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
INLINE vec vec_exp2_join(vec x, vec t)
{
    return _mm512_scalef_ps(x, t);
}

INLINE vec vec_load_f16(const void *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}
INLINE vec vec_load_bf16(const void *from)
{
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)) << 16);
}
INLINE vec vec_load_i8(const void *from)
{
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
}
INLINE half_vec vec_load_i8_halves(const void *from)
{
    const int8_t *b = from; /* GCC makes one instruction of this */
    return (half_vec){b[0], b[1], b[2],  b[3],  b[4],  b[5],  b[6],  b[7],
                      b[8], b[9], b[10], b[11], b[12], b[13], b[14], b[15]};
}
INLINE void vec_store_f16(void *to, vec x)
{
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vec_store_f64(void *to, vec x)
{
    _mm512_storeu_pd(to, _mm512_cvtps_pd(_mm512_castps512_ps256(x)));
    _mm512_storeu_pd((char *)to + sizeof x, _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)));
}

#endif
