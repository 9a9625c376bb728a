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

/* A row that is not yet divided. Its weights are exp(logit - peak). */
struct result {
    const float *output;
    double peak;
    float sum;
};

/* Adds what the key selection has estimated for the keys that were not read. */
static struct result add_tail(const struct problem *problem, const struct key_selection *selection,
                              struct row_id id, struct result read, float *output)
{
    int width = problem->value_dim;
    int64_t kv_head = id.head / problem->group,
            row = id.index * problem->group + id.head % problem->group;
    double tail_peak = selection_tail(selection, kv_head, 0, row, width)[padded(width) + 1];
    double peak = read.peak > tail_peak ? read.peak : tail_peak;
    float own = (float)exp(read.peak - peak), other = (float)exp(tail_peak - peak),
          sum = read.sum * own;
    for (int d = 0; d < width; d++)
        output[d] = read.output[d] * own;
    bool estimated = false;
    for (int64_t chunk = 0; chunk < selection->chunks; chunk++) {
        const float *tail = selection_tail(selection, kv_head, chunk, row, width);
        for (int d = 0; d < width; d++)
            output[d] += tail[d] * other;
        sum += tail[padded(width)] * other;
        estimated |= tail[padded(width)] != 0;
    }
    return estimated ? (struct result){output, peak, sum} : read;
}

/* False if the row is not finite. */
static bool write_row(const struct writer *writer, struct row_id id, const float *output, float max,
                      float sum)
{
    const struct problem *problem = writer->run->problem;
    int64_t batch = writer->segment->batch;
    if (sum == 0) {
        write_blind_row(problem, batch, id);
        return true;
    }
    _Alignas(CACHE_LINE) float with_tail[ATTN_MAX_HEAD_DIM];
    struct result row = {output, max * writer->unit, sum};
    const struct key_selection *selection = problem_key_selection(problem, batch);
    if (selection)
        row = add_tail(problem, selection, id, row, with_tail);
    if (problem->sinks.data || problem->lse.data) {
        double lse = row.peak + log((double)row.sum);
        double sink_share = exp(head_value(&problem->sinks, id.head, -INFINITY) - lse);
        write_lse(problem, batch, id, lse + log1p(sink_share));
        row.sum = (float)(row.sum * (1 + sink_share));
    }
    return isfinite(row.sum) &&
           writer->run->backend->ops->store(output_row(problem, batch, id), problem->output.dtype,
                                            row.output, row.sum, problem->value_dim);
}

static float *part_row(const struct writer *writer, int part, int r)
{
    const struct merge *merge = &writer->panel->merges[writer->segment->merge];
    return merge->results + ((ptrdiff_t)part * merge->rows + r) * part_width(writer->run->problem);
}

/* False if the row is not finite. */
static bool keep_part(const struct writer *writer, const float *output, float max, float sum)
{
    int width = writer->run->problem->value_dim;
    float *part = part_row(writer, writer->segment->part, writer->row);
    part[padded(width)] = max;
    part[padded(width) + 1] = sum;
    return writer->run->backend->ops->store((char *)part, ATTN_F32, output, 1, width) &&
           isfinite(sum);
}

void writer_take(struct writer *writer, int r, const float *output, float max, float sum)
{
    struct row_id id = writer->panel->ids[r];
    if (writer->row == writer->segment->rows) {
        writer->segment++;
        writer->row = 0;
    }
    bool finite = writer->segment->merge == NO_MERGE ? write_row(writer, id, output, max, sum)
                                                     : keep_part(writer, output, max, sum);
    writer->row++;
    if (!finite)
        writer->failed[writer->failures++] = id;
}

/* Joins the parts of the segment's row `r` in a fixed order, whichever thread finished last. */
static void merge_row(struct writer *writer, int parts, int r, struct row_id id)
{
    int width = writer->run->problem->value_dim, tail = padded(width);
    float max = -FLT_MAX, sum = 0, output[ATTN_MAX_HEAD_DIM];
    memset(output, 0, (size_t)tail * sizeof *output);
    for (int i = 0; i < parts; i++)
        max = fmaxf(max, part_row(writer, i, r)[tail]);
    for (int i = 0; i < parts; i++) {
        const float *part = part_row(writer, i, r);
        float weight = (float)exp(((double)part[tail] - max) * writer->unit);
        sum += weight * part[tail + 1];
        for (int d = 0; d < width; d++)
            output[d] += weight * part[d];
    }
    if (!write_row(writer, id, output, max, sum))
        writer->failed[writer->failures++] = id;
}

static void redo_failures(struct writer *writer, struct worker *worker)
{
    struct run *run = writer->run;
    int64_t batch = writer->segment->batch;
    for (int r = 0; r < writer->failures; r += REFERENCE_ROWS) {
        int rows = (int)min64(writer->failures - r, REFERENCE_ROWS);
        int64_t pairs = output_exactly(run, batch, writer->failed + r, rows, worker);
        run->tally.rows_redone += rows;
        if (!control_spend(run->control, (double)pairs * pair_flops(run->problem, true)))
            return;
    }
}

void writer_close(struct writer *writer, struct worker *worker)
{
    const struct panel *panel = writer->panel;
    const struct row_id *ids = panel->ids;
    for (int i = 0; i < panel->item->segments; ids += panel->segments[i++].rows) {
        writer->segment = &panel->segments[i];
        if (writer->segment->merge != NO_MERGE) {
            struct merge *merge = &panel->merges[writer->segment->merge];
            if (atomic_fetch_add(&merge->arrivals, 1) + 1 < merge->parts)
                continue;
            writer->failures = 0;
            for (int r = 0; r < merge->rows; r++)
                merge_row(writer, merge->parts, r, ids[r]);
        }
        redo_failures(writer, worker);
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

void output_padding(const struct problem *problem, const struct segment *segment)
{
    if (problem->q_starts)
        return;
    for (int64_t head = segment->first_head; head < segment->first_head + segment->fold; head++)
        for (int64_t i = problem->sequences[segment->batch].q_len; i < problem->q_rows; i++)
            write_blind_row(problem, segment->batch, (struct row_id){head, i});
}
