/* Both products of the wide layout from one micro-kernel.
 *
 * Define WORD_ELEMENTS, how many elements share a 32-bit word, and multiply_add(a, b, sum) on
 * vectors of such words first. Define INTEGER_SUMS as true if it gives integers.
 *
 * The micro-kernel keeps up to BLOCK_LINES lines of the result in registers. Each step of its
 * loop loads one line of B and broadcasts one word of A for each line, so 6 by 4 vectors make
 * 24 multiply-adds from 10 loads. Sums start from zero in each key tile, which keeps the rounding
 * error of a long context small. */
#ifndef ATTN_WIDE_PRODUCTS_H
#define ATTN_WIDE_PRODUCTS_H

#include "wide.h"

#ifndef BLOCK_LINES
#define BLOCK_LINES 6
#endif

#ifndef INTEGER_SUMS
#define INTEGER_SUMS false
#endif

enum { PREFETCH_LINES = 16 };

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
    struct scaling scaling; /* of integer sums */
};

/* The first product, and the second with every key or with some. */
enum kind { SCORES, OUTPUT, SPARSE_OUTPUT };

INLINE void multiply_once(vec sums[][TILE_VECTORS], const char *a, ptrdiff_t line_stride,
                          const vec *b, int lines, int vectors)
{
    vec line[TILE_VECTORS];
    UNROLL
    for (int v = 0; v < vectors; v++)
        line[v] = in_register(b[v]);
    UNROLL
    for (int i = 0; i < lines; i++) {
        float word;
        memcpy(&word, a + i * line_stride, sizeof word);
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[i][v] = in_register(multiply_add(vec_splat(word), line[v], sums[i][v]));
    }
}

INLINE void multiply_block(const struct product *product, enum kind kind, ptrdiff_t first,
                           int lines, int vectors)
{
    /* With 16 registers a turn is so short that the loop's own instructions count. */
    int run = REGISTERS == 16 && kind != SPARSE_OUTPUT && lines > 1 ? 4 : 1;
    bool scoring = kind == SCORES;
    vec sums[BLOCK_LINES][TILE_VECTORS] = {0};
    const char *start = product->a + first * product->line_stride, *a = start;
    const uint8_t *live = product->live;
    const vec *b = product->b, *b_end = b + (ptrdiff_t)product->depth * TILE_VECTORS;
    prefetch_lines(product->next, PREFETCH_LINES, TO_L2);
    NO_UNROLL
    for (int runs = run > 1 ? product->depth / run : 0; runs > 0; runs--) {
        UNROLL
        for (int i = 0; i < run; i++, a += product->depth_stride, b += TILE_VECTORS)
            multiply_once(sums, a, product->line_stride, b, lines, vectors);
    }
    NO_UNROLL
    for (; b < b_end; a += product->depth_stride, b += TILE_VECTORS) {
        if (kind == SPARSE_OUTPUT)
            a = start + *live++ * product->depth_stride;
        multiply_once(sums, a, product->line_stride, b, lines, vectors);
    }

    vec *c = product->c + first * TILE_VECTORS;
    UNROLL
    for (int v = 0; v < vectors; v++) {
        vec factor = scoring ? product->peak[v] : product->decay[v];
        UNROLL
        for (int i = 0; i < lines; i++) {
            vec *place = &c[i * TILE_VECTORS + v];
            vec sum = INTEGER_SUMS
                          ? from_integers(&product->scaling, scoring, first + i, v, sums[i][v])
                          : sums[i][v];
            *place = scoring ? sum : vec_fma(*place, factor, sum);
            if (scoring)
                factor = vec_max(sum, factor);
        }
        if (scoring)
            product->peak[v] = factor;
    }
}

/* Blocks of 6 and 4 lines cover every even count; fewer lines cannot hide the latency. */
INLINE void multiply_lines(struct product product, enum kind kind, int vectors)
{
    int done = 0;
    for (; product.lines - done >= BLOCK_LINES && product.lines - done != BLOCK_LINES + 2;
         done += BLOCK_LINES)
        multiply_block(&product, kind, done, BLOCK_LINES, vectors);
    for (; product.lines - done >= 4; done += 4)
        multiply_block(&product, kind, done, 4, vectors);
    for (; done < product.lines; done++)
        multiply_block(&product, kind, done, 1, vectors);
}

INLINE void multiply(struct product product, enum kind kind, int vectors)
{
    UNROLL
    for (int constant = 1; constant <= TILE_VECTORS; constant++)
        if (vectors == constant)
            multiply_lines(product, kind, constant);
}

INLINE struct product scoring_product(const struct tile *tile, struct step *step)
{
    return (struct product){.a = step->keys.data,
                            .line_stride = PACKED_STRIDE,
                            .depth_stride = sizeof(float),
                            .b = tile->queries,
                            .c = (vec *)step->scores,
                            .lines = step->count,
                            .depth = (int)ceil_div(tile->head_dim, WORD_ELEMENTS),
                            .peak = (vec *)step->peak,
                            .next = &step->next_keys};
}

INLINE struct product output_product(const struct tile *tile, struct step *step)
{
    return (struct product){.a = step->values.data,
                            .line_stride = sizeof(float),
                            .depth_stride = PACKED_STRIDE,
                            .b = (vec *)step->scores,
                            .c = (vec *)tile->output,
                            .lines = tile->value_dim,
                            .depth = step->live_count,
                            .live = step->live,
                            .decay = (vec *)step->decay,
                            .next = &step->next_values};
}

INLINE void multiply_scores(struct product product, const struct tile *tile, struct step *step)
{
    for (int v = 0; v < TILE_VECTORS; v++)
        ((vec *)step->peak)[v] = vec_splat(-INFINITY);
    multiply(product, SCORES, tile_vectors(tile));
    for (int v = 0; (step->centred || step->adjusted || step->masked) && v < tile_vectors(tile);
         v++)
        wide_adjust(tile, step, v);
}

/* Where no key is live, no maximum has moved either. */
INLINE void multiply_output(struct product product, const struct tile *tile)
{
    if (product.depth == 0)
        return;
    if (product.live[product.depth - 1] == product.depth - 1)
        multiply(product, OUTPUT, tile_vectors(tile));
    else
        multiply(product, SPARSE_OUTPUT, tile_vectors(tile));
}

static inline void wide_score(const struct tile *tile, struct step *step)
{
    multiply_scores(scoring_product(tile, step), tile, step);
}

static inline void wide_accumulate(struct tile *tile, struct step *step)
{
    multiply_output(output_product(tile, step), tile);
}

#endif
