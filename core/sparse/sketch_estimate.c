#include "sketch_estimate.h"

#include "core/pages/formats/int8.h"
#include "core/pages/sketch_encode.h"
#include "core/problem/visibility.h"
#include "core/runtime/cpu.h"

#include <float.h>
#include <string.h>

enum { BYTES_AHEAD = 12 << 10 }; /* of sketches, which covers a miss of the TLB too */

/* A scan of one head, and the gains that its rows are ready for. */
struct head_scan {
    struct scan scan;
    const uint32_t *gains;
    const struct run *run;
    const struct head *head;
    struct visibility visibility;
    int64_t guessed; /* tiles */
};

static void prepare_rows(struct head_scan *own, const uint32_t *gains)
{
    const struct problem *problem = own->run->problem;
    int width = problem->head_dim;
    float factors[ATTN_MAX_HEAD_DIM], rotated[ATTN_MAX_HEAD_DIM];
    own->gains = gains;
    if (gains)
        gains_unpack(factors, gains, problem->source.transforms);
    for (struct scan_row *row = own->scan.rows; row < own->scan.rows + own->scan.count; row++) {
        memcpy(row->gained, row->query, sizeof(float) * (size_t)width);
        if (gains)
            gains_apply(row->gained, factors, problem->source.transforms);
        memcpy(rotated, row->gained, sizeof(float) * (size_t)width);
        rotate(rotated, width);
        uint16_t unit = quantise(row->rotated, rotated, width);
        int total = 0;
        for (int d = 0; d < width; d++)
            total += row->rotated[d];
        row->unit = (float)attn_load(&unit, ATTN_BF16, 0);
        row->middle = CODE_MIDDLE * (float)total;
    }
}

static void meet_gains(struct head_scan *own, const uint32_t *gains)
{
    if (!key_basis_equal((struct key_basis){.gains = own->gains},
                         (struct key_basis){.gains = gains}, own->run->problem->source.transforms))
        prepare_rows(own, gains);
}

static void clear_row(struct scan_row *row, int width)
{
    memset(row->query, 0, sizeof(float) * (size_t)padded(width));
    memset(row->gained, 0, sizeof(float) * (size_t)padded(width));
    memset(row->rotated, 0, (size_t)padded(width));
    memset(row->sums, 0, sizeof row->sums);
    memset(row->squares, 0, sizeof row->squares);
    row->max = -FLT_MAX;
}

static struct head_scan *open_scan(const struct run *run, const struct head *head,
                                   struct worker *worker)
{
    const struct problem *problem = run->problem;
    int count = (int)head->selection->rows;
    int room = (int)round_up(count, 4); /* the kernels take rows four at a time */
    struct head_scan *own = worker_scratch(worker, sizeof *own);
    struct scan_row *rows = worker_scratch(worker, (size_t)room * sizeof *rows);
    own->scan = (struct scan){sketch_layout_of(problem->head_dim, problem->value_dim),
                              head->guess_layout,
                              rows,
                              count,
                              (float)problem->scale,
                              (float)problem->softcap,
                              cpu_probe()->prefetch_to_l1 ? TO_L1 : TO_L2};
    own->run = run;
    own->head = head;
    own->guessed = 0;
    struct row_id ids[MAX_TILE_ROWS];
    int64_t batches[MAX_TILE_ROWS];
    for (int r = 0; r < room; r++)
        clear_row(&rows[r], problem->head_dim);
    for (int r = 0; r < count; r++) {
        ids[r] = (struct row_id){head->kv_head * problem->group + r % problem->group,
                                 r / problem->group};
        batches[r] = head->batch;
        run->backend->ops->to_f32(rows[r].query,
                                  view_row(&problem->q, head->batch, ids[r].head, ids[r].index),
                                  problem->q.dtype, problem->head_dim);
    }
    visibility_init(&own->visibility, problem, &run->summary, batches, ids, count);
    prepare_rows(own, NULL);
    return own;
}

/* The sums start again from zero, and the maximum stays. */
static void close_part(struct head_scan *own, int64_t part)
{
    struct mass *mass = masses_of(own->head, part);
    for (struct scan_row *row = own->scan.rows; row < own->scan.rows + own->scan.count;
         row++, mass++) {
        *mass = (struct mass){row->max, 0, 0};
        for (int i = 0; i < MOST_LANES; i++) {
            mass->sum += row->sums[i];
            mass->squares += row->squares[i];
            row->sums[i] = row->squares[i] = 0;
        }
    }
}

static void close_scan(struct head_scan *own, int64_t part, struct worker *worker)
{
    close_part(own, part);
    own->head->selection->tiles_scanned += own->guessed;
    worker_release(worker, own);
}

static int64_t first_key(const struct head *head, int64_t tile)
{
    return (head->selection->first_tile + tile) * KEY_TILE;
}

static const char *sketch_at(const struct head_scan *own, int64_t tile)
{
    const struct key_source *source = &own->run->problem->source;
    return source->sketch(source->context, own->head->batch, own->head->kv_head,
                          first_key(own->head, tile) / KEY_TILE);
}

static struct key_transforms transforms_at(const struct head_scan *own, int64_t tile)
{
    struct rows keys, values;
    problem_fetch(own->run->problem, own->head->batch, own->head->kv_head,
                  (struct span){first_key(own->head, tile), UNLIMITED}, NULL, &keys, &values);
    return keys.transforms;
}

static bool is_sound(const struct sketch_layout *layout, const char *sketch)
{
    enum { EXPONENT = 0x7f80 };
    return (*(const uint16_t *)(sketch + layout->means[KEYS]) & EXPONENT) != EXPONENT &&
           (*(const uint16_t *)(sketch + layout->means[VALUES]) & EXPONENT) != EXPONENT;
}

static void weigh_exactly(struct head_scan *own, int64_t first)
{
    struct rows keys, values;
    uint64_t visible[MAX_TILE_ROWS];
    problem_fetch(own->run->problem, own->head->batch, own->head->kv_head,
                  (struct span){first, own->visibility.any.end}, NULL, &keys, &values);
    visibility_bits(&own->visibility, first, visible);
    struct key_group group;
    for (uint64_t left = low_bits(keys.count); key_group_next(keys.transforms, &left, &group);) {
        meet_gains(own, group.basis.gains);
        own->run->backend->sketching->weigh(&own->scan, &keys, &group, visible);
    }
}

/* False if the tile's sketch is of no use. */
static bool guess_tile(struct head_scan *own, int64_t tile, int64_t ahead)
{
    const struct transform_layout *transforms = own->run->problem->source.transforms;
    const char *sketch = sketch_at(own, tile);
    if (!is_sound(&own->scan.layout, sketch))
        return false;
    if (transforms && transforms->gains) {
        struct key_transforms next = transforms_at(own, ahead);
        __builtin_prefetch(next.keys);
        if (own->gains)
            __builtin_prefetch(gains_at(next, 0));
        meet_gains(own, sketch_gains(transforms_at(own, tile)));
    }
    own->run->backend->sketching->guess(&own->scan, sketch, sketch_at(own, ahead),
                                        own->head->guesses + tile * own->head->guess_layout.bytes);
    own->guessed++;
    return true;
}

/* The first keys are often sinks, which would spoil their tile's mean, and the latest keys nearly
 * always matter. Padding may stand before the one and behind the other. So a tile is read in full
 * unless both its neighbours are plainly visible too. A biased tile is left out of the sums, which
 * can only make more keys count. Returns whether the tile is in the sums. */
static bool scan_tile(struct head_scan *own, int64_t tile, int64_t ahead)
{
    const struct visibility *visibility = &own->visibility;
    int64_t first = first_key(own->head, tile);
    unsigned content = visibility_survey(visibility, first);
    bool guessed = content == SOME_VISIBLE && tile > 0 &&
                   first + 2 * KEY_TILE <= visibility->any.end &&
                   visibility_survey(visibility, first - KEY_TILE) == SOME_VISIBLE &&
                   visibility_survey(visibility, first + KEY_TILE) == SOME_VISIBLE &&
                   guess_tile(own, tile, ahead);
    own->head->chosen[tile] = guessed ? 0 : ALL_KEYS;
    bool counted = (content & (SOME_VISIBLE | SOME_BIASED)) == SOME_VISIBLE;
    if (counted && !guessed)
        weigh_exactly(own, first);
    return counted;
}

/* The next tile that is in the probe's sample, or the next that is not. */
static int64_t next_tile(const struct head *head, int64_t tile, bool sampled)
{
    if (sampled)
        return (tile | (head->sample_stride - 1)) + 1;
    return tile + 1 + !((tile + 1) & (head->sample_stride - 1));
}

/* Scans one of those two kinds of tiles in a span. False if the request has stopped. */
static bool scan_tiles(struct head_scan *own, struct span tiles, bool sampled,
                       struct worker *worker)
{
    const struct head *head = own->head;
    int64_t tile = next_tile(head, tiles.first - 1, sampled), ahead = tile,
            end = min64(tiles.end, head->selection->tiles - LATEST_TILES);
    ptrdiff_t bytes = own->scan.layout.bytes;
    for (ptrdiff_t lead = 0; lead < BYTES_AHEAD && ahead < end; lead += bytes) {
        uintptr_t sketch = (uintptr_t)sketch_at(own, ahead);
        for (ptrdiff_t at = 0; at < bytes; at += CACHE_LINE)
            prefetch_line(sketch + (uintptr_t)at, own->scan.reach);
        ahead = next_tile(head, ahead, sampled);
    }
    for (int count = 1; tile < end; count++) {
        if (count % TILES_PER_CHECK == 0 && !worker_proceed(worker))
            return false;
        scan_tile(own, tile, ahead < end ? ahead : tile);
        tile = next_tile(head, tile, sampled);
        ahead = next_tile(head, ahead, sampled);
    }
    return true;
}

bool estimate_probe(const struct run *run, const struct head *head, struct worker *worker)
{
    int64_t tiles = head->selection->tiles;
    struct head_scan *own = open_scan(run, head, worker);
    bool met_sinks = scan_tile(own, 0, 0);
    for (int64_t tile = tiles - LATEST_TILES; tile < tiles; tile++)
        scan_tile(own, tile, tile);
    close_part(own, ENDS);
    int64_t before = own->guessed;
    bool guessed = scan_tiles(own, (struct span){1, tiles}, true, worker) && own->guessed > before;
    close_scan(own, SAMPLE, worker);
    return met_sinks && guessed;
}

void estimate_chunk(const struct run *run, const struct head *head, int64_t chunk,
                    struct span tiles, struct worker *worker)
{
    struct head_scan *own = open_scan(run, head, worker);
    for (int r = 0; r < own->scan.count; r++) /* so that it seldom has to rise */
        own->scan.rows[r].max = masses_of(head, SAMPLE)[r].max;
    scan_tiles(own, tiles, false, worker);
    close_scan(own, FIRST_CHUNK + chunk, worker);
}
