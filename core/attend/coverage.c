#include "coverage.h"

#include "core/problem/mask.h"

#include <string.h>

enum { BLOCKS_PER_CHECK = 1 << 16 };

/* Whether the dense mask lets anything through in the cells that these queries and keys touch. */
static bool unmasked(const struct view *summary, int64_t batch, int64_t head, struct span queries,
                     struct span keys)
{
    if (!summary->data)
        return true;
    for (int64_t band = queries.first / CELL_ROWS; band * CELL_ROWS < queries.end; band++) {
        const char *cells = view_row(summary, batch, head, band);
        for (int64_t column = keys.first / KEY_TILE; column * KEY_TILE < keys.end; column++)
            if (cells[column * summary->stride[3]] & SOME_VISIBLE)
                return true;
    }
    return false;
}

/* Counts the blocks of one block row that the masks keep, and marks them in `used`, if given. */
static int64_t count_kept(const struct run *run, int64_t batch, int64_t head, struct span queries,
                          struct span keys, char *used)
{
    const struct view *block_mask = &run->problem->block_mask;
    int64_t size = run->problem->block_size, kept = 0;
    const char *row =
        block_mask->data ? view_row(block_mask, batch, head, queries.first / size) : NULL;
    for (int64_t block = keys.first / size; block * size < keys.end; block++) {
        struct span within = {max64(block * size, keys.first), min64((block + 1) * size, keys.end)};
        if ((row && !block_kept(block_mask, row, block)) ||
            !unmasked(&run->summary, batch, head, queries, within))
            continue;
        kept++;
        if (used)
            used[block] = true;
    }
    return kept;
}

/* False if the request has stopped. */
static bool count_blocks(const struct run *run, int64_t batch, const struct view *used,
                         int64_t *unchecked, struct metrics *metrics)
{
    const struct problem *problem = run->problem;
    int64_t size = problem->block_size, q_len = problem->sequences[batch].q_len;
    bool dense = !problem->block_mask.data && !problem->mask.data && !used->data;
    bool heads_differ = problem->block_mask.stride[1] || problem->mask.stride[1] || used->data;
    int64_t heads = heads_differ ? problem->q_heads : 1;
    for (int64_t first = 0; first < q_len; first += size) {
        struct span queries = {first, min64(first + size, q_len)};
        struct span keys = problem_union(problem, batch, queries.first, queries.end);
        if (keys.first == keys.end)
            continue;
        int64_t blocks = ceil_div(keys.end, size) - keys.first / size;
        metrics->blocks_total += blocks * problem->q_heads;
        for (int64_t head = 0; head < heads; head++) {
            char *marks = used->data ? view_row(used, batch, head, first / size) : NULL;
            int64_t kept = dense ? blocks : count_kept(run, batch, head, queries, keys, marks);
            metrics->blocks_computed += kept * (problem->q_heads / heads);
            *unchecked += dense ? 1 : blocks;
        }
        if (*unchecked >= BLOCKS_PER_CHECK && !control_proceed(run->control, now_ns()))
            return false;
        *unchecked %= BLOCKS_PER_CHECK;
    }
    return true;
}

attn_status coverage_count(const struct run *run, struct metrics *metrics,
                           const attn_tensor *block_mask)
{
    const struct problem *problem = run->problem;
    struct view used = view_of(block_mask, ATTN_BHLD);
    if (used.data)
        memset(used.data, false, attn_tensor_bytes(block_mask));
    ptrdiff_t token_bytes = row_bytes(problem->source.dtypes[KEYS], problem->head_dim) +
                            row_bytes(problem->source.dtypes[VALUES], problem->value_dim);
    metrics->flops = 2.0 * (problem->head_dim + problem->value_dim) * (double)run->tally.pairs;
    int64_t unchecked = 0;
    for (int64_t b = 0; b < problem->batch; b++) {
        int64_t q_len = problem->sequences[b].q_len;
        if (q_len == 0)
            continue;
        struct span keys = problem_union(problem, b, 0, q_len);
        metrics->tokens += q_len;
        int64_t total = (keys.end - keys.first) * problem->kv_heads, computed = total;
        const struct key_selection *selection = problem_key_selection(problem, b);
        if (selection) {
            computed -= selection->keys_skipped;
            metrics->kv_bytes +=
                (double)(selection->tiles_scanned *
                         sketch_layout_of(problem->head_dim, problem->value_dim).bytes);
        }
        metrics->keys_total += total;
        metrics->keys_computed += computed;
        metrics->kv_bytes += (double)computed * (double)token_bytes;
        if (!count_blocks(run, b, &used, &unchecked, metrics))
            break;
    }
    return run->control->status;
}
