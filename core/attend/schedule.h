/* Cuts a problem into a list of work items. An item is some query rows against a range of keys.
 *
 * The query heads that read one key head are interleaved into streams of rows, `fold` heads to a
 * stream. A stream is cut into segments of a few query tiles, which share each key tile that they
 * fetch. Most items are one segment against all its keys. Where those are too few or too unequal to
 * keep the threads busy, their keys are split. And where sequences share keys, one item takes a
 * segment of each, so that those keys are read once. A segment that is in several items has a
 * merge, which collects their results.
 *
 * Where a token's heads lie side by side, one head's keys are a thin slice of memory, which is slow
 * to read. A decode step's item then interleaves neighbouring heads: it has a segment of each.
 *
 * The list depends on the problem and the thread count alone, so results repeat bit for bit. */
#ifndef ATTN_SCHEDULE_H
#define ATTN_SCHEDULE_H

#include "core/problem/run.h"

#include <stdatomic.h>

enum { MAX_PANEL_ROWS = 512, NO_MERGE = -1 };

struct segment {
    int64_t batch, first_head, fold, first_row;
    int rows;
    int part;      /* which of the merge's */
    int64_t merge; /* or NO_MERGE */
};

struct work_item {
    const struct kernel *kernel;  /* NULL: the f64 reference */
    const struct kernel *partner; /* if the kernel needs whole tiles */
    struct span keys;             /* `first` is a multiple of KEY_TILE */
    int64_t first_segment;
    int segments;
    bool interleaved; /* each segment is one query tile, and has the next key head */
    bool pads;        /* it also fills the padded query rows of its segment's heads */
};

struct merge {
    atomic_int arrivals;
    int parts, rows;
    float *results; /* [parts][rows][part_width] */
};

struct schedule {
    const struct problem *problem;
    struct work_item *items; /* one allocation holds these three */
    struct segment *segments;
    struct merge *merges;
    int64_t item_count, segment_count, merge_count;
    double cost_ns;
    struct workspace *workspace, own; /* the first holds all of the above */
};

/* An item with its rows listed. */
struct panel {
    const struct work_item *item;
    const struct segment *segments;
    struct merge *merges; /* the schedule's */
    int64_t kv_head;      /* of the first segment */
    int rows;             /* 0 if there is nothing to compute */
    struct row_id ids[MAX_PANEL_ROWS];
    int64_t batches[MAX_PANEL_ROWS];
};

/* A part's row: the output, padded, and then the maximum and the sum. */
static inline int part_width(const struct problem *problem)
{
    return padded(problem->value_dim) + CACHE_LINE / (int)sizeof(float);
}

/* Call schedule_free afterwards, whatever it returns. Without `kept`, the schedule has a workspace
 * of its own. */
attn_status schedule_init_in(struct schedule *schedule, const struct problem *problem,
                             const struct backend *backend, int threads, struct workspace *kept);

static inline attn_status schedule_init(struct schedule *schedule, const struct problem *problem,
                                        const struct backend *backend, int threads)
{
    return schedule_init_in(schedule, problem, backend, threads, NULL);
}

/* The most that the merges of long runs of keys take. Those of other splits are small. */
double schedule_merge_bytes(const struct problem *problem, int threads);

void schedule_free(struct schedule *schedule);
void schedule_panel(const struct schedule *schedule, int64_t item, struct panel *panel);

#endif
