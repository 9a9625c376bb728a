/* The wide layout with 8-bit operands: everything but the products. Define first:
 *
 *   QUERY_ZERO, QUERY_TOP   a query is stored as QUERY_ZERO plus a whole number up to QUERY_TOP
 *   WEIGHT_TOP              a weight is a whole number from 0 to this
 *
 * Real keys share a large offset, which would take most of the range. So a tile's keys are stored
 * less their mean, each with a scale of its own, and the mean is scored in f32. Each query has a
 * scale, and so has each channel of a tile's values. Weights are relative to the row's largest in
 * the step. An operand that is not finite makes a scale or the mean NaN, and so every row.
 *
 *   queries  f32 [padded(head_dim)][TILE_ROWS], then a line of scales, then a line for 4 channels
 *   keys     [key][channel], PACKED_STRIDE apart     values [channel][key]
 *   weights  a line for 4 keys, over the scores */
#ifndef ATTN_WIDE_INT8_H
#define ATTN_WIDE_INT8_H

#include "wide.h"

enum {
    BYTE_TOP = 127,
    LEAST_INT8_WIDTH = 16, /* below it, the scales cost more than the products save */
    KEY_QUADS = KEY_TILE / 4,
};

/* Follows the packed rows. */
struct quantised {
    _Alignas(CACHE_LINE) float scales[ATTN_MAX_HEAD_DIM]; /* by key, or by channel of the values */
    float mean[ATTN_MAX_HEAD_DIM];                        /* of the keys */
    float offsets[KEY_TILE];                              /* undo QUERY_ZERO */
    float quads[ATTN_MAX_HEAD_DIM][KEY_QUADS];            /* the values, four keys to a word */
};

_Static_assert(PACKED_ROWS_BYTES + sizeof(struct quantised) <= PACK_BYTES, "it fits the buffer");

typedef int8_t byte_vec __attribute__((vector_size(LANES)));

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

INLINE tile_line *query_quads(const struct tile *tile)
{
    return query_scales(tile) + 1;
}

static bool int8_accepts(const struct work *work)
{
    return work->head_dim >= LEAST_INT8_WIDTH && work->value_dim >= LEAST_INT8_WIDTH;
}

/* The start of a search for the largest magnitude, so that its scale is a normal number. */
INLINE vec least_magnitude(void)
{
    return vec_splat(2e-36f);
}

/* The nearest whole number, in the low bits. */
INLINE uvec rounded_product(vec x, vec factor)
{
    return (uvec)vec_fma(x, factor, vec_splat(0x1.8p23f));
}

INLINE uvec join_bytes(const uvec x[4])
{
    return (x[0] & 0xff) | (x[1] & 0xff) << 8 | (x[2] & 0xff) << 16 | x[3] << 24;
}

static void int8_begin(struct tile *tile, const char *const queries[], attn_dtype dtype,
                       float *spare)
{
    wide_begin(tile, queries, dtype, spare);
    const tile_line *floats = tile->queries;
    int width = tile->head_dim;
    for (int v = 0; v < tile_vectors(tile); v++) {
        vec largest = least_magnitude();
        for (int d = 0; d < width; d++)
            largest = vec_max(vec_abs(floats[d][v]), largest);
        (*query_scales(tile))[v] = largest / QUERY_TOP;
        vec factor = QUERY_TOP / largest;
        for (int d = 0; d < width; d += 4) {
            uvec bytes[4];
            UNROLL
            for (int i = 0; i < 4; i++)
                bytes[i] = rounded_product(floats[d + i][v], factor) + QUERY_ZERO;
            query_quads(tile)[d / 4][v] = (vec)join_bytes(bytes);
        }
    }
}

/* Narrows a row of floats in place, and pads it with zeros to a whole cache line. */
INLINE void quantise_key(vec *row, int vectors, struct quantised *tile, int j)
{
    vec largest = least_magnitude(), sum = {0};
    for (int v = 0; v < vectors; v++) {
        row[v] -= ((vec *)tile->mean)[v];
        largest = vec_max(vec_abs(row[v]), largest);
    }
    largest = vec_largest(largest);
    vec factor = BYTE_TOP / largest;
    for (ptrdiff_t v = 0; v < vectors; v++) {
        uvec whole = rounded_product(row[v], factor);
        byte_vec bytes = __builtin_convertvector(whole, byte_vec);
        memcpy((char *)row + v * LANES, &bytes, sizeof bytes);
        sum += (vec)whole - 0x1.8p23f;
    }
    memset((char *)row + vectors * LANES, 0, CACHE_LINE);
    tile->scales[j] = largest[0] / BYTE_TOP;
    tile->offsets[j] = -QUERY_ZERO * vec_total(sum)[0] * tile->scales[j];
}

static inline void int8_pack_keys(struct rows *keys, void *buffer)
{
    pack_f32(keys, buffer);
    struct quantised *tile = quantised_of(keys);
    int vectors = (int)ceil_div(keys->width, LANES);
    for (int v = 0; v < vectors; v++) {
        vec sum = {0};
        for (int j = 0; j < keys->count; j++)
            sum += packed_row(buffer, j)[v];
        ((vec *)tile->mean)[v] = sum / (float)keys->count + sum * 0;
    }
    for (int j = 0; j < keys->count; j++)
        quantise_key(packed_row(buffer, j), vectors, tile, j);
}

static void int8_pack_values(struct rows *values, void *buffer)
{
    pack_f32(values, buffer);
    struct quantised *tile = quantised_of(values);
    for (ptrdiff_t v = 0; v < ceil_div(values->width, LANES); v++) {
        vec largest = least_magnitude(), spoiled = {0}, quads[KEY_QUADS];
        for (int j = 0; j < values->count; j++) {
            largest = vec_max(vec_abs(packed_row(buffer, j)[v]), largest);
            spoiled = (vec)((uvec)spoiled | (uvec)(packed_row(buffer, j)[v] * 0));
        }
        ((vec *)tile->scales)[v] = largest / BYTE_TOP + spoiled;
        vec factor = BYTE_TOP / largest;
        for (int j = 0; j < KEY_TILE; j += 4) {
            uvec bytes[4] = {0};
            UNROLL
            for (int i = 0; i < 4; i++)
                if (j + i < values->count)
                    bytes[i] = rounded_product(packed_row(buffer, j + i)[v], factor);
            quads[j / 4] = (vec)join_bytes(bytes);
        }
        transpose(tile->quads[v * LANES], KEY_QUADS, (float *)quads, LANES, KEY_QUADS, LANES);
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

/* Turns `quads` live words of scores, from the j-th on, into weights. Returns their sum. */
INLINE vec weigh_quads(struct step *step, int v, int j, int quads, vec peak, float unit, int degree)
{
    tile_line *scores = (tile_line *)step->scores;
    vec weights[MAX_BATCH], sum = {0};
    UNROLL
    for (int i = 0; i < 4 * quads; i++)
        weights[i] = scores[4 * step->live[j + i / 4] + i % 4][v];
    vec_weights(weights, 4 * quads, peak, unit, degree);
    UNROLL
    for (ptrdiff_t n = 0; n < quads; n++) {
        const vec *four = weights + 4 * n;
        uvec word = {0}; /* the bits of 2^23 are shifted out of all but the first */
        UNROLL
        for (int i = 0; i < 4; i++)
            word += (uvec)vec_fma(four[i], vec_splat(WEIGHT_TOP), vec_splat(0x1p23f)) << 8 * i;
        scores[j + n][v] = (vec)(word - 0x4b000000);
        sum += (four[0] + four[1]) + (four[2] + four[3]);
    }
    return sum;
}

INLINE void int8_weigh_as(int degree, struct tile *tile, struct step *step, tile_line scales)
{
    enum { BATCH = REGISTERS / 16 };
    int quads = step->live_count;
    float unit = step->unit;
    for (int v = 0; v < tile_vectors(tile); v++) {
        vec peak = ((vec *)step->peak)[v], sum = {0};
        vec share = vec_decay(peak, wide_raise_max(tile, step, v), unit);
        int j = 0;
        for (; j + BATCH <= quads; j += BATCH)
            sum += weigh_quads(step, v, j, BATCH, peak, unit, degree);
        for (; j < quads; j++)
            sum += weigh_quads(step, v, j, 1, peak, unit, degree);
        ((vec *)tile->sum)[v] += sum * share;
        scales[v] = share / WEIGHT_TOP;
    }
}

/* Turns the live keys' scores into weights, and returns how the second product's sums become
 * output. That rests on `scales`. */
static struct scaling int8_weigh(struct tile *tile, struct step *step, tile_line scales)
{
    if (step->fast)
        int8_weigh_as(COARSE_DEGREE, tile, step, scales);
    else
        int8_weigh_as(FAST_DEGREE, tile, step, scales);
    return (struct scaling){.line_scales = quantised_of(&step->values)->scales, .scales = scales};
}

#endif
