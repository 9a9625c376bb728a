/* NEON on AArch64. See simd.h. */
#ifndef ATTN_SIMD_NEON_H
#define ATTN_SIMD_NEON_H

#define LANES     4
#define REGISTERS 32

#include "core/kernels/generic/simd.h"

#include <arm_neon.h>

INLINE vec vec_splat(float x)
{
    return vdupq_n_f32(x);
}
INLINE vec in_register(vec x)
{
    return x;
}
INLINE vec vec_fma(vec a, vec b, vec c)
{
    return vfmaq_f32(c, a, b);
}
INLINE vec vec_max(vec a, vec b)
{
    return vmaxq_f32(a, b);
}
INLINE vec vec_min(vec a, vec b)
{
    return vminq_f32(a, b);
}
INLINE vec vec_keep(vec x, uvec words, uvec bits)
{
    return vbslq_f32(vtstq_u32(words, bits), x, vec_splat(-INFINITY));
}
INLINE unsigned vec_reaches(vec x, vec floor)
{
    return vaddvq_u32(vbicq_u32((uvec){1, 2, 4, 8}, vcltq_f32(x, floor)));
}

INLINE vec vec_zip_low(vec a, vec b)
{
    return vzip1q_f32(a, b);
}
INLINE vec vec_zip_high(vec a, vec b)
{
    return vzip2q_f32(a, b);
}
INLINE quad vec_sum4(vec a, vec b, vec c, vec d)
{
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
}

INLINE vec vec_exp2_split(vec *t)
{
    vec bounded = vec_max(vec_splat(-127), *t);
    *t = vrndmq_f32(bounded);
    return bounded - *t;
}

INLINE vec vec_exp2_join(vec x, vec t)
{
    return x * (vec)(((uvec)vcvtq_s32_f32(t) + 127) << 23);
}

INLINE vec vec_load_f16(const void *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}
INLINE vec vec_load_bf16(const void *from)
{
    return (vec)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16);
}

INLINE vec vec_load_i8(const void *from)
{
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four)))));
}

INLINE half_vec vec_load_i8_halves(const void *from)
{
    const int8_t *bytes = from;
    return __builtin_convertvector((ivec){bytes[0], bytes[1], bytes[2], bytes[3]}, half_vec);
}

INLINE void vec_store_f16(void *to, vec x)
{
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(x)));
}

INLINE void vec_store_f64(void *to, vec x)
{
    vst1q_u8(to, vreinterpretq_u8_f64(vcvt_f64_f32(vget_low_f32(x))));
    vst1q_u8((uint8_t *)to + sizeof x, vreinterpretq_u8_f64(vcvt_high_f64_f32(x)));
}

#endif
