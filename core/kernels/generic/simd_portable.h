/* Four lanes in the compiler's own vector operators, for any CPU. See simd.h. */
#ifndef ATTN_SIMD_PORTABLE_H
#define ATTN_SIMD_PORTABLE_H

#define LANES     4
#define REGISTERS 16

#include "simd.h"

INLINE vec vec_splat(float x)
{
    return (vec){x, x, x, x};
}
INLINE vec in_register(vec x)
{
    return x;
}
INLINE vec vec_fma(vec a, vec b, vec c)
{
    return a * b + c;
}
INLINE vec vec_max(vec a, vec b)
{
    return vec_select(a > b, a, b);
}
INLINE vec vec_min(vec a, vec b)
{
    return vec_select(a < b, a, b);
}
INLINE vec vec_keep(vec x, uvec words, uvec bits)
{
    return vec_select((words & bits) == 0, vec_splat(-INFINITY), x);
}
INLINE unsigned vec_reaches(vec x, vec floor)
{
    ivec bits = ~(x < floor) & (ivec){1, 2, 4, 8};
    return (unsigned)(bits[0] | bits[1] | bits[2] | bits[3]);
}
INLINE vec vec_zip_low(vec a, vec b)
{
    return (vec){a[0], b[0], a[1], b[1]};
}
INLINE vec vec_zip_high(vec a, vec b)
{
    return (vec){a[2], b[2], a[3], b[3]};
}

INLINE quad vec_sum4(vec a, vec b, vec c, vec d)
{
    vec ac = vec_zip_low(a, c) + vec_zip_high(a, c), bd = vec_zip_low(b, d) + vec_zip_high(b, d);
    return vec_zip_low(ac, bd) + vec_zip_high(ac, bd);
}

INLINE vec vec_exp2_split(vec *t)
{
    vec bounded = vec_max(vec_splat(-127), *t), nearest = bounded + 0x1.8p23f - 0x1.8p23f;
    *t = vec_select(nearest > bounded, nearest - 1, nearest);
    return bounded - *t;
}

/* Adding 2^23 leaves a small whole number in the low bits. */
INLINE vec vec_exp2_join(vec x, vec t)
{
    return x * (vec)((uvec)(t + (127 + 0x1p23f)) << 23);
}

INLINE uvec load_halves(const void *from)
{
    half_vec halves;
    memcpy(&halves, from, sizeof halves);
    return __builtin_convertvector(halves, uvec);
}

INLINE vec vec_load_f16(const void *from)
{
    uvec bits = load_halves(from), magnitude = (bits & 0x7fff) << 13;
    vec value = vec_select(magnitude >= 0x7c00 << 13, (vec)(magnitude | 0x7f800000),
                           (vec)magnitude * 0x1p112f);
    return (vec)((uvec)value | (bits & 0x8000) << 16);
}

INLINE vec vec_load_bf16(const void *from)
{
    return (vec)(load_halves(from) << 16);
}

INLINE vec vec_load_i8(const void *from)
{
    const int8_t *bytes = from;
    return __builtin_convertvector((ivec){bytes[0], bytes[1], bytes[2], bytes[3]}, vec);
}

INLINE half_vec vec_load_i8_halves(const void *from)
{
    const int8_t *bytes = from;
    return __builtin_convertvector((ivec){bytes[0], bytes[1], bytes[2], bytes[3]}, half_vec);
}

INLINE void vec_store_f16(void *to, vec x)
{
    for (size_t lane = 0; lane < LANES; lane++)
        attn_store(to, ATTN_F16, lane, x[lane]);
}

INLINE void vec_store_f64(void *to, vec x)
{
    memcpy(to, (double[]){x[0], x[1], x[2], x[3]}, sizeof(double_vec));
}

#endif
