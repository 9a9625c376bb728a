/* The last stage of the loop: from a row's accumulators to the output and lse. */
#ifndef ATTN_OUTPUT_H
#define ATTN_OUTPUT_H

#include "core/problem/run.h"
#include "schedule.h"

/* Collects the rows of one task. */
struct writer {
    struct run *run;
    const struct panel *panel;
    double unit; /* a logit is a score times this */
    int failures;
    struct row_id failed[MAX_PANEL_ROWS]; /* rows that are not finite */
    const struct segment *segment;        /* of the next row */
    int row;                              /* within it */
};

static inline void writer_reset(struct writer *writer)
{
    writer->failures = writer->row = 0;
    writer->segment = writer->panel->segments;
}

static inline void writer_init(struct writer *writer, struct run *run, const struct panel *panel,
                               double unit)
{
    writer->run = run;
    writer->panel = panel;
    writer->unit = unit;
    writer_reset(writer);
}

/* Takes row `r` of the panel, in order: writes it out, or keeps it for its segment's merge. */
void writer_take(struct writer *writer, int r, const float *output, float max, float sum);

/* Does each merge of which this task is the last part, and redoes failed rows in f64. */
void writer_close(struct writer *writer, struct worker *worker);

/* Writes rows of one key head from the f64 reference. Returns their visible pairs. */
int64_t output_exactly(struct run *run, int64_t batch, const struct row_id *ids, int rows,
                       struct worker *worker);

/* Writes the padded query rows of the segment's heads. */
void output_padding(const struct problem *problem, const struct segment *segment);

#endif
