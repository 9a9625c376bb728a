/* The first step of a diagnosis: every row of the candidate against the f64 reference. */
#ifndef ATTN_SURVEY_H
#define ATTN_SURVEY_H

#include "core/base/error_stats.h"
#include "core/problem/run.h"

/* An unpadded query row, and how wrong it is. */
struct row_report {
    int64_t batch;
    struct row_id id;
    double error, energy; /* squared norms; the error is infinite if only one side is finite */
    bool exempt;          /* it is not judged, and survey_run leaves it out */
};

struct survey {
    struct row_report *rows; /* the caller frees it */
    int64_t count;
};

/* Takes the candidate as the problem's output. Fills the diagnosis' accuracy, heads and inputs. */
attn_status survey_run(const struct run *run, struct survey *survey, attn_diagnosis *diagnosis);

attn_comparison comparison_of(const struct error_stats *stats);

#endif
