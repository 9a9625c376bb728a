#include "schedule.h"

#include "core/reference/reference.h"
#include "core/runtime/pool.h"
#include "sharing.h"

#include <math.h>
#include <string.h>

enum {
    TASKS_PER_THREAD = 8,
    LEAST_SPLIT_KEYS = 4 * KEY_TILE,
    LONG_RUN_KEYS = 32 * KEY_TILE,
    MOST_LONG_RUNS = 4,
    MOST_SHARING_ROWS = MAX_TILE_ROWS, /* with more, a sequence fills its own tiles */
    /* One thread merges all heads of an interleaved item, so there are few parts. */
    INTERLEAVED_TASKS_PER_THREAD = 2,
    MOST_INTERLEAVED_SPLITS = 16,
};

/* How one sequence is cut. */
struct cut {
    struct work_item model;                       /* with the kernels */
    int64_t fold, streams, stream_rows, segments; /* segments of one stream */
    int tile_rows, segment_rows, splits;
    int interleaved;   /* streams in one item */
    int64_t own_first; /* the keys before this one are in shared runs */
    double own_keys, cost_ns;
    int64_t first_merge; /* or NO_MERGE */
};

/* The list is made twice: first only to count, while the schedule's arrays are NULL. */
struct scheduler {
    struct schedule *schedule;
    const struct problem *problem;
    const struct backend *backend;
    struct sharing sharing;
    struct cut *cuts; /* [batch] */
    int threads;
    double task_ns; /* what an item should cost */
};

static struct work_item choose_kernels(const struct scheduler *scheduler, int64_t rows)
{
    struct work work = problem_work(scheduler->problem, rows);
    struct work_item item = {.kernel = backend_choose(scheduler->backend, &work)};
    if (item.kernel && item.kernel->needs_whole_tiles) {
        work.precision = wider_precision(item.kernel->precision);
        work.hides_keys = true;
        item.partner = backend_choose(scheduler->backend, &work);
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

/* An item's queries and output should stay in the L2 cache, beside the key tile. But where that is
 * small, reading them from the L3 cache costs less than packing the keys for more items. */
static int64_t fitting_rows(const struct problem *problem)
{
    int64_t row_bytes =
        (int64_t)sizeof(float) * (padded(problem->head_dim) + padded(problem->value_dim));
    return min64(clamp64(cpu_probe()->l2_bytes / 2, 512 << 10, 1 << 20) / row_bytes,
                 MAX_PANEL_ROWS);
}

static int64_t wanted_items(const struct scheduler *scheduler, double cost)
{
    return max64(llround(cost / scheduler->task_ns), 1);
}

static int count_splits(int64_t wanted, int64_t unsplit, double keys)
{
    return (int)clamp64(ceil_div(wanted, unsplit), 1, max64((int64_t)keys / LEAST_SPLIT_KEYS, 1));
}

/* ---- A sequence's own keys ---- */

static void cut_sequence(const struct scheduler *scheduler, struct cut *cut, int64_t batch)
{
    const struct problem *problem = scheduler->problem;
    const struct sequence *sequence = &problem->sequences[batch];
    int64_t rows = sequence->q_len * problem->q_heads;
    cut->model = choose_kernels(scheduler, sequence->q_len * problem->group);
    cut->tile_rows = cut->model.kernel ? cut->model.kernel->tile_rows : REFERENCE_ROWS;
    cut->fold =
        cut->own_first ? problem->group : choose_fold(problem, sequence->q_len, cut->tile_rows);
    cut->streams = problem->q_heads / cut->fold;
    cut->stream_rows = sequence->q_len * cut->fold;
    cut->own_keys =
        fmin(problem_mean_keys(problem, batch), (double)(sequence->kv_len - cut->own_first));
    if (problem->selections)
        cut->own_keys = fmax(cut->own_keys - (double)problem->selections[batch].keys_skipped /
                                                 (double)problem->kv_heads,
                             0);
    cut->cost_ns = cut->model.kernel ? cost_ns(problem, cut->streams, rows, cut->own_keys)
                                     : (double)rows * reference_cost_ns(problem, cut->own_keys);
}

/* Splits the keys rather than the heads, as far as that gives the threads enough items. */
static void interleave(const struct scheduler *scheduler, struct cut *cut, int64_t wanted)
{
    const struct problem *problem = scheduler->problem;
    if (!problem->source.token_major || !cut->model.kernel || problem->heads ||
        problem->selections || cut->own_first || cut->stream_rows > NARROW_ROWS ||
        cut->stream_rows != problem->q_rows * problem->group ||
        cut->own_keys < 2 * LEAST_SPLIT_KEYS)
        return;
    wanted = scheduler->threads == 1
                 ? 1
                 : clamp64(wanted, ceil_div(cut->streams, problem->batch),
                           (int64_t)scheduler->threads * INTERLEAVED_TASKS_PER_THREAD);
    int splits = count_splits(min64(wanted, MOST_INTERLEAVED_SPLITS), 1, cut->own_keys);
    int64_t groups = max64(ceil_div(wanted, splits),
                           ceil_div(cut->streams * cut->tile_rows, fitting_rows(problem)));
    cut->interleaved = (int)ceil_div(cut->streams, groups);
    if (cut->interleaved > 1)
        cut->splits = count_splits(wanted, ceil_div(cut->streams, cut->interleaved), cut->own_keys);
}

static void size_segments(const struct scheduler *scheduler, struct cut *cut)
{
    int64_t wanted = wanted_items(scheduler, cut->cost_ns);
    int64_t fitting = max64(fitting_rows(scheduler->problem) / cut->tile_rows, 1);
    int64_t tiles = max64(ceil_div(cut->stream_rows, cut->tile_rows), 1);
    /* Each item packs its keys anew, which costs more than merging long runs of them. */
    int64_t runs = clamp64((int64_t)cut->own_keys / LONG_RUN_KEYS, 1, MOST_LONG_RUNS);
    int64_t most =
        cut->model.kernel ? clamp64(tiles * cut->streams * runs / wanted, 1, fitting) : 1;
    cut->segments = cut->own_first ? 1 : ceil_div(tiles, most);
    cut->segment_rows =
        (int)clamp64(cut->stream_rows, 1, ceil_div(tiles, cut->segments) * cut->tile_rows);
    cut->splits = cut->model.kernel && cut->stream_rows
                      ? count_splits(wanted, cut->segments * cut->streams, cut->own_keys)
                      : 1;
    cut->interleaved = 1;
    interleave(scheduler, cut, wanted);
    bool merged = cut->splits > 1 || cut->own_first || cut->interleaved > 1;
    cut->first_merge = merged ? scheduler->schedule->merge_count : NO_MERGE;
    scheduler->schedule->merge_count += merged ? cut->streams * cut->segments : 0;
}

static struct span split_keys(struct span keys, int split, int splits)
{
    int64_t first = keys.first / KEY_TILE, tiles = max64(ceil_div(keys.end, KEY_TILE) - first, 0);
    return (struct span){(first + tiles * split / splits) * KEY_TILE,
                         min64((first + tiles * (split + 1) / splits) * KEY_TILE, keys.end)};
}

/* Last segments first: under a causal mask they are the longest. */
static struct segment segment_of(const struct scheduler *scheduler, int64_t batch, int64_t number)
{
    const struct problem *problem = scheduler->problem;
    const struct cut *cut = &scheduler->cuts[batch];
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

static void list_own_keys(const struct scheduler *scheduler, int64_t batch)
{
    const struct cut *cut = &scheduler->cuts[batch];
    int64_t count = cut->streams * cut->segments;
    for (int64_t number = 0; number < count; number += cut->interleaved) {
        struct segment segment = segment_of(scheduler, batch, number);
        struct span keys = keys_of(scheduler->problem, &segment);
        keys.first = max64(keys.first, cut->own_first);
        for (int split = 0; split < cut->splits; split++) {
            struct work_item item = cut->model;
            item.keys = split_keys(keys, split, cut->splits);
            item.pads = segment.first_row == 0 && split == 0;
            item.interleaved = cut->interleaved > 1;
            add_segment(scheduler->schedule, &item, segment);
            for (int64_t next = number + 1; next < min64(number + cut->interleaved, count); next++)
                add_segment(scheduler->schedule, &item, segment_of(scheduler, batch, next));
            add_item(scheduler->schedule, item);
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
static struct party party_of(const struct scheduler *scheduler, const struct shared_run *run,
                             int64_t first)
{
    const struct problem *problem = scheduler->problem;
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

static void list_party(const struct scheduler *scheduler, const struct party *party)
{
    int64_t heads = scheduler->problem->kv_heads, keys = party->keys.end - party->keys.first;
    int splits = count_splits(wanted_items(scheduler, party->cost_ns), heads, (double)keys);
    for (int64_t i = 0; keys && i < heads * splits; i++) {
        struct work_item item = choose_kernels(scheduler, party->rows);
        item.keys = split_keys(party->keys, (int)(i % splits), splits);
        for (int64_t member = 0; member < party->count; member++)
            add_segment(scheduler->schedule, &item,
                        segment_of(scheduler, party->members[member], i / splits));
        add_item(scheduler->schedule, item);
    }
}

/* Returns what the shared runs cost. With `listing`, it also adds their items. */
static double visit_parties(const struct scheduler *scheduler, bool listing)
{
    double cost = 0;
    for (int64_t r = 0; r < scheduler->sharing.count; r++)
        for (int64_t first = 0; first < scheduler->sharing.runs[r].count;) {
            struct party party = party_of(scheduler, &scheduler->sharing.runs[r], first);
            if (listing)
                list_party(scheduler, &party);
            cost += party.cost_ns;
            first += party.count;
        }
    return cost;
}

/* ---- The list ---- */

static void list_items(const struct scheduler *scheduler)
{
    scheduler->schedule->item_count = scheduler->schedule->segment_count = 0;
    visit_parties(scheduler, true);
    for (int64_t b = 0; b < scheduler->problem->batch; b++)
        list_own_keys(scheduler, b);
}

static attn_status place_results(struct schedule *schedule)
{
    size_t rows = 0, width = (size_t)part_width(schedule->problem);
    for (int64_t m = 0; m < schedule->merge_count; m++)
        rows += (size_t)schedule->merges[m].parts * (size_t)schedule->merges[m].rows;
    if (rows == 0)
        return ATTN_OK;
    float *next = buffer_reserve(&schedule->workspace->results, rows * width * sizeof(float));
    if (!next)
        return ATTN_NO_MEMORY;
    for (int64_t m = 0; m < schedule->merge_count; m++) {
        schedule->merges[m].results = next;
        next += (size_t)schedule->merges[m].parts * (size_t)schedule->merges[m].rows * width;
    }
    return ATTN_OK;
}

static void *zeroed(struct growing_buffer *buffer, size_t bytes)
{
    return buffer_reserve(buffer, bytes) ? memset(buffer->data, 0, bytes) : NULL;
}

static attn_status cut_all(struct scheduler *scheduler)
{
    int threads = scheduler->threads;
    struct schedule *schedule = scheduler->schedule;
    const struct problem *problem = scheduler->problem;
    if (!problem->heads && !problem->selections && problem->precision != ATTN_F64)
        TRY(sharing_find(&scheduler->sharing, problem, MOST_SHARING_ROWS));
    for (int64_t r = 0; r < scheduler->sharing.count; r++)
        for (int64_t i = 0; i < scheduler->sharing.runs[r].count; i++)
            scheduler->cuts[scheduler->sharing.runs[r].members[i]].own_first =
                scheduler->sharing.runs[r].keys.end;
    schedule->cost_ns = visit_parties(scheduler, false);
    for (int64_t b = 0; b < problem->batch; b++) {
        cut_sequence(scheduler, &scheduler->cuts[b], b);
        schedule->cost_ns += scheduler->cuts[b].cost_ns;
    }
    scheduler->task_ns =
        threads == 1 ? INFINITY
                     : fmax(schedule->cost_ns / (threads * TASKS_PER_THREAD), PARALLEL_COST_NS);
    for (int64_t b = 0; b < problem->batch; b++)
        size_segments(scheduler, &scheduler->cuts[b]);

    list_items(scheduler);
    schedule->items = zeroed(&schedule->workspace->lists,
                             (size_t)schedule->item_count * sizeof *schedule->items +
                                 (size_t)schedule->segment_count * sizeof *schedule->segments +
                                 (size_t)schedule->merge_count * sizeof *schedule->merges);
    if (!schedule->items)
        return ATTN_NO_MEMORY;
    schedule->segments = (struct segment *)(schedule->items + schedule->item_count);
    schedule->merges = (struct merge *)(schedule->segments + schedule->segment_count);
    list_items(scheduler);
    return place_results(schedule);
}

attn_status schedule_init_in(struct schedule *schedule, const struct problem *problem,
                             const struct backend *backend, int threads, struct workspace *kept)
{
    *schedule = (struct schedule){.problem = problem, .workspace = kept ? kept : &schedule->own};
    struct scheduler scheduler = {
        schedule, problem, backend, .threads = threads,
        .cuts = zeroed(&schedule->workspace->cuts, (size_t)problem->batch * sizeof(struct cut))};
    attn_status status = scheduler.cuts ? cut_all(&scheduler) : ATTN_NO_MEMORY;
    sharing_free(&scheduler.sharing);
    return status;
}

double schedule_merge_bytes(const struct problem *problem, int threads)
{
    int64_t runs = min64(problem->kv_rows / LONG_RUN_KEYS, MOST_LONG_RUNS);
    if (threads == 1 || runs < 2)
        return 0;
    double rows = fmin((double)problem->q_heads * (double)problem->q_tokens * (double)runs,
                       2.0 * threads * TASKS_PER_THREAD * MAX_PANEL_ROWS);
    return rows * part_width(problem) * sizeof(float);
}

void schedule_free(struct schedule *schedule)
{
    workspace_free(&schedule->own);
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
