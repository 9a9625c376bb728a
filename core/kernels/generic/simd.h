/* Vector types of LANES floats. An instruction set's header sets LANES and REGISTERS, includes
 * this one, and adds what the compiler's own operators cannot say well:
 *
 *   vec_splat(x)
 *   vec_fma(a, b, c)            a b + c
 *   vec_max(a, b), vec_min      b or NaN if a is NaN; NaN if b is
 *   vec_sqrt(x)                 (backends with int16 products only)
 *   vec_keep(x, words, bits)    x in lanes where words & bits, else -inf
 *   vec_reaches(x, floor)       a bit for each lane, set unless x < floor there
 *   vec_zip_low(a, b), _high    a0 b0 a1 b1 ... from the low or the high halves
 *   vec_sum4(a, b, c, d)        the sums of their lanes
 *   vec_exp2_split(&t)          t - floor(t); readies t, which may be -inf, for:
 *   vec_exp2_join(x, t)         x 2^floor(t), which is zero below f32's range
 *   in_register(x)              x, here and now: with few registers, GCC would reorder and spill
 *   vec_load_f16, _bf16, _i8; vec_store_f16, _f64     at any alignment */
#ifndef ATTN_SIMD_H
#define ATTN_SIMD_H

#include "core/kernels/catalogue.h"

#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#ifndef UNROLL
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define NO_UNROLL _Pragma("GCC unroll 1")

typedef float vec __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), may_alias));
typedef uint16_t half_vec __attribute__((vector_size(2 * LANES)));
typedef double double_vec __attribute__((vector_size(8 * LANES)));
typedef float quad __attribute__((vector_size(16), may_alias));

/* Lanes of `yes` where `mask`, the result of a comparison, is set; else of `no`. */
INLINE vec vec_select(ivec mask, vec yes, vec no)
{
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

#endif
