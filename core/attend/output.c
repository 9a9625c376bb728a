#include "output.h"

#include "core/reference/reference.h"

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
static bool write_row(const struct writer *writer, struct row_id id, const float *output, float max,
                      float sum)
{
    const struct problem *problem = writer->run->problem;
    int64_t batch = writer->panel->batch;
    if (sum == 0) {
        write_blind_row(problem, batch, id);
        return true;
    }
    if (problem->sinks.data || problem->lse.data) {
        double lse = max * writer->unit + log((double)sum);
        double sink_share = exp(head_value(&problem->sinks, id.head, -INFINITY) - lse);
        write_lse(problem, batch, id, lse + log1p(sink_share));
        sum = (float)(sum * (1 + sink_share));
    }
    return isfinite(sum) &&
           writer->run->backend->ops->store(output_row(problem, batch, id), problem->output.dtype,
                                            output, sum, problem->value_dim);
}

static float *part_row(const struct writer *writer, int split, int r)
{
    const struct panel *panel = writer->panel;
    return panel->parts + ((ptrdiff_t)split * panel->rows + r) * part_width(writer->run->problem);
}

/* False if the row is not finite. */
static bool keep_part(const struct writer *writer, int r, const float *output, float max, float sum)
{
    int width = writer->run->problem->value_dim;
    float *part = part_row(writer, writer->panel->split, r);
    part[padded(width)] = max;
    part[padded(width) + 1] = sum;
    return writer->run->backend->ops->store((char *)part, ATTN_F32, output, 1, width) &&
           isfinite(sum);
}

void writer_take(struct writer *writer, int r, const float *output, float max, float sum)
{
    struct row_id id = writer->panel->ids[r];
    bool finite = writer->panel->parts ? keep_part(writer, r, output, max, sum)
                                       : write_row(writer, id, output, max, sum);
    if (!finite)
        writer->failed[writer->failures++] = id;
}

/* Joins the splits of row `r` in a fixed order, whichever thread finished last. */
static void merge_row(struct writer *writer, int r)
{
    const struct panel *panel = writer->panel;
    int width = writer->run->problem->value_dim, tail = padded(width);
    float max = -FLT_MAX, sum = 0, output[ATTN_MAX_HEAD_DIM];
    memset(output, 0, (size_t)tail * sizeof *output);
    for (int split = 0; split < panel->splits; split++)
        max = fmaxf(max, part_row(writer, split, r)[tail]);
    for (int split = 0; split < panel->splits; split++) {
        const float *part = part_row(writer, split, r);
        float weight = (float)exp(((double)part[tail] - max) * writer->unit);
        sum += weight * part[tail + 1];
        for (int d = 0; d < width; d++)
            output[d] += weight * part[d];
    }
    if (!write_row(writer, panel->ids[r], output, max, sum))
        writer->failed[writer->failures++] = panel->ids[r];
}

void writer_close(struct writer *writer, struct worker *worker)
{
    const struct panel *panel = writer->panel;
    if (panel->parts) {
        if (atomic_fetch_add(panel->arrivals, 1) + 1 < panel->splits)
            return;
        writer_reset(writer);
        for (int r = 0; r < panel->rows; r++)
            merge_row(writer, r);
    }
    for (int r = 0; r < writer->failures; r += REFERENCE_ROWS) {
        int rows = (int)min64(writer->failures - r, REFERENCE_ROWS);
        output_exactly(writer->run, panel->batch, writer->failed + r, rows, worker);
        writer->run->tally.rows_redone += rows;
    }
}

int64_t output_exactly(struct run *run, int64_t batch, const struct row_id *ids, int rows,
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

void output_padding(const struct problem *problem, const struct panel *panel)
{
    for (int64_t head = panel->padded_heads.first; head < panel->padded_heads.end; head++)
        for (int64_t i = problem->sequences[panel->batch].q_len; i < problem->q_rows; i++)
            write_blind_row(problem, panel->batch, (struct row_id){head, i});
}
