/* Stands in for core/kernels/x86/intrinsics.h, so that any CPU with AVX2 runs every x86 kernel.
 * Each instruction follows its pseudocode in Intel's manual, with its rounding. */
#ifndef ATTN_INTRINSICS_H
#define ATTN_INTRINSICS_H

#include <stddef.h>
#include <stdint.h>

/* Inlined and unrolled, each kernel would take minutes to compile. */
#define UNROLL
#define PLAIN static __attribute__((noinline, unused))

#ifdef __AVX2__
#include <immintrin.h>
#define add_dots_i16_vex(sum, a, b)                                                                \
    ((sum) =                                                                                       \
         (__m256)_mm256_add_epi32((__m256i)(sum), _mm256_madd_epi16((__m256i)(a), (__m256i)(b))))
#else
#include "avx512.h"
#include "tiles.h"
#endif

typedef uint32_t plain_word __attribute__((may_alias));

PLAIN void add_byte_dots(plain_word sums[], const uint8_t *a, const int8_t *b, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++)
        sums[i / 4] += (uint32_t)(a[i] * b[i]);
}

#define add_dots_u8_i8(sum, a, b)                                                                  \
    add_byte_dots((plain_word *)&(sum), (const uint8_t *)&(a), (const int8_t *)&(b), sizeof(sum))
#define add_dots_u8_i8_vex add_dots_u8_i8

#endif
