/* The narrow layout, for tiles with too few rows to fill the lanes: channels and keys run along
 * the lanes instead.
 *
 *   queries [row][padded(head_dim)]    scores [row][KEY_TILE]    output [row][padded(value_dim)] */
#ifndef ATTN_NARROW_H
#define ATTN_NARROW_H

#include "narrow_prefetch.h"
#include "rows.h"

enum { KEY_VECTORS = KEY_TILE / LANES };

INLINE size_t narrow_output_bytes(const struct tile *tile)
{
    return sizeof(float) * (size_t)tile->rows * (size_t)padded(tile->value_dim);
}

INLINE const vec *narrow_query(const struct tile *tile, ptrdiff_t r)
{
    return (const vec *)((const float *)tile->queries + r * padded(tile->head_dim));
}

/* Where an integer kernel that also meets tiles of floats keeps a query as whole numbers. */
INLINE void *narrow_integer_query(const struct tile *tile, ptrdiff_t r)
{
    ptrdiff_t width = padded(tile->head_dim);
    return (float *)tile->queries + NARROW_ROWS * width + r * (width / 2 + PAD);
}

static inline bool narrow_accepts(const struct work *work)
{
    return work->rows <= NARROW_ROWS;
}

INLINE struct prefetcher narrow_pacer(const struct tile *tile, const struct step *step)
{
    return prefetcher_open(tile, step,
                           step->count * (row_bytes(step->keys.dtype, tile->head_dim) +
                                          row_bytes(step->values.dtype, tile->value_dim)));
}

static inline void narrow_begin(struct tile *tile, const char *const queries[], attn_dtype dtype,
                                float *spare)
{
    (void)spare;
    for (ptrdiff_t r = 0; r < tile->rows; r++)
        to_f32((float *)tile->queries + r * padded(tile->head_dim), queries[r], dtype,
               tile->head_dim);
    memset(tile->output, 0, narrow_output_bytes(tile));
}

static inline void narrow_end(const struct tile *tile, float *rows)
{
    memcpy(rows, tile->output, narrow_output_bytes(tile));
}

/* Applies the options and the masks to row `r` of the scores, and hides what lies past `count`. */
static void narrow_adjust(const struct tile *tile, struct step *step, ptrdiff_t r)
{
    vec *scores = (vec *)step->scores + r * KEY_VECTORS;
    struct adjustment by = adjustment_of(step);
    vec distance = step->distance[r] - __builtin_convertvector((ivec)lane_numbers(), vec);
    uint64_t visible = step->masked ? step->visible[r] : low_bits(step->count);
    for (int v = 0; v < KEY_VECTORS; v++, visible >>= LANES, distance -= LANES) {
        vec score = scores[v];
        if (step->adjusted)
            score = vec_adjust(by, score, vec_splat(tile->slope[r]), distance);
        if (step->biased)
            score += ((vec *)step->bias[r])[v];
        scores[v] =
            vec_keep(score, (uvec){0} + (uint32_t)visible, ((uvec){0} + 1) << lane_numbers());
    }
}

/* Each row's work is a long chain. Cut into short loops, the rows' chains overlap. */
INLINE void narrow_weigh(struct tile *tile, struct step *step, struct prefetcher *prefetcher,
                         int degree)
{
    ptrdiff_t rows = tile->rows;
    float unit = step->unit;
    vec maxes[NARROW_ROWS], sums[NARROW_ROWS];
    bool risen = false;
    for (ptrdiff_t r = 0; r < rows; r++) {
        const vec *scores = (vec *)step->scores + r * KEY_VECTORS;
        vec old = vec_splat(tile->max[r]), even = old, odd = old;
        UNROLL
        for (int v = 0; v < KEY_VECTORS; v += 2) {
            even = vec_max(scores[v], even);
            odd = vec_max(scores[v + 1], odd);
        }
        maxes[r] = vec_largest(vec_max(even, odd));
        risen |= maxes[r][0] != old[0];
        step->decay[r] = 1;
    }
    for (ptrdiff_t r = 0; risen && r < rows; r++) {
        step->decay[r] = vec_decay(vec_splat(tile->max[r]), maxes[r], unit)[0];
        tile->max[r] = maxes[r][0];
    }
    for (ptrdiff_t r = 0; r < rows; r++) {
        for (int i = 0; i < prefetcher->row_beats; i++)
            beat(prefetcher);
        vec *scores = (vec *)step->scores + r * KEY_VECTORS, sum = {0};
        UNROLL
        for (int v = 0; v < KEY_VECTORS; v += 4) {
            vec four[] = {scores[v], scores[v + 1], scores[v + 2], scores[v + 3]};
            vec_weights(four, 4, vec_splat(tile->max[r]), unit, degree);
            memcpy(scores + v, four, sizeof four);
            sum += (four[0] + four[1]) + (four[2] + four[3]);
        }
        sums[r] = sum;
    }
    for (ptrdiff_t r = 0; r < rows; r++)
        tile->sum[r] = tile->sum[r] * step->decay[r] + vec_total(sums[r])[0];
}

static void narrow_softmax(struct tile *tile, struct step *step, struct prefetcher *prefetcher)
{
    for (ptrdiff_t v = 0; step->centred && v < (ptrdiff_t)tile->rows * KEY_VECTORS; v++)
        ((vec *)step->scores)[v] += ((const vec *)step->offset)[v];
    for (int r = 0; (step->adjusted || step->masked || step->count < KEY_TILE) && r < tile->rows;
         r++)
        narrow_adjust(tile, step, r);
    if (step->fast)
        narrow_weigh(tile, step, prefetcher, FAST_DEGREE);
    else
        narrow_weigh(tile, step, prefetcher, ACCURATE_DEGREE);
}

#endif
