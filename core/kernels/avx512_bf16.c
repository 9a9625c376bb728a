/* The wide kernel of the avx512 backend with bf16 products.
 *
 * vdpbf16ps multiplies pairs of bf16 and adds them to f32 sums. In the first product a pair is two
 * neighbouring channels, as they lie in memory. In the second it is two neighbouring keys, so
 * weights and values are interleaved. */
#include "simd_avx512.h"

#define TILE_VECTORS  4
#define WORD_ELEMENTS 2

INLINE vec multiply_add(vec a, vec b, vec sum)
{
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

#include "wide_products.h"

enum { HALVES = 2 * LANES };

/* The first `count` elements, or HALVES if there are more, as bf16; then zeros. */
INLINE __m512i load_bf16(attn_dtype dtype, const char *from, int count)
{
    if (dtype == ATTN_BF16)
        return count >= HALVES ? _mm512_loadu_si512(from)
                               : _mm512_maskz_loadu_epi16((__mmask32)low_bits(count), from);
    vec parts[2] = {0};
    UNROLL
    for (int i = 0; i < 2; i++, count -= LANES)
        if (count > 0) {
            const char *part = from + size_of(dtype) * i * LANES;
            parts[i] = count >= LANES ? vec_load(dtype, part) : vec_load_part(dtype, part, count);
        }
    return (__m512i)_mm512_cvtne2ps_pbh(parts[1], parts[0]);
}

/* a0 b0 a1 b1 ..., where a starts at element `a` and b at element `b` of two joined vectors. */
INLINE __m512i pair_indices(uint32_t a, uint32_t b)
{
    return (__m512i)((lane_numbers() + a) | (lane_numbers() + b) << 16);
}

INLINE void pack_row(attn_dtype dtype, void *to, const char *from, int count)
{
    for (int i = 0; i < count; i += HALVES)
        ((__m512i *)to)[i / HALVES] = load_bf16(dtype, from + i * size_of(dtype), count - i);
}

static void begin(struct tile *tile, const char *const queries[], attn_dtype dtype, float *spare)
{
    int words = words_of(tile->head_dim);
    for (ptrdiff_t r = 0; r < tile->rows; r++)
        BY_DTYPE(dtype, pack_row, spare + r * padded(words), queries[r], tile->head_dim);
    wide_place(tile, spare, words);
}

INLINE void pack_keys_as(attn_dtype dtype, struct rows keys, char *to, ptrdiff_t stride)
{
    for (int j = 0; j < keys.count; j++)
        pack_row(dtype, to + j * stride, keys.data + j * keys.stride, keys.width);
}

static void pack_keys(struct rows *keys, void *buffer)
{
    ptrdiff_t stride = packed_stride(keys->width * size_of(ATTN_BF16));
    BY_DTYPE(keys->dtype, pack_keys_as, *keys, buffer, stride);
    keys->data = buffer;
    keys->stride = stride;
    keys->dtype = ATTN_BF16;
}

INLINE void pack_values_as(attn_dtype dtype, struct rows values, char *to, ptrdiff_t stride)
{
    for (int j = 0; j < values.count; j += 2, to += stride)
        for (int i = 0; i < values.width; i += HALVES) {
            const char *from = values.data + j * values.stride + i * size_of(dtype);
            __m512i even = load_bf16(dtype, from, values.width - i), odd = _mm512_setzero_si512();
            if (j + 1 < values.count)
                odd = load_bf16(dtype, from + values.stride, values.width - i);
            __m512i *pairs = (__m512i *)to + i / LANES;
            pairs[0] = _mm512_permutex2var_epi16(even, pair_indices(0, HALVES), odd);
            pairs[1] = _mm512_permutex2var_epi16(even, pair_indices(LANES, HALVES + LANES), odd);
        }
}

/* A packed row holds two keys' values. */
static void pack_values(struct rows *values, void *buffer)
{
    ptrdiff_t stride = packed_stride(padded(values->width) * size_of(ATTN_F32));
    BY_DTYPE(values->dtype, pack_values_as, *values, buffer, stride);
    values->data = buffer;
    values->stride = stride;
    values->dtype = ATTN_BF16;
}

INLINE void weigh(struct tile *tile, struct step *step, int degree)
{
    tile_line *scores = (tile_line *)step->scores;
    ptrdiff_t pairs = words_of(step->count);
    float unit = step->unit;
    for (int v = 0; v < tile_vectors(tile); v++) {
        vec max = wide_raise_max(tile, step, v), sum = {0};
        if (step->count % 2)
            scores[step->count][v] = vec_splat(-INFINITY);
        for (ptrdiff_t j = 0; j < pairs; j++) {
            vec even = vec_weight(scores[2 * j][v], max, unit, degree);
            vec odd = vec_weight(scores[2 * j + 1][v], max, unit, degree);
            sum += even + odd;
            scores[j][v] = (vec)_mm512_permutexvar_epi16(pair_indices(0, LANES),
                                                         (__m512i)_mm512_cvtne2ps_pbh(odd, even));
        }
        ((vec *)tile->sum)[v] += sum;
    }
}

/* Weights are about to lose all but 8 bits, so a shorter polynomial serves. */
static void softmax(struct tile *tile, struct step *step)
{
    if (step->fast)
        weigh(tile, step, FAST_DEGREE - 1);
    else
        weigh(tile, step, ACCURATE_DEGREE - 1);
}

const struct kernel avx512_wide_bf16 = {
    .precision = ATTN_BF16,
    .tile_rows = TILE_ROWS,
    .begin = begin,
    .pack_keys = pack_keys,
    .pack_values = pack_values,
    .score = wide_score,
    .softmax = softmax,
    .accumulate = wide_accumulate,
    .end = wide_end,
};
