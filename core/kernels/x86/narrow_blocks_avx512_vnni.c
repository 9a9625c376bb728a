/* The narrow kernel for ggml's blocks, with vpdpwssd. A part is a whole block. */
#include "simd_avx512.h"

#include "narrow_blocks.h"

INLINE __m512i widen_q8_0(const char *codes)
{
    return _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)codes));
}

/* The load itself fills all quarters, so one shuffle takes any byte anywhere. */
INLINE __m512i place_q4_0(const char *codes, uvec places)
{
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)codes)),
                               (__m512i)places);
}

INLINE shorts key_codes(attn_dtype dtype, const char *codes, ptrdiff_t part)
{
    (void)part;
    if (dtype == ATTN_Q8_0)
        return (shorts)_mm512_slli_epi16(widen_q8_0(codes), 8);
    uvec bytes = (uvec)place_q4_0(codes, lane_numbers() % 8 * 0x02000200 + 0x01ff00ff);
    uvec shifts = (uvec)(lane_numbers() < 8) & 4;
    return (shorts)((bytes << shifts & 0xf000f000) ^ 0x80008000);
}

INLINE shorts multiply_fractions(shorts a, shorts b)
{
    return (shorts)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b);
}

INLINE vec add_products(vec sum, shorts a, shorts b)
{
    add_dots_i16(sum, a, b);
    return sum;
}

INLINE void pair_values(attn_dtype dtype, const char *even, const char *odd, ptrdiff_t part,
                        shorts pairs[2])
{
    (void)part;
    if (dtype == ATTN_Q8_0) {
        __m512i a = widen_q8_0(even), b = widen_q8_0(odd);
        pairs[0] = (shorts)_mm512_unpacklo_epi16(a, b);
        pairs[1] = (shorts)_mm512_unpackhi_epi16(a, b);
        return;
    }
    shorts bytes = (shorts)(place_q4_0(even, lane_numbers() | 0xffffff00) |
                            place_q4_0(odd, lane_numbers() << 16 | 0xff00ffff));
    pairs[0] = (bytes & 15) - Q4_0_ZERO;
    pairs[1] = (bytes >> 4) - Q4_0_ZERO;
}

INLINE void order_channels(attn_dtype dtype, ptrdiff_t part, vec sums[2], ptrdiff_t places[2])
{
    (void)part;
    const __m512i low = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), high = low + 4;
    __m512i a = (__m512i)sums[0], b = (__m512i)sums[1];
    if (dtype == ATTN_Q8_0) {
        sums[0] = (vec)_mm512_permutex2var_epi64(a, low, b);
        sums[1] = (vec)_mm512_permutex2var_epi64(a, high, b);
    }
    places[0] = 0;
    places[1] = LANES;
}

const struct kernel narrow_blocks_avx512 = NARROW_BLOCKS_KERNEL("narrow_blocks_avx512");
