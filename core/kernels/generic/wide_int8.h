/* The wide layout with 8-bit operands: everything but the products. Define first:
 *
 *   QUERY_ZERO, QUERY_TOP   a query is stored as QUERY_ZERO plus a whole number up to QUERY_TOP
 *   WEIGHT_TOP              a weight is a whole number from 0 to this
 *
 * Each key and each query has a scale of its own, and so has each channel of a tile's values.
 * Weights are relative to the row's largest in the step. An operand that is not finite makes a
 * scale or the mean NaN, and so every row.
 *
 *   keys     [key][channel], PACKED_STRIDE apart     values [channel][key]
 *   weights  a line for 4 keys, over the scores */
#ifndef ATTN_WIDE_INT8_H
#define ATTN_WIDE_INT8_H

#include "wide_integer.h"

enum { BYTE_TOP = 127 };

typedef int8_t byte_vec __attribute__((vector_size(LANES)));

/* The start of a search for the largest magnitude, so that its scale is a normal number. */
INLINE vec least_magnitude(void)
{
    return vec_splat(2e-36f);
}

INLINE uvec join_bytes(const uvec x[4])
{
    return (x[0] & 0xff) | (x[1] & 0xff) << 8 | (x[2] & 0xff) << 16 | x[3] << 24;
}

/* The first keys are often sinks, beside whose weight 8 bits cannot hold the others'. */
static bool int8_is_accurate(const struct tile *tile, const struct step *step)
{
    (void)tile;
    return step->first_key > 0;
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
            query_words(tile)[d / 4][v] = (vec)join_bytes(bytes);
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
    find_mean(keys, tile);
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
