/* The wide kernel with 8-bit products, for AMX. A block of integer sums becomes floats while the
 * tile unit works on the next. */
#include "tiles.h"

enum { QUERY_ZERO = 128, QUERY_TOP = 127, WEIGHT_TOP = 255, PREFETCH_LINES = 8 };

#include "core/kernels/generic/wide_int8.h"

static void pack_keys(struct rows *keys, void *buffer)
{
    tiles_claim();
    int8_pack_keys(keys, buffer);
}

static void multiply_keys(const struct tile *tile, struct step *step, int v)
{
    const tile_line *queries = (const tile_line *)query_words(tile);
    for (ptrdiff_t j = 0; j < step->count; j += BLOCK_LINES) {
        const char *keys = step->keys.data + j * PACKED_STRIDE;
        block_zero();
        for (ptrdiff_t word = 0; 4 * word < tile->head_dim; word += TILE_LINES) {
            BLOCK_MULTIPLY(_tile_dpbsud, keys + 4 * word, PACKED_STRIDE, queries + word, v);
            prefetch_lines(&step->next_keys, PREFETCH_LINES, TO_L2);
        }
        block_store((tile_line *)step->scores + j, v);
    }
}

static void score(const struct tile *tile, struct step *step)
{
    tile_line means, *scores = (tile_line *)step->scores;
    tile_fence();
    for (int v = 0; v < tile_vectors(tile); v += STRIP_VECTORS)
        multiply_keys(tile, step, v);
    struct scaling scaling = scaling_of_scores(tile, step, means);
    tile_fence();
    for (int v = 0; v < tile_vectors(tile); v++) {
        for (int j = 0, count = step->count; j < count; j++)
            scores[j][v] = from_integers(&scaling, true, j, v, scores[j][v]);
        wide_adjust(tile, step, v);
    }
}

static void multiply_values(const struct tile *tile, struct step *step, int d, tile_line sums[])
{
    const tile_line *weights = (const tile_line *)step->scores;
    for (int v = 0; v < tile_vectors(tile); v += STRIP_VECTORS) {
        block_zero();
        BLOCK_MULTIPLY(_tile_dpbsud, quantised_of(&step->values)->quads[d], KEY_TILE, weights, v);
        prefetch_lines(&step->next_values, PREFETCH_LINES, TO_L2);
        block_store(sums, v);
    }
}

static void accumulate(struct tile *tile, struct step *step, struct scaling scaling)
{
    tile_line sums[2][BLOCK_LINES], *output = (tile_line *)tile->output;
    int width = tile->value_dim;
    tile_fence();
    multiply_values(tile, step, 0, sums[0]);
    for (int d = 0, turn = 0; d < width; d += BLOCK_LINES, turn ^= 1) {
        if (d + BLOCK_LINES < width)
            multiply_values(tile, step, d + BLOCK_LINES, sums[!turn]);
        tile_fence();
        for (int v = 0; v < tile_vectors(tile); v++) {
            vec decay = ((vec *)step->decay)[v];
            for (int i = 0; i < BLOCK_LINES && d + i < width; i++)
                output[d + i][v] =
                    vec_fma(output[d + i][v], decay,
                            from_integers(&scaling, false, d + i, v, sums[turn][i][v]));
        }
        tile_fence();
    }
}

/* Weights past the last key meet values that are zero. */
static void amx_step(struct tile *tile, struct step *step)
{
    tile_line scales;
    score(tile, step);
    hide_spare_keys(step, 4);
    keep_every_key(step, (int)ceil_div(step->count, 4));
    accumulate(tile, step, int8_weigh(tile, step, scales));
}

const struct kernel wide_int8_amx = {
    .name = "wide_int8_amx",
    .precision = ATTN_I8,
    .tile_rows = TILE_ROWS,
    .needs_whole_tiles = true,
    .is_accurate = int8_is_accurate,
    .accepts = integer_accepts,
    .begin = int8_begin,
    .pack_keys = pack_keys,
    .pack_values = int8_pack_values,
    .step = amx_step,
    .end = wide_end,
    .release = tiles_release,
};
