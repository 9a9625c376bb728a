/* Cuts a problem into a list of work items. An item is some query rows against a range of keys.
 *
 * The query heads that read one key head are interleaved into streams of rows, `fold` heads to a
 * stream. A stream is cut into segments of a few query tiles, which share each key tile that they
 * fetch. Most items are one segment against all its keys. Where those are too few or too unequal to
 * keep the threads busy, their keys are split. And where sequences share keys, one item takes a
 * segment of each, so that those keys are read once. A segment that is in several items has a
 * merge, which collects their results.
 *
 * The list depends on the problem and the thread count alone, so results repeat bit for bit. */
#ifndef ATTN_SCHEDULE_H
#define ATTN_SCHEDULE_H

#include "core/kernels/backend.h"
#include "core/problem/problem.h"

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
    bool pads; /* it also fills the padded query rows of its segment's heads */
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
    float *results; /* of all merges */
    double cost_ns;
};

/* An item with its rows listed. */
struct panel {
    const struct work_item *item;
    const struct segment *segments;
    struct merge *merges; /* the schedule's */
    int64_t kv_head;
    int rows; /* 0 if there is nothing to compute */
    struct row_id ids[MAX_PANEL_ROWS];
    int64_t batches[MAX_PANEL_ROWS];
};

/* A part's row: the output, padded, and then the maximum and the sum. */
static inline int part_width(const struct problem *problem)
{
    return padded(problem->value_dim) + CACHE_LINE / (int)sizeof(float);
}

/* Call schedule_free afterwards, whatever it returns. */
attn_status schedule_init(struct schedule *schedule, const struct problem *problem,
                          const struct backend *backend, int threads);
void schedule_free(struct schedule *schedule);
void schedule_panel(const struct schedule *schedule, int64_t item, struct panel *panel);

#endif
