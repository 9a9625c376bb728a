/* Both products of the narrow layout. Define BLOCK_ROWS first: 4 with 32 registers, 2 with 16.
 *
 * K and V are read where they lie, once for all rows of the tile, and widened in registers. */
#ifndef ATTN_NARROW_PRODUCTS_H
#define ATTN_NARROW_PRODUCTS_H

#include "narrow_pacer.h"

enum { BLOCK_KEYS = 4, BLOCK_VECTORS = 4 };

static void narrow_pack(struct rows *rows, void *buffer)
{
    if (rows->dtype == ATTN_F64 || rows->width % LANES)
        pack_f32(rows, buffer);
}

INLINE void score_rows(attn_dtype dtype, int rows, const struct tile *tile, struct step *step,
                       ptrdiff_t first, struct pacer *pacer)
{
    ptrdiff_t query_stride = padded(tile->head_dim);
    const float *queries = (const float *)tile->queries + first * query_stride;
    const struct rows keys = step->keys;
    for (int j = 0, count = step->count; j < count; j += BLOCK_KEYS) {
        vec sums[BLOCK_ROWS][BLOCK_KEYS] = {0};
        const char *key[BLOCK_KEYS];
        UNROLL
        for (int i = 0; i < BLOCK_KEYS; i++)
            key[i] = keys.data + min64(j + i, count - 1) * keys.stride;
        NO_UNROLL
        for (int d = 0; d < keys.width; d += LANES) {
            UNROLL
            for (int i = 0; i < BLOCK_KEYS; i++) {
                pace(pacer, i, BLOCK_KEYS, LANES * size_of(dtype));
                vec channels = vec_load(dtype, key[i] + d * size_of(dtype));
                UNROLL
                for (int r = 0; r < rows; r++)
                    sums[r][i] = vec_fma(channels, *(const vec *)(queries + r * query_stride + d),
                                         sums[r][i]);
            }
        }
        UNROLL
        for (int r = 0; r < rows; r++)
            *(quad *)(step->scores + (first + r) * KEY_TILE + j) =
                vec_sum4(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
    }
}

INLINE void accumulate_block(attn_dtype dtype, int rows, int vectors, struct tile *tile,
                             struct step *step, ptrdiff_t first, int d, struct pacer *pacer)
{
    vec sums[BLOCK_ROWS][BLOCK_VECTORS] = {0};
    const float *weights = step->scores + first * KEY_TILE;
    const char *value = step->values.data + d * size_of(dtype);
    NO_UNROLL
    for (int j = 0; j < step->count; j++, value += step->values.stride) {
        UNROLL
        for (ptrdiff_t v = 0; v < vectors; v++) {
            pace(pacer, v, vectors, LANES * size_of(dtype));
            vec channels = vec_load(dtype, value + v * LANES * size_of(dtype));
            UNROLL
            for (int r = 0; r < rows; r++)
                sums[r][v] = vec_fma(channels, vec_splat(weights[r * KEY_TILE + j]), sums[r][v]);
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        vec *output = (vec *)(tile->output + (first + r) * padded(tile->value_dim) + d);
        UNROLL
        for (int v = 0; v < vectors; v++)
            output[v] = vec_fma(output[v], vec_splat(step->decay[first + r]), sums[r][v]);
    }
}

INLINE void accumulate_rows(attn_dtype dtype, int rows, struct tile *tile, struct step *step,
                            ptrdiff_t first, struct pacer *pacer)
{
    int d = 0;
    for (; d + BLOCK_VECTORS * LANES <= tile->value_dim; d += BLOCK_VECTORS * LANES)
        accumulate_block(dtype, rows, BLOCK_VECTORS, tile, step, first, d, pacer);
    for (; d < tile->value_dim; d += LANES)
        accumulate_block(dtype, rows, 1, tile, step, first, d, pacer);
}

INLINE void score_as(attn_dtype dtype, const struct tile *tile, struct step *step)
{
    struct pacer pacer = pacer_open(tile, step);
    BY_ROWS(score_rows, dtype, tile, step, &pacer);
    pacer_close(&pacer, step);
}

INLINE void accumulate_as(attn_dtype dtype, struct tile *tile, struct step *step)
{
    struct pacer pacer = pacer_open(tile, step);
    BY_ROWS(accumulate_rows, dtype, tile, step, &pacer);
    pacer_close(&pacer, step);
}

/* The same as BY_DTYPE, for the dtypes that narrow_pack leaves. */
#define BY_PACKED_DTYPE(dtype, function, ...)                                                      \
    ((dtype) == ATTN_BF16  ? function(ATTN_BF16, __VA_ARGS__)                                      \
     : (dtype) == ATTN_I8  ? function(ATTN_I8, __VA_ARGS__)                                        \
     : (dtype) == ATTN_F16 ? function(ATTN_F16, __VA_ARGS__)                                       \
                           : function(ATTN_F32, __VA_ARGS__))

/* An int8 row's scale is applied to its score or its weight, instead of to each of its channels. */
static void apply_scales(const struct tile *tile, struct step *step, const uint16_t *scales)
{
    for (ptrdiff_t v = 0; scales && v * LANES < step->count; v++) {
        vec factors = vec_load_bf16(scales + v * LANES);
        for (ptrdiff_t r = 0; r < tile->rows; r++)
            ((vec *)step->scores)[r * KEY_VECTORS + v] *= factors;
    }
}

static void narrow_score(const struct tile *tile, struct step *step)
{
    BY_PACKED_DTYPE(step->keys.dtype, score_as, tile, step);
    apply_scales(tile, step, step->keys.scales);
}

static void narrow_accumulate(struct tile *tile, struct step *step)
{
    apply_scales(tile, step, step->values.scales);
    BY_PACKED_DTYPE(step->values.dtype, accumulate_as, tile, step);
}

#endif
