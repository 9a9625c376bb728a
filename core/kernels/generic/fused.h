/* The f32 kernels of a fused backend. Include an instruction set's header first. */
#ifndef ATTN_FUSED_H
#define ATTN_FUSED_H

#define WORD_ELEMENTS 1
#define multiply_add  vec_fma

#include "narrow_products.h"
#include "wide_dropping.h"
#include "wide_products.h"

static void wide_step(struct tile *tile, struct step *step)
{
    wide_score(tile, step);
    choose_keys(tile, step);
    wide_weigh_f32(tile, step);
    wide_accumulate(tile, step);
}

static void narrow_step(struct tile *tile, struct step *step)
{
    struct prefetcher prefetcher = narrow_pacer(tile, step);
    narrow_score(tile, step, &prefetcher);
    narrow_softmax(tile, step, &prefetcher);
    narrow_accumulate(tile, step, &prefetcher);
}

#define WIDE_F32_KERNEL(kernel_name)                                                               \
    {                                                                                              \
        .name = (kernel_name), .precision = ATTN_F32, .tile_rows = TILE_ROWS, .drops_keys = true,  \
        .accepts = wide_accepts, .begin = wide_begin, .pack_keys = pack_f32,                       \
        .pack_values = pack_f32, .step = wide_step, .end = wide_end, .score = wide_score,          \
        .weigh = wide_adjust_and_weigh                                                             \
    }

#define NARROW_F32_KERNEL(kernel_name)                                                             \
    {                                                                                              \
        .name = (kernel_name), .precision = ATTN_F32, .tile_rows = NARROW_ROWS,                    \
        .accepts = narrow_accepts, .begin = narrow_begin, .pack_keys = narrow_pack,                \
        .pack_values = narrow_pack, .step = narrow_step, .end = narrow_end                         \
    }

#endif
