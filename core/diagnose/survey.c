#include "survey.h"

#include "core/problem/pages.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { OUTLIER_RATIO = 5 };

/* A float mask that puts all of a row's logits below this means to hide the row. What is left of
 * its scores depends on the arithmetic, so no output is wrong. */
static const double MASKED_OUT = -6e4;

/* What one task finds in up to REFERENCE_ROWS rows of one head. */
struct chunk {
    int64_t first, rows;
    struct error_stats stats;
    attn_input_risks risks;
};

struct surveying {
    const struct run *run;
    struct survey *survey;
    struct chunk *chunks;
};

attn_comparison comparison_of(const struct error_stats *stats)
{
    long double product = stats->xy + stats->count * stats->mean_x * stats->mean_y;
    return (attn_comparison){
        error_stats_pcc(stats), error_stats_rel_l2(stats), error_stats_max_abs(stats),
        (double)(product / error_stats_energy(stats)), stats->candidate_nonfinite};
}

static void merge_risks(attn_input_risks *into, const attn_input_risks *other)
{
    into->logit_min = fmin(into->logit_min, other->logit_min);
    into->logit_max = fmax(into->logit_max, other->logit_max);
    into->rows_overflowing_f16 += other->rows_overflowing_f16;
    into->rows_overflowing_exp += other->rows_overflowing_exp;
    into->rows_overflowing_exp_f16 += other->rows_overflowing_exp_f16;
}

static void survey_chunk(void *context, int64_t task, struct worker *worker)
{
    const struct surveying *surveying = context;
    const struct problem *problem = surveying->run->problem;
    const struct row_ops *ops = surveying->run->backend->ops;
    struct chunk *chunk = &surveying->chunks[task];
    struct row_report *reports = surveying->survey->rows + chunk->first;
    struct row_id ids[REFERENCE_ROWS];
    for (int r = 0; r < chunk->rows; r++)
        ids[r] = reports[r].id;
    int width = problem->value_dim;
    double *candidate =
        worker_scratch(worker, sizeof(double) * (REFERENCE_ROWS + 1) * (size_t)width);
    struct reference reference = {.output = candidate + width};
    if (!reference_rows(problem, ops, reports->batch, ids, (int)chunk->rows, worker, &reference))
        return;
    for (int r = 0; r < chunk->rows; r++) {
        struct logit_range range = reference.range[r];
        reports[r].logits = range;
        reports[r].lse = reference.lse[r];
        for (int d = 0; d < width; d++)
            surveying->survey->outputs[reports[r].number * width + d] =
                (float)reference.output[r * width + d];
        reports[r].exempt = attn_dtype_is_float(problem->mask.dtype) && isfinite(range.max) &&
                            range.max < MASKED_OUT &&
                            range.largest_product * fabs(problem->scale) < -MASKED_OUT / 2;
        if (reports[r].exempt)
            continue;
        struct error_stats stats = {0};
        survey_candidate(surveying->run, &reports[r], candidate);
        error_stats_add(&stats, candidate, reference.output + (ptrdiff_t)r * width, width);
        error_stats_merge(&chunk->stats, &stats);
        reports[r].error = stats.mismatched ? INFINITY : (double)stats.error;
        reports[r].zero = !stats.nonfinite && stats.xx == 0 && stats.mean_x == 0;
        reports[r].energy = (double)error_stats_energy(&stats);
        merge_risks(&chunk->risks,
                    &(attn_input_risks){.logit_min = range.min,
                                        .logit_max = range.max,
                                        .rows_overflowing_f16 = range.largest_product > 65504,
                                        .rows_overflowing_exp = range.max > log((double)FLT_MAX),
                                        .rows_overflowing_exp_f16 = range.max > log(65504)});
    }
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static struct rows row_of(const struct problem *problem, bool query, int64_t batch,
                          struct row_id id)
{
    if (query || !problem->pages.entries)
        return view_one_row(query ? &problem->q : &problem->k, batch, id, problem->head_dim);
    return plain_rows(paged_row(problem, &problem->k, batch, id.head, id.index), 0,
                      problem->k.dtype, 1, problem->head_dim);
}

/* Lists the channels of q or k whose RMS is many times the median channel's, largest first. */
static void find_outliers(const struct run *run, bool queries, attn_outliers *outliers)
{
    const struct problem *problem = run->problem;
    int width = problem->head_dim;
    int64_t heads = queries ? problem->q_heads : problem->kv_heads;
    double energy[ATTN_MAX_HEAD_DIM] = {0}, values[ATTN_MAX_HEAD_DIM];
    for (int64_t plane = 0; plane < problem->batch * heads; plane++) {
        const struct sequence *sequence = &problem->sequences[plane / heads];
        for (int64_t i = 0; i < (queries ? sequence->q_len : sequence->kv_len); i++) {
            struct rows row =
                row_of(problem, queries, plane / heads, (struct row_id){plane % heads, i});
            for (int d = run->backend->ops->to_f64(values, &row) ? 0 : width; d < width; d++)
                energy[d] += values[d] * values[d];
        }
    }
    qsort(memcpy(values, energy, sizeof energy), (size_t)width, sizeof *values, ascending);
    for (double median = values[width / 2]; outliers->count < ATTN_MAX_OUTLIERS;) {
        int largest = 0;
        for (int d = 0; d < width; d++)
            largest = energy[d] > energy[largest] ? d : largest;
        double ratio = sqrt(energy[largest] / median);
        if (!(ratio > OUTLIER_RATIO))
            return;
        outliers->channels[outliers->count] = largest;
        outliers->ratios[outliers->count++] = ratio;
        energy[largest] = 0;
    }
}

/* Lists the rows, and cuts them into chunks. Returns how many. */
static int64_t list_rows(const struct problem *problem, struct survey *survey, struct chunk *chunks)
{
    int64_t count = 0;
    for (int64_t plane = 0; plane < problem->batch * problem->q_heads; plane++)
        for (int64_t batch = plane / problem->q_heads, i = 0; i < problem->sequences[batch].q_len;
             i++) {
            if (i % REFERENCE_ROWS == 0)
                chunks[count++] = (struct chunk){
                    survey->count, .risks = {.logit_min = INFINITY, .logit_max = -INFINITY}};
            chunks[count - 1].rows++;
            survey->rows[survey->count] =
                (struct row_report){batch, {plane % problem->q_heads, i}, .number = survey->count};
            survey->count++;
        }
    return count;
}

static void fill_heat(attn_head_report *head, const struct row_report *rows, int64_t count,
                      int64_t rows_per_bin)
{
    for (int64_t bin = 0; bin < ATTN_HEAT_BINS; bin++) {
        double error = 0, energy = 0;
        for (int64_t i = bin * rows_per_bin; i < min64((bin + 1) * rows_per_bin, count); i++) {
            error += rows[i].error;
            energy += rows[i].energy;
        }
        head->heat[bin] = bin * rows_per_bin >= count ? NAN
                          : error                     ? (float)sqrt(error / energy)
                                                      : 0;
    }
}

static void summarise(const struct surveying *surveying, int64_t chunks, attn_diagnosis *diagnosis)
{
    const struct problem *problem = surveying->run->problem;
    struct error_stats overall = {0};
    diagnosis->inputs = (attn_input_risks){.logit_min = INFINITY, .logit_max = -INFINITY};
    diagnosis->rows_per_bin = ceil_div(problem->q_rows, ATTN_HEAT_BINS);
    for (const struct chunk *chunk = surveying->chunks; chunk < surveying->chunks + chunks;) {
        const struct row_report *rows = surveying->survey->rows + chunk->first;
        int64_t q_len = problem->sequences[rows->batch].q_len;
        struct error_stats stats = {0};
        for (int64_t i = 0; i < q_len; i += REFERENCE_ROWS, chunk++) {
            error_stats_merge(&stats, &chunk->stats);
            merge_risks(&diagnosis->inputs, &chunk->risks);
        }
        error_stats_merge(&overall, &stats);
        attn_head_report *head = &diagnosis->heads[diagnosis->head_count++];
        *head = (attn_head_report){rows->batch, rows->id.head, comparison_of(&stats), {0}};
        fill_heat(head, rows, q_len, diagnosis->rows_per_bin);
    }
    diagnosis->accuracy = comparison_of(&overall);
    find_outliers(surveying->run, true, &diagnosis->inputs.q);
    find_outliers(surveying->run, false, &diagnosis->inputs.k);
}

attn_status survey_run(const struct run *run, struct survey *survey, attn_diagnosis *diagnosis)
{
    const struct problem *problem = run->problem;
    size_t heads = (size_t)(problem->batch * problem->q_heads),
           rows = (size_t)(problem->q_heads * problem->q_tokens);
    struct surveying surveying = {run, survey,
                                  calloc(heads + rows / REFERENCE_ROWS, sizeof(struct chunk))};
    *survey = (struct survey){calloc(rows, sizeof *survey->rows), 0,
                              malloc(rows * (size_t)problem->value_dim * sizeof(float))};
    diagnosis->heads = calloc(heads, sizeof *diagnosis->heads);
    attn_status status = ATTN_NO_MEMORY;
    if (surveying.chunks && survey->rows && survey->outputs && diagnosis->heads) {
        struct job job = {survey_chunk, &surveying, list_rows(problem, survey, surveying.chunks),
                          (double)rows * reference_cost_ns(problem, (double)problem->kv_rows)};
        status = pool_run(run->pool, &job, run->control);
        if (status == ATTN_OK)
            summarise(&surveying, job.tasks, diagnosis);
    }
    int64_t judged = 0;
    for (int64_t i = 0; i < survey->count; i++)
        if (!survey->rows[i].exempt)
            survey->rows[judged++] = survey->rows[i];
    survey->count = judged;
    free(surveying.chunks);
    return status;
}

void survey_free(struct survey *survey)
{
    free(survey->rows);
    free(survey->outputs);
}
