/* What the wide kernels with integer products share. Real keys have a large offset in common, which
 * would take most of the range. So a tile's keys are stored less their mean, and that is scored in
 * f32.
 *
 *   queries  f32 [padded(head_dim)][TILE_ROWS], then a line of scales, then a line for each word */
#ifndef ATTN_WIDE_INTEGER_H
#define ATTN_WIDE_INTEGER_H

#include "wide.h"

enum {
    LEAST_INTEGER_WIDTH = 16, /* below it, the scales cost more than the products save */
    KEY_QUADS = KEY_TILE / 4,
};

/* Follows the packed rows. */
struct quantised {
    _Alignas(CACHE_LINE) float scales[ATTN_MAX_HEAD_DIM]; /* by key, or by channel of the values */
    float mean[ATTN_MAX_HEAD_DIM];                        /* of the keys */
    float offsets[KEY_TILE];                              /* int8: undo QUERY_ZERO */
    float norms[KEY_TILE];
    float largest_norm; /* int16: not finite if some element is not */
    _Alignas(CACHE_LINE) float quads[ATTN_MAX_HEAD_DIM]
                                    [KEY_QUADS]; /* int8: the values, four keys to a word */
};

_Static_assert(PACKED_ROWS_BYTES + sizeof(struct quantised) <= PACK_BYTES, "it fits the buffer");

INLINE struct quantised *quantised_of(const struct rows *packed)
{
    return (struct quantised *)(packed->data + PACKED_ROWS_BYTES);
}

INLINE vec *packed_row(void *buffer, ptrdiff_t j)
{
    return (vec *)((char *)buffer + j * PACKED_STRIDE);
}

INLINE tile_line *query_scales(const struct tile *tile)
{
    return (tile_line *)tile->queries + padded(tile->head_dim);
}

INLINE tile_line *query_words(const struct tile *tile)
{
    return query_scales(tile) + 1;
}

static bool integer_accepts(const struct work *work)
{
    return work->head_dim >= LEAST_INTEGER_WIDTH && work->value_dim >= LEAST_INTEGER_WIDTH;
}

/* The nearest whole number, in the low bits. */
INLINE uvec rounded_product(vec x, vec factor)
{
    return (uvec)vec_fma(x, factor, vec_splat(0x1.8p23f));
}

/* Of keys that are packed as floats. It is NaN in a channel where one of them is not finite. */
INLINE void find_mean(const struct rows *keys, struct quantised *tile)
{
    for (int v = 0; v < ceil_div(keys->width, LANES); v++) {
        vec sum = {0};
        for (int j = 0; j < keys->count; j++)
            sum += packed_row((void *)keys->data, j)[v];
        ((vec *)tile->mean)[v] = sum / (float)keys->count + sum * 0;
    }
}

/* Scores the keys' mean into `means`, and returns how the first product's sums become scores. */
INLINE struct scaling scaling_of_scores(const struct tile *tile, const struct step *step,
                                        tile_line means)
{
    enum { CHAINS = 4 };
    const struct quantised *keys = quantised_of(&step->keys);
    const tile_line *floats = tile->queries;
    vec sums[CHAINS][TILE_VECTORS] = {0};
    for (int d = 0; d < tile->head_dim; d += CHAINS) {
        UNROLL
        for (int i = 0; i < CHAINS * TILE_VECTORS; i++) {
            int chain = i / TILE_VECTORS, v = i % TILE_VECTORS;
            sums[chain][v] =
                vec_fma(vec_splat(keys->mean[d + chain]), floats[d + chain][v], sums[chain][v]);
        }
    }
    for (int v = 0; v < TILE_VECTORS; v++)
        means[v] = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
    return (struct scaling){keys->scales, keys->offsets, *query_scales(tile), means};
}

#endif
