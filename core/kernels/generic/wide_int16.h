/* The wide kernel with 16-bit integer products. Define multiply_add(a, b, sum) on pairs first.
 *
 * Each operand is scaled by its L2 norm, one to SHORT_NORM and the other to LONG_NORM. By
 * Cauchy-Schwarz, no 32-bit sum can then overflow.
 *
 * A key's weight is first multiplied by the norm of its value, and the value is divided by it. What
 * is rounded is so each key's share of the output. The second product therefore errs by about 1e-4
 * of those shares whatever the data, even where a sink has most of the weight and next to no value.
 *
 * The first product's error grows with the norms of queries and keys. Where they would let it pass
 * MOST_LOGIT_ERROR, or something is not finite, the step is left to f32.
 *
 *   keys     [key][channel], PACKED_STRIDE apart     values [pair of keys][channel], likewise
 *   weights  a line for each pair of keys, over the scores */
#ifndef ATTN_WIDE_INT16_H
#define ATTN_WIDE_INT16_H

#define WORD_ELEMENTS 2
#define INTEGER_SUMS  true

#include "wide_dropping.h"
#include "wide_integer.h"
#include "wide_products.h"

/* Rounding adds at most 16 to a norm. No element may pass SHORT_NORM either. */
#define SHORT_NORM 32700.0f
#define LONG_NORM  65500.0f

#define MOST_LOGIT_ERROR 5e-4f /* as a standard deviation, for the worst query and key */

/* Squares must stay within f32's range. */
#define LEAST_NORM       1e-15f
#define LEAST_VALUE_NORM 1e-9f
#define MOST_VALUE_NORM  1e9f

typedef int16_t short_vec __attribute__((vector_size(2 * LANES)));

INLINE vec vec_norm(vec squares)
{
    return vec_sqrt(squares + LEAST_NORM * LEAST_NORM);
}

INLINE vec join_pair(vec low, vec high, vec factor)
{
    return (vec)((rounded_product(low, factor) & 0xffff) | rounded_product(high, factor) << 16);
}

/* What one unit stands for, in the operand whose norm may be LONG_NORM. */
INLINE vec long_scale(vec squares, vec largest)
{
    return vec_max(largest / SHORT_NORM, vec_norm(squares) / LONG_NORM);
}

/* NaN unless all are finite. */
INLINE float largest_of(const vec *numbers, int vectors)
{
    vec largest = {0}, spoiled = {0};
    for (int v = 0; v < vectors; v++) {
        largest = vec_max(numbers[v], largest);
        spoiled += numbers[v] * 0;
    }
    return vec_largest(largest)[0] + vec_total(spoiled)[0];
}

static void int16_begin(struct tile *tile, const char *const queries[], attn_dtype dtype,
                        float *spare)
{
    wide_begin(tile, queries, dtype, spare);
    const tile_line *floats = tile->queries;
    tile_line errors;
    int width = tile->head_dim;
    for (int v = 0; v < tile_vectors(tile); v++) {
        vec squares = {0}, largest = {0};
        for (int d = 0; d < width; d++) {
            squares = vec_fma(floats[d][v], floats[d][v], squares);
            largest = vec_max(vec_abs(floats[d][v]), largest);
        }
        vec scale = (*query_scales(tile))[v] = long_scale(squares, largest), factor = 1 / scale;
        for (int d = 0; d < width; d += 2)
            query_words(tile)[d / 2][v] = join_pair(floats[d][v], floats[d + 1][v], factor);
        /* A rounding is uniform over one unit, and so has a variance of 1/12. */
        errors[v] = vec_sqrt((squares / (SHORT_NORM * SHORT_NORM) + scale * scale) / 12);
    }
    tile->query_error = largest_of(errors, tile_vectors(tile));
}

/* Takes `mean`, if there is one, out of rows that are packed as floats, and finds their norms. */
INLINE void measure_rows(const struct rows *rows, const vec *mean, struct quantised *tile)
{
    int vectors = (int)ceil_div(rows->width, LANES), count = (int)round_up(rows->count, 4);
    for (int j = rows->count; j < count; j++)
        memcpy(packed_row((void *)rows->data, j), rows->data, sizeof(vec) * (size_t)vectors);
    memset(tile->norms, 0, sizeof tile->norms);
    for (int j = 0; j < count; j += 4) {
        vec squares[4] = {0};
        for (int v = 0; v < vectors; v++) {
            UNROLL
            for (int i = 0; i < 4; i++) {
                vec *x = packed_row((void *)rows->data, j + i) + v;
                if (mean)
                    *x -= mean[v];
                squares[i] = vec_fma(*x, *x, squares[i]);
            }
        }
        *(quad *)(tile->norms + j) = vec_sum4(squares[0], squares[1], squares[2], squares[3]);
    }
    for (int v = 0; v < KEY_TILE / LANES; v++)
        ((vec *)tile->norms)[v] = vec_norm(((vec *)tile->norms)[v]);
    tile->largest_norm = largest_of((vec *)tile->norms, KEY_TILE / LANES);
}

static void int16_pack_keys(struct rows *keys, void *buffer)
{
    pack_f32(keys, buffer);
    struct quantised *tile = quantised_of(keys);
    _Alignas(CACHE_LINE) float factors[KEY_TILE];
    find_mean(keys, tile);
    measure_rows(keys, (vec *)tile->mean, tile);
    for (int v = 0; v < KEY_TILE / LANES; v++) {
        ((vec *)tile->scales)[v] = ((vec *)tile->norms)[v] * (1 / SHORT_NORM);
        ((vec *)factors)[v] = SHORT_NORM / ((vec *)tile->norms)[v];
    }
    for (int j = 0, vectors = (int)ceil_div(keys->width, LANES); j < keys->count; j++) {
        vec *row = packed_row(buffer, j), factor = vec_splat(factors[j]);
        for (int v = 0; v < vectors; v++) {
            short_vec numbers = __builtin_convertvector(rounded_product(row[v], factor), short_vec);
            memcpy((short_vec *)row + v, &numbers, sizeof numbers);
        }
    }
}

/* Leaves the norms as shares of the largest. */
static void int16_pack_values(struct rows *values, void *buffer)
{
    pack_f32(values, buffer);
    struct quantised *tile = quantised_of(values);
    _Alignas(CACHE_LINE) float inverses[KEY_TILE];
    int count = (int)round_up(values->count, 2);
    measure_rows(values, NULL, tile);
    for (int v = 0; v < KEY_TILE / LANES; v++) {
        ((vec *)inverses)[v] = 1 / ((vec *)tile->norms)[v];
        ((vec *)tile->norms)[v] /= tile->largest_norm;
    }
    for (int v = 0; v < ceil_div(values->width, LANES); v++) {
        vec units[KEY_TILE], squares[2] = {0}, largest[2] = {0};
        for (int j = 0; j < count; j += 2) {
            UNROLL
            for (int i = 0; i < 2; i++) {
                vec unit = units[j + i] = packed_row(buffer, j + i)[v] * inverses[j + i];
                squares[i] = vec_fma(unit, unit, squares[i]);
                largest[i] = vec_max(vec_abs(unit), largest[i]);
            }
        }
        vec scale = long_scale(squares[0] + squares[1], vec_max(largest[0], largest[1])),
            factor = 1 / scale;
        ((vec *)tile->scales)[v] = scale * tile->largest_norm;
        for (int j = 0; j < count; j += 2)
            packed_row(buffer, j / 2)[v] = join_pair(units[j], units[j + 1], factor);
    }
}

static bool int16_is_accurate(const struct tile *tile, const struct step *step)
{
    float values = quantised_of(&step->values)->largest_norm,
          error = fabsf(step->scale) * tile->query_error * quantised_of(&step->keys)->largest_norm;
    return error <= MOST_LOGIT_ERROR && values >= LEAST_VALUE_NORM && values <= MOST_VALUE_NORM;
}

/* The sums over one vector of rows. */
struct weight_sums {
    vec weights, squares[2]; /* of the shares */
};

/* Turns the scores of `pairs` live pairs, from the j-th on, into shares of the output. */
INLINE void share_pairs(struct step *step, int v, int j, int pairs, vec max, int degree,
                        struct weight_sums *sums)
{
    tile_line *scores = (tile_line *)step->scores;
    const float *norms = quantised_of(&step->values)->norms;
    vec weights[MAX_BATCH];
    int keys[MAX_BATCH];
    UNROLL
    for (int i = 0; i < 2 * pairs; i++)
        weights[i] = scores[keys[i] = 2 * step->live[j + i / 2] + i % 2][v];
    vec_weights(weights, 2 * pairs, max, step->unit, degree);
    UNROLL
    for (int i = 0; i < 2 * pairs; i++) {
        vec share = scores[2 * j + i][v] = weights[i] * norms[keys[i]];
        sums->squares[i % 2] = vec_fma(share, share, sums->squares[i % 2]);
        if (i % 2)
            sums->weights += weights[i - 1] + weights[i];
    }
}

/* Turns the live keys' scores into whole numbers, and gives what one unit of each row stands for.
 */
INLINE void int16_weigh(struct tile *tile, struct step *step, int degree, tile_line scales)
{
    enum { BATCH = REGISTERS / 8 };
    tile_line *scores = (tile_line *)step->scores, factors;
    int pairs = step->live_count, vectors = tile_vectors(tile);
    for (int v = 0; v < vectors; v++) {
        struct weight_sums sums = {0};
        vec max = wide_raise_max(tile, step, v);
        int j = 0;
        for (; j + BATCH <= pairs; j += BATCH)
            share_pairs(step, v, j, BATCH, max, degree, &sums);
        for (; j < pairs; j++)
            share_pairs(step, v, j, 1, max, degree, &sums);
        ((vec *)tile->sum)[v] += sums.weights;
        vec norm = vec_sqrt(sums.squares[0] + sums.squares[1] + 1e-36f);
        scales[v] = norm * (1 / SHORT_NORM);
        factors[v] = SHORT_NORM / norm;
    }
    for (int v = 0; v < vectors; v++) {
        vec factor = factors[v];
        _Pragma("GCC unroll 4") for (ptrdiff_t j = 0; j < pairs; j++) scores[j][v] =
            join_pair(scores[2 * j][v], scores[2 * j + 1][v], factor);
    }
}

static void int16_score(const struct tile *tile, struct step *step)
{
    tile_line means;
    struct product product = scoring_product(tile, step);
    product.b = *query_words(tile);
    product.scaling = scaling_of_scores(tile, step, means);
    product.scaling.line_offsets = NULL;
    multiply_scores(product, tile, step);
}

static void int16_step(struct tile *tile, struct step *step)
{
    enum { DEGREE = 4 }; /* whose error is far below the rounding */
    tile_line scales;
    int16_score(tile, step);
    choose_keys(tile, step);
    if (step->fast)
        int16_weigh(tile, step, FAST_DEGREE, scales);
    else
        int16_weigh(tile, step, DEGREE, scales);
    struct product product = output_product(tile, step);
    product.scaling = (struct scaling){quantised_of(&step->values)->scales, .scales = scales};
    multiply_output(product, tile);
}

#define WIDE_INT16_KERNEL(kernel_name)                                                             \
    {                                                                                              \
        .name = (kernel_name), .precision = ATTN_I16, .tile_rows = TILE_ROWS, .drops_keys = true,  \
        .needs_whole_tiles = true, .is_accurate = int16_is_accurate, .accepts = integer_accepts,   \
        .begin = int16_begin, .pack_keys = int16_pack_keys, .pack_values = int16_pack_values,      \
        .step = int16_step, .end = wide_end                                                        \
    }

#endif
