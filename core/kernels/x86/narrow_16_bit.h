/* The narrow kernels with 16-bit products, for AVX-512. Define STORED first: the dtype of the rows,
 * which is bf16 or int8. Then define the two functions that are only declared here.
 *
 * Either instruction multiplies pairs of 16-bit numbers and adds them to a 32-bit sum. In the first
 * product a pair is two neighbouring channels. In the second it is two neighbouring keys, whose
 * values are interleaved in registers.
 *
 * vdpbf16ps takes bf16 rows as they lie. vpdpwssd takes int8 rows widened to int16; a query, and a
 * step's weights, are then whole numbers of up to 15 bits that share a power of two.
 *
 *   queries [row][padded(head_dim) floats]: the 16-bit numbers, and in the last float that power
 *   output  [row][padded(value_dim)], each HALVES of it in the interleaving's order */
#ifndef ATTN_NARROW_16_BIT_H
#define ATTN_NARROW_16_BIT_H

#include "sums_avx512.h"

#include "core/kernels/generic/narrow.h"

enum { HALVES = 2 * LANES, BLOCK_KEYS = 4, BLOCK_HALVES = 2 * HALVES };

/* With int8 rows, a vec of sums holds int32s. */
INLINE vec multiply_add(__m512i a, __m512i b, vec sum);

/* Narrows an even number of vectors in place, and returns the power of two that they then lack.
 * Whole numbers reach up to bit `top`. */
INLINE float to_halves(vec x[], int vectors, int top);

/* The first `count` elements, or HALVES if there are more, in 16 bits; then zeros. */
INLINE __m512i load_halves(attn_dtype dtype, const char *from, int count)
{
    __mmask32 part = (__mmask32)low_bits(count);
    if (dtype == ATTN_BF16)
        return count >= HALVES ? _mm512_loadu_si512(from) : _mm512_maskz_loadu_epi16(part, from);
    return _mm512_cvtepi8_epi16(count >= HALVES ? _mm256_loadu_si256((const void *)from)
                                                : _mm256_maskz_loadu_epi8(part, from));
}

static void begin(struct tile *tile, const char *const queries[], attn_dtype dtype, float *spare)
{
    ptrdiff_t stride = padded(tile->head_dim);
    memset(tile->queries, 0, sizeof(float) * (size_t)(tile->rows * stride));
    narrow_begin(tile, queries, dtype, spare);
    for (ptrdiff_t r = 0; r < tile->rows; r++) {
        float *row = (float *)tile->queries + r * stride;
        /* A dot product must fit an int32. */
        row[stride - 1] = to_halves((vec *)row, (int)stride / LANES, stride <= 512 ? 14 : 13);
    }
}

static void leave_in_place(struct rows *rows, void *buffer)
{
    (void)rows;
    (void)buffer;
}

INLINE void score_channels(attn_dtype dtype, int rows, vec sums[][BLOCK_KEYS], const float *queries,
                           ptrdiff_t query_stride, const char *const key[], ptrdiff_t d, int count,
                           struct prefetcher *prefetcher)
{
    UNROLL
    for (int i = 0; i < BLOCK_KEYS; i++) {
        pace(prefetcher, i, HALVES * size_of(dtype));
        __m512i channels = load_halves(dtype, key[i] + d * size_of(dtype), count);
        UNROLL
        for (int r = 0; r < rows; r++)
            sums[r][i] = multiply_add(
                channels, *(const __m512i *)((const uint16_t *)(queries + r * query_stride) + d),
                sums[r][i]);
    }
}

INLINE void score_rows(attn_dtype dtype, int rows, const struct tile *tile, struct step *step,
                       ptrdiff_t first, struct prefetcher *prefetcher)
{
    ptrdiff_t query_stride = padded(tile->head_dim);
    const float *queries = (const float *)tile->queries + first * query_stride;
    const struct rows keys = step->keys;
    int count = step->count, vectors = (int)ceil_div(count, LANES);
    vec quarters[BLOCK_ROWS][KEY_TILE / BLOCK_KEYS];
    for (int j = 0; j < vectors * LANES; j += BLOCK_KEYS) {
        vec sums[BLOCK_ROWS][BLOCK_KEYS] = {0};
        const char *key[BLOCK_KEYS];
        UNROLL
        for (int i = 0; i < BLOCK_KEYS; i++)
            key[i] = keys.data + min64(j + i, count - 1) * keys.stride;
        int d = 0;
        NO_UNROLL
        for (; d + HALVES <= keys.width; d += HALVES)
            score_channels(dtype, rows, sums, queries, query_stride, key, d, HALVES, prefetcher);
        if (d < keys.width)
            score_channels(dtype, rows, sums, queries, query_stride, key, d, keys.width - d,
                           prefetcher);
        UNROLL
        for (int r = 0; r < rows; r++)
            quarters[r][j / BLOCK_KEYS] = sum_in_quarters(dtype, sums[r]);
    }
    for (ptrdiff_t v = 0; v < vectors; v++) {
        UNROLL
        for (int r = 0; r < rows; r++) {
            vec scores = sum_of_quarters(dtype, &quarters[r][4 * v]);
            if (dtype == ATTN_I8)
                scores = _mm512_scalef_ps(_mm512_cvtepi32_ps((__m512i)scores) *
                                              vec_load_bf16(keys.scales + v * LANES),
                                          vec_splat(queries[(r + 1) * query_stride - 1]));
            ((vec *)step->scores)[(first + r) * KEY_VECTORS + v] = scores;
        }
    }
}

/* Adds `vectors` of HALVES channels from `d` on, of each of which `count` exist. */
INLINE void accumulate_block(attn_dtype dtype, int rows, int vectors, struct tile *tile,
                             struct step *step, ptrdiff_t first, int d, int count,
                             struct prefetcher *prefetcher)
{
    vec sums[BLOCK_ROWS][BLOCK_HALVES / LANES] = {0};
    const float *pairs = step->scores + first * KEY_TILE;
    ptrdiff_t stride = step->values.stride;
    const char *even = step->values.data + d * size_of(dtype),
               *last = even + (step->count - 1) * stride;
    NO_UNROLL
    for (int left = step->count; left > 0; left -= 2, even += 2 * stride, pairs++) {
        const char *odd = left > 1 ? even + stride : last; /* whose weight is then zero */
        UNROLL
        for (ptrdiff_t v = 0; v < vectors; v++) {
            pace(prefetcher, v, 2 * HALVES * size_of(dtype));
            __m512i a = load_halves(dtype, even + v * HALVES * size_of(dtype), count);
            __m512i b = load_halves(dtype, odd + v * HALVES * size_of(dtype), count);
            __m512i low = _mm512_unpacklo_epi16(a, b), high = _mm512_unpackhi_epi16(a, b);
            UNROLL
            for (ptrdiff_t r = 0; r < rows; r++) {
                __m512i weights = (__m512i)vec_splat(pairs[r * KEY_TILE]);
                sums[r][2 * v] = multiply_add(low, weights, sums[r][2 * v]);
                sums[r][2 * v + 1] = multiply_add(high, weights, sums[r][2 * v + 1]);
            }
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        vec *output = (vec *)(tile->output + (first + r) * padded(tile->value_dim) + d);
        vec power = vec_splat(step->scores[(first + r + 1) * KEY_TILE - 1]);
        UNROLL
        for (int v = 0; v < 2 * vectors; v++) {
            vec sum = sums[r][v];
            if (dtype == ATTN_I8)
                sum = _mm512_scalef_ps(_mm512_cvtepi32_ps((__m512i)sum), power);
            output[v] = vec_fma(output[v], vec_splat(step->decay[first + r]), sum);
        }
    }
}

INLINE void accumulate_rows(attn_dtype dtype, int rows, struct tile *tile, struct step *step,
                            ptrdiff_t first, struct prefetcher *prefetcher)
{
    int d = 0;
    for (; d + BLOCK_HALVES <= tile->value_dim; d += BLOCK_HALVES)
        accumulate_block(dtype, rows, 2, tile, step, first, d, HALVES, prefetcher);
    for (; d < tile->value_dim; d += HALVES)
        accumulate_block(dtype, rows, 1, tile, step, first, d, tile->value_dim - d, prefetcher);
}

/* A row of weights becomes its 16-bit numbers, and in its last float their power of two. */
INLINE void narrow_weights(attn_dtype dtype, const struct tile *tile, struct step *step)
{
    for (ptrdiff_t r = 0; r < tile->rows; r++) {
        vec *weights = (vec *)step->scores + r * KEY_VECTORS;
        uint64_t taken = low_bits(step->count);
        for (ptrdiff_t v = 0; dtype == ATTN_I8 && v < KEY_VECTORS; v++, taken >>= LANES)
            weights[v] = _mm512_maskz_mul_ps((__mmask16)taken, weights[v],
                                             vec_load_bf16(step->values.scales + v * LANES));
        step->scores[(r + 1) * KEY_TILE - 1] = to_halves(weights, KEY_VECTORS, 14);
    }
}

static void end(const struct tile *tile, float *rows)
{
    const __m512i low = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), high = low + 4;
    const __m512i *from = (const __m512i *)tile->output;
    for (size_t v = 0; v < narrow_output_bytes(tile) / sizeof(vec); v += 2) {
        ((__m512i *)rows)[v] = _mm512_permutex2var_epi64(from[v], low, from[v + 1]);
        ((__m512i *)rows)[v + 1] = _mm512_permutex2var_epi64(from[v], high, from[v + 1]);
    }
}

static bool accepts(const struct work *work)
{
    return narrow_accepts(work) && work->keys == STORED && work->values == STORED && !work->mixed;
}

static void narrow_step(struct tile *tile, struct step *step)
{
    struct prefetcher prefetcher = narrow_pacer(tile, step);
    BY_ROWS(score_rows, STORED, tile, step, &prefetcher);
    narrow_softmax(tile, step, &prefetcher);
    narrow_weights(STORED, tile, step);
    BY_ROWS(accumulate_rows, STORED, tile, step, &prefetcher);
}

#define NARROW_16_BIT_KERNEL(kernel_name)                                                          \
    {                                                                                              \
        .name = (kernel_name), .precision = ATTN_BF16, .tile_rows = NARROW_ROWS,                   \
        .accepts = accepts, .begin = begin, .pack_keys = leave_in_place,                           \
        .pack_values = leave_in_place, .step = narrow_step, .end = end                             \
    }

#endif
