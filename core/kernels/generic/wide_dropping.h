/* The fast softmax's main saving: keys that no row of the tile cares about get neither an
 * exponential nor a place in the second product. Define WORD_ELEMENTS first.
 *
 * The bar is set by each row's sum without its heaviest key. Real models park most of a row's
 * weight on a sink token whose value is near zero, and the output is made of what remains. */
#ifndef ATTN_WIDE_DROPPING_H
#define ATTN_WIDE_DROPPING_H

#include "wide.h"

/* After a search that drops less than this share of the keys, the next few steps go without. */
enum { WORTHWHILE_SHARE = 16, REST_STEPS = 3 };

/* At most log2(x), and within 0.09 of it: the bits of a float, read as a number. */
INLINE vec vec_log2_below(vec x)
{
    return __builtin_convertvector((ivec)x, vec) * 0x1p-23f - 127.0001f;
}

/* The score below which a key is negligible. The heaviest key's weight is 1. */
INLINE vec score_floor(const struct tile *tile, const struct step *step, int v)
{
    vec others = vec_max(((const vec *)tile->sum)[v] - 1, vec_splat(0));
    return ((const vec *)tile->max)[v] +
           vec_log2_below(others * tile->negligible) / (step->unit * LOG2_E);
}

/* Lanes without a row must not keep a key alive. */
static void silence_spare_lanes(const struct tile *tile, struct step *step, vec floors[])
{
    tile_line *scores = (tile_line *)step->scores;
    for (int v = tile->rows / LANES; v < TILE_VECTORS; v++) {
        ivec used = (ivec)lane_numbers() < tile->rows - v * LANES;
        floors[v] = vec_select(used, floors[v], vec_splat(INFINITY));
        for (int j = 0; j < step->count; j++)
            scores[j][v] = vec_select(used, scores[j][v], vec_splat(0));
    }
}

static void drop_keys(struct tile *tile, struct step *step, int words)
{
    tile_line *scores = (tile_line *)step->scores;
    vec floors[TILE_VECTORS];
    for (int v = 0; v < TILE_VECTORS; v++)
        floors[v] = score_floor(tile, step, v);
    if (tile->rows < TILE_ROWS)
        silence_spare_lanes(tile, step, floors);
    int live = 0;
    for (int word = 0; word < words; word++, scores += WORD_ELEMENTS) {
        unsigned reaching = 0; /* a NaN reaches any floor */
        UNROLL
        for (int i = 0; i < WORD_ELEMENTS * TILE_VECTORS; i++)
            reaching |=
                vec_reaches(scores[i / TILE_VECTORS][i % TILE_VECTORS], floors[i % TILE_VECTORS]);
        step->live[live] = (uint8_t)word;
        live += reaching != 0;
    }
    step->live_count = live;
    step->dropped |= live < words;
    tile->rest = (words - live) * WORTHWHILE_SHARE < words ? REST_STEPS : 0;
}

/* Sets the step's live keys. */
INLINE void choose_keys(struct tile *tile, struct step *step)
{
    int words = ceil_div(step->count, WORD_ELEMENTS);
    hide_spare_keys(step, WORD_ELEMENTS);
    if (step->fast && tile->rest-- == 0)
        drop_keys(tile, step, words);
    else
        keep_every_key(step, words);
}

#endif
