#include "schedule.h"

#include "core/reference/reference.h"
#include "core/runtime/pool.h"

#include <math.h>
#include <stdlib.h>

enum {
    TASKS_PER_THREAD = 8,
    LEAST_SPLIT_KEYS = 4 * KEY_TILE,
};

/* How one sequence is cut. */
struct cut {
    const struct kernel *kernel, *partner;
    int64_t fold, streams, stream_rows, panels; /* panels of one stream */
    int tile_rows, panel_rows, splits;
    double cost_ns;
    int64_t first_task, first_part_row, first_arrival;
};

static void choose_kernels(struct cut *cut, const struct problem *problem,
                           const struct backend *backend, int64_t rows)
{
    struct work work = problem_work(problem, rows);
    cut->kernel = backend_choose(backend, &work);
    if (cut->kernel && cut->kernel->needs_whole_tiles) {
        work.precision = wider_precision(cut->kernel->precision);
        cut->partner = backend_choose(backend, &work);
    }
}

/* Folding narrows a tile's range of positions, and so its share of the causal diagonal. But
 * heads with masks of their own would keep each other's hidden tiles alive. */
static int64_t choose_fold(const struct problem *problem, int64_t q_len, int tile_rows)
{
    bool apart = problem->block_mask.data || problem->mask.stride[1];
    return problem->heads || (apart && q_len >= tile_rows) ? 1 : problem->group;
}

static double sequence_cost_ns(const struct problem *problem, int64_t batch, const struct cut *cut)
{
    int64_t q_len = problem->sequences[batch].q_len;
    struct span middle = problem_span(problem, batch, q_len / 2);
    double keys = (double)(middle.end - middle.first), rows = (double)(q_len * problem->q_heads);
    if (!cut->kernel)
        return rows * reference_cost_ns(problem, keys);
    double width = problem->head_dim + problem->value_dim + 16;
    double reading = q_len ? 0.1 * (double)cut->streams * keys : 0;
    return width * (reading + 0.01 * rows * (keys + KEY_TILE));
}

static void cut_sequence(struct cut *cut, const struct problem *problem,
                         const struct backend *backend, int64_t batch)
{
    int64_t q_len = problem->sequences[batch].q_len;
    choose_kernels(cut, problem, backend, q_len * problem->group);
    cut->tile_rows = cut->kernel ? cut->kernel->tile_rows : REFERENCE_ROWS;
    cut->fold = choose_fold(problem, q_len, cut->tile_rows);
    cut->streams = problem->q_heads / cut->fold;
    cut->stream_rows = q_len * cut->fold;
    cut->cost_ns = sequence_cost_ns(problem, batch, cut);
}

/* Sizes the sequence's tasks: there should be at least `wanted` of them. */
static void size_tasks(struct cut *cut, const struct problem *problem, int64_t batch,
                       int64_t wanted)
{
    int64_t row_bytes =
        (int64_t)sizeof(float) * (padded(problem->head_dim) + padded(problem->value_dim));
    /* A panel's queries and output should stay in the L2 cache, beside the key tile. */
    int64_t panel_bytes = clamp64(cpu_probe()->l2_bytes / 2, 256 << 10, 1 << 20);
    int64_t fitting = min64(panel_bytes / row_bytes, MAX_PANEL_ROWS) / cut->tile_rows;
    int64_t tiles = max64(ceil_div(cut->stream_rows, cut->tile_rows), 1);
    int64_t most = cut->kernel ? clamp64(tiles * cut->streams / wanted, 1, max64(fitting, 1)) : 1;
    cut->panels = ceil_div(tiles, most);
    cut->panel_rows =
        (int)clamp64(cut->stream_rows, 1, ceil_div(tiles, cut->panels) * cut->tile_rows);
    cut->splits = 1;
    if (cut->kernel && cut->stream_rows) {
        struct span keys = problem_span(problem, batch, problem->sequences[batch].q_len / 2);
        cut->splits = (int)clamp64(ceil_div(wanted, cut->panels * cut->streams), 1,
                                   max64((keys.end - keys.first) / LEAST_SPLIT_KEYS, 1));
    }
}

attn_status schedule_init(struct schedule *schedule, const struct problem *problem,
                          const struct backend *backend, int threads)
{
    *schedule = (struct schedule){.problem = problem,
                                  .cuts = calloc((size_t)problem->batch, sizeof(struct cut))};
    if (!schedule->cuts)
        return ATTN_NO_MEMORY;
    for (int64_t b = 0; b < problem->batch; b++) {
        struct cut *cut = &schedule->cuts[b];
        cut_sequence(cut, problem, backend, b);
        schedule->cost_ns += cut->cost_ns;
    }

    double task_ns = threads == 1
                         ? INFINITY
                         : fmax(schedule->cost_ns / (threads * TASKS_PER_THREAD), PARALLEL_COST_NS);
    int64_t part_rows = 0, arrivals = 0;
    for (int64_t b = 0; b < problem->batch; b++) {
        struct cut *cut = &schedule->cuts[b];
        size_tasks(cut, problem, b, max64(llround(cut->cost_ns / task_ns), 1));
        cut->first_task = schedule->tasks;
        cut->first_part_row = part_rows;
        cut->first_arrival = arrivals;
        int64_t panels = cut->streams * cut->panels;
        schedule->tasks += panels * cut->splits;
        if (cut->splits > 1) {
            part_rows += panels * cut->splits * cut->panel_rows;
            arrivals += panels;
        }
    }
    if (arrivals == 0)
        return ATTN_OK;
    schedule->parts = malloc((size_t)(part_rows * part_width(problem)) * sizeof(float));
    schedule->arrivals = calloc((size_t)arrivals, sizeof *schedule->arrivals);
    return schedule->parts && schedule->arrivals ? ATTN_OK : ATTN_NO_MEMORY;
}

void schedule_free(struct schedule *schedule)
{
    free(schedule->cuts);
    free(schedule->parts);
    free(schedule->arrivals);
}

static int64_t sequence_of(const struct schedule *schedule, int64_t task)
{
    int64_t low = 0, high = schedule->problem->batch - 1;
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        if (schedule->cuts[middle].first_task <= task)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

static struct span split_keys(struct span keys, int split, int splits)
{
    int64_t first = keys.first / KEY_TILE, tiles = ceil_div(keys.end, KEY_TILE) - first;
    return (struct span){(first + tiles * split / splits) * KEY_TILE,
                         min64((first + tiles * (split + 1) / splits) * KEY_TILE, keys.end)};
}

void schedule_panel(const struct schedule *schedule, int64_t task, struct panel *panel)
{
    const struct problem *problem = schedule->problem;
    panel->batch = sequence_of(schedule, task);
    const struct cut *cut = &schedule->cuts[panel->batch];
    int64_t number = (task - cut->first_task) / cut->splits;
    int64_t first_head = number / cut->panels * cut->fold;
    /* Last panels first: under a causal mask they are the longest. */
    int64_t first_row = (cut->panels - 1 - number % cut->panels) * cut->panel_rows;

    panel->kernel = cut->kernel;
    panel->partner = cut->partner;
    panel->kv_head = first_head / problem->group;
    panel->rows = (int)min64(cut->stream_rows - first_row, cut->panel_rows);
    if (problem->heads && !problem->heads[panel->batch * problem->q_heads + first_head])
        panel->rows = 0;
    panel->splits = cut->splits;
    panel->split = (int)((task - cut->first_task) % cut->splits);
    bool pads = first_row == 0 && panel->split == 0;
    panel->padded_heads = (struct span){first_head, first_head + (pads ? cut->fold : 0)};

    struct row_id id = {first_head + first_row % cut->fold, first_row / cut->fold};
    for (int r = 0; r < panel->rows; r++) {
        panel->ids[r] = id;
        if (++id.head == first_head + cut->fold)
            id = (struct row_id){first_head, id.index + 1};
    }
    if (panel->rows)
        panel->keys = split_keys(problem_union(problem, panel->batch, panel->ids[0].index,
                                               panel->ids[panel->rows - 1].index + 1),
                                 panel->split, panel->splits);
    panel->parts = NULL;
    if (cut->splits > 1) {
        int64_t part_row = cut->first_part_row + number * cut->splits * cut->panel_rows;
        panel->parts = schedule->parts + part_row * part_width(problem);
        panel->arrivals = schedule->arrivals + cut->first_arrival + number;
    }
}
