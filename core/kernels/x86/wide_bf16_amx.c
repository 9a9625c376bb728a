/* The wide kernel with bf16 products, for AMX.
 *
 * The exponentials take about as long as the products, on another unit. So a tile of queries is
 * cut into strips, and one strip's weights are made between the tile products of the other.
 *
 * The output is summed in the tile registers, where it cannot be rescaled. To keep rescaling rare,
 * a row's maximum moves only when a score passes it by HEADROOM. */
#include "tiles.h"
#include "wide_bf16.h"

enum { KEY_PAIRS = KEY_TILE / 2, BATCH_PAIRS = MAX_BATCH / 2, PREFETCH_LINES = 4 };

static const float HEADROOM = 5.5f; /* in logits: weights stay below 2^8 */

typedef float value_pairs[KEY_PAIRS]; /* one channel of a tile */

static void pack_keys(struct rows *keys, void *buffer)
{
    tiles_claim();
    bf16_pack_keys(keys, buffer);
}

/* As [channel][pair of keys], with zeros for the keys that the tile lacks. */
static void pack_values(struct rows *values, void *buffer)
{
    int channels = padded(values->width);
    char *transposed = (char *)buffer + PACKED_ROWS_BYTES;
    bf16_pack_values(values, buffer);
    for (ptrdiff_t pair = values->count; pair % TILE_LINES; pair++)
        memset((char *)buffer + pair * PACKED_STRIDE, 0, sizeof(float) * (size_t)channels);
    transpose((float *)transposed, KEY_PAIRS, buffer, PACKED_STRIDE / sizeof(float), values->count,
              channels);
    values->data = transposed;
    values->stride = sizeof(value_pairs);
}

/* A strip's weights in the making. */
struct strip {
    struct weighing rows[STRIP_VECTORS];
    int v, done, pairs;
};

INLINE void weigh_some(struct step *step, struct strip *strip, bool fast)
{
    if (!strip || strip->done == strip->pairs)
        return;
    UNROLL
    for (int i = 0; i < STRIP_VECTORS; i++)
        weigh_pairs(step, &strip->rows[i], strip->v + i, strip->done, BATCH_PAIRS, fast);
    strip->done += BATCH_PAIRS;
}

/* Each product takes the strip from vector `v`, and advances `other`, which may be NULL. */
INLINE void score_strip(const struct tile *tile, struct step *step, int v, struct strip *other,
                        bool fast)
{
    const tile_line *queries = tile->queries;
    tile_fence();
    for (ptrdiff_t j = 0; j < step->count; j += BLOCK_LINES) {
        const char *keys = step->keys.data + j * PACKED_STRIDE;
        block_zero();
        for (ptrdiff_t word = 0; 2 * word < tile->head_dim; word += TILE_LINES) {
            BLOCK_MULTIPLY(_tile_dpbf16ps, keys + 4 * word, PACKED_STRIDE, queries + word, v);
            prefetch_lines(&step->next_keys, PREFETCH_LINES, TO_L2);
            weigh_some(step, other, fast);
        }
        block_store((tile_line *)step->scores + j, v);
    }
    tile_fence();
}

INLINE void accumulate_strip(struct tile *tile, struct step *step, int v, struct strip *other,
                             bool fast)
{
    const tile_line *weights = (const tile_line *)step->scores;
    const value_pairs *values = (const value_pairs *)step->values.data;
    tile_fence();
    for (ptrdiff_t d = 0; d < tile->value_dim; d += BLOCK_LINES) {
        tile_line *output = (tile_line *)tile->output + d;
        block_load((const tile_line *)output, v);
        for (ptrdiff_t pair = 0; pair < step->live_count; pair += TILE_LINES) {
            BLOCK_MULTIPLY(_tile_dpbf16ps, &values[d][pair], sizeof *values, weights + pair, v);
            prefetch_lines(&step->next_values, PREFETCH_LINES, TO_L2);
            weigh_some(step, other, fast);
        }
        block_store(output, v);
    }
    tile_fence();
}

/* Readies vector `v` of the scores, and returns the maximum that its weights are relative to. */
static vec settle_max(struct tile *tile, struct step *step, int v)
{
    for (int j = step->count; j < 2 * step->live_count; j++)
        ((tile_line *)step->scores)[j][v] = vec_splat(-INFINITY);
    wide_adjust(tile, step, v);
    vec max = ((vec *)tile->max)[v], *peak = (vec *)step->peak + v;
    __mmask16 rising =
        _mm512_cmp_ps_mask((*peak - max) * step->unit, vec_splat(HEADROOM), _CMP_GT_OQ);
    if (!rising)
        return max;
    *peak = _mm512_mask_mov_ps(max, rising, *peak);
    max = wide_raise_max(tile, step, v);
    vec decay = ((vec *)step->decay)[v];
    for (int d = 0, width = tile->value_dim; d < width; d++)
        ((tile_line *)tile->output)[d][v] *= decay;
    return max;
}

INLINE void step_as(bool fast, struct tile *tile, struct step *step)
{
    int end = (int)round_up(tile_vectors(tile), STRIP_VECTORS);
    keep_every_key(step, (int)round_up(step->count, 2 * TILE_LINES) / 2);
    score_strip(tile, step, 0, NULL, fast);
    for (int v = 0; v < end; v += STRIP_VECTORS) {
        struct strip strip = {.v = v, .pairs = step->live_count};
        UNROLL
        for (int i = 0; i < STRIP_VECTORS; i++)
            strip.rows[i] = weighing_of(step, settle_max(tile, step, v + i));
        if (v + STRIP_VECTORS < end)
            score_strip(tile, step, v + STRIP_VECTORS, &strip, fast);
        if (v > 0)
            accumulate_strip(tile, step, v - STRIP_VECTORS, &strip, fast);
        while (strip.done < strip.pairs)
            weigh_some(step, &strip, fast);
        UNROLL
        for (int i = 0; i < STRIP_VECTORS; i++)
            add_to_sum(tile, v + i, &strip.rows[i]);
    }
    accumulate_strip(tile, step, end - STRIP_VECTORS, NULL, fast);
}

static void amx_step(struct tile *tile, struct step *step)
{
    if (step->fast)
        step_as(true, tile, step);
    else
        step_as(false, tile, step);
}

static void amx_score(const struct tile *tile, struct step *step)
{
    for (int v = 0; v < tile_vectors(tile); v += STRIP_VECTORS)
        score_strip(tile, step, v, NULL, false);
}

const struct kernel wide_bf16_amx = {
    .name = "wide_bf16_amx",
    .precision = ATTN_BF16,
    .tile_rows = TILE_ROWS,
    .accepts = bf16_accepts,
    .begin = bf16_begin,
    .pack_keys = pack_keys,
    .pack_values = pack_values,
    .step = amx_step,
    .end = wide_end,
    .score = amx_score,
    .weigh = wide_adjust_and_weigh,
    .release = tiles_release,
};
