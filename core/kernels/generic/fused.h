/* The f32 kernels of a fused backend. Include an instruction set's header, and define
 * TILE_VECTORS and BLOCK_ROWS, first. */
#ifndef ATTN_FUSED_H
#define ATTN_FUSED_H

#define WORD_ELEMENTS 1
#define multiply_add  vec_fma

#include "narrow_products.h"
#include "wide_dropping.h"
#include "wide_products.h"

static void wide_softmax(struct tile *tile, struct step *step)
{
    choose_keys(tile, step);
    wide_weigh_f32(tile, step);
}

static const struct row_ops ops = ROW_OPS;

static const struct kernel wide = {
    .precision = ATTN_F32,
    .tile_rows = TILE_ROWS,
    .drops_keys = true,
    .begin = wide_begin,
    .pack_keys = pack_f32,
    .pack_values = pack_f32,
    .score = wide_score,
    .softmax = wide_softmax,
    .weigh = wide_adjust_and_weigh,
    .accumulate = wide_accumulate,
    .end = wide_end,
};

static const struct kernel narrow = {
    .precision = ATTN_F32,
    .tile_rows = NARROW_ROWS,
    .begin = narrow_begin,
    .pack_keys = narrow_pack,
    .pack_values = narrow_pack,
    .score = narrow_score,
    .softmax = narrow_softmax,
    .accumulate = narrow_accumulate,
    .end = narrow_end,
};

#endif
