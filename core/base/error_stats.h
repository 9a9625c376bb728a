/* Running statistics of a candidate against a reference, which can be merged.
 *
 * They are centred, so a large common offset does not cancel the correlation away, and kept in
 * long double, so the squares of f64 values do not overflow. */
#ifndef ATTN_ERROR_STATS_H
#define ATTN_ERROR_STATS_H

#include "base.h"

struct error_stats {
    int64_t count;     /* pairs of finite values; nothing below counts any other */
    int64_t nonfinite; /* pairs with a side that is not finite */
    int64_t candidate_nonfinite;
    int64_t mismatched;                     /* of those, pairs whose sides differ */
    long double mean_x, mean_y, xx, yy, xy; /* x is the candidate; xx, yy and xy are centred sums */
    long double error;                      /* sum of (x - y)^2 */
    double max_abs;
};

void error_stats_add(struct error_stats *stats, const double *candidate, const double *reference,
                     int count);
void error_stats_merge(struct error_stats *into, const struct error_stats *other);

/* The sum of the squares of the reference. */
long double error_stats_energy(const struct error_stats *stats);

double error_stats_pcc(const struct error_stats *stats); /* NaN where undefined */
double error_stats_rel_l2(const struct error_stats *stats);
double error_stats_max_abs(const struct error_stats *stats);

#endif
