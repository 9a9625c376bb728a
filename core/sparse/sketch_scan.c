/* A key's weight depends on all other keys, so there are two jobs. The first estimates every logit,
 * and sums their exponentials. The second chooses keys, and gives each of the others its estimated
 * weight and its tile's mean value. A task of either is one chunk of one key head's tiles.
 *
 * That mean misses each value, so the squared error grows with the sum of the squared weights that
 * were not chosen. A key is chosen if its weight reaches `sparse_min_weight`, or else a small share
 * of the sum of all squared weights. That share bounds the error's part of the sum. Flat weights
 * have a small sum, and so all their keys are chosen. */
#include "sketch_scan.h"

#include "core/pages/formats/int8.h"
#include "core/pages/sketch_encode.h"
#include "core/problem/visibility.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    LEAST_KEYS = 8 * KEY_TILE,
    MOST_QUERIES = 16, /* more would choose most keys between them */
    LEAST_CHUNK_TILES = 64,
    MOST_CHUNKS = 32,
    MOST_CHOSEN = KEY_TILE * 5 / 8, /* beyond which a whole tile is read as quickly */
    TILES_AHEAD = 2,
    TILES_PER_CHECK = 32,
};

static const double SHARE_OF_SQUARES = 0.05;

/* A row's weights in one chunk. */
struct mass {
    float max, sum, squares;
};

struct chunk {
    int64_t batch, kv_head, number;
    struct span tiles;
    struct guess *guesses; /* [tiles][rows] */
    struct mass *masses;   /* the key head's: [chunks][rows] */
    uint16_t *means; /* [tiles][padded(value_dim)]: copied, so that choosing touches no page */
};

struct sketch_scanner {
    const struct run *run;
    const struct problem *problem;
    struct sketch_layout layout;
    struct key_selection *selections;
    struct chunk *chunks; /* one allocation holds these four */
    struct guess *guesses;
    struct mass *masses;
    uint16_t *means;
};

attn_status sketch_check(const struct problem *problem, attn_error *error)
{
    if (problem->source.sketch)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, "sparse",
                     "sparse=sketch reads a cache's sketch, but this call has none: create a cache "
                     "with \"sketch\": true, and attend through it");
}

/* The sizes of a sequence's key selection, which are 0 if it is better read in full. */
static struct key_selection selection_for(const struct problem *problem, int64_t batch)
{
    int64_t queries = problem->sequences[batch].q_len, rows = queries * problem->group;
    if (queries == 0 || queries > MOST_QUERIES || rows > MAX_TILE_ROWS || problem->slopes.data ||
        problem->sparse_min_weight == 0 || problem->precision == ATTN_F64)
        return (struct key_selection){0};
    struct span keys = problem_union(problem, batch, 0, queries);
    int64_t first = keys.first / KEY_TILE, tiles = ceil_div(keys.end, KEY_TILE) - first;
    if (keys.end - keys.first < LEAST_KEYS)
        return (struct key_selection){0};
    return (struct key_selection){first, tiles, rows,
                                  .chunks = clamp64(tiles / LEAST_CHUNK_TILES, 1, MOST_CHUNKS)};
}

static size_t tail_bytes(const struct problem *problem, const struct key_selection *selection)
{
    return (size_t)(problem->kv_heads * selection->chunks * selection->rows *
                    tail_width(problem->value_dim)) *
           sizeof(float);
}

static size_t chosen_bytes(const struct problem *problem, const struct key_selection *selection)
{
    return (size_t)round_up(problem->kv_heads * selection->tiles * (int64_t)sizeof(uint64_t),
                            CACHE_LINE);
}

static size_t mean_bytes(const struct problem *problem)
{
    return sizeof(uint16_t) * (size_t)padded(problem->value_dim);
}

double sketch_scan_bytes(const struct problem *problem)
{
    double bytes = 0;
    for (int64_t b = 0; b < problem->batch; b++) {
        struct key_selection selection = selection_for(problem, b);
        bytes +=
            (double)(sizeof selection + tail_bytes(problem, &selection) +
                     chosen_bytes(problem, &selection)) +
            (double)(problem->kv_heads * (selection.tiles + selection.chunks) * selection.rows) *
                sizeof(struct guess) +
            (double)(problem->kv_heads * selection.tiles) * (double)mean_bytes(problem);
    }
    return bytes;
}

/* ---- Estimating ---- */

/* A scan's rows, and the gains that they are ready for. */
struct gained_scan {
    struct scan scan;
    const uint32_t *gains;
};

static void prepare_rows(const struct problem *problem, struct gained_scan *gained,
                         const uint32_t *gains)
{
    int width = problem->head_dim;
    float factors[ATTN_MAX_HEAD_DIM], rotated[ATTN_MAX_HEAD_DIM];
    gained->gains = gains;
    if (gains)
        gains_unpack(factors, gains, problem->source.transforms);
    for (struct scan_row *row = gained->scan.rows; row < gained->scan.rows + gained->scan.count;
         row++) {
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

static void meet_gains(const struct problem *problem, struct gained_scan *gained,
                       const uint32_t *gains)
{
    if (!key_basis_equal((struct key_basis){.gains = gained->gains},
                         (struct key_basis){.gains = gains}, problem->source.transforms))
        prepare_rows(problem, gained, gains);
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

static struct gained_scan open_scan(const struct sketch_scanner *scanner, const struct chunk *chunk,
                                    struct visibility *visibility, struct worker *worker)
{
    const struct problem *problem = scanner->problem;
    int count = (int)scanner->selections[chunk->batch].rows;
    int room = (int)round_up(count, 4); /* the kernels take rows four at a time */
    struct scan scan = {scanner->layout, worker_scratch(worker, (size_t)room * sizeof *scan.rows),
                        count, (float)problem->scale, (float)problem->softcap};
    struct row_id ids[MAX_TILE_ROWS];
    int64_t batches[MAX_TILE_ROWS];
    for (int r = 0; r < room; r++)
        clear_row(&scan.rows[r], problem->head_dim);
    for (int r = 0; r < count; r++) {
        ids[r] = (struct row_id){chunk->kv_head * problem->group + r % problem->group,
                                 r / problem->group};
        batches[r] = chunk->batch;
        scanner->run->backend->ops->to_f32(
            scan.rows[r].query, view_row(&problem->q, chunk->batch, ids[r].head, ids[r].index),
            problem->q.dtype, problem->head_dim);
    }
    visibility_init(visibility, problem, &scanner->run->summary, batches, ids, count);
    struct gained_scan gained = {.scan = scan};
    prepare_rows(problem, &gained, NULL);
    return gained;
}

static const char *sketch_at(const struct sketch_scanner *scanner, const struct chunk *chunk,
                             int64_t tile)
{
    const struct key_source *source = &scanner->problem->source;
    return source->sketch(source->context, chunk->batch, chunk->kv_head,
                          min64(tile, chunk->tiles.end - 1));
}

static bool is_sound(const struct sketch_layout *layout, const char *sketch)
{
    enum { EXPONENT = 0x7f80 };
    return (*(const uint16_t *)(sketch + layout->means[KEYS]) & EXPONENT) != EXPONENT &&
           (*(const uint16_t *)(sketch + layout->means[VALUES]) & EXPONENT) != EXPONENT;
}

static void weigh_exactly(const struct sketch_scanner *scanner, const struct chunk *chunk,
                          struct gained_scan *gained, const struct visibility *visibility,
                          int64_t first)
{
    struct rows keys, values;
    uint64_t visible[MAX_TILE_ROWS];
    problem_fetch(scanner->problem, chunk->batch, chunk->kv_head,
                  (struct span){first, visibility->any.end}, NULL, &keys, &values);
    visibility_bits(visibility, first, visible);
    struct key_group group;
    for (uint64_t left = low_bits(keys.count); key_group_next(keys.transforms, &left, &group);) {
        meet_gains(scanner->problem, gained, group.basis.gains);
        scanner->run->backend->sketching->weigh(&gained->scan, &keys, &group, visible);
    }
}

static struct key_transforms transforms_at(const struct sketch_scanner *scanner,
                                           const struct chunk *chunk, int64_t tile)
{
    struct rows keys, values;
    problem_fetch(scanner->problem, chunk->batch, chunk->kv_head,
                  (struct span){min64(tile, chunk->tiles.end - 1) * KEY_TILE, UNLIMITED}, NULL,
                  &keys, &values);
    return keys.transforms;
}

static void guess_tile(const struct sketch_scanner *scanner, const struct chunk *chunk,
                       struct gained_scan *gained, int64_t tile)
{
    const struct problem *problem = scanner->problem;
    const char *sketch = sketch_at(scanner, chunk, tile);
    int64_t i = tile - chunk->tiles.first;
    if (problem->source.transforms && problem->source.transforms->gains) {
        struct key_transforms ahead = transforms_at(scanner, chunk, tile + TILES_AHEAD);
        __builtin_prefetch(ahead.keys);
        if (gained->gains)
            __builtin_prefetch(gains_at(ahead, 0));
        meet_gains(problem, gained, sketch_gains(transforms_at(scanner, chunk, tile)));
    }
    scanner->run->backend->sketching->guess(&gained->scan, sketch,
                                            sketch_at(scanner, chunk, tile + TILES_AHEAD),
                                            chunk->guesses + i * gained->scan.count);
    memcpy(chunk->means + i * padded(problem->value_dim), sketch + scanner->layout.means[VALUES],
           mean_bytes(problem));
}

static struct mass mass_of(const struct scan_row *row)
{
    struct mass mass = {row->max, 0, 0};
    for (int i = 0; i < MOST_LANES; i++) {
        mass.sum += row->sums[i];
        mass.squares += row->squares[i];
    }
    return mass;
}

static uint64_t *chosen_of(const struct sketch_scanner *scanner, const struct chunk *chunk)
{
    const struct key_selection *selection = &scanner->selections[chunk->batch];
    return selection->chosen + chunk->kv_head * selection->tiles + chunk->tiles.first -
           selection->first_tile;
}

/* The first keys are often sinks, which would spoil their tile's mean, and the latest keys nearly
 * always matter. Padding may stand before the one and behind the other. So a tile is read in full
 * unless both its neighbours are plainly visible too. A biased tile is left out of the sums, which
 * can only make more keys count. */
static void estimate_chunk(void *context, int64_t task, struct worker *worker)
{
    const struct sketch_scanner *scanner = context;
    const struct chunk *chunk = &scanner->chunks[task];
    struct visibility *visibility = worker_scratch(worker, sizeof *visibility);
    struct gained_scan gained = open_scan(scanner, chunk, visibility, worker);
    const struct scan *scan = &gained.scan;
    uint64_t *chosen = chosen_of(scanner, chunk);
    int64_t first = chunk->tiles.first, recent = visibility->any.end / KEY_TILE - 1, scanned = 0;
    unsigned before = first ? visibility_survey(visibility, (first - 1) * KEY_TILE) : SOME_HIDDEN,
             content = visibility_survey(visibility, first * KEY_TILE);
    for (int64_t i = 0, tile = first; tile < chunk->tiles.end; i++, tile++) {
        if (i % TILES_PER_CHECK == TILES_PER_CHECK - 1 && !worker_proceed(worker))
            return;
        unsigned after = visibility_survey(visibility, (tile + 1) * KEY_TILE);
        bool guessed = (before | content | after) == SOME_VISIBLE && tile < recent &&
                       is_sound(&scanner->layout, sketch_at(scanner, chunk, tile));
        chosen[i] = guessed ? 0 : ALL_KEYS;
        scanned += guessed;
        if (guessed)
            guess_tile(scanner, chunk, &gained, tile);
        else if ((content & (SOME_VISIBLE | SOME_BIASED)) == SOME_VISIBLE)
            weigh_exactly(scanner, chunk, &gained, visibility, tile * KEY_TILE);
        before = content;
        content = after;
    }
    for (int r = 0; r < scan->count; r++)
        chunk->masses[chunk->number * scan->count + r] = mass_of(&scan->rows[r]);
    scanner->selections[chunk->batch].tiles_scanned += scanned;
}

/* ---- Choosing ---- */

/* A row whose sums are not finite gets a floor that is not finite. */
static struct scanner_row open_row(const struct sketch_scanner *scanner, const struct chunk *chunk,
                                   int r)
{
    const struct key_selection *selection = &scanner->selections[chunk->batch];
    int width = scanner->problem->value_dim;
    float max = -FLT_MAX,
          *tail = selection_tail(selection, chunk->kv_head, chunk->number, r, width);
    double sum = 0, squares = 0;
    for (int64_t c = 0; c < selection->chunks; c++)
        max = fmaxf(max, chunk->masses[c * selection->rows + r].max);
    for (int64_t c = 0; c < selection->chunks; c++) {
        const struct mass *mass = &chunk->masses[c * selection->rows + r];
        double factor = expf(mass->max - max);
        sum += mass->sum * factor;
        squares += mass->squares * factor * factor;
    }
    memset(tail, 0, sizeof(float) * (size_t)tail_width(width));
    tail[padded(width) + 1] = max;
    double least =
        fmin(scanner->problem->sparse_min_weight, SHARE_OF_SQUARES * squares / sum / sum);
    return (struct scanner_row){max, (float)(least * sum), tail, NAN, 0};
}

static void select_in_chunk(void *context, int64_t task, struct worker *worker)
{
    const struct sketch_scanner *scanner = context;
    const struct chunk *chunk = &scanner->chunks[task];
    struct key_selection *selection = &scanner->selections[chunk->batch];
    struct scanner_row rows[MAX_TILE_ROWS];
    bool finite = true;
    for (int r = 0; r < selection->rows; r++) {
        rows[r] = open_row(scanner, chunk, r);
        finite &= isfinite(rows[r].floor);
    }
    uint64_t *chosen = chosen_of(scanner, chunk);
    int width = padded(scanner->problem->value_dim);
    int64_t skipped = 0;
    for (int64_t i = 0; i < chunk->tiles.end - chunk->tiles.first; i++) {
        if (i % TILES_PER_CHECK == TILES_PER_CHECK - 1 && !worker_proceed(worker))
            return;
        chosen[i] = finite && chosen[i] == 0
                        ? scanner->run->backend->sketching->select_keys(
                              chunk->means + i * width, width, chunk->guesses + i * selection->rows,
                              rows, (int)selection->rows, MOST_CHOSEN)
                        : ALL_KEYS;
        skipped += __builtin_popcountll(~chosen[i]);
    }
    selection->keys_skipped += skipped;
}

/* ---- The jobs ---- */

static void list_chunks(const struct sketch_scanner *scanner)
{
    struct chunk *chunk = scanner->chunks;
    struct guess *guesses = scanner->guesses;
    struct mass *masses = scanner->masses;
    uint16_t *means = scanner->means;
    for (int64_t b = 0; b < scanner->problem->batch; b++) {
        const struct key_selection *selection = &scanner->selections[b];
        for (int64_t head = 0; head < scanner->problem->kv_heads; head++) {
            for (int64_t c = 0; c < selection->chunks; c++) {
                struct span tiles = {
                    selection->first_tile + selection->tiles * c / selection->chunks,
                    selection->first_tile + selection->tiles * (c + 1) / selection->chunks};
                *chunk++ = (struct chunk){b, head, c, tiles, guesses, masses, means};
                means += (tiles.end - tiles.first) * padded(scanner->problem->value_dim);
                guesses += (tiles.end - tiles.first) * selection->rows;
            }
            masses += selection->chunks * selection->rows;
        }
    }
}

static attn_status run_jobs(struct sketch_scanner *scanner)
{
    const struct problem *problem = scanner->problem;
    int64_t chunks = 0, tiles = 0, guesses = 0, masses = 0;
    for (int64_t b = 0; b < problem->batch; b++) {
        struct key_selection *selection = &scanner->selections[b];
        *selection = selection_for(problem, b);
        if (!selection->tiles)
            continue;
        size_t tails = tail_bytes(problem, selection);
        if (!(selection->tails =
                  aligned_alloc(CACHE_LINE, tails + chosen_bytes(problem, selection))))
            return ATTN_NO_MEMORY;
        selection->chosen = (uint64_t *)((char *)selection->tails + tails);
        chunks += problem->kv_heads * selection->chunks;
        tiles += problem->kv_heads * selection->tiles;
        guesses += problem->kv_heads * selection->tiles * selection->rows;
        masses += problem->kv_heads * selection->chunks * selection->rows;
    }
    scanner->chunks =
        malloc((size_t)chunks * sizeof(struct chunk) + (size_t)guesses * sizeof(struct guess) +
               (size_t)masses * sizeof(struct mass) + (size_t)tiles * mean_bytes(problem) + 1);
    if (!scanner->chunks)
        return ATTN_NO_MEMORY;
    scanner->guesses = (struct guess *)(scanner->chunks + chunks);
    scanner->masses = (struct mass *)(scanner->guesses + guesses);
    scanner->means = (uint16_t *)(scanner->masses + masses);
    list_chunks(scanner);
    struct job estimating = {estimate_chunk, scanner, chunks, (double)guesses * problem->head_dim},
               choosing = {select_in_chunk, scanner, chunks,
                           0.25 * (double)guesses * problem->value_dim};
    TRY(pool_run(scanner->run->pool, &estimating, scanner->run->control));
    return pool_run(scanner->run->pool, &choosing, scanner->run->control);
}

attn_status sketch_select_keys(struct run *run, struct key_selection **selections)
{
    const struct problem *problem = run->problem;
    bool gains = false;
    for (int64_t b = 0; b < problem->batch; b++)
        gains |= selection_for(problem, b).tiles > 0;
    *selections = gains ? calloc((size_t)problem->batch, sizeof **selections) : NULL;
    if (!*selections)
        return gains ? ATTN_NO_MEMORY : ATTN_OK;
    struct sketch_scanner scanner = {run, problem,
                                     sketch_layout_of(problem->head_dim, problem->value_dim),
                                     .selections = *selections};
    attn_status status = run_jobs(&scanner);
    free(scanner.chunks);
    return status;
}

void key_selections_free(struct key_selection *selections, int64_t count)
{
    for (int64_t b = 0; selections && b < count; b++)
        free(selections[b].tails);
    free(selections);
}
