/* How the fused narrow kernels pass over a tile. Define BLOCK_ROWS first.
 *
 * Decoding is bound by memory, and a core can wait for only so many cache lines at once. So the
 * next tile's keys and values are prefetched side by side, a line at a time, through the whole
 * step: seven eighths of them during the two products, and the rest during the softmax. */
#ifndef ATTN_NARROW_PACER_H
#define ATTN_NARROW_PACER_H

#include "narrow.h"

enum { BEAT_BYTES = 2 * CACHE_LINE }; /* a line of keys and a line of values */

struct pacer {
    struct prefetch keys, values;
    int credit, price; /* in eighths of a byte */
};

/* Each block of query rows passes over the tile, and takes its share of the prefetching. */
INLINE struct pacer pacer_open(const struct tile *tile, const struct step *step)
{
    int passes = (int)ceil_div(tile->rows, BLOCK_ROWS);
    return (struct pacer){step->next_keys, step->next_values, 0, 8 * BEAT_BYTES * passes};
}

INLINE void pacer_close(const struct pacer *pacer, struct step *step)
{
    step->next_keys = pacer->keys;
    step->next_values = pacer->values;
}

/* Call it before each of `loads` unrolled loads of `bytes`. Most calls compile to nothing. */
INLINE void pace(struct pacer *pacer, ptrdiff_t load, int loads, ptrdiff_t bytes)
{
    if (load * bytes % BEAT_BYTES)
        return;
    pacer->credit += 7 * (int)min64(loads * bytes, BEAT_BYTES);
    if (pacer->credit < pacer->price)
        return;
    pacer->credit -= pacer->price;
    prefetch_lines(&pacer->keys, 1, TO_L1);
    prefetch_lines(&pacer->values, 1, TO_L1);
}

/* Runs a product over the tile's rows, BLOCK_ROWS at a time, with the row count a constant. */
#define BY_ROWS(product, dtype, tile, step, pacer)                                                 \
    for (int first = 0, left; (left = (tile)->rows - first) > 0; first += BLOCK_ROWS)              \
    left >= BLOCK_ROWS ? product(dtype, BLOCK_ROWS, tile, step, first, pacer)                      \
    : left == 1        ? product(dtype, 1, tile, step, first, pacer)                               \
    : left == 2        ? product(dtype, 2, tile, step, first, pacer)                               \
                       : product(dtype, BLOCK_ROWS - 1, tile, step, first, pacer)

#endif
