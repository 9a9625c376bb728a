#include "xattention_select.h"

#include "core/problem/mask.h"
#include "xattention_estimate.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* With fewer queries, reading K for the estimate costs as much as attention does. With fewer key
 * blocks, those that are always kept leave too little to save. */
enum { LEAST_QUERIES = 64, LEAST_KEY_BLOCKS = 5 };

/* The weight from which the first key behind padding counts as a sink. */
static const double SINK_WEIGHT = 0.2;

struct selection {
    const struct run *run;
    const attn_tensor *blocks;
    int64_t rows_per_task, tasks_per_head; /* block rows */
    struct view peaks;                     /* the mask's */
    _Atomic attn_status status;
};

attn_status select_check(const struct problem *problem, attn_error *error)
{
    enum { MOST_BLOCKS = 1 << 30 };
    attn_tensor blocks = problem_blocks(problem);
    int stride = problem->sparse_stride;
    if (problem->block_size % stride)
        return attn_fail(error, ATTN_INVALID, "sparse_stride",
                         "sparse_stride is %d, but must divide block_size, %" PRId64, stride,
                         problem->block_size);
    if (stride * problem->head_dim > MOST_CELL_WIDTH)
        return attn_fail(error, ATTN_INVALID, "sparse_stride",
                         "sparse_stride is %d, but with head size %d the most is %d", stride,
                         problem->head_dim, MOST_CELL_WIDTH / problem->head_dim);
    if (attn_tensor_bytes(&blocks) > MOST_BLOCKS || problem->block_size > MOST_BLOCKS)
        return attn_fail(error, ATTN_TOO_LARGE, "block_size",
                         "block_size is %" PRId64
                         ", which gives %zu blocks to choose from, but the most for each is %d",
                         problem->block_size, attn_tensor_bytes(&blocks), MOST_BLOCKS);
    return ATTN_OK;
}

static bool pays(const struct problem *problem, int64_t batch)
{
    int64_t q_len = problem->sequences[batch].q_len;
    if (q_len < LEAST_QUERIES || problem->sparse_threshold >= 1)
        return false;
    struct span widest = problem_span(problem, batch, q_len - 1);
    return ceil_div(widest.end - widest.first, problem->block_size) >= LEAST_KEY_BLOCKS;
}

static bool *block_row(const attn_tensor *blocks, int64_t batch, int64_t head, int64_t row)
{
    return (bool *)blocks->data +
           ((batch * blocks->shape[1] + head) * blocks->shape[2] + row) * blocks->shape[3];
}

static void keep_allowed(const struct problem *problem, const attn_tensor *blocks, int64_t batch,
                         int64_t head, int64_t row)
{
    const struct view *given = &problem->block_mask;
    bool *kept = block_row(blocks, batch, head, row);
    memset(kept, true, (size_t)blocks->shape[3]);
    for (int64_t column = 0; given->data && column < blocks->shape[3]; column++)
        kept[column] = block_kept(given, view_row(given, batch, head, row), column);
}

void select_everything(const struct problem *problem, const attn_tensor *blocks, int64_t batch,
                       int64_t head)
{
    for (int64_t row = 0; row < blocks->shape[2]; row++)
        keep_allowed(problem, blocks, batch, head, row);
}

/* One task: one row of blocks. */
static void start_row(void *context, int64_t task, struct worker *worker)
{
    (void)worker;
    const struct selection *selection = context;
    const int64_t *shape = selection->blocks->shape;
    keep_allowed(selection->run->problem, selection->blocks, task / shape[2] / shape[1],
                 task / shape[2] % shape[1], task % shape[2]);
}

static void sift_down(uint64_t heap[], int64_t count, int64_t at)
{
    uint64_t item = heap[at];
    for (int64_t child; (child = 2 * at + 1) < count; at = child) {
        child += heap[min64(child + 1, count - 1)] > heap[child];
        if (heap[child] <= item)
            break;
        heap[at] = heap[child];
    }
    heap[at] = item;
}

/* Clears all of `kept` but block 0, the diagonal, and the heaviest blocks up to the threshold.
 * An estimate that is NaN or empty says nothing, so it clears nothing. */
static void choose(bool kept[], const float mass[], int64_t columns, struct span diagonal,
                   double threshold, uint64_t heap[])
{
    double total = 0, held = 0;
    for (int64_t column = 0; column < columns; column++)
        total += mass[column];
    if (!(total > 0))
        return;
    int64_t count = 0;
    for (int64_t column = 0; column < columns; column++) {
        if (column == 0 || (column >= diagonal.first && column < diagonal.end)) {
            held += mass[column];
            continue;
        }
        uint32_t bits; /* which order as the masses do; of equals, the lower column comes first */
        memcpy(&bits, &mass[column], sizeof bits);
        heap[count] = (uint64_t)bits << 32 | (uint32_t)~column;
        count += mass[column] > 0;
        kept[column] = false;
    }
    for (int64_t at = count / 2; at-- > 0;)
        sift_down(heap, count, at);
    while (count && held < threshold * total) {
        uint32_t column = ~(uint32_t)heap[0];
        kept[column] = true;
        held += mass[column];
        heap[0] = heap[--count];
        sift_down(heap, count, 0);
    }
}

/* The key blocks at the positions of a block row's queries, or the nearest. */
static struct span diagonal_of(const struct problem *problem, int64_t batch, int64_t row)
{
    const struct sequence *sequence = &problem->sequences[batch];
    int64_t size = problem->block_size, last = min64((row + 1) * size, sequence->q_len) - 1;
    return (struct span){clamp64(row * size + sequence->shift, 0, sequence->kv_len - 1) / size,
                         clamp64(last + sequence->shift, 0, sequence->kv_len - 1) / size + 1};
}

static void keep_sink(const struct problem *problem, const struct leading_key *leading, bool kept[])
{
    if (leading->rows && leading->log_weights > leading->rows * log(SINK_WEIGHT))
        kept[leading->key / problem->block_size] = true;
}

static bool sees_block(const struct run *run, const struct query_mask *query, int64_t block)
{
    int64_t size = run->problem->block_size;
    struct span keys = {max64(block * size, query->span.first),
                        min64((block + 1) * size, query->span.end)};
    for (int64_t first = keys.first / KEY_TILE * KEY_TILE;
         keys.first < keys.end && first < keys.end; first += KEY_TILE) {
        struct tile_mask tile;
        query_mask_read(run, query, first, &tile);
        if (tile.keys & span_bits(keys, first))
            return true;
    }
    return false;
}

/* The estimate speaks for a block row as a whole. A query that sees none of the blocks chosen for
 * it has other needs than its neighbours, and keeps all that it sees. */
static void serve_every_query(const struct selection *selection, int64_t batch, int64_t head,
                              int64_t row)
{
    const struct run *run = selection->run;
    int64_t size = run->problem->block_size,
            end = min64((row + 1) * size, run->problem->sequences[batch].q_len);
    bool *kept = block_row(selection->blocks, batch, head, row);
    int64_t served = 0; /* the block that the last query saw, which the next will likely see too */
    for (int64_t index = row * size; index < end; index++) {
        struct query_mask query = query_mask_of(run, &selection->peaks, batch, head, index);
        if (query.top == -INFINITY || (kept[served] && sees_block(run, &query, served)))
            continue;
        int64_t first = query.span.first / size, last = (query.span.end - 1) / size, block = first;
        while (block <= last && !(kept[block] && sees_block(run, &query, block)))
            block++;
        if (block <= last)
            served = block;
        else
            for (block = first; block <= last; block++)
                kept[block] |= sees_block(run, &query, block);
    }
}

static void select_region(void *context, int64_t task, struct worker *worker)
{
    struct selection *selection = context;
    const struct problem *problem = selection->run->problem;
    int64_t plane = task / selection->tasks_per_head, columns = selection->blocks->shape[3];
    int64_t first = (selection->tasks_per_head - 1 - task % selection->tasks_per_head) *
                    selection->rows_per_task;
    struct region region = {plane / problem->kv_heads, plane % problem->kv_heads,
                            .columns = columns, .peaks = &selection->peaks};
    int64_t used_rows = ceil_div(problem->sequences[region.batch].q_len, problem->block_size);
    region.block_rows = (struct span){first, min64(first + selection->rows_per_task, used_rows)};
    int64_t lines = (region.block_rows.end - first) * problem->group;
    if (lines <= 0 || !pays(problem, region.batch))
        return;

    uint64_t *heap = calloc((size_t)columns, sizeof *heap);
    region.mass = calloc((size_t)(lines * columns), sizeof *region.mass);
    region.leading = calloc((size_t)lines, sizeof *region.leading);
    attn_status status = heap && region.mass && region.leading
                             ? estimate_mass(selection->run, &region, worker)
                             : ATTN_NO_MEMORY;
    for (int64_t line = 0; status == ATTN_OK && line < lines && worker_proceed(worker); line++) {
        int64_t row = first + line / problem->group,
                head = region.kv_head * problem->group + line % problem->group;
        bool *kept = block_row(selection->blocks, region.batch, head, row);
        choose(kept, region.mass + line * columns, columns, diagonal_of(problem, region.batch, row),
               problem->sparse_threshold, heap);
        keep_sink(problem, &region.leading[line], kept);
        if (problem->mask.data || problem->block_mask.data)
            serve_every_query(selection, region.batch, head, row);
    }
    if (status != ATTN_OK)
        selection->status = status;
    free(region.leading);
    free(region.mass);
    free(heap);
}

attn_status select_blocks(const struct run *run, attn_tensor *blocks)
{
    const struct problem *problem = run->problem;
    double pairs = 0;
    *blocks = (attn_tensor){0};
    for (int64_t b = 0; b < problem->batch; b++)
        if (pays(problem, b))
            pairs += (double)(problem->q_heads * problem->sequences[b].q_len *
                              problem->sequences[b].kv_len);
    if (pairs == 0)
        return ATTN_OK;
    *blocks = problem_blocks(problem);
    blocks->data = malloc(attn_tensor_bytes(blocks));
    if (!blocks->data)
        return ATTN_NO_MEMORY;

    int64_t cell_rows =
        problem->block_size / problem->sparse_stride * problem->group; /* of a block row */
    struct selection selection = {run, blocks,
                                  .rows_per_task = max64(ESTIMATE_ROWS / cell_rows, 1)};
    selection.tasks_per_head = ceil_div(blocks->shape[2], selection.rows_per_task);
    TRY(pool_run(run->pool,
                 &(struct job){start_row, &selection,
                               problem->batch * problem->q_heads * blocks->shape[2],
                               (double)attn_tensor_bytes(blocks)},
                 run->control));
    struct job job = {select_region, &selection,
                      problem->batch * problem->kv_heads * selection.tasks_per_head,
                      0.01 * pairs * problem->head_dim / problem->sparse_stride};
    attn_status status = mask_find_peaks(run, &selection.peaks);
    if (status == ATTN_OK)
        status = pool_run(run->pool, &job, run->control);
    free(selection.peaks.data);
    return status == ATTN_OK ? selection.status : status;
}
