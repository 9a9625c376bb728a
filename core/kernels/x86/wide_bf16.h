/* The wide layout with bf16 operands, for AVX-512 BF16 and AMX: everything but the products.
 *
 * Both multiply pairs of bf16 and add them to f32 sums. In the first product a pair is two
 * neighbouring channels, as they lie in memory. In the second it is two neighbouring keys, so
 * weights and values are interleaved. */
#ifndef ATTN_WIDE_BF16_H
#define ATTN_WIDE_BF16_H

#include "simd_avx512.h"

#include "core/kernels/generic/wide.h"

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

static void bf16_begin(struct tile *tile, const char *const queries[], attn_dtype dtype,
                       float *spare)
{
    int words = (int)ceil_div(tile->head_dim, 2);
    for (ptrdiff_t r = 0; r < tile->rows; r++)
        BY_DTYPE(dtype, pack_row, spare + r * padded(words), queries[r], tile->head_dim);
    wide_place(tile, spare, words);
}

/* A cache that keeps bf16 copies is promised f32 products over them. */
static bool bf16_accepts(const struct work *work)
{
    return !work->mixed;
}

INLINE void pack_keys_as(attn_dtype dtype, struct rows keys, char *to)
{
    for (ptrdiff_t j = 0; j < keys.count; j++)
        pack_row(dtype, to + j * PACKED_STRIDE, keys.data + j * keys.stride, keys.width);
}

static void bf16_pack_keys(struct rows *keys, void *buffer)
{
    if (!attn_dtype_is_float(keys->dtype))
        pack_f32(keys, buffer); /* and then narrowed in place */
    BY_DTYPE(keys->dtype, pack_keys_as, *keys, buffer);
    *keys = plain_rows(buffer, PACKED_STRIDE, ATTN_BF16, keys->count, keys->width);
}

INLINE void pack_values_as(attn_dtype dtype, struct rows values, char *to)
{
    for (int j = 0; j < values.count; j += 2, to += PACKED_STRIDE)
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
static void bf16_pack_values(struct rows *values, void *buffer)
{
    if (!attn_dtype_is_float(values->dtype))
        pack_f32(values, buffer);
    BY_DTYPE(values->dtype, pack_values_as, *values, buffer);
    *values = plain_rows(buffer, PACKED_STRIDE, ATTN_BF16, (int)ceil_div(values->count, 2),
                         2 * values->width);
}

/* The weights of one vector of rows, as they are made. */
struct weighing {
    vec max, sum;
    float unit;
    __mmask16 ordered; /* rows that have met no NaN */
};

/* Turns pairs of scores into words of two bf16 weights, in scores[0] to scores[pairs - 1].
 * The weights lose all but 8 bits, so a shorter polynomial than f32's serves. */
INLINE void weigh_accurately(struct weighing *rows, vec scores[], ptrdiff_t pairs)
{
    vec_weights(scores, 2 * pairs, rows->max, rows->unit, ACCURATE_DEGREE - 1);
    UNROLL
    for (ptrdiff_t i = 0; i < pairs; i++) {
        rows->sum += scores[2 * i] + scores[2 * i + 1];
        scores[i] = (vec)_mm512_permutexvar_epi16(
            pair_indices(0, LANES), (__m512i)_mm512_cvtne2ps_pbh(scores[2 * i + 1], scores[2 * i]));
    }
}

/* The same without an exponential, and within 0.8%. The whole number 128 (127 + t), read as a
 * bf16, is 2^t with a straight line between powers of two; a table bends the line. */
INLINE void weigh_fast(struct weighing *rows, vec scores[], ptrdiff_t pairs)
{
    /* f - 128 (2^(f / 128) - 1), for the fraction f in steps of 2. */
    static const _Alignas(CACHE_LINE) uint16_t bend[64] = {
        0,  1,  1,  2,  2,  3,  4,  4,  5,  5,  5,  6,  6,  7,  7,  8,  8,  8,  9,  9,  9,  9,
        10, 10, 10, 10, 10, 11, 11, 11, 11, 11, 11, 11, 11, 11, 11, 11, 11, 11, 11, 10, 10, 10,
        10, 10, 9,  9,  9,  8,  8,  8,  7,  7,  6,  6,  5,  5,  4,  3,  3,  2,  1,  1};
    const float whole = 0x1p23f; /* adding it leaves a whole number in a float's low bits */
    const __m512i low_halves = _mm512_slli_epi16(pair_indices(0, LANES), 1);
    const vec ones = (vec)_mm512_set1_epi16(0x3f80);
    UNROLL
    for (ptrdiff_t i = 0; i < 2 * pairs; i++)
        scores[i] = vec_fma(scores[i] - rows->max, vec_splat(rows->unit * (128 * LOG2_E)),
                            vec_splat(whole + 128 * 127));
    UNROLL
    for (ptrdiff_t i = 0; i < pairs; i++) {
        vec even = scores[2 * i], odd = scores[2 * i + 1];
        rows->ordered = _mm512_mask_cmp_ps_mask(rows->ordered, even, odd, _CMP_ORD_Q);
        __m512i line =
            _mm512_permutex2var_epi16((__m512i)vec_max(even, vec_splat(whole)), low_halves,
                                      (__m512i)vec_max(odd, vec_splat(whole)));
        __m512i excess = _mm512_permutex2var_epi16(
            _mm512_load_si512(bend), _mm512_srli_epi16(line, 1), _mm512_load_si512(bend + HALVES));
        scores[i] = (vec)_mm512_sub_epi16(line, excess);
    }
    vec sum = {0};
    UNROLL
    for (ptrdiff_t i = 0; i < pairs; i++)
        sum = _mm512_dpbf16_ps(sum, (__m512bh)scores[i], (__m512bh)ones);
    rows->sum += sum;
}

INLINE void weigh_pairs(struct step *step, struct weighing *rows, int v, int j, int pairs,
                        bool fast)
{
    tile_line *scores = (tile_line *)step->scores;
    vec batch[MAX_BATCH];
    UNROLL
    for (int i = 0; i < 2 * pairs; i++)
        batch[i] = scores[2 * step->live[j + i / 2] + i % 2][v];
    if (fast)
        weigh_fast(rows, batch, pairs);
    else
        weigh_accurately(rows, batch, pairs);
    UNROLL
    for (int i = 0; i < pairs; i++)
        scores[j + i][v] = batch[i];
}

INLINE struct weighing weighing_of(const struct step *step, vec max)
{
    return (struct weighing){.max = max, .unit = step->unit, .ordered = 0xffff};
}

INLINE void add_to_sum(struct tile *tile, int v, const struct weighing *rows)
{
    ((vec *)tile->sum)[v] += _mm512_mask_mov_ps(vec_splat(NAN), rows->ordered, rows->sum);
}

#endif
