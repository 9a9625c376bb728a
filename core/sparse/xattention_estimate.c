/* The rows of cells go through the wide kernel a panel at a time, and a tile of KEY_TILE cells at
 * a time, with a running softmax. Only each row's sums over blocks are kept, never the cells. */
#include "xattention_estimate.h"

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
    struct query_mask *queries;     /* [rows][stride], if there is a mask of either kind */
    int64_t leading[ESTIMATE_ROWS]; /* likewise: the first key that the row sees, or -1 */
    /* What each row sees of the present tile of cells, and the keys there that any row sees. */
    uint64_t cells[ESTIMATE_ROWS], keys[ATTN_MAX_STRIDE];
    float bias[ESTIMATE_ROWS][KEY_TILE]; /* of those cells, if `biased` */
    bool biased;
    /* A segment is a block's part of a tile of cells. Its number is the sum of theirs. */
    float (*sums)[ESTIMATE_ROWS]; /* by segment */
    /* By tile of cells: the maximum that its sums are relative to. */
    float (*maxima)[ESTIMATE_ROWS];
};

static int chunk_size(const struct estimate *estimate, int chunk)
{
    return (int)min64(estimate->stride - chunk * estimate->chunk_tokens, estimate->chunk_tokens);
}

static float *staged(const struct estimate *estimate, ptrdiff_t row, ptrdiff_t token)
{
    return (float *)(estimate->staging + row * PACKED_STRIDE) + token * estimate->problem->head_dim;
}

/* Whether query i of row r exists, and is no padding, which may hold anything. */
static bool takes_part(const struct estimate *estimate, ptrdiff_t r, int i)
{
    return estimate->ids[r].index + i <
               estimate->problem->sequences[estimate->region->batch].q_len &&
           !(estimate->queries && query_is_padding(&estimate->queries[r * estimate->stride + i]));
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
        tile->slope[r] = (float)head_value(&problem->slopes, id.head, 0) * (float)estimate->stride;
        for (int i = 0; i < tokens; i++) {
            int query = estimate->stride - 1 - (chunk * estimate->chunk_tokens + i);
            if (takes_part(estimate, t * tile_rows + r, query))
                estimate->run->backend->ops->to_f32(
                    staged(estimate, r, i), view_row(&problem->q, batch, id.head, id.index + query),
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

/* Raises each cell's bias to that of these keys, which start `offset` keys into the tile of cells.
 */
static void raise_bias(float bias[KEY_TILE], const struct tile_mask *tile, int offset, int stride)
{
    if (!tile->biased) {
        for (uint64_t cells = cells_of(tile->keys, offset, stride); cells; cells &= cells - 1)
            bias[__builtin_ctzll(cells)] = 0;
        return;
    }
    for (int j = 0, cell = offset / stride; j < KEY_TILE; cell++)
        for (int end = (int)min64((cell + 1) * stride - offset, KEY_TILE); j < end; j++)
            bias[cell] =
                tile->keys >> j & 1 && tile->bias[j] > bias[cell] ? tile->bias[j] : bias[cell];
}

/* The keys of the tile at `first` that any of row r's queries sees. */
static uint64_t survey_row(struct estimate *estimate, ptrdiff_t r, int64_t first, int offset)
{
    uint64_t most = span_bits(estimate->spans[r], first), keys = 0, unbiased = 0;
    for (int i = estimate->stride - 1; i >= 0 && unbiased != most; i--) {
        struct tile_mask tile;
        if (!takes_part(estimate, r, i))
            continue;
        query_mask_read(estimate->run, &estimate->queries[r * estimate->stride + i], first, &tile);
        keys |= tile.keys;
        unbiased |= tile.biased ? 0 : tile.keys;
        estimate->biased |= tile.biased;
        if (tile.keys && estimate->region->peaks->data)
            raise_bias(estimate->bias[r], &tile, offset, estimate->stride);
    }
    if (keys && estimate->leading[r] < 0)
        estimate->leading[r] = first + __builtin_ctzll(keys);
    return keys;
}

/* Fills `cells`, `keys` and `bias` for the tile of cells whose first key is `first`. */
static void survey(struct estimate *estimate, int64_t first)
{
    int stride = estimate->stride;
    bool masked = estimate->queries;
    estimate->biased = false;
    for (int word = 0; word < stride; word++)
        estimate->keys[word] = masked ? 0 : span_bits(estimate->span, first + word * KEY_TILE);
    for (int r = 0; r < estimate->rows; r++) {
        struct span span = estimate->spans[r];
        estimate->cells[r] = 0;
        if (!masked && span.first < span.end)
            estimate->cells[r] = span_bits(
                (struct span){span.first / stride, ceil_div(span.end, stride)}, first / stride);
        for (int cell = 0; estimate->region->peaks->data && cell < KEY_TILE; cell++)
            estimate->bias[r][cell] = -FLT_MAX;
        for (int word = 0; masked && word < stride; word++) {
            uint64_t keys = survey_row(estimate, r, first + word * KEY_TILE, word * KEY_TILE);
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
    int64_t shift = estimate->problem->sequences[estimate->region->batch].shift;
    for (int r = 0; step->alibi && r < tile->rows; r++) /* in cells, as the slopes are */
        step->distance[r] = (float)(estimate->ids[top + r].index + shift -
                                    cell_tile * KEY_TILE * estimate->stride) /
                            (float)estimate->stride;
    if (estimate->biased)
        memcpy(step->bias, estimate->bias[top], sizeof *step->bias * (size_t)tile->rows);
    step->biased = estimate->biased;
    step->adjusted = true;
    estimate->kernel->weigh(tile, step);
    step->adjusted = step->masked = step->biased = false;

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
    survey(estimate, first);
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

/* The mean logit of row r's queries for one key. */
static double mean_logit(const struct estimate *estimate, int r, int64_t key)
{
    const struct problem *problem = estimate->problem;
    const struct row_ops *ops = estimate->run->backend->ops;
    struct row_id id = estimate->ids[r];
    int64_t batch = estimate->region->batch;
    float *channels = staged(estimate, 0, 0), *query = staged(estimate, 1, 0);
    struct rows keys, values;
    problem_fetch(problem, batch, estimate->region->kv_head,
                  (struct span){key / KEY_TILE * KEY_TILE, key + 1}, estimate->room, &keys,
                  &values);
    ops->decode(channels, &keys, key % KEY_TILE);
    double sum = 0;
    int count = 0;
    for (int i = 0; i < estimate->stride; i++) {
        if (!takes_part(estimate, r, i))
            continue;
        ops->to_f32(query, view_row(&problem->q, batch, id.head, id.index + i), problem->q.dtype,
                    problem->head_dim);
        for (int d = 0; d < problem->head_dim; d++)
            sum += query[d] * channels[d];
        count++;
    }
    return problem->scale * sum / count;
}

/* `log_sum` is that of the weights of the row's cells, each of which stands for `stride` keys. */
static void weigh_leading_key(const struct estimate *estimate, int r, double log_sum,
                              struct leading_key *leading)
{
    int64_t key = estimate->leading[r];
    if (key < estimate->problem->block_size)
        return;
    if (key != leading->key)
        *leading = (struct leading_key){.key = key};
    leading->log_weights += mean_logit(estimate, r, key) - log_sum - log(estimate->stride);
    leading->rows++;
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
    int64_t line = block_row * problem->group + estimate->ids[r].head % problem->group;
    float *mass = region->mass + line * region->columns;
    weigh_leading_key(estimate, r, max + logf(sum), &region->leading[line]);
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
        estimate->leading[r] = -1;
        for (int i = 0; estimate->queries && i < min64(estimate->stride, q_len - index); i++)
            estimate->queries[r * estimate->stride + i] = query_mask_of(
                estimate->run, region->peaks, region->batch, estimate->ids[r].head, index + i);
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
    work.hides_keys = true;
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
    estimate->step.alibi = problem->slopes.data;
    estimate->queries = problem->mask.data || problem->block_mask.data
                            ? worker_scratch(worker, sizeof(struct query_mask) * ESTIMATE_ROWS *
                                                         (size_t)estimate->stride)
                            : NULL;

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
