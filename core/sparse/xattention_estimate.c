/* The rows of cells go through the wide kernel a panel at a time, and a tile of KEY_TILE cells at
 * a time, with a running softmax. Only each row's sums over blocks are kept, never the cells. */
#include "xattention_estimate.h"

#include "core/problem/mask.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_CHUNKS = 2 * MOST_CELL_WIDTH / ATTN_MAX_HEAD_DIM };

struct estimate {
    struct step step;
    float totals[MAX_TILE_ROWS * KEY_TILE]; /* the scores of earlier chunks */
    const struct run *run;
    const struct problem *problem;
    const struct region *region;
    const struct kernel *kernel;
    /* A cell wider than the kernels' limit is multiplied in chunks of so many tokens. */
    int stride, chunk_tokens, chunks;
    char *staging; /* KEY_TILE packed rows */
    char *room;    /* for the source of keys */
    struct tile (*tiles)[MOST_CHUNKS];

    /* The panel. */
    int rows, tile_count;
    struct row_id ids[ESTIMATE_ROWS]; /* `index` is the first of the row's queries */
    struct span spans[ESTIMATE_ROWS], span;
    /* What each row sees of the present tile of cells, and the keys there that any row sees. */
    uint64_t cells[ESTIMATE_ROWS], keys[ATTN_MAX_STRIDE];
    /* A segment is a block's part of a tile of cells, and is numbered by the sum of both numbers.
     */
    float (*sums)[ESTIMATE_ROWS]; /* by segment */
    float (
        *maxima)[ESTIMATE_ROWS]; /* by tile of cells: the maximum that its sums are relative to */
};

static int chunk_size(const struct estimate *estimate, int chunk)
{
    return (int)min64(estimate->stride - chunk * estimate->chunk_tokens, estimate->chunk_tokens);
}

static float *staged(const struct estimate *estimate, ptrdiff_t row, ptrdiff_t token)
{
    return (float *)(estimate->staging + row * PACKED_STRIDE) + token * estimate->problem->head_dim;
}

static void begin_tile(struct estimate *estimate, int t, int chunk, float *spare)
{
    const struct problem *problem = estimate->problem;
    int64_t batch = estimate->region->batch;
    int tile_rows = estimate->kernel->tile_rows, tokens = chunk_size(estimate, chunk);
    struct tile *tile = &estimate->tiles[t][chunk];
    tile->rows = (int)min64(estimate->rows - t * tile_rows, tile_rows);
    tile->head_dim = tokens * problem->head_dim;
    tile->value_dim = 0;
    const char *queries[MAX_TILE_ROWS];
    for (int r = 0; r < tile->rows; r++) {
        struct row_id id = estimate->ids[t * tile_rows + r];
        queries[r] = (const char *)staged(estimate, r, 0);
        for (int i = 0; i < tokens; i++) {
            int64_t index = id.index + estimate->stride - 1 - (chunk * estimate->chunk_tokens + i);
            if (index < problem->sequences[batch].q_len)
                estimate->run->backend->ops->to_f32(staged(estimate, r, i),
                                                    view_row(&problem->q, batch, id.head, index),
                                                    problem->q.dtype, problem->head_dim);
            else
                memset(staged(estimate, r, i), 0, sizeof(float) * (size_t)problem->head_dim);
        }
    }
    for (int r = 0; r < MAX_TILE_ROWS; r++) {
        tile->max[r] = -FLT_MAX;
        tile->sum[r] = 0;
    }
    estimate->kernel->begin(tile, queries, ATTN_F32, spare);
}

static uint64_t span_bits(struct span span, int64_t first)
{
    return low_bits(span.end - first) & ~low_bits(span.first - first);
}

/* The keys of the tile at `first` that the masks let through to any of a row's queries. */
static uint64_t unmasked_keys(const struct estimate *estimate, struct row_id id, int64_t first)
{
    const struct problem *problem = estimate->problem;
    const struct view *summary = &estimate->run->summary, *mask = &problem->mask;
    int64_t batch = estimate->region->batch;
    int count = (int)min64(problem->kv_rows - first, KEY_TILE);
    uint64_t kept = UINT64_MAX, any = 0;
    if (problem->block_mask.data)
        kept = blocks_visible(
            problem, view_row(&problem->block_mask, batch, id.head, id.index / problem->block_size),
            first, count);
    if (!mask->data)
        return kept;
    int64_t end = mask->stride[2]
                      ? min64(id.index + estimate->stride, problem->sequences[batch].q_len)
                      : id.index + 1;
    for (int64_t i = id.index; kept && i < end; i++) {
        char cell =
            view_row(summary, batch, id.head, i / CELL_ROWS)[first / KEY_TILE * summary->stride[3]];
        if (!(cell & SOME_HIDDEN))
            return kept;
        if (cell & SOME_VISIBLE)
            any |= mask_visible(mask, view_row(mask, batch, id.head, i), first, count);
    }
    return kept & any;
}

/* The cells that hold these keys, which start `offset` keys into the tile of cells. */
static uint64_t cells_of(uint64_t keys, int offset, int stride)
{
    if (keys == UINT64_MAX)
        return span_bits((struct span){offset / stride, ceil_div(offset + KEY_TILE, stride)}, 0);
    uint64_t cells = 0;
    while (keys) {
        int cell = (offset + __builtin_ctzll(keys)) / stride;
        cells |= UINT64_C(1) << cell;
        keys &= ~low_bits((cell + 1) * stride - offset);
    }
    return cells;
}

/* Fills `cells` and `keys` for the tile of cells whose first key is `first`. */
static void look(struct estimate *estimate, int64_t first)
{
    int stride = estimate->stride;
    bool masked = estimate->problem->mask.data || estimate->problem->block_mask.data;
    for (int word = 0; word < stride; word++)
        estimate->keys[word] = masked ? 0 : span_bits(estimate->span, first + word * KEY_TILE);
    for (int r = 0; r < estimate->rows; r++) {
        struct span span = estimate->spans[r];
        estimate->cells[r] = 0;
        if (!masked && span.first < span.end)
            estimate->cells[r] = span_bits(
                (struct span){span.first / stride, ceil_div(span.end, stride)}, first / stride);
        for (int word = 0; masked && word < stride; word++) {
            uint64_t keys = span_bits(span, first + word * KEY_TILE);
            keys &= keys ? unmasked_keys(estimate, estimate->ids[r], first + word * KEY_TILE) : 0;
            estimate->keys[word] |= keys;
            estimate->cells[r] |= cells_of(keys, word * KEY_TILE, stride);
        }
    }
}

/* Lays one chunk of each cell's keys end to end, with zeros for those that no row sees. */
static void stage_keys(struct estimate *estimate, int64_t first, int count, int chunk)
{
    const struct problem *problem = estimate->problem;
    int tokens = chunk_size(estimate, chunk), fetched = -1;
    struct rows keys = {0}, values;
    for (int cell = 0; cell < count; cell++)
        for (int i = 0; i < tokens; i++) {
            int offset = cell * estimate->stride + chunk * estimate->chunk_tokens + i,
                word = offset / KEY_TILE;
            if (!(estimate->keys[word] >> offset % KEY_TILE & 1)) {
                memset(staged(estimate, cell, i), 0, sizeof(float) * (size_t)problem->head_dim);
                continue;
            }
            if (word != fetched)
                problem_fetch(problem, estimate->region->batch, estimate->region->kv_head,
                              (struct span){first + word * KEY_TILE, estimate->span.end},
                              estimate->room, &keys, &values);
            fetched = word;
            estimate->run->backend->ops->decode(staged(estimate, cell, i), &keys,
                                                offset % KEY_TILE);
        }
    estimate->step.keys =
        plain_rows(estimate->staging, PACKED_STRIDE, ATTN_F32, count, tokens * problem->head_dim);
    if (estimate->kernel->precision != ATTN_F32)
        estimate->kernel->pack_keys(&estimate->step.keys, estimate->staging);
}

/* How many cells, from the first, it takes to hold all that these rows see. */
static int cells_seen(const uint64_t cells[], int rows)
{
    uint64_t any = 0;
    for (int r = 0; r < rows; r++)
        any |= cells[r];
    return any ? KEY_TILE - __builtin_clzll(any) : 0;
}

static void add_floats(float *restrict to, const float *restrict from, int count)
{
    for (int i = 0; i < count; i++)
        to[i] += from[i];
}

/* Turns query tile t's scores into weights, and adds them up by block. */
static void weigh_cells(struct estimate *estimate, int t, int64_t cell_tile)
{
    struct step *step = &estimate->step;
    struct tile *tile = &estimate->tiles[t][0];
    int tile_rows = estimate->kernel->tile_rows, top = t * tile_rows;
    memcpy(step->visible, estimate->cells + top, sizeof *step->visible * (size_t)tile->rows);
    for (int r = 0; r < tile->rows; r++)
        step->masked |= step->visible[r] != low_bits(step->count);
    step->adjusted = true;
    estimate->kernel->weigh(tile, step);
    step->adjusted = step->masked = false;

    memcpy(estimate->maxima[cell_tile] + top, tile->max, sizeof(float) * (size_t)tile->rows);
    int64_t per_block = estimate->problem->block_size / estimate->stride;
    for (int cell = 0; cell < step->count; cell++)
        add_floats(estimate->sums[(cell_tile * KEY_TILE + cell) / per_block + cell_tile] + top,
                   step->scores + cell * tile_rows, tile->rows);
}

static void visit_cell_tile(struct estimate *estimate, int64_t cell_tile)
{
    struct step *step = &estimate->step;
    int64_t first = cell_tile * KEY_TILE * estimate->stride;
    int tile_rows = estimate->kernel->tile_rows;
    look(estimate, first);
    int count = cells_seen(estimate->cells, estimate->rows);
    for (int chunk = 0; count && chunk < estimate->chunks; chunk++) {
        stage_keys(estimate, first, count, chunk);
        for (int t = 0; t < estimate->tile_count; t++) {
            step->count = cells_seen(estimate->cells + t * tile_rows, estimate->tiles[t][0].rows);
            if (step->count == 0)
                continue;
            /* A panel with several chunks has no more than MAX_TILE_ROWS. */
            float *totals = estimate->totals + t * tile_rows % MAX_TILE_ROWS * KEY_TILE;
            estimate->kernel->score(&estimate->tiles[t][chunk], step);
            if (chunk > 0)
                add_floats(step->scores, totals, step->count * tile_rows);
            if (chunk + 1 < estimate->chunks)
                memcpy(totals, step->scores, sizeof(float) * (size_t)(step->count * tile_rows));
            else
                weigh_cells(estimate, t, cell_tile);
        }
    }
}

/* Normalises row r's sums, and adds them to its block row's mass. */
static void collect(const struct estimate *estimate, int r, struct span cell_tiles)
{
    const struct problem *problem = estimate->problem;
    const struct region *region = estimate->region;
    int tile_rows = estimate->kernel->tile_rows;
    float max = estimate->tiles[r / tile_rows][0].max[r % tile_rows],
          sum = estimate->tiles[r / tile_rows][0].sum[r % tile_rows];
    int64_t per_block = problem->block_size / estimate->stride;
    int64_t block_row = estimate->ids[r].index / problem->block_size - region->block_rows.first;
    float *mass =
        region->mass +
        (block_row * problem->group + estimate->ids[r].head % problem->group) * region->columns;
    for (int64_t tile = cell_tiles.first; sum != 0 && tile < cell_tiles.end; tile++) {
        float factor = expf(fminf(estimate->maxima[tile][r] - max, 0)) / sum;
        int64_t end = min64(ceil_div((tile + 1) * KEY_TILE, per_block), region->columns);
        for (int64_t block = tile * KEY_TILE / per_block; block < end; block++)
            mass[block] += estimate->sums[block + tile][r] * factor;
    }
}

/* Takes the region's rows from `first_row` on: by position, then by head. */
static attn_status estimate_panel(struct estimate *estimate, int64_t first_row,
                                  struct worker *worker)
{
    const struct problem *problem = estimate->problem;
    const struct region *region = estimate->region;
    int64_t q_len = problem->sequences[region->batch].q_len;
    for (int r = 0; r < estimate->rows; r++) {
        int64_t row = first_row + r;
        int64_t index = region->block_rows.first * problem->block_size +
                        row / problem->group * estimate->stride;
        estimate->ids[r] =
            (struct row_id){region->kv_head * problem->group + row % problem->group, index};
        estimate->spans[r] =
            problem_union(problem, region->batch, index, min64(index + estimate->stride, q_len));
    }
    estimate->span =
        (struct span){estimate->spans[0].first, estimate->spans[estimate->rows - 1].end};
    estimate->tile_count = (int)ceil_div(estimate->rows, estimate->kernel->tile_rows);
    float *spare = worker_scratch(worker, sizeof(float) * MAX_TILE_ROWS * ATTN_MAX_HEAD_DIM);
    for (int i = 0; i < estimate->tile_count * estimate->chunks; i++)
        begin_tile(estimate, i / estimate->chunks, i % estimate->chunks, spare);
    worker_release(worker, spare);

    int64_t tile_keys = (int64_t)KEY_TILE * estimate->stride;
    struct span cell_tiles = {estimate->span.first / tile_keys,
                              ceil_div(estimate->span.end, tile_keys)};
    int64_t segments =
        min64(ceil_div(cell_tiles.end * tile_keys, problem->block_size), region->columns) +
        cell_tiles.end;
    estimate->sums = calloc((size_t)(segments + cell_tiles.end + 1), sizeof *estimate->sums);
    if (!estimate->sums)
        return ATTN_NO_MEMORY;
    estimate->maxima = estimate->sums + segments;
    for (int64_t tile = cell_tiles.first; tile < cell_tiles.end && worker_proceed(worker); tile++)
        visit_cell_tile(estimate, tile);
    kernel_release(estimate->kernel);
    for (int r = 0; r < estimate->rows; r++)
        collect(estimate, r, cell_tiles);
    free(estimate->sums);
    return estimate->run->control->status;
}

static const struct kernel *scoring_kernel(const struct run *run)
{
    struct work work = problem_work(run->problem, ESTIMATE_ROWS);
    work.precision =
        precision_rank(work.precision) <= precision_rank(ATTN_BF16) ? ATTN_BF16 : ATTN_F32;
    return backend_choose(run->backend, &work);
}

attn_status estimate_mass(const struct run *run, const struct region *region, struct worker *worker)
{
    const struct problem *problem = run->problem;
    struct estimate *estimate = worker_scratch(worker, sizeof *estimate);
    estimate->run = run;
    estimate->problem = problem;
    estimate->region = region;
    estimate->kernel = scoring_kernel(run);
    estimate->stride = problem->sparse_stride;
    estimate->chunk_tokens = (int)min64(ATTN_MAX_HEAD_DIM / problem->head_dim, estimate->stride);
    estimate->chunks = (int)ceil_div(estimate->stride, estimate->chunk_tokens);
    estimate->room = worker_scratch(worker, estimate->problem->source.room_bytes);
    estimate->staging = worker_scratch(worker, (size_t)KEY_TILE * PACKED_STRIDE);
    memset(&estimate->step, 0, sizeof estimate->step);
    estimate->step.scale = (float)(problem->scale / estimate->stride);
    estimate->step.unit = 1;

    int tile_rows = estimate->kernel->tile_rows,
        panel_rows = estimate->chunks > 1 ? MAX_TILE_ROWS : ESTIMATE_ROWS;
    estimate->tiles =
        worker_scratch(worker, sizeof *estimate->tiles * (size_t)(panel_rows / tile_rows));
    for (int i = 0; i < panel_rows / tile_rows * estimate->chunks; i++) {
        struct tile *tile = &estimate->tiles[i / estimate->chunks][i % estimate->chunks];
        tile->queries = worker_scratch(
            worker, query_bytes(estimate->kernel, estimate->chunk_tokens * problem->head_dim));
        tile->output = tile->queries; /* of no channels */
    }

    int64_t end = min64(region->block_rows.end * problem->block_size,
                        problem->sequences[region->batch].q_len);
    int64_t rows =
        ceil_div(end - region->block_rows.first * problem->block_size, estimate->stride) *
        problem->group;
    for (int64_t first = 0; first < rows; first += panel_rows) {
        estimate->rows = (int)min64(rows - first, panel_rows);
        TRY(estimate_panel(estimate, first, worker));
    }
    return ATTN_OK;
}
