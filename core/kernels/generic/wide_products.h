/* Both products of the wide layout from one micro-kernel.
 *
 * Define WORD_ELEMENTS, how many elements share a 32-bit word, and multiply_add(a, b, sum) on
 * vectors of such words first.
 *
 * The micro-kernel keeps up to BLOCK_LINES lines of the result in registers. Each step of its
 * loop loads one line of B and broadcasts one word of A for each line, so 6 by 4 vectors make
 * 24 multiply-adds from 10 loads. Sums start from zero in each key tile, which keeps the rounding
 * error of a long context small. */
#ifndef ATTN_WIDE_PRODUCTS_H
#define ATTN_WIDE_PRODUCTS_H

#include "wide.h"

enum { BLOCK_LINES = 6, PREFETCH_LINES = 16 };

/* c[i] = sum over k < depth of a(i, k) b[k], for i < lines. */
struct product {
    const char *a;
    ptrdiff_t line_stride, depth_stride; /* of a, in bytes; constants, to spare registers */
    const uint8_t *live;                 /* output: the k of a for each k of b */
    const vec *b;
    vec *c;
    int lines, depth;
    vec *peak;        /* scores: raised to the largest line of c */
    const vec *decay; /* output: c becomes decay c + the sum */
    struct prefetch *next;
};

INLINE void multiply_block(const struct product *product, bool scoring, ptrdiff_t first, int lines,
                           int vectors)
{
    vec sums[BLOCK_LINES][TILE_VECTORS] = {0};
    const char *start = product->a + first * product->line_stride, *a = start;
    const uint8_t *live = product->live;
    const vec *b = product->b, *b_end = b + (ptrdiff_t)product->depth * TILE_VECTORS;
    prefetch_lines(product->next, PREFETCH_LINES, TO_L2);
    NO_UNROLL
    do {
        if (!scoring)
            a = start + *live++ * product->depth_stride;
        UNROLL
        for (int i = 0; i < lines; i++) {
            float word;
            memcpy(&word, a + i * product->line_stride, sizeof word);
            UNROLL
            for (int v = 0; v < vectors; v++)
                sums[i][v] = multiply_add(vec_splat(word), b[v], sums[i][v]);
        }
        a += product->depth_stride;
        b += TILE_VECTORS;
    } while (b < b_end);

    vec *c = product->c + first * TILE_VECTORS;
    UNROLL
    for (int v = 0; v < vectors; v++) {
        vec factor = scoring ? product->peak[v] : product->decay[v];
        UNROLL
        for (int i = 0; i < lines; i++) {
            vec *place = &c[i * TILE_VECTORS + v];
            *place = scoring ? sums[i][v] : vec_fma(*place, factor, sums[i][v]);
            if (scoring)
                factor = vec_max(sums[i][v], factor);
        }
        if (scoring)
            product->peak[v] = factor;
    }
}

/* Blocks of 6 and 4 lines cover every even count; fewer lines cannot hide the latency. */
INLINE void multiply_lines(struct product product, bool scoring, int vectors)
{
    int done = 0;
    for (; product.lines - done >= BLOCK_LINES && product.lines - done != 8; done += BLOCK_LINES)
        multiply_block(&product, scoring, done, BLOCK_LINES, vectors);
    for (; product.lines - done >= 4; done += 4)
        multiply_block(&product, scoring, done, 4, vectors);
    for (; done < product.lines; done++)
        multiply_block(&product, scoring, done, 1, vectors);
}

INLINE void multiply(struct product product, bool scoring, int vectors)
{
    UNROLL
    for (int constant = 1; constant <= TILE_VECTORS; constant++)
        if (vectors == constant)
            multiply_lines(product, scoring, constant);
}

INLINE int words_of(int elements)
{
    return (elements + WORD_ELEMENTS - 1) / WORD_ELEMENTS;
}

static void wide_score(const struct tile *tile, struct step *step)
{
    for (int v = 0; v < TILE_VECTORS; v++)
        ((vec *)step->peak)[v] = vec_splat(-INFINITY);
    multiply((struct product){.a = step->keys.data,
                              .line_stride = PACKED_STRIDE,
                              .depth_stride = sizeof(float),
                              .b = tile->queries,
                              .c = (vec *)step->scores,
                              .lines = step->count,
                              .depth = words_of(tile->head_dim),
                              .peak = (vec *)step->peak,
                              .next = &step->next_keys},
             true, tile_vectors(tile));
    for (int v = 0; (step->adjusted || step->masked) && v < tile_vectors(tile); v++)
        wide_adjust(tile, step, v);
}

static void wide_accumulate(struct tile *tile, struct step *step)
{
    if (step->live_count == 0)
        return; /* and no maximum has moved */
    multiply((struct product){.a = step->values.data,
                              .line_stride = sizeof(float),
                              .depth_stride = PACKED_STRIDE,
                              .b = (vec *)step->scores,
                              .c = (vec *)tile->output,
                              .lines = tile->value_dim,
                              .depth = step->live_count,
                              .live = step->live,
                              .decay = (vec *)step->decay,
                              .next = &step->next_values},
             false, tile_vectors(tile));
}

#endif
