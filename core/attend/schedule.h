/* Cuts a problem into tasks.
 *
 * The query heads that read one key head are interleaved into streams of rows, `fold` heads to a
 * stream. A stream is cut into panels of a few query tiles, which share each key tile that they
 * fetch. Where panels are too few or too unequal to keep the threads busy, their keys are split
 * too. A task is one split of one panel.
 *
 * The cuts depend on the problem and the thread count alone, so results repeat bit for bit. */
#ifndef ATTN_SCHEDULE_H
#define ATTN_SCHEDULE_H

#include "core/kernels/backend.h"
#include "core/problem/problem.h"

#include <stdatomic.h>

enum { MAX_PANEL_ROWS = 512 };

struct schedule {
    const struct problem *problem;
    struct cut *cuts; /* [batch] */
    int64_t tasks;
    double cost_ns;
    float *parts;         /* the results of splits, until they are merged */
    atomic_int *arrivals; /* for each split panel, how many of its splits are done */
};

struct panel {
    const struct kernel *kernel; /* NULL: the f64 reference */
    const struct kernel *partner; /* if the kernel needs whole tiles */
    int64_t batch, kv_head;
    int rows; /* 0 if there is nothing to compute */
    struct row_id ids[MAX_PANEL_ROWS];
    struct span keys;         /* `first` is a multiple of KEY_TILE */
    struct span padded_heads; /* the heads whose padded query rows this task fills */
    int split, splits;
    float *parts; /* [splits][rows][part_width]; NULL if splits is 1 */
    atomic_int *arrivals;
};

/* A split's row: the output, padded, and then the maximum and the sum. */
static inline int part_width(const struct problem *problem)
{
    return padded(problem->value_dim) + CACHE_LINE / (int)sizeof(float);
}

/* Call schedule_free afterwards, whatever it returns. */
attn_status schedule_init(struct schedule *schedule, const struct problem *problem,
                          const struct backend *backend, int threads);
void schedule_free(struct schedule *schedule);
void schedule_panel(const struct schedule *schedule, int64_t task, struct panel *panel);

#endif
