/* A key's weight depends on all other keys, so each key head goes through stages. The first probes
 * a sample of its tiles, and ends the work on a head whose weights are too flat to gain. The second
 * estimates every other logit, and sums their exponentials. The third chooses keys, and gives each
 * of the others its estimated weight and its tile's mean value.
 *
 * That mean misses each value, so the squared error grows with the sum of the squared weights that
 * were not chosen. A key is chosen if its weight reaches `sparse_min_weight`, or else a small share
 * of the sum of all squared weights. That share bounds the error's part of the sum. Flat weights
 * have a small sum, and so all their keys are chosen.
 *
 * Where the heads are enough for the threads, a task takes one through all stages, and its guesses
 * stay in the CPU's caches. Otherwise heads are cut into chunks of tiles, and each stage is a job.
 */
#include "sketch_scan.h"

#include "sketch_estimate.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    LEAST_KEYS = 8 * KEY_TILE,
    MOST_QUERIES = 16, /* more would choose most keys between them */
    LEAST_CHUNK_TILES = 64,
    MOST_CHUNKS = 32,
    TASKS_PER_THREAD = 4,
    SAMPLE_TILES = 32, /* or up to twice as many */
    LEAST_SAMPLE_STRIDE = 4,
    MOST_CHOSEN = KEY_TILE * 5 / 8, /* beyond which a whole tile is read as quickly */
};

static const double SHARE_OF_SQUARES = 0.05;

struct chunk {
    struct head *head;
    int64_t number;
    struct span tiles;
};

enum stage { PROBING, ESTIMATING, CHOOSING, STAGES };

struct sketch_scanner {
    const struct run *run;
    const struct problem *problem;
    int64_t tiles; /* of one key head, in all sequences */
    struct key_selection *selections;
    struct head *heads; /* one allocation holds these three */
    struct chunk *chunks;
    struct mass *masses;
    char *guesses; /* or NULL, if they lie in the tasks' scratch memory */
    enum stage stage;
};

attn_status sketch_check(const struct problem *problem, attn_error *error)
{
    if (problem->source.sketch)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, "sparse",
                     "sparse=sketch reads a cache's sketch, but this call has none: create a cache "
                     "with \"sketch\": true, and attend through it");
}

/* The sizes of a sequence's key selection, with the most chunks that it may get. They are 0 if it
 * is better read in full. */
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

static size_t guess_bytes(const struct problem *problem, const struct key_selection *selection)
{
    return (size_t)(selection->tiles * guess_layout_of(selection->rows, problem->value_dim).bytes);
}

double sketch_scan_bytes(const struct problem *problem)
{
    double bytes = 0;
    for (int64_t b = 0; b < problem->batch; b++) {
        struct key_selection selection = selection_for(problem, b);
        size_t head_bytes =
            sizeof(struct head) + guess_bytes(problem, &selection) +
            (size_t)(FIRST_CHUNK + selection.chunks) *
                (sizeof(struct chunk) + (size_t)selection.rows * sizeof(struct mass));
        bytes += (double)(sizeof selection + tail_bytes(problem, &selection) +
                          chosen_bytes(problem, &selection)) +
                 (double)problem->kv_heads * (double)head_bytes;
    }
    return bytes;
}

/* ---- Choosing ---- */

/* Readies a row to choose by these masses of it, which lie `stride` apart, and empties its tail. If
 * their sums are not finite, nor is its floor. */
static struct scanner_row open_row(const struct problem *problem, const struct mass *masses,
                                   int64_t count, int64_t stride, float *tail)
{
    float max = -FLT_MAX;
    double sum = 0, squares = 0;
    for (int64_t i = 0; i < count; i++)
        max = fmaxf(max, masses[i * stride].max);
    for (int64_t i = 0; i < count; i++) {
        const struct mass *mass = &masses[i * stride];
        double factor = expf(mass->max - max);
        sum += mass->sum * factor;
        squares += mass->squares * factor * factor;
    }
    memset(tail, 0, sizeof(float) * (size_t)tail_width(problem->value_dim));
    tail[padded(problem->value_dim) + 1] = max;
    double least = fmin(problem->sparse_min_weight, SHARE_OF_SQUARES * squares / sum / sum);
    return (struct scanner_row){max, (float)(least * sum), tail, NAN, 0};
}

static float *tail_of(const struct problem *problem, const struct chunk *chunk, int64_t row)
{
    return selection_tail(chunk->head->selection, chunk->head->kv_head, chunk->number, row,
                          problem->value_dim);
}

static uint64_t choose_in_tile(const struct sketch_scanner *scanner, const struct head *head,
                               int64_t tile, struct scanner_row rows[])
{
    if (head->chosen[tile])
        return ALL_KEYS;
    return scanner->run->backend->sketching->select_keys(
        &head->guess_layout, head->guesses + tile * head->guess_layout.bytes, rows,
        (int)head->selection->rows, MOST_CHOSEN);
}

static void choose(const struct sketch_scanner *scanner, const struct chunk *chunk,
                   struct worker *worker)
{
    const struct head *head = chunk->head;
    struct key_selection *selection = head->selection;
    struct scanner_row rows[MAX_TILE_ROWS];
    bool thinned = !head->flat;
    for (int r = 0; r < selection->rows; r++) {
        rows[r] = open_row(scanner->problem, head->masses + r,
                           FIRST_CHUNK + (head->flat ? 0 : selection->chunks), selection->rows,
                           tail_of(scanner->problem, chunk, r));
        thinned &= isfinite(rows[r].floor);
    }
    int64_t skipped = 0;
    for (int64_t tile = chunk->tiles.first; tile < chunk->tiles.end; tile++) {
        if (tile % TILES_PER_CHECK == TILES_PER_CHECK - 1 && !worker_proceed(worker))
            return;
        head->chosen[tile] = thinned ? choose_in_tile(scanner, head, tile, rows) : ALL_KEYS;
        skipped += __builtin_popcountll(~head->chosen[tile]);
    }
    selection->keys_skipped += skipped;
}

/* ---- Probing ---- */

/* Scans the head's ends, and a sample that is spread between them. The head is flat if every tile
 * of the sample would be read in full, were all others like them. A wrong verdict costs only time.
 */
static void probe(const struct sketch_scanner *scanner, const struct chunk *chunk,
                  struct worker *worker)
{
    if (chunk->number > 0)
        return;
    struct head *head = chunk->head;
    int64_t stride = head->sample_stride, end = head->selection->tiles - LATEST_TILES;
    int64_t sampled = (end - 1) / stride;
    head->flat = estimate_probe(scanner->run, head, worker);
    struct scanner_row rows[MAX_TILE_ROWS];
    for (int r = 0; r < head->selection->rows; r++) {
        struct mass masses[] = {masses_of(head, ENDS)[r], masses_of(head, SAMPLE)[r]};
        masses[SAMPLE].sum *= (float)(end - 1) / (float)sampled;
        masses[SAMPLE].squares *= (float)(end - 1) / (float)sampled;
        rows[r] = open_row(scanner->problem, masses, COUNT(masses), 1,
                           tail_of(scanner->problem, chunk, r));
    }
    for (int64_t tile = stride; head->flat && tile < end; tile += stride)
        head->flat = choose_in_tile(scanner, head, tile, rows) == ALL_KEYS;
}

/* ---- The jobs ---- */

static void estimate(const struct sketch_scanner *scanner, const struct chunk *chunk,
                     struct worker *worker)
{
    if (!chunk->head->flat)
        estimate_chunk(scanner->run, chunk->head, chunk->number, chunk->tiles, worker);
}

static void (*const stages[STAGES])(const struct sketch_scanner *, const struct chunk *,
                                    struct worker *) = {probe, estimate, choose};

static void run_stage(void *context, int64_t task, struct worker *worker)
{
    const struct sketch_scanner *scanner = context;
    stages[scanner->stage](scanner, &scanner->chunks[task], worker);
}

static void run_all_stages(void *context, int64_t task, struct worker *worker)
{
    const struct sketch_scanner *scanner = context;
    struct head *head = scanner->chunks[task].head;
    head->guesses = worker_scratch(worker, guess_bytes(scanner->problem, head->selection));
    for (enum stage stage = 0; stage < STAGES && scanner->run->control->status == ATTN_OK; stage++)
        stages[stage](scanner, &scanner->chunks[task], worker);
}

static void list_chunks(const struct sketch_scanner *scanner)
{
    const struct problem *problem = scanner->problem;
    struct head *head = scanner->heads;
    struct chunk *chunk = scanner->chunks;
    struct mass *masses = scanner->masses;
    char *guesses = scanner->guesses;
    for (int64_t b = 0; b < problem->batch; b++) {
        struct key_selection *selection = &scanner->selections[b];
        int64_t tiles = selection->tiles, chunks = selection->chunks;
        for (int64_t kv_head = 0; tiles && kv_head < problem->kv_heads; kv_head++, head++) {
            *head = (struct head){b,
                                  kv_head,
                                  selection,
                                  guess_layout_of(selection->rows, problem->value_dim),
                                  guesses,
                                  masses,
                                  selection->chosen + kv_head * tiles,
                                  .sample_stride = INT64_C(1) << ilogb((double)max64(
                                                       tiles / SAMPLE_TILES, LEAST_SAMPLE_STRIDE))};
            for (int64_t c = 0; c < chunks; c++)
                *chunk++ = (struct chunk){head, c, {tiles * c / chunks, tiles * (c + 1) / chunks}};
            masses += (FIRST_CHUNK + chunks) * selection->rows;
            if (guesses)
                guesses += guess_bytes(problem, selection);
        }
    }
}

/* What all heads add up to. */
struct totals {
    int64_t heads, chunks, masses, row_tiles;
    size_t guess_bytes;
    bool in_stages; /* some head needs several tasks, or more than a task's scratch memory */
};

static attn_status open_selections(const struct sketch_scanner *scanner, struct totals *totals)
{
    const struct problem *problem = scanner->problem;
    int64_t heads = problem->kv_heads;
    int64_t tasks =
        scanner->run->threads > 1 ? (int64_t)scanner->run->threads * TASKS_PER_THREAD : 1;
    for (int64_t b = 0; b < problem->batch; b++) {
        struct key_selection *selection = &scanner->selections[b];
        *selection = selection_for(problem, b);
        if (!selection->tiles)
            continue;
        selection->chunks = min64(
            selection->chunks, ceil_div(ceil_div(tasks * selection->tiles, scanner->tiles), heads));
        size_t tails = tail_bytes(problem, selection), guesses = guess_bytes(problem, selection);
        if (!(selection->tails =
                  aligned_alloc(CACHE_LINE, tails + chosen_bytes(problem, selection))))
            return ATTN_NO_MEMORY;
        selection->chosen = (uint64_t *)((char *)selection->tails + tails);
        totals->heads += heads;
        totals->chunks += heads * selection->chunks;
        totals->masses += heads * (FIRST_CHUNK + selection->chunks) * selection->rows;
        totals->row_tiles += heads * selection->tiles * selection->rows;
        totals->guess_bytes += (size_t)heads * guesses;
        totals->in_stages |= selection->chunks > 1 || guesses > TASK_SCRATCH_BYTES / 2;
    }
    return ATTN_OK;
}

static attn_status run_jobs(struct sketch_scanner *scanner)
{
    struct totals totals = {0};
    TRY(open_selections(scanner, &totals));
    scanner->heads = malloc((size_t)totals.heads * sizeof(struct head) +
                            (size_t)totals.chunks * sizeof(struct chunk) +
                            (size_t)totals.masses * sizeof(struct mass) + 1);
    if (!scanner->heads ||
        (totals.in_stages && !(scanner->guesses = aligned_alloc(CACHE_LINE, totals.guess_bytes))))
        return ATTN_NO_MEMORY;
    scanner->chunks = (struct chunk *)(scanner->heads + totals.heads);
    scanner->masses = (struct mass *)(scanner->chunks + totals.chunks);
    list_chunks(scanner);
    struct job job = {totals.in_stages ? run_stage : run_all_stages, scanner, totals.chunks,
                      (double)totals.row_tiles * scanner->problem->head_dim};
    for (; scanner->stage < (totals.in_stages ? STAGES : 1); scanner->stage++)
        TRY(pool_run(scanner->run->pool, &job, scanner->run->control));
    return ATTN_OK;
}

attn_status sketch_select_keys(struct run *run, struct key_selection **selections)
{
    const struct problem *problem = run->problem;
    int64_t tiles = 0;
    for (int64_t b = 0; b < problem->batch; b++)
        tiles += selection_for(problem, b).tiles;
    *selections = tiles ? calloc((size_t)problem->batch, sizeof **selections) : NULL;
    if (!*selections)
        return tiles ? ATTN_NO_MEMORY : ATTN_OK;
    struct sketch_scanner scanner = {run, problem, tiles, .selections = *selections};
    attn_status status = run_jobs(&scanner);
    free(scanner.heads);
    free(scanner.guesses);
    return status;
}

void key_selections_free(struct key_selection *selections, int64_t count)
{
    for (int64_t b = 0; selections && b < count; b++)
        free(selections[b].tails);
    free(selections);
}
