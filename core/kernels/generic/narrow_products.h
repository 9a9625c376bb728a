/* Both products of the narrow layout.
 *
 * K and V are read where they lie, once for all rows of the tile, and widened in registers. */
#ifndef ATTN_NARROW_PRODUCTS_H
#define ATTN_NARROW_PRODUCTS_H

#include "narrow.h"

enum { MOST_COLUMNS = 4 };

/* A block's sums are its query rows by this many keys, or vectors of channels. They take up to half
 * of the registers. */
INLINE int block_columns(int rows)
{
    return rows * MOST_COLUMNS <= REGISTERS / 2 ? MOST_COLUMNS : MOST_COLUMNS / 2;
}

static inline void narrow_pack(struct rows *rows, void *buffer)
{
    if (rows->dtype == ATTN_F64 || is_fp8(rows->dtype) ||
        row_format_of(rows->dtype).block_elements > 1 || rows->width % LANES)
        pack_f32(rows, buffer);
}

/* For integer kernels, which read quantised rows as they lie. */
static inline void narrow_pack_floats(struct rows *rows, void *buffer)
{
    if (!rows->scales)
        narrow_pack(rows, buffer);
}

/* Adds `vectors` vectors of channels, from `d` on. */
INLINE void score_channels(attn_dtype dtype, int rows, int vectors, vec sums[],
                           const float *const query[], const char *const key[], ptrdiff_t d,
                           struct prefetcher *prefetcher)
{
    int keys = block_columns(rows);
    UNROLL
    for (int v = 0; v < vectors; v++, d += LANES) {
        vec channels[MOST_COLUMNS];
        UNROLL
        for (int i = 0; i < keys; i++) {
            if (prefetcher)
                pace(prefetcher, v * keys + i, LANES * size_of(dtype));
            channels[i] = vec_load(dtype, key[i] + d * size_of(dtype));
        }
        UNROLL
        for (int r = 0; r < rows; r++) {
            vec factor = in_register(*(const vec *)(query[r] + d));
            UNROLL
            for (int i = 0; i < keys; i++)
                sums[r * keys + i] = vec_fma(channels[i], factor, sums[r * keys + i]);
        }
    }
}

/* Adds up the lanes of a block's sums. */
INLINE void store_scores(int rows, const vec sums[], float *scores)
{
    int columns = block_columns(rows);
    UNROLL
    for (int r = 0; r < rows; r += 4 / columns) {
        const vec *four = sums + r * columns;
        quad totals = vec_sum4(four[0], four[1], four[2], four[3]);
        for (int i = 0; i < min64(4 / columns, rows - r); i++)
            memcpy(scores + (r + i) * KEY_TILE, (float *)&totals + i * columns,
                   sizeof(float) * (size_t)columns);
    }
}

INLINE void score_rows(attn_dtype dtype, int rows, const struct tile *tile, struct step *step,
                       ptrdiff_t first, struct prefetcher *prefetcher)
{
    const struct rows keys = step->keys;
    int columns = block_columns(rows), run = beat_unrolling(columns * LANES * size_of(dtype));
    const float *query[BLOCK_ROWS];
    UNROLL
    for (int r = 0; r < rows; r++)
        query[r] = (const float *)narrow_query(tile, first + r);
    for (int j = 0, count = step->count; j < count; j += columns) {
        vec sums[BLOCK_ROWS * MOST_COLUMNS] = {0};
        const char *key[MOST_COLUMNS] = {keys.data + j * keys.stride};
        UNROLL
        for (int i = 1; i < columns; i++)
            key[i] = key[i - 1] + (j + i < count ? keys.stride : 0);
        ptrdiff_t d = 0;
        NO_UNROLL
        for (; d + run * LANES <= keys.width; d += run * LANES)
            score_channels(dtype, rows, run, sums, query, key, d, prefetcher);
        NO_UNROLL
        for (; d < keys.width; d += LANES)
            score_channels(dtype, rows, 1, sums, query, key, d, NULL);
        store_scores(rows, sums, step->scores + first * KEY_TILE + j);
    }
}

/* Adds `keys` keys. */
INLINE void accumulate_keys(attn_dtype dtype, int rows, int vectors, int keys,
                            vec sums[][MOST_COLUMNS], const float *weights, const char *value,
                            ptrdiff_t stride, struct prefetcher *prefetcher)
{
    UNROLL
    for (int j = 0; j < keys; j++, value += stride) {
        vec channels[MOST_COLUMNS];
        UNROLL
        for (ptrdiff_t v = 0; v < vectors; v++) {
            if (prefetcher)
                pace(prefetcher, j * vectors + v, LANES * size_of(dtype));
            channels[v] = vec_load(dtype, value + v * LANES * size_of(dtype));
        }
        UNROLL
        for (int r = 0; r < rows; r++) {
            vec weight = vec_splat(weights[r * KEY_TILE + j]);
            UNROLL
            for (int v = 0; v < vectors; v++)
                sums[r][v] = vec_fma(channels[v], weight, sums[r][v]);
        }
    }
}

/* Adds the keys between `from` and `to`. Until a tile's last key the sums wait in `partial`, so
 * their bits do not depend on where it is cut. */
INLINE void accumulate_block(attn_dtype dtype, int rows, int vectors, struct tile *tile,
                             struct step *step, ptrdiff_t first, int d, int from, int to,
                             vec partial[][BLOCK_ROWS], struct prefetcher *prefetcher)
{
    vec sums[BLOCK_ROWS][MOST_COLUMNS] = {0};
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[r][v] = from ? partial[d / LANES + v][r] : vec_splat(0);
    }
    const float *weights = step->scores + first * KEY_TILE + from, *end = weights + (to - from);
    ptrdiff_t stride = step->values.stride;
    const char *value = step->values.data + from * stride + d * size_of(dtype);
    int run = beat_unrolling(vectors * LANES * size_of(dtype));
    NO_UNROLL
    for (; weights + run <= end; weights += run, value += run * stride)
        accumulate_keys(dtype, rows, vectors, run, sums, weights, value, stride, prefetcher);
    NO_UNROLL
    for (; weights < end; weights++, value += stride)
        accumulate_keys(dtype, rows, vectors, 1, sums, weights, value, stride, NULL);
    UNROLL
    for (int r = 0; r < rows; r++) {
        vec *output = (vec *)(tile->output + (first + r) * padded(tile->value_dim) + d);
        UNROLL
        for (int v = 0; v < vectors; v++)
            if (to < step->count)
                partial[d / LANES + v][r] = sums[r][v];
            else
                output[v] = vec_fma(output[v], vec_splat(step->decay[first + r]), sums[r][v]);
    }
}

/* Rows that lie far apart share few sets of the L1 cache. If a block reads only a part of each
 * line, it takes half of the keys, so that the next block finds more of the lines still there. */
INLINE void accumulate_rows(attn_dtype dtype, int rows, struct tile *tile, struct step *step,
                            ptrdiff_t first, struct prefetcher *prefetcher)
{
    int columns = block_columns(rows);
    bool halved = columns * LANES * size_of(dtype) < CACHE_LINE &&
                  step->values.stride > 2 * row_bytes(dtype, tile->value_dim);
    vec partial[ATTN_MAX_HEAD_DIM / LANES][BLOCK_ROWS];
    for (int from = 0, to; from < step->count; from = to) {
        int d = 0;
        to = halved ? (int)min64(from + KEY_TILE / 2, step->count) : step->count;
        for (; d + columns * LANES <= tile->value_dim; d += columns * LANES)
            accumulate_block(dtype, rows, columns, tile, step, first, d, from, to, partial,
                             prefetcher);
        for (; d < tile->value_dim; d += LANES)
            accumulate_block(dtype, rows, 1, tile, step, first, d, from, to, partial, prefetcher);
    }
}

INLINE void score_as(attn_dtype dtype, const struct tile *tile, struct step *step,
                     struct prefetcher *prefetcher)
{
    BY_ROWS(score_rows, dtype, tile, step, prefetcher);
}

INLINE void accumulate_as(attn_dtype dtype, struct tile *tile, struct step *step,
                          struct prefetcher *prefetcher)
{
    BY_ROWS(accumulate_rows, dtype, tile, step, prefetcher);
}

/* The same as BY_DTYPE, for the dtypes that narrow_pack leaves. */
#define BY_PACKED_DTYPE(dtype, function, ...)                                                      \
    ((dtype) == ATTN_BF16  ? function(ATTN_BF16, __VA_ARGS__)                                      \
     : (dtype) == ATTN_I8  ? function(ATTN_I8, __VA_ARGS__)                                        \
     : (dtype) == ATTN_F16 ? function(ATTN_F16, __VA_ARGS__)                                       \
                           : function(ATTN_F32, __VA_ARGS__))

/* An int8 row's scale is applied to its score or its weight, instead of to each of its channels. */
static inline void apply_scales(const struct tile *tile, struct step *step, const uint16_t *scales)
{
    for (ptrdiff_t v = 0; scales && v * LANES < step->count; v++) {
        vec factors = vec_load_bf16(scales + v * LANES);
        for (ptrdiff_t r = 0; r < tile->rows; r++)
            ((vec *)step->scores)[r * KEY_VECTORS + v] *= factors;
    }
}

static inline void narrow_score(const struct tile *tile, struct step *step,
                                struct prefetcher *prefetcher)
{
    BY_PACKED_DTYPE(step->keys.dtype, score_as, tile, step, prefetcher);
    apply_scales(tile, step, step->keys.scales);
}

static inline void narrow_accumulate(struct tile *tile, struct step *step,
                                     struct prefetcher *prefetcher)
{
    apply_scales(tile, step, step->values.scales);
    BY_PACKED_DTYPE(step->values.dtype, accumulate_as, tile, step, prefetcher);
}

#endif
