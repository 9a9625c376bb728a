/* The last stage of the loop: from a row's accumulators to the output and lse. */
#ifndef ATTN_FINISH_H
#define ATTN_FINISH_H

#include "loop.h"
#include "schedule.h"

/* Collects the rows of one task. */
struct finisher {
    struct run *run;
    const struct panel *panel;
    double unit; /* a logit is a score times this */
    int failures;
    struct row_id failed[MAX_PANEL_ROWS]; /* rows that are not finite */
};

static inline void finisher_reset(struct finisher *finisher)
{
    finisher->failures = 0;
}

static inline void finisher_init(struct finisher *finisher, struct run *run,
                                 const struct panel *panel, double unit)
{
    finisher->run = run;
    finisher->panel = panel;
    finisher->unit = unit;
    finisher_reset(finisher);
}

/* Takes row `r` of the panel: writes it out, or keeps it until the other splits are done. */
void finisher_take(struct finisher *finisher, int r, const float *output, float max, float sum);

/* Merges the splits if this task is the last of them, and redoes failed rows in f64. */
void finisher_close(struct finisher *finisher, struct worker *worker);

/* Writes rows of one key head from the f64 reference. Returns their visible pairs. */
int64_t finish_exactly(struct run *run, int64_t batch, const struct row_id *ids, int rows,
                       struct worker *worker);

/* Writes the padded query rows that fall to this task. */
void finish_padding(const struct problem *problem, const struct panel *panel);

#endif
