/* Measures the output, as it was written, against the f64 reference. */
#ifndef ATTN_VERIFY_H
#define ATTN_VERIFY_H

#include "core/base/error_stats.h"
#include "core/problem/run.h"

/* What the checked rows of some heads show. */
struct checked_rows {
    struct error_stats output;
    struct error_stats floor; /* with a budget: of the reference, rounded to the output's dtype */
    /* Sums over rows of products of a row's squared error e and squared norm y, for
     * sampling_margin. */
    long double ee, ey, yy;
};

struct verification {
    bool full;
    int round; /* each round has another sample */
    /* With a budget: [batch * q_heads]. A full check keeps the entries of heads that the problem
     * leaves out. */
    struct checked_rows *heads;
    /* Results. */
    struct checked_rows overall;
    int64_t rows_checked, rows_total;
};

/* Checks every row if `full` is set or the problem is small, else a sample. */
attn_status verify_run(const struct run *run, struct verification *verification);

/* The i-th of `sampled` rows, spread evenly over `total`. */
int64_t stratified_row(int64_t total, int64_t sampled, int64_t i, int round);

/* A factor on the squared error that a sample shows, beyond which the true one is unlikely to lie.
 */
double sampling_margin(const struct checked_rows *checked);

#endif
