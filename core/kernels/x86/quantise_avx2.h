/* What the narrow integer kernels for AVX2 share: floats become whole numbers with one unit. */
#ifndef ATTN_QUANTISE_AVX2_H
#define ATTN_QUANTISE_AVX2_H

#include "simd_avx2.h"

#include "core/kernels/generic/narrow_products.h"

/* A score is unit * (the query's numbers . the key's codes - middle) * the key's scale. */
struct query_scale {
    float unit, middle;
};

/* The scores of the keys from `j` on, from those dot products. */
INLINE vec scores_of(__m256i sums, struct query_scale query, const struct rows *keys, ptrdiff_t j)
{
    return (_mm256_cvtepi32_ps(sums) - query.middle) * query.unit * vec_load_bf16(keys->scales + j);
}

/* What takes the largest magnitude to `top`. It is not finite if some number is not, and the row
 * then comes out so. */
INLINE vec unit_for(const vec x[], int vectors, float top)
{
    __m256i largest = (__m256i)vec_splat(0x1p-110f);
    for (int v = 0; v < vectors; v++)
        largest = _mm256_max_epu32(largest, (__m256i)vec_abs(x[v]));
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        largest = _mm256_max_epu32(largest, (__m256i)vec_exchange((vec)largest, distance));
    return (vec)largest * (1 / top);
}

INLINE int total_of(__m256i x)
{
    UNROLL
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        x = _mm256_add_epi32(x, (__m256i)vec_exchange((vec)x, distance));
    return ((ivec)x)[0];
}

/* Multiplies each weight of row `r` by its value's scale, and gives the row. */
INLINE const vec *scale_weights(struct step *step, ptrdiff_t r)
{
    vec *weights = (vec *)step->scores + r * KEY_VECTORS;
    const uint16_t *scales = step->values.scales;
    UNROLL
    for (ptrdiff_t v = 0; v < KEY_VECTORS; v++)
        weights[v] *= vec_load_bf16(scales + v * LANES);
    if (step->count < KEY_TILE) /* those scales may be anything */
        memset((float *)weights + step->count, 0, sizeof(float) * (size_t)(KEY_TILE - step->count));
    return weights;
}

/* Rounds row `r` of the weights to 16-bit numbers of `unit`, and returns their sum. */
INLINE int round_weights(const struct step *step, ptrdiff_t r, float unit,
                         __m256i numbers[KEY_VECTORS / 2])
{
    const vec *weights = (const vec *)step->scores + r * KEY_VECTORS, factor = vec_splat(1 / unit);
    __m256i total = {0};
    UNROLL
    for (ptrdiff_t v = 0; v < KEY_VECTORS; v += 2) {
        __m256i low = _mm256_cvtps_epi32(weights[v] * factor),
                high = _mm256_cvtps_epi32(weights[v + 1] * factor);
        numbers[v / 2] = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8);
        total = _mm256_add_epi32(total, _mm256_add_epi32(low, high));
    }
    return total_of(total);
}

#endif
