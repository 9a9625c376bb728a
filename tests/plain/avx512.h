/* The AVX-512 intrinsics that the kernels use, in plain C. See intrinsics.h. */
#ifndef TESTS_PLAIN_AVX512_H
#define TESTS_PLAIN_AVX512_H

#include "core/base/base.h"

#include <math.h>
#include <string.h>

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the compiler's names

#define VECTOR_OF(bytes) __attribute__((vector_size(bytes), may_alias))

typedef float __m128 VECTOR_OF(16), __m256 VECTOR_OF(32), __m512 VECTOR_OF(64);
typedef long long __m128i VECTOR_OF(16), __m256i VECTOR_OF(32), __m512i VECTOR_OF(64);
typedef double __m512d VECTOR_OF(64);
typedef uint16_t __m512bh VECTOR_OF(64), u16x16 VECTOR_OF(32), u16x32 VECTOR_OF(64);
typedef int8_t i8x16 VECTOR_OF(16), i8x32 VECTOR_OF(32), i8x64 VECTOR_OF(64);
typedef uint8_t u8x64 VECTOR_OF(64);
typedef int16_t i16x32 VECTOR_OF(64);
typedef int32_t i32x16 VECTOR_OF(64);
typedef uint32_t u32x16 VECTOR_OF(64);
typedef uint16_t __mmask16;
typedef uint32_t __mmask32;

enum { _CMP_NLT_UQ, _CMP_GT_OQ, _CMP_ORD_Q };
enum { _MM_FROUND_TO_NEAREST_INT = 0, _MM_FROUND_TO_NEG_INF = 1, _MM_FROUND_NO_EXC = 8 };

/* Defines an intrinsic whose result, seen as a vector of type `lanes`, has `value` in lane i. */
#define LANEWISE(type, lanes, signature, value)                                                    \
    PLAIN type signature                                                                           \
    {                                                                                              \
        lanes result = {0};                                                                        \
        for (size_t i = 0; i < sizeof result / sizeof result[0]; i++)                              \
            result[i] = (value);                                                                   \
        return (type)result;                                                                       \
    }

/* ---- One element ---- */

/* Instructions on bf16 read and write denormals as zero, whatever MXCSR says. */
static inline float flushed(float x)
{
    return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x;
}

static inline float from_bf16(uint16_t bits)
{
    float x;
    memcpy(&x, &(uint32_t){(uint32_t)bits << 16}, sizeof x);
    return flushed(x);
}

static inline float add_bf16_product(float sum, uint16_t a, uint16_t b)
{
    return flushed(fmaf(from_bf16(a), from_bf16(b), flushed(sum)));
}

static inline uint16_t narrowed(attn_dtype dtype, float x)
{
    uint16_t bits;
    attn_store(&bits, dtype, 0, x);
    return bits;
}

static inline float scaled(float x, float power)
{
    if (isinf(power) && (isnan(x) || (isfinite(x) && x != 0)))
        return copysignf(power > 0 ? INFINITY : 0, isnan(x) ? 1 : x);
    return isfinite(power) ? ldexpf(x, (int)fmaxf(fminf(floorf(power), 999), -999))
                           : x * expf(power);
}

/* x - floor(x), rounded down, so that it stays below 1. */
static inline float fraction_of(float x)
{
    if (isinf(x))
        return 0;
    float whole = floorf(x), fraction = x - whole;
    return (double)fraction + whole > x ? nextafterf(fraction, 0) : fraction;
}

static inline bool compares(float a, float b, int how)
{
    return how == _CMP_NLT_UQ ? !(a < b) : how == _CMP_GT_OQ ? a > b : !isunordered(a, b);
}

/* ---- Arithmetic ---- */

// clang-format off
LANEWISE(__m512, __m512, _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c), fmaf(a[i], b[i], c[i]))
LANEWISE(__m512, __m512, _mm512_max_ps(__m512 a, __m512 b), a[i] > b[i] ? a[i] : b[i])
LANEWISE(__m512, __m512, _mm512_min_ps(__m512 a, __m512 b), a[i] < b[i] ? a[i] : b[i])
LANEWISE(__m512, __m512, _mm512_maskz_mul_ps(__mmask16 k, __m512 a, __m512 b),
         k >> i & 1 ? a[i] * b[i] : 0)
LANEWISE(__m512, __m512, _mm512_sqrt_ps(__m512 a), sqrtf(a[i]))
LANEWISE(__m512, __m512, _mm512_getexp_ps(__m512 a), logbf(a[i]))
LANEWISE(__m512, __m512, _mm512_scalef_ps(__m512 a, __m512 b), scaled(a[i], b[i]))
LANEWISE(__m512, __m512, _mm512_reduce_ps(__m512 a, int how),
         how & _MM_FROUND_TO_NEG_INF ? fraction_of(a[i]) : NAN)
LANEWISE(__m512, __m512, _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b),
         add_bf16_product(add_bf16_product(sum[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]))
LANEWISE(__m512, u32x16, add_word_dots(u32x16 sum, i16x32 a, i16x32 b),
         sum[i] + (uint32_t)(a[2 * i] * b[2 * i]) + (uint32_t)(a[2 * i + 1] * b[2 * i + 1]))
LANEWISE(__m512i, u32x16, _mm512_max_epu32(__m512i a, __m512i b),
         max64(((u32x16)a)[i], ((u32x16)b)[i]))
LANEWISE(__m512i, __m512i, _mm512_castsi256_si512(__m256i a), i < 4 ? a[i % 4] : -1) /* undefined */
LANEWISE(__m512i, u32x16, _mm512_broadcast_i32x4(__m128i a), (uint32_t)(a[i % 4 / 2] >> i % 2 * 32))
#define add_dots_i16(sum, a, b) ((sum) = add_word_dots((u32x16)(sum), (i16x32)(a), (i16x32)(b)))
LANEWISE(__m512i, i16x32, _mm512_maddubs_epi16(__m512i a, __m512i b),
         clamp64(((u8x64)a)[2 * i] * ((i8x64)b)[2 * i] + ((u8x64)a)[2 * i + 1] * ((i8x64)b)[2 * i + 1], INT16_MIN, INT16_MAX))
LANEWISE(__m512i, u16x32, _mm512_mulhrs_epi16(__m512i a, __m512i b),
         (uint16_t)((((i16x32)a)[i] * ((i16x32)b)[i] + 0x4000) >> 15))
#define _mm512_madd_epi16(a, b) ((__m512i)add_word_dots((u32x16){0}, (i16x32)(a), (i16x32)(b)))
#define _mm512_add_epi16(a, b)  ((__m512i)((u16x32)(a) + (u16x32)(b)))
#define _mm512_sub_epi16(a, b)  ((__m512i)((u16x32)(a) - (u16x32)(b)))
#define _mm512_slli_epi16(a, n) ((__m512i)((u16x32)(a) << (n)))
#define _mm512_srli_epi16(a, n) ((__m512i)((u16x32)(a) >> (n)))

/* ---- Conversions ---- */

LANEWISE(__m512, __m512, _mm512_cvtepi32_ps(__m512i a), (float)((i32x16)a)[i])
LANEWISE(__m512, __m512, _mm512_cvtph_ps(__m256i a), (float)attn_load(&a, ATTN_F16, i))
LANEWISE(__m512d, __m512d, _mm512_cvtps_pd(__m256 a), a[i])
LANEWISE(__m256i, u16x16, _mm512_cvtps_ph(__m512 a, int how), how ? 0 : narrowed(ATTN_F16, a[i]))
LANEWISE(__m512bh, u16x32, _mm512_cvtne2ps_pbh(__m512 high, __m512 low),
         narrowed(ATTN_BF16, flushed((i < 16 ? low : high)[i % 16])))
LANEWISE(__m512i, i32x16, _mm512_cvtps_epi32(__m512 a),
         fabsf(a[i]) < 0x1p31f ? (int32_t)rintf(a[i]) : INT32_MIN)
LANEWISE(__m512i, i16x32, _mm512_cvtepi8_epi16(__m256i a), (int16_t)((i8x32)a)[i])
LANEWISE(__m512i, i32x16, _mm512_cvtepi8_epi32(__m128i a), (int32_t)((i8x16)a)[i])
LANEWISE(__m512i, u32x16, _mm512_cvtepu16_epi32(__m256i a), ((u16x16)a)[i])
LANEWISE(__m512i, i16x32, _mm512_packs_epi32(__m512i a, __m512i b),
         clamp64(((i32x16)(i & 4 ? b : a))[i / 8 * 4 + i % 4], INT16_MIN, INT16_MAX))

/* ---- Moves ---- */

LANEWISE(__m512, __m512, _mm512_set1_ps(float x), x)
LANEWISE(__m512i, i32x16, _mm512_set1_epi32(int32_t x), x)
LANEWISE(__m512i, i16x32, _mm512_set1_epi16(int16_t x), x)
LANEWISE(__m512, __m512, _mm512_mask_mov_ps(__m512 a, __mmask16 k, __m512 b),
         k >> i & 1 ? b[i] : a[i])
LANEWISE(__m256, __m256, _mm512_extractf32x8_ps(__m512 a, size_t half), a[8 * half + i])
LANEWISE(__m128, __m128, _mm256_extractf128_ps(__m256 a, size_t half), a[4 * half + i])
LANEWISE(__m512, u32x16, unpack_32(u32x16 a, u32x16 b, size_t half),
         (i & 1 ? b : a)[i / 4 * 4 + 2 * half + i % 4 / 2])
LANEWISE(__m512i, u16x32, unpack_16(u16x32 a, u16x32 b, size_t half),
         (i & 1 ? b : a)[i / 8 * 8 + 4 * half + i % 8 / 2])
LANEWISE(__m512, u32x16, _mm512_shuffle_f32x4(__m512 a, __m512 b, size_t quarters),
         ((u32x16)(i < 8 ? a : b))[(quarters >> i / 4 * 2 & 3) * 4 + i % 4])
LANEWISE(__m512, u32x16, _mm512_permutex2var_ps(__m512 a, __m512i at, __m512 b),
         ((u32x16)(((u32x16)at)[i] & 16 ? b : a))[((u32x16)at)[i] & 15])
LANEWISE(__m512i, u16x32, _mm512_permutex2var_epi16(__m512i a, __m512i at, __m512i b),
         ((u16x32)(((u16x32)at)[i] & 32 ? b : a))[((u16x32)at)[i] & 31])
LANEWISE(__m512i, __m512i, _mm512_permutex2var_epi64(__m512i a, __m512i at, __m512i b),
         (at[i] & 8 ? b : a)[at[i] & 7])
LANEWISE(__m512i, u8x64, _mm512_shuffle_epi8(__m512i a, __m512i at),
         ((u8x64)at)[i] & 128 ? 0 : ((u8x64)a)[i / 16 * 16 + ((u8x64)at)[i] % 16])
#define _mm512_setzero_si512()          _mm512_set1_epi32(0)
#define _mm512_setr_epi64(...)          ((__m512i){__VA_ARGS__})
#define _mm512_castps512_ps256(a)       _mm512_extractf32x8_ps(a, 0)
#define _mm256_castps256_ps128(a)       _mm256_extractf128_ps(a, 0)
#define _mm512_unpacklo_ps(a, b)        unpack_32((u32x16)(a), (u32x16)(b), 0)
#define _mm512_unpackhi_ps(a, b)        unpack_32((u32x16)(a), (u32x16)(b), 1)
#define _mm512_unpacklo_epi16(a, b)     unpack_16((u16x32)(a), (u16x32)(b), 0)
#define _mm512_unpackhi_epi16(a, b)     unpack_16((u16x32)(a), (u16x32)(b), 1)
#define _mm512_permutexvar_epi16(at, a) _mm512_permutex2var_epi16(a, at, a)
#define _mm512_permutexvar_epi64(at, a) _mm512_permutex2var_epi64(a, at, a)

/* ---- Memory. A masked load reads only its lanes. ---- */

LANEWISE(__m256i, i8x32, _mm256_maskz_loadu_epi8(__mmask32 k, const void *from),
         k >> i & 1 ? ((const int8_t *)from)[i] : 0)
LANEWISE(__m512i, u16x32, _mm512_maskz_loadu_epi16(__mmask32 k, const void *from),
         k >> i & 1 ? *(uint16_t *)memcpy(&(uint16_t){0}, (const char *)from + 2 * i, 2) : 0)
#define LOAD(type, from)           (*(type *)memcpy(&(type){0}, from, sizeof(type)))
#define _mm_loadu_si128(from)      LOAD(__m128i, from)
#define _mm256_loadu_si256(from)   LOAD(__m256i, from)
#define _mm512_loadu_si512(from)   LOAD(__m512i, from)
#define _mm512_load_si512(from)    (*(const __m512i *)(from))
#define _mm256_storeu_si256(to, a) memcpy(to, (__m256i[]){a}, sizeof(__m256i))
#define _mm512_storeu_pd(to, a)    memcpy(to, (__m512d[]){a}, sizeof(__m512d))
// clang-format on

/* ---- Across lanes ---- */

PLAIN __mmask16 _mm512_mask_cmp_ps_mask(__mmask16 k, __m512 a, __m512 b, int how)
{
    for (int i = 0; i < 16; i++)
        k &= ~(!compares(a[i], b[i], how) << i);
    return k;
}
#define _mm512_cmp_ps_mask(a, b, how) _mm512_mask_cmp_ps_mask(0xffff, a, b, how)

PLAIN __mmask16 _mm512_test_epi32_mask(__m512i a, __m512i b)
{
    __mmask16 k = 0;
    for (int i = 0; i < 16; i++)
        k |= (((u32x16)(a & b))[i] != 0) << i;
    return k;
}

PLAIN uint32_t _mm512_reduce_max_epu32(__m512i a)
{
    int64_t largest = 0;
    for (int i = 0; i < 16; i++)
        largest = max64(largest, ((u32x16)a)[i]);
    return (uint32_t)largest;
}

// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

#endif
