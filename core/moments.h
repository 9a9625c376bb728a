/* Running statistics of a candidate against a reference, which can be merged.
 *
 * They are centred, so a large common offset does not cancel the correlation away, and kept in
 * long double, so the squares of f64 values do not overflow. */
#ifndef ATTN_MOMENTS_H
#define ATTN_MOMENTS_H

#include "base.h"

struct moments {
    int64_t count;     /* pairs of finite values; nothing below counts any other */
    int64_t nonfinite; /* pairs with a side that is not finite */
    int64_t candidate_nonfinite;
    int64_t mismatched;                     /* of those, pairs whose sides differ */
    long double mean_x, mean_y, xx, yy, xy; /* x is the candidate; xx, yy and xy are centred sums */
    long double error;                      /* sum of (x - y)^2 */
    double max_abs;
};

void moments_add(struct moments *moments, const double *candidate, const double *reference,
                 int count);
void moments_merge(struct moments *into, const struct moments *other);

/* The sum of the squares of the reference. */
long double moments_energy(const struct moments *moments);

double moments_pcc(const struct moments *moments); /* NaN where undefined */
double moments_rel_l2(const struct moments *moments);
double moments_max_abs(const struct moments *moments);

#endif
