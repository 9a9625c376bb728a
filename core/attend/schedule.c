#include "schedule.h"

#include "core/reference/reference.h"
#include "core/runtime/pool.h"
#include "sharing.h"

#include <math.h>
#include <stdlib.h>

enum {
    TASKS_PER_THREAD = 8,
    LEAST_SPLIT_KEYS = 4 * KEY_TILE,
    MOST_SHARING_ROWS = MAX_TILE_ROWS, /* with more, a sequence fills its own tiles */
};

/* How one sequence is cut. */
struct cut {
    struct work_item model;                       /* with the kernels */
    int64_t fold, streams, stream_rows, segments; /* segments of one stream */
    int tile_rows, segment_rows, splits;
    int64_t own_first; /* the keys before this one are in shared runs */
    double own_keys, cost_ns;
    int64_t first_merge; /* or NO_MERGE */
};

/* The list is made twice: first only to count, while the schedule's arrays are NULL. */
struct cutter {
    struct schedule *schedule;
    const struct problem *problem;
    const struct backend *backend;
    struct sharing sharing;
    struct cut *cuts; /* [batch] */
    double task_ns;   /* what an item should cost */
};

static struct work_item choose_kernels(const struct cutter *cutter, int64_t rows)
{
    struct work work = problem_work(cutter->problem, rows);
    struct work_item item = {.kernel = backend_choose(cutter->backend, &work)};
    if (item.kernel && item.kernel->needs_whole_tiles) {
        work.precision = wider_precision(item.kernel->precision);
        item.partner = backend_choose(cutter->backend, &work);
    }
    return item;
}

/* Folding narrows a tile's range of positions, and so its share of the causal diagonal. But
 * heads with masks of their own would keep each other's hidden tiles alive. */
static int64_t choose_fold(const struct problem *problem, int64_t q_len, int tile_rows)
{
    bool apart = problem->block_mask.data || problem->mask.stride[1];
    return problem->heads || (apart && q_len >= tile_rows) ? 1 : problem->group;
}

static double cost_ns(const struct problem *problem, int64_t streams, int64_t rows, double keys)
{
    double width = problem->head_dim + problem->value_dim + 16;
    double reading = rows ? 0.1 * (double)streams * keys : 0;
    return width * (reading + 0.01 * (double)rows * (keys + KEY_TILE));
}

/* An item's queries and output should stay in the L2 cache, beside the key tile. */
static int64_t fitting_rows(const struct problem *problem)
{
    int64_t row_bytes =
        (int64_t)sizeof(float) * (padded(problem->head_dim) + padded(problem->value_dim));
    return min64(clamp64(cpu_probe()->l2_bytes / 2, 256 << 10, 1 << 20) / row_bytes,
                 MAX_PANEL_ROWS);
}

static int64_t wanted_items(const struct cutter *cutter, double cost)
{
    return max64(llround(cost / cutter->task_ns), 1);
}

static int count_splits(int64_t wanted, int64_t unsplit, double keys)
{
    return (int)clamp64(ceil_div(wanted, unsplit), 1, max64((int64_t)keys / LEAST_SPLIT_KEYS, 1));
}

/* ---- A sequence's own keys ---- */

static void cut_sequence(const struct cutter *cutter, struct cut *cut, int64_t batch)
{
    const struct problem *problem = cutter->problem;
    const struct sequence *sequence = &problem->sequences[batch];
    int64_t rows = sequence->q_len * problem->q_heads;
    cut->model = choose_kernels(cutter, sequence->q_len * problem->group);
    cut->tile_rows = cut->model.kernel ? cut->model.kernel->tile_rows : REFERENCE_ROWS;
    cut->fold =
        cut->own_first ? problem->group : choose_fold(problem, sequence->q_len, cut->tile_rows);
    cut->streams = problem->q_heads / cut->fold;
    cut->stream_rows = sequence->q_len * cut->fold;
    cut->own_keys =
        fmin(problem_mean_keys(problem, batch), (double)(sequence->kv_len - cut->own_first));
    if (problem->sieves)
        cut->own_keys = fmax(cut->own_keys - (double)problem->sieves[batch].keys_skipped /
                                                 (double)problem->kv_heads,
                             0);
    cut->cost_ns = cut->model.kernel ? cost_ns(problem, cut->streams, rows, cut->own_keys)
                                     : (double)rows * reference_cost_ns(problem, cut->own_keys);
}

static void size_segments(const struct cutter *cutter, struct cut *cut)
{
    int64_t wanted = wanted_items(cutter, cut->cost_ns);
    int64_t fitting = max64(fitting_rows(cutter->problem) / cut->tile_rows, 1);
    int64_t tiles = max64(ceil_div(cut->stream_rows, cut->tile_rows), 1);
    int64_t most = cut->model.kernel ? clamp64(tiles * cut->streams / wanted, 1, fitting) : 1;
    cut->segments = cut->own_first ? 1 : ceil_div(tiles, most);
    cut->segment_rows =
        (int)clamp64(cut->stream_rows, 1, ceil_div(tiles, cut->segments) * cut->tile_rows);
    cut->splits = cut->model.kernel && cut->stream_rows
                      ? count_splits(wanted, cut->segments * cut->streams, cut->own_keys)
                      : 1;
    bool merged = cut->splits > 1 || cut->own_first;
    cut->first_merge = merged ? cutter->schedule->merge_count : NO_MERGE;
    cutter->schedule->merge_count += merged ? cut->streams * cut->segments : 0;
}

static struct span split_keys(struct span keys, int split, int splits)
{
    int64_t first = keys.first / KEY_TILE, tiles = max64(ceil_div(keys.end, KEY_TILE) - first, 0);
    return (struct span){(first + tiles * split / splits) * KEY_TILE,
                         min64((first + tiles * (split + 1) / splits) * KEY_TILE, keys.end)};
}

/* Last segments first: under a causal mask they are the longest. */
static struct segment segment_of(const struct cutter *cutter, int64_t batch, int64_t number)
{
    const struct problem *problem = cutter->problem;
    const struct cut *cut = &cutter->cuts[batch];
    int64_t head = number / cut->segments * cut->fold;
    int64_t row = (cut->segments - 1 - number % cut->segments) * cut->segment_rows;
    bool wanted = !problem->heads || problem->heads[batch * problem->q_heads + head];
    return (struct segment){batch,
                            head,
                            cut->fold,
                            row,
                            wanted ? (int)clamp64(cut->stream_rows - row, 0, cut->segment_rows) : 0,
                            .merge = cut->first_merge == NO_MERGE ? NO_MERGE
                                                                  : cut->first_merge + number};
}

static struct span keys_of(const struct problem *problem, const struct segment *segment)
{
    return problem_union(problem, segment->batch, segment->first_row / segment->fold,
                         ceil_div(segment->first_row + max64(segment->rows, 1), segment->fold));
}

static void add_segment(struct schedule *schedule, struct work_item *item, struct segment segment)
{
    if (item->segments++ == 0)
        item->first_segment = schedule->segment_count;
    if (schedule->segments && segment.merge != NO_MERGE) {
        segment.part = schedule->merges[segment.merge].parts++;
        schedule->merges[segment.merge].rows = segment.rows;
    }
    if (schedule->segments)
        schedule->segments[schedule->segment_count] = segment;
    schedule->segment_count++;
}

static void add_item(struct schedule *schedule, struct work_item item)
{
    if (schedule->items)
        schedule->items[schedule->item_count] = item;
    schedule->item_count++;
}

static void list_own_keys(const struct cutter *cutter, int64_t batch)
{
    const struct cut *cut = &cutter->cuts[batch];
    for (int64_t number = 0; number < cut->streams * cut->segments; number++) {
        struct segment segment = segment_of(cutter, batch, number);
        struct span keys = keys_of(cutter->problem, &segment);
        keys.first = max64(keys.first, cut->own_first);
        for (int split = 0; split < cut->splits; split++) {
            struct work_item item = cut->model;
            item.keys = split_keys(keys, split, cut->splits);
            item.pads = segment.first_row == 0 && split == 0;
            add_segment(cutter->schedule, &item, segment);
            add_item(cutter->schedule, item);
        }
    }
}

/* ---- Shared keys ---- */

/* Some members of a run, whose rows go into one item. */
struct party {
    const int64_t *members;
    int64_t count, rows;
    struct span keys;
    double cost_ns;
};

/* The party that begins with member `first`. It fits the L2 cache. */
static struct party party_of(const struct cutter *cutter, const struct shared_run *run,
                             int64_t first)
{
    const struct problem *problem = cutter->problem;
    int64_t most = max64(fitting_rows(problem) / MAX_TILE_ROWS, 1) * MAX_TILE_ROWS;
    struct party party = {run->members + first, .keys = {UNLIMITED, run->keys.end}};
    for (; first + party.count < run->count; party.count++) {
        int64_t batch = party.members[party.count];
        int64_t rows = problem->sequences[batch].q_len * problem->group;
        if (party.rows + rows > most)
            break;
        party.rows += rows;
        party.keys.first = min64(party.keys.first, problem_span(problem, batch, 0).first);
    }
    party.keys.first = clamp64(party.keys.first, run->keys.first, run->keys.end);
    party.cost_ns = cost_ns(problem, problem->kv_heads, party.rows * problem->kv_heads,
                            (double)(party.keys.end - party.keys.first));
    return party;
}

static void list_party(const struct cutter *cutter, const struct party *party)
{
    int64_t heads = cutter->problem->kv_heads, keys = party->keys.end - party->keys.first;
    int splits = count_splits(wanted_items(cutter, party->cost_ns), heads, (double)keys);
    for (int64_t i = 0; keys && i < heads * splits; i++) {
        struct work_item item = choose_kernels(cutter, party->rows);
        item.keys = split_keys(party->keys, (int)(i % splits), splits);
        for (int64_t member = 0; member < party->count; member++)
            add_segment(cutter->schedule, &item,
                        segment_of(cutter, party->members[member], i / splits));
        add_item(cutter->schedule, item);
    }
}

/* Returns what the shared runs cost. With `listing`, it also adds their items. */
static double visit_parties(const struct cutter *cutter, bool listing)
{
    double cost = 0;
    for (int64_t r = 0; r < cutter->sharing.count; r++)
        for (int64_t first = 0; first < cutter->sharing.runs[r].count;) {
            struct party party = party_of(cutter, &cutter->sharing.runs[r], first);
            if (listing)
                list_party(cutter, &party);
            cost += party.cost_ns;
            first += party.count;
        }
    return cost;
}

/* ---- The list ---- */

static void list_items(const struct cutter *cutter)
{
    cutter->schedule->item_count = cutter->schedule->segment_count = 0;
    visit_parties(cutter, true);
    for (int64_t b = 0; b < cutter->problem->batch; b++)
        list_own_keys(cutter, b);
}

static attn_status place_results(struct schedule *schedule)
{
    size_t rows = 0, width = (size_t)part_width(schedule->problem);
    for (int64_t m = 0; m < schedule->merge_count; m++)
        rows += (size_t)schedule->merges[m].parts * (size_t)schedule->merges[m].rows;
    if (rows && !(schedule->results = malloc(rows * width * sizeof(float))))
        return ATTN_NO_MEMORY;
    float *next = schedule->results;
    for (int64_t m = 0; rows && m < schedule->merge_count; m++) {
        schedule->merges[m].results = next;
        next += (size_t)schedule->merges[m].parts * (size_t)schedule->merges[m].rows * width;
    }
    return ATTN_OK;
}

static attn_status cut_all(struct cutter *cutter, int threads)
{
    struct schedule *schedule = cutter->schedule;
    const struct problem *problem = cutter->problem;
    if (!problem->heads && !problem->sieves && problem->precision != ATTN_F64)
        TRY(sharing_find(&cutter->sharing, problem, MOST_SHARING_ROWS));
    for (int64_t r = 0; r < cutter->sharing.count; r++)
        for (int64_t i = 0; i < cutter->sharing.runs[r].count; i++)
            cutter->cuts[cutter->sharing.runs[r].members[i]].own_first =
                cutter->sharing.runs[r].keys.end;
    schedule->cost_ns = visit_parties(cutter, false);
    for (int64_t b = 0; b < problem->batch; b++) {
        cut_sequence(cutter, &cutter->cuts[b], b);
        schedule->cost_ns += cutter->cuts[b].cost_ns;
    }
    cutter->task_ns =
        threads == 1 ? INFINITY
                     : fmax(schedule->cost_ns / (threads * TASKS_PER_THREAD), PARALLEL_COST_NS);
    for (int64_t b = 0; b < problem->batch; b++)
        size_segments(cutter, &cutter->cuts[b]);

    list_items(cutter);
    schedule->items = calloc(1, (size_t)schedule->item_count * sizeof *schedule->items +
                                    (size_t)schedule->segment_count * sizeof *schedule->segments +
                                    (size_t)schedule->merge_count * sizeof *schedule->merges);
    if (!schedule->items)
        return ATTN_NO_MEMORY;
    schedule->segments = (struct segment *)(schedule->items + schedule->item_count);
    schedule->merges = (struct merge *)(schedule->segments + schedule->segment_count);
    list_items(cutter);
    return place_results(schedule);
}

attn_status schedule_init(struct schedule *schedule, const struct problem *problem,
                          const struct backend *backend, int threads)
{
    *schedule = (struct schedule){.problem = problem};
    struct cutter cutter = {schedule, problem, backend,
                            .cuts = calloc((size_t)problem->batch, sizeof(struct cut))};
    attn_status status = cutter.cuts ? cut_all(&cutter, threads) : ATTN_NO_MEMORY;
    sharing_free(&cutter.sharing);
    free(cutter.cuts);
    return status;
}

void schedule_free(struct schedule *schedule)
{
    free(schedule->items);
    free(schedule->results);
}

void schedule_panel(const struct schedule *schedule, int64_t item, struct panel *panel)
{
    panel->item = &schedule->items[item];
    panel->segments = &schedule->segments[panel->item->first_segment];
    panel->merges = schedule->merges;
    panel->kv_head = panel->segments->first_head / schedule->problem->group;
    panel->rows = 0;
    for (const struct segment *s = panel->segments; s < panel->segments + panel->item->segments;
         s++) {
        struct row_id id = {s->first_head + s->first_row % s->fold, s->first_row / s->fold};
        for (int r = 0; r < s->rows; r++, panel->rows++) {
            panel->ids[panel->rows] = id;
            panel->batches[panel->rows] = s->batch;
            if (++id.head == s->first_head + s->fold)
                id = (struct row_id){s->first_head, id.index + 1};
        }
    }
}
