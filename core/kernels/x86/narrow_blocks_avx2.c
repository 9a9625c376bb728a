/* The narrow kernel for ggml's blocks, with vpmaddwd. A part is half of a block. */
#include "simd_avx2.h"

#include "narrow_blocks.h"

INLINE __m128i load_codes(const char *codes)
{
    return _mm_loadu_si128((const void *)codes);
}

INLINE shorts key_codes(attn_dtype dtype, const char *codes, ptrdiff_t part)
{
    /* The load itself fills both halves, so one shuffle takes each byte to the top of its word. */
    const uvec tops = {0x01ff00ff, 0x03ff02ff, 0x05ff04ff, 0x07ff06ff,
                       0x09ff08ff, 0x0bff0aff, 0x0dff0cff, 0x0fff0eff};
    __m256i bytes = _mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(load_codes(codes + (dtype == ATTN_Q8_0 ? part * PART : 0))),
        (__m256i)tops);
    if (dtype == ATTN_Q8_0)
        return (shorts)bytes;
    if (part == 0)
        return (shorts)_mm256_slli_epi16(bytes, 4) ^ INT16_MIN;
    return ((shorts)bytes & -0x1000) ^ INT16_MIN;
}

INLINE shorts multiply_fractions(shorts a, shorts b)
{
    return (shorts)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
}

INLINE vec add_products(vec sum, shorts a, shorts b)
{
    add_i32(sum, _mm256_madd_epi16((__m256i)a, (__m256i)b));
    return sum;
}

INLINE void pair_values(attn_dtype dtype, const char *even, const char *odd, ptrdiff_t part,
                        shorts pairs[2])
{
    if (dtype == ATTN_Q8_0) {
        __m128i a = load_codes(even + part * PART), b = load_codes(odd + part * PART);
        pairs[0] = (shorts)_mm256_cvtepi8_epi16(_mm_unpacklo_epi8(a, b));
        pairs[1] = (shorts)_mm256_cvtepi8_epi16(_mm_unpackhi_epi8(a, b));
        return;
    }
    shorts bytes = (shorts)_mm256_cvtepu8_epi16(
        _mm_unpacklo_epi8(_mm_loadu_si64(even + part * LANES), _mm_loadu_si64(odd + part * LANES)));
    pairs[0] = (bytes & 15) - Q4_0_ZERO;
    pairs[1] = (bytes >> 4) - Q4_0_ZERO;
}

INLINE void order_channels(attn_dtype dtype, ptrdiff_t part, vec sums[2], ptrdiff_t places[2])
{
    (void)sums;
    places[0] = part * (dtype == ATTN_Q8_0 ? PART : LANES);
    places[1] = places[0] + (dtype == ATTN_Q8_0 ? LANES : BLOCK_CHANNELS / 2);
}

const struct kernel narrow_blocks_avx2 = NARROW_BLOCKS_KERNEL("narrow_blocks_avx2");
