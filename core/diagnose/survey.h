/* The first step of a diagnosis: every row of the candidate against the f64 reference. */
#ifndef ATTN_SURVEY_H
#define ATTN_SURVEY_H

#include "core/base/error_stats.h"
#include "core/problem/run.h"
#include "core/reference/reference.h"

/* An unpadded query row, and how wrong it is. */
struct row_report {
    int64_t batch;
    struct row_id id;
    double error, energy; /* squared norms; the error is infinite if only one side is finite */
    int64_t number;       /* among all rows */
    bool exempt;          /* it is not judged, and survey_run leaves it out */
    bool zero;            /* the candidate is */
    struct logit_range logits;
    double lse;
};

struct survey {
    struct row_report *rows;
    int64_t count;
    float *outputs; /* the right ones, [number][value_dim] */
};

/* Takes the candidate as the problem's output. Fills the diagnosis' accuracy, heads and inputs.
 * Call survey_free afterwards, whatever it returns. */
attn_status survey_run(const struct run *run, struct survey *survey, attn_diagnosis *diagnosis);
void survey_free(struct survey *survey);

static inline void survey_candidate(const struct run *run, const struct row_report *row, double *to)
{
    struct rows one =
        view_one_row(&run->problem->output, row->batch, row->id, run->problem->value_dim);
    run->backend->ops->to_f64(to, &one);
}

attn_comparison comparison_of(const struct error_stats *stats);

#endif
