/* The wide layout: one query in each vector lane.
 *
 *   queries [head_dim][TILE_ROWS]    scores [key][TILE_ROWS]    output [value_dim][TILE_ROWS]
 *
 * Both products then broadcast an element of K or V against vectors of queries, so K and V need
 * no transposing, and each row's maximum and sum are plain vertical operations. A tile that is
 * not full works on just the vectors that hold rows. */
#ifndef ATTN_WIDE_H
#define ATTN_WIDE_H

#include "rows.h"

#ifndef TILE_VECTORS
#define TILE_VECTORS (REGISTERS / 8)
#endif

enum { TILE_ROWS = TILE_VECTORS * LANES };

typedef vec tile_line[TILE_VECTORS];

INLINE int tile_vectors(const struct tile *tile)
{
    return (tile->rows + LANES - 1) / LANES;
}

/* How an integer sum in line i and vector v of a product becomes a float:
 * (sum line_scales[i] + line_offsets[i]) scales[v] + offsets[v]. Only scores have offsets,
 * and `line_offsets` may be NULL. */
struct scaling {
    const float *line_scales, *line_offsets;
    const vec *scales, *offsets;
};

INLINE vec from_integers(const struct scaling *by, bool scoring, ptrdiff_t i, int v, vec sum)
{
    vec whole = __builtin_convertvector((ivec)sum, vec), scale = vec_splat(by->line_scales[i]);
    if (!scoring)
        return whole * scale * by->scales[v];
    if (by->line_offsets)
        whole = vec_fma(whole, scale, vec_splat(by->line_offsets[i]));
    else
        whole *= scale;
    return vec_fma(whole, by->scales[v], by->offsets[v]);
}

static inline bool wide_accepts(const struct work *work)
{
    (void)work;
    return true;
}

/* Transposes the queries, which lie in `rows` as `words` 32-bit words each, padded. */
static void wide_place(struct tile *tile, float *rows, int words)
{
    ptrdiff_t stride = padded(words);
    memset(rows + tile->rows * stride, 0,
           sizeof(float) * (size_t)((tile_vectors(tile) * LANES - tile->rows) * stride));
    transpose(tile->queries, TILE_ROWS, rows, stride, tile->rows, words);
    memset(tile->output, 0, sizeof(tile_line) * (size_t)tile->value_dim);
}

static inline void wide_begin(struct tile *tile, const char *const queries[], attn_dtype dtype,
                              float *spare)
{
    for (ptrdiff_t r = 0; r < tile->rows; r++)
        to_f32(spare + r * padded(tile->head_dim), queries[r], dtype, tile->head_dim);
    wide_place(tile, spare, tile->head_dim);
}

static inline void wide_end(const struct tile *tile, float *rows)
{
    transpose(rows, padded(tile->value_dim), tile->output, TILE_ROWS, tile->value_dim, tile->rows);
}

static void wide_find_peak(struct step *step, ptrdiff_t v)
{
    const tile_line *scores = (const tile_line *)step->scores;
    vec even = scores[step->count - 1][v], odd = even;
    for (int j = 0; j + 1 < step->count; j += 2) {
        even = vec_max(scores[j][v], even);
        odd = vec_max(scores[j + 1][v], odd);
    }
    ((vec *)step->peak)[v] = vec_max(even, odd);
}

/* Adds a line of numbers for each row to vector `v` of the scores. */
static void wide_add_lines(struct step *step, ptrdiff_t v, const float *lines)
{
    vec columns[KEY_TILE];
    transpose((float *)columns, LANES, lines + v * LANES * KEY_TILE, KEY_TILE, LANES, step->count);
    for (int j = 0, count = step->count; j < count; j++)
        ((tile_line *)step->scores)[j][v] += columns[j];
}

/* Applies the centres, the options and the masks to vector `v` of the scores, and finds its peak.
 */
static void wide_adjust(const struct tile *tile, struct step *step, ptrdiff_t v)
{
    tile_line *scores = (tile_line *)step->scores;
    int count = step->count;
    if (step->centred)
        wide_add_lines(step, v, (const float *)step->offset);
    if (step->adjusted) {
        struct adjustment by = adjustment_of(step);
        vec slope = ((const vec *)tile->slope)[v], distance = ((vec *)step->distance)[v];
        for (int j = 0; j < count; j++)
            scores[j][v] = vec_adjust(by, scores[j][v], slope, distance - (float)j);
    }
    if (step->biased)
        wide_add_lines(step, v, (const float *)step->bias);
    for (int half = 0; step->masked && half < count; half += 32) {
        uvec words = {0}, bit = words + 1;
        for (int lane = 0; lane < LANES; lane++)
            words[lane] = (uint32_t)(step->visible[v * LANES + lane] >> half);
        for (int j = half; j < count && j < half + 32; j++, bit += bit)
            scores[j][v] = vec_keep(scores[j][v], words, bit);
    }
    wide_find_peak(step, v);
}

/* Raises vector `v` of the running maximum to the step's peak, and returns it. */
INLINE vec wide_raise_max(struct tile *tile, struct step *step, int v)
{
    vec old = ((vec *)tile->max)[v], max = vec_max(((vec *)step->peak)[v], old);
    vec decay = vec_decay(old, max, step->unit);
    ((vec *)tile->max)[v] = max;
    ((vec *)tile->sum)[v] *= decay;
    ((vec *)step->decay)[v] = decay;
    return max;
}

/* Hides the keys from `count` up to a multiple of `multiple`, so that they can fill a word. */
INLINE void hide_spare_keys(struct step *step, int multiple)
{
    for (int j = step->count; j % multiple; j++)
        for (int v = 0; v < TILE_VECTORS; v++)
            ((tile_line *)step->scores)[j][v] = vec_splat(-INFINITY);
}

INLINE void keep_every_key(struct step *step, int words)
{
    for (int i = 0; i < KEY_TILE; i++)
        step->live[i] = (uint8_t)i;
    step->live_count = words;
}

/* Weighs `count` live keys from the j-th on, and returns the sum. */
INLINE vec weigh_keys(struct step *step, int v, int j, int count, vec max, float unit, int degree)
{
    tile_line *scores = (tile_line *)step->scores;
    vec weights[MAX_BATCH];
    UNROLL
    for (int i = 0; i < count; i++)
        weights[i] = scores[step->live[j + i]][v];
    vec_weights(weights, count, max, unit, degree);
    vec sum = scores[j][v] = weights[0];
    UNROLL
    for (int i = 1; i < count; i++)
        sum += scores[j + i][v] = weights[i];
    return sum;
}

INLINE void wide_weigh(struct tile *tile, struct step *step, int degree)
{
    enum { BATCH = LANES == 16 ? 8 : 4 };
    int count = step->live_count;
    float unit = step->unit;
    for (int v = 0; v < tile_vectors(tile); v++) {
        vec max = wide_raise_max(tile, step, v), sum = {0};
        int j = 0;
        for (; j + BATCH <= count; j += BATCH)
            sum += weigh_keys(step, v, j, BATCH, max, unit, degree);
        for (; j < count; j++)
            sum += weigh_keys(step, v, j, 1, max, unit, degree);
        ((vec *)tile->sum)[v] += sum;
    }
}

/* Turns the live keys' scores, whose peak is known, into f32 weights. */
static inline void wide_weigh_f32(struct tile *tile, struct step *step)
{
    if (step->fast)
        wide_weigh(tile, step, FAST_DEGREE);
    else
        wide_weigh(tile, step, ACCURATE_DEGREE);
}

static inline void wide_adjust_and_weigh(struct tile *tile, struct step *step)
{
    for (int v = 0; v < tile_vectors(tile); v++)
        wide_adjust(tile, step, v);
    keep_every_key(step, step->count);
    wide_weigh_f32(tile, step);
}

#endif
