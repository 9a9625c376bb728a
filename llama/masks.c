#include "masks.h"

#include "core/problem/mask.h"
#include "op.h"

#include <string.h>

/* A decode step over four million keys needs no more, so a growing context allocates nothing. */
enum { LEAST_CELLS = 1 << 16 };

/* Whether computing `node` may change `tensor`. */
static bool writes_to(const struct ggml_tensor *node, const struct ggml_tensor *tensor)
{
    switch (node->op) {
    case GGML_OP_NONE:
    case GGML_OP_VIEW:
    case GGML_OP_RESHAPE:
    case GGML_OP_PERMUTE:
    case GGML_OP_TRANSPOSE: return false;
    case GGML_OP_CUSTOM:
    case GGML_OP_MAP_CUSTOM1:
    case GGML_OP_MAP_CUSTOM2:
    case GGML_OP_MAP_CUSTOM3: return true;
    default:
        return (uintptr_t)node->data < (uintptr_t)tensor->data + ggml_nbytes(tensor) &&
               (uintptr_t)tensor->data < (uintptr_t)node->data + ggml_nbytes(node);
    }
}

static bool is_current(const struct kept_mask *kept, struct ggml_cgraph *graph, int node)
{
    for (int i = kept->node; i < node; i++)
        if (writes_to(ggml_graph_node(graph, i), kept->tensor))
            return false;
    return true;
}

/* The tensor's own entry, or else a free one, or else the one that was used longest ago. */
static struct kept_mask *entry_for(struct masks *masks, const struct ggml_tensor *tensor)
{
    struct kept_mask *oldest = masks->kept;
    for (struct kept_mask *kept = masks->kept; kept < masks->kept + KEPT_MASKS; kept++) {
        if (kept->tensor == tensor || !kept->tensor)
            return kept;
        oldest = kept->node < oldest->node ? kept : oldest;
    }
    return oldest;
}

static int64_t own_heads(const struct problem *problem)
{
    return problem->mask.stride[HEAD] ? problem->q_heads : 1;
}

static unsigned cell_of(const struct view *summary, int64_t batch, struct row_id id, int64_t first)
{
    const char *cells = view_row(summary, batch, id.head, id.index / CELL_ROWS);
    return (uint8_t)cells[first / KEY_TILE * summary->stride[COLUMN]];
}

static uint64_t visible_keys(const struct problem *problem, int64_t batch, struct row_id id,
                             int64_t first)
{
    return mask_visible(&problem->mask, view_row(&problem->mask, batch, id.head, id.index), first,
                        (int)min64(problem->kv_rows - first, KEY_TILE));
}

/* Up to the last key that any query sees. */
static int64_t count_keys(const struct problem *problem, const struct view *summary, int64_t batch)
{
    for (int64_t first = round_up(problem->kv_rows, KEY_TILE); (first -= KEY_TILE) >= 0;) {
        uint64_t any = 0;
        for (struct row_id id = {0}; id.head < own_heads(problem); id.head++)
            for (id.index = 0; id.index < problem->q_rows; id.index++)
                if (cell_of(summary, batch, id, first) & SOME_VISIBLE)
                    any |= visible_keys(problem, batch, id, first);
        if (any)
            return first + KEY_TILE - __builtin_clzll(any);
    }
    return 0;
}

/* Whether the band of queries that starts with `id` sees the keys up to its own, unchanged. */
static bool band_is_causal(const struct problem *problem, const struct view *summary, int64_t batch,
                           struct row_id id, int64_t kv_len)
{
    int64_t seen = kv_len - problem->q_rows + id.index + 1; /* by the first of them */
    int64_t rows = min64(problem->q_rows - id.index, CELL_ROWS);
    for (int64_t first = 0; first < kv_len; first += KEY_TILE) {
        unsigned cell = cell_of(summary, batch, id, first);
        if (cell & SOME_BIASED)
            return false;
        if (cell == SOME_VISIBLE && first + KEY_TILE <= seen)
            continue;
        for (int64_t r = 0; r < rows; r++)
            if (visible_keys(problem, batch, (struct row_id){id.head, id.index + r}, first) !=
                low_bits(seen + r - first))
                return false;
    }
    return true;
}

static bool is_causal(const struct problem *problem, const struct view *summary, int64_t batch,
                      int64_t kv_len)
{
    for (struct row_id id = {0}; id.head < own_heads(problem); id.head++)
        for (id.index = 0; id.index < problem->q_rows; id.index += CELL_ROWS)
            if (!band_is_causal(problem, summary, batch, id, kv_len))
                return false;
    return true;
}

static attn_status summarise(struct kept_mask *kept, const struct run *run)
{
    const struct problem *problem = run->problem;
    uint8_t *cells = buffer_reserve(
        &kept->cells, (size_t)max64((int64_t)mask_summary_bytes(problem), LEAST_CELLS));
    int64_t *kv_lens = buffer_reserve(&kept->kv_lens, (size_t)problem->batch * sizeof *kv_lens);
    if (!cells || !kv_lens)
        return ATTN_NO_MEMORY;
    TRY(mask_summarise_into(problem, run->pool, run->control, cells, &kept->summary));
    kept->causal = true;
    for (int64_t b = 0; b < problem->batch; b++) {
        kv_lens[b] = count_keys(problem, &kept->summary, b);
        kept->causal = kept->causal && is_causal(problem, &kept->summary, b, kv_lens[b]);
    }
    return ATTN_OK;
}

attn_status masks_apply(struct masks *masks, struct ggml_cgraph *graph, int node,
                        struct problem *problem, struct run *run)
{
    const struct ggml_tensor *tensor = ggml_graph_node(graph, node)->src[SRC_MASK];
    if (!tensor)
        return ATTN_OK;
    struct kept_mask *kept = entry_for(masks, tensor);
    struct extent scores = {
        {problem->batch, own_heads(problem), problem->q_rows, problem->kv_rows}};
    if (kept->tensor != tensor || memcmp(&kept->scores, &scores, sizeof scores) != 0 ||
        !is_current(kept, graph, node)) {
        kept->tensor = NULL;
        TRY(summarise(kept, run));
        kept->tensor = tensor;
        kept->scores = scores;
        masks->summaries++;
    }
    kept->node = node;

    for (int64_t b = 0; b < problem->batch; b++) {
        int64_t kv_len = ((const int64_t *)kept->kv_lens.data)[b];
        problem->sequences[b] =
            (struct sequence){problem->q_rows, kv_len, kv_len - problem->q_rows};
    }
    if (kept->causal) {
        problem->mask = (struct view){0};
        problem->reach_right = 0;
    } else {
        run->summary = kept->summary;
    }
    return ATTN_OK;
}

void masks_forget(struct masks *masks)
{
    for (int i = 0; i < KEPT_MASKS; i++)
        masks->kept[i].tensor = NULL;
}

void masks_free(struct masks *masks)
{
    for (int i = 0; i < KEPT_MASKS; i++) {
        buffer_free(&masks->kept[i].cells);
        buffer_free(&masks->kept[i].kv_lens);
    }
}
