#include "query_mask.h"

#include "core/problem/mask.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* No model's logits span this much, and no bias that means to hide a key is smaller. */
static const float HIDING_BIAS = -1000;

static int keys_in_tile(const struct problem *problem, int64_t first)
{
    return (int)min64(problem->kv_rows - first, KEY_TILE);
}

/* An f64 bias may lie below f32's range and yet be visible, so all count as at least -FLT_MAX. */
static void read_bias(const struct run *run, const char *row, int64_t first, float *bias)
{
    int count = keys_in_tile(run->problem, first);
    mask_bias(&run->problem->mask, row, first, count, run->backend->ops, bias);
    for (int j = count; j < KEY_TILE; j++)
        bias[j] = -FLT_MAX;
    for (int j = 0; j < KEY_TILE; j++)
        bias[j] = bias[j] < -FLT_MAX ? -FLT_MAX : bias[j];
}

/* What the summary says of a query's key tile. */
static unsigned content_of(const struct run *run, const char *summary, int64_t first)
{
    return summary ? (uint8_t)summary[first / KEY_TILE * run->summary.stride[3]] : SOME_VISIBLE;
}

/* Those of `keys` that the mask lets through. */
static uint64_t unmasked(const struct run *run, const struct query_mask *query, int64_t first,
                         uint64_t keys)
{
    unsigned content = content_of(run, query->summary, first);
    if (!keys || !(content & SOME_VISIBLE))
        return 0;
    return content & SOME_HIDDEN ? keys & mask_visible(&run->problem->mask, query->row, first,
                                                       keys_in_tile(run->problem, first))
                                 : keys;
}

/* The largest bias among those of `keys` that are visible, or -inf. */
static float largest_bias(const struct run *run, const struct query_mask *query, int64_t first,
                          uint64_t keys)
{
    _Alignas(CACHE_LINE) float bias[KEY_TILE];
    keys = unmasked(run, query, first, keys);
    if (!keys || !(content_of(run, query->summary, first) & SOME_BIASED))
        return keys ? 0 : -INFINITY;
    read_bias(run, query->row, first, bias);
    for (uint64_t hidden = ~keys; hidden; hidden &= hidden - 1)
        bias[__builtin_ctzll(hidden)] = -FLT_MAX;
    for (int half = KEY_TILE / 2; half; half /= 2)
        for (int j = 0; j < half; j++)
            bias[j] = bias[j + half] > bias[j] ? bias[j + half] : bias[j];
    return bias[0];
}

struct peak_search {
    const struct run *run;
    attn_tensor peaks;
};

/* One task: one row of the mask. */
static void find_row_peaks(void *context, int64_t task, struct worker *worker)
{
    (void)worker;
    const struct peak_search *search = context;
    const struct run *run = search->run;
    const int64_t *shape = search->peaks.shape;
    int64_t batch = task / shape[2] / shape[1], head = task / shape[2] % shape[1],
            index = task % shape[2];
    struct query_mask query = {.row = view_row(&run->problem->mask, batch, head, index),
                               .summary = view_row(&run->summary, batch, head, index / CELL_ROWS)};
    float *peaks = (float *)search->peaks.data + task * shape[3];
    for (int64_t tile = 0; tile < shape[3]; tile++)
        peaks[tile] = largest_bias(run, &query, tile * KEY_TILE,
                                   low_bits(keys_in_tile(run->problem, tile * KEY_TILE)));
}

attn_status mask_find_peaks(const struct run *run, struct view *peaks)
{
    const struct problem *problem = run->problem;
    const struct view *mask = &problem->mask;
    *peaks = (struct view){0};
    if (!mask->data || !attn_dtype_is_float(mask->dtype))
        return ATTN_OK;
    struct peak_search search = {
        run,
        {NULL,
         ATTN_F32,
         4,
         {mask->stride[0] ? problem->batch : 1, mask->stride[1] ? problem->q_heads : 1,
          mask->stride[2] ? problem->q_rows : 1,
          mask->stride[3] ? ceil_div(problem->kv_rows, KEY_TILE) : 1}}};
    const int64_t *shape = search.peaks.shape;
    if (!(search.peaks.data = malloc(attn_tensor_bytes(&search.peaks))))
        return ATTN_NO_MEMORY;
    *peaks = view_of(&search.peaks, ATTN_BHLD);
    struct job job = {find_row_peaks, &search, shape[0] * shape[1] * shape[2],
                      8.0 * (double)attn_tensor_bytes(&search.peaks)};
    return pool_run(run->pool, &job, run->control);
}

static float peak_of(const struct run *run, const struct query_mask *query, int64_t first)
{
    return ((const float *)query->peaks)[run->problem->mask.stride[3] ? first / KEY_TILE : 0];
}

/* The tile's keys that lengths, causal, the window and the block mask leave. */
static uint64_t allowed(const struct run *run, const struct query_mask *query, int64_t first)
{
    uint64_t keys = span_bits(query->span, first);
    return keys && query->blocks ? keys & blocks_visible(run->problem, query->blocks, first,
                                                         keys_in_tile(run->problem, first))
                                 : keys;
}

struct query_mask query_mask_of(const struct run *run, const struct view *peaks, int64_t batch,
                                int64_t head, int64_t index)
{
    const struct problem *problem = run->problem;
    struct query_mask query = {problem_span(problem, batch, index), .top = -INFINITY};
    if (problem->mask.data) {
        query.row = view_row(&problem->mask, batch, head, index);
        query.summary = view_row(&run->summary, batch, head, index / CELL_ROWS);
    }
    if (peaks->data)
        query.peaks = view_row(peaks, batch, head, index);
    if (problem->block_mask.data)
        query.blocks = view_row(&problem->block_mask, batch, head, index / problem->block_size);
    for (int64_t first = query.span.first / KEY_TILE * KEY_TILE;
         first < query.span.end && (query.peaks || query.top < 0); first += KEY_TILE) {
        if (query.peaks && peak_of(run, &query, first) <= query.top)
            continue;
        uint64_t keys = allowed(run, &query, first);
        query.top = fmaxf(query.top, query.peaks && keys == UINT64_MAX
                                         ? peak_of(run, &query, first)
                                         : largest_bias(run, &query, first, keys));
    }
    return query;
}

bool query_is_padding(const struct query_mask *query)
{
    return query->top <= HIDING_BIAS;
}

void query_mask_read(const struct run *run, const struct query_mask *query, int64_t first,
                     struct tile_mask *tile)
{
    tile->keys = allowed(run, query, first);
    tile->biased = false;
    if (tile->keys && query->peaks && peak_of(run, query, first) - query->top <= HIDING_BIAS)
        tile->keys = 0;
    tile->keys = unmasked(run, query, first, tile->keys);
    if (!tile->keys || (query->top == 0 && !(content_of(run, query->summary, first) & SOME_BIASED)))
        return;
    read_bias(run, query->row, first, tile->bias);
    uint64_t hidden = 0, biased = 0;
    for (int j = 0; j < KEY_TILE; j++) {
        tile->bias[j] -= query->top;
        hidden |= (uint64_t)(tile->bias[j] <= HIDING_BIAS) << j;
        biased |= (uint64_t)(tile->bias[j] != 0) << j;
    }
    tile->keys &= ~hidden;
    tile->biased = tile->keys & biased;
}
