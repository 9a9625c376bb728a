/* The wide kernel with bf16 products, for AVX-512 BF16. */
#include "wide_bf16.h"

#define WORD_ELEMENTS 2

INLINE vec multiply_add(vec a, vec b, vec sum)
{
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

#include "core/kernels/generic/wide_dropping.h"
#include "core/kernels/generic/wide_products.h"

INLINE void weigh(struct tile *tile, struct step *step, bool fast)
{
    int pairs = step->live_count;
    for (int v = 0; v < tile_vectors(tile); v++) {
        struct weighing rows = weighing_of(step, wide_raise_max(tile, step, v));
        int j = 0;
        for (; j + MAX_BATCH / 2 <= pairs; j += MAX_BATCH / 2)
            weigh_pairs(step, &rows, v, j, MAX_BATCH / 2, fast);
        for (; j < pairs; j++)
            weigh_pairs(step, &rows, v, j, 1, fast);
        add_to_sum(tile, v, &rows);
    }
}

static void bf16_step(struct tile *tile, struct step *step)
{
    wide_score(tile, step);
    choose_keys(tile, step);
    if (step->fast)
        weigh(tile, step, true);
    else
        weigh(tile, step, false);
    wide_accumulate(tile, step);
}

const struct kernel wide_bf16_avx512 = {
    .name = "wide_bf16_avx512",
    .precision = ATTN_BF16,
    .tile_rows = TILE_ROWS,
    .drops_keys = true,
    .accepts = bf16_accepts,
    .begin = bf16_begin,
    .pack_keys = bf16_pack_keys,
    .pack_values = bf16_pack_values,
    .step = bf16_step,
    .end = wide_end,
    .score = wide_score,
    .weigh = wide_adjust_and_weigh,
};
