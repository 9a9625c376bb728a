/* The wide kernel with 8-bit products in vector registers. Define what wide_int8.h asks for, and
 * multiply_add(a, b, sum): a holds keys or values, and b queries or weights. */
#ifndef ATTN_WIDE_INT8_PRODUCTS_H
#define ATTN_WIDE_INT8_PRODUCTS_H

#define WORD_ELEMENTS 4
#define INTEGER_SUMS  true

#include "wide_dropping.h"
#include "wide_int8.h"
#include "wide_products.h"

static void int8_score(const struct tile *tile, struct step *step)
{
    tile_line means;
    struct product product = scoring_product(tile, step);
    product.b = *query_words(tile);
    product.scaling = scaling_of_scores(tile, step, means);
    multiply_scores(product, tile, step);
}

static void int8_step(struct tile *tile, struct step *step)
{
    tile_line scales;
    int8_score(tile, step);
    choose_keys(tile, step);
    struct scaling scaling = int8_weigh(tile, step, scales);
    struct product product = output_product(tile, step);
    product.a = (const char *)quantised_of(&step->values)->quads;
    product.line_stride = KEY_TILE;
    product.depth_stride = sizeof(float);
    product.scaling = scaling;
    multiply_output(product, tile);
}

#define WIDE_INT8_KERNEL(kernel_name)                                                              \
    {                                                                                              \
        .name = (kernel_name), .precision = ATTN_I8, .tile_rows = TILE_ROWS, .drops_keys = true,   \
        .needs_whole_tiles = true, .is_accurate = int8_is_accurate, .accepts = integer_accepts,    \
        .begin = int8_begin, .pack_keys = int8_pack_keys, .pack_values = int8_pack_values,         \
        .step = int8_step, .end = wide_end                                                         \
    }

#endif
