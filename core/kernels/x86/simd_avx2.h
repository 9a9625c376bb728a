/* AVX2 with FMA and F16C. See simd.h. */
#ifndef ATTN_SIMD_AVX2_H
#define ATTN_SIMD_AVX2_H

#define LANES     8
#define REGISTERS 16

#include "core/kernels/generic/simd.h"
#include "intrinsics.h"

INLINE vec vec_splat(float x)
{
    return _mm256_set1_ps(x);
}
INLINE vec in_register(vec x)
{
    __asm__ volatile("" : "+x"(x));
    return x;
}
INLINE vec vec_fma(vec a, vec b, vec c)
{
    return _mm256_fmadd_ps(a, b, c);
}
INLINE vec vec_max(vec a, vec b)
{
    return _mm256_max_ps(a, b);
}
INLINE vec vec_sqrt(vec x)
{
    return _mm256_sqrt_ps(x);
}
INLINE vec vec_min(vec a, vec b)
{
    return _mm256_min_ps(a, b);
}

INLINE vec vec_keep(vec x, uvec words, uvec bits)
{
    return _mm256_blendv_ps(x, vec_splat(-INFINITY), (vec)((words & bits) == 0));
}

INLINE unsigned vec_reaches(vec x, vec floor)
{
    return (unsigned)_mm256_movemask_ps(_mm256_cmp_ps(x, floor, _CMP_NLT_UQ));
}

INLINE vec vec_zip_low(vec a, vec b)
{
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x20);
}
INLINE vec vec_zip_high(vec a, vec b)
{
    return _mm256_permute2f128_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b), 0x31);
}

INLINE quad vec_sum4(vec a, vec b, vec c, vec d)
{
    vec ab = _mm256_blend_ps(a, b, 0xaa) + _mm256_permute_ps(_mm256_blend_ps(b, a, 0xaa), 0xb1);
    vec cd = _mm256_blend_ps(c, d, 0xaa) + _mm256_permute_ps(_mm256_blend_ps(d, c, 0xaa), 0xb1);
    vec all = _mm256_blend_ps(ab, cd, 0xcc) + _mm256_shuffle_ps(ab, cd, 0x4e);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

INLINE vec vec_exp2_split(vec *t)
{
    vec bounded = vec_max(vec_splat(-127), *t);
    *t = _mm256_floor_ps(bounded);
    return bounded - *t;
}

INLINE vec vec_exp2_join(vec x, vec t)
{
    return x * (vec)(((uvec)_mm256_cvttps_epi32(t) + 127) << 23);
}

INLINE vec vec_load_f16(const void *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}
INLINE vec vec_load_bf16(const void *from)
{
    /* The load itself fills both halves, so one shuffle does it all. */
    const uvec places = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                         0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)),
                                    (__m256i)places);
}
INLINE vec vec_load_i8(const void *from)
{
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}
INLINE half_vec vec_load_i8_halves(const void *from)
{
    return (half_vec)_mm_cvtepi8_epi16(_mm_loadu_si64(from));
}
INLINE void vec_store_f16(void *to, vec x)
{
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE void vec_store_f64(void *to, vec x)
{
    _mm256_storeu_pd(to, _mm256_cvtps_pd(_mm256_castps256_ps128(x)));
    _mm256_storeu_pd((void *)((char *)to + sizeof x), _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)));
}

#endif
