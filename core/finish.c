#include "finish.h"

#include "reference.h"

#include <float.h>
#include <math.h>
#include <string.h>

static char *output_row(const struct problem *problem, int64_t batch, struct row_id id)
{
    return view_row(&problem->output, batch, id.head, id.index);
}

static void write_lse(const struct problem *problem, int64_t batch, struct row_id id, double lse)
{
    if (problem->lse.data)
        attn_store(view_row(&problem->lse, batch, id.head, id.index), ATTN_F32, 0, lse);
}

static void write_blind_row(const struct problem *problem, int64_t batch, struct row_id id)
{
    memset(output_row(problem, batch, id), 0,
           (size_t)problem->value_dim * attn_dtype_size(problem->output.dtype));
    write_lse(problem, batch, id, head_value(&problem->sinks, id.head, -INFINITY));
}

/* False if the row is not finite. */
static bool write_row(const struct finisher *finisher, struct row_id id, const float *output,
                      float max, float sum)
{
    const struct problem *problem = finisher->run->problem;
    int64_t batch = finisher->panel->batch;
    if (sum == 0) {
        write_blind_row(problem, batch, id);
        return true;
    }
    if (problem->sinks.data || problem->lse.data) {
        double lse = max * finisher->unit + log((double)sum);
        double sink_share = exp(head_value(&problem->sinks, id.head, -INFINITY) - lse);
        write_lse(problem, batch, id, lse + log1p(sink_share));
        sum = (float)(sum * (1 + sink_share));
    }
    return isfinite(sum) &&
           finisher->run->backend->ops->store(output_row(problem, batch, id), problem->output.dtype,
                                              output, sum, problem->value_dim);
}

static float *part_row(const struct finisher *finisher, int split, int r)
{
    const struct panel *panel = finisher->panel;
    return panel->parts + ((ptrdiff_t)split * panel->rows + r) * part_width(finisher->run->problem);
}

/* False if the row is not finite. */
static bool keep_part(const struct finisher *finisher, int r, const float *output, float max,
                      float sum)
{
    int width = finisher->run->problem->value_dim;
    float *part = part_row(finisher, finisher->panel->split, r);
    part[padded(width)] = max;
    part[padded(width) + 1] = sum;
    return finisher->run->backend->ops->store((char *)part, ATTN_F32, output, 1, width) &&
           isfinite(sum);
}

void finisher_take(struct finisher *finisher, int r, const float *output, float max, float sum)
{
    struct row_id id = finisher->panel->ids[r];
    bool finite = finisher->panel->parts ? keep_part(finisher, r, output, max, sum)
                                         : write_row(finisher, id, output, max, sum);
    if (!finite)
        finisher->failed[finisher->failures++] = id;
}

/* Joins the splits of row `r` in a fixed order, whichever thread finished last. */
static void merge_row(struct finisher *finisher, int r)
{
    const struct panel *panel = finisher->panel;
    int width = finisher->run->problem->value_dim, tail = padded(width);
    float max = -FLT_MAX, sum = 0, output[ATTN_MAX_HEAD_DIM];
    memset(output, 0, (size_t)tail * sizeof *output);
    for (int split = 0; split < panel->splits; split++)
        max = fmaxf(max, part_row(finisher, split, r)[tail]);
    for (int split = 0; split < panel->splits; split++) {
        const float *part = part_row(finisher, split, r);
        float weight = (float)exp(((double)part[tail] - max) * finisher->unit);
        sum += weight * part[tail + 1];
        for (int d = 0; d < width; d++)
            output[d] += weight * part[d];
    }
    if (!write_row(finisher, panel->ids[r], output, max, sum))
        finisher->failed[finisher->failures++] = panel->ids[r];
}

void finisher_close(struct finisher *finisher, struct worker *worker)
{
    const struct panel *panel = finisher->panel;
    if (panel->parts) {
        if (atomic_fetch_add(panel->arrivals, 1) + 1 < panel->splits)
            return;
        finisher_reset(finisher);
        for (int r = 0; r < panel->rows; r++)
            merge_row(finisher, r);
    }
    for (int r = 0; r < finisher->failures; r += REFERENCE_ROWS) {
        int rows = (int)min64(finisher->failures - r, REFERENCE_ROWS);
        finish_exactly(finisher->run, panel->batch, finisher->failed + r, rows, worker);
        finisher->run->tally.rows_redone += rows;
    }
}

int64_t finish_exactly(struct run *run, int64_t batch, const struct row_id *ids, int rows,
                       struct worker *worker)
{
    const struct problem *problem = run->problem;
    size_t width = (size_t)problem->value_dim;
    struct reference reference = {
        .output = worker_scratch(worker, sizeof(double) * (size_t)rows * width)};
    if (!reference_rows(problem, run->backend->ops, batch, ids, rows, worker, &reference))
        rows = 0;
    int64_t nonfinite = 0;
    for (int r = 0; r < rows; r++) {
        char *row = output_row(problem, batch, ids[r]);
        for (size_t d = 0; d < width; d++) {
            attn_store(row, problem->output.dtype, d, reference.output[(size_t)r * width + d]);
            nonfinite += !isfinite(attn_load(row, problem->output.dtype, d));
        }
        write_lse(problem, batch, ids[r], reference.lse[r]);
    }
    run->tally.nonfinite += nonfinite;
    worker_release(worker, reference.output);
    return reference.pairs;
}

void finish_padding(const struct problem *problem, const struct panel *panel)
{
    for (int64_t head = panel->padded_heads.first; head < panel->padded_heads.end; head++)
        for (int64_t i = problem->sequences[panel->batch].q_len; i < problem->q_rows; i++)
            write_blind_row(problem, panel->batch, (struct row_id){head, i});
}
