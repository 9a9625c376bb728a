/* Attention in f64: the oracle for `verify`, and the path for rows that f32 cannot serve. */
#ifndef ATTN_REFERENCE_H
#define ATTN_REFERENCE_H

#include "core/problem/problem.h"
#include "core/runtime/pool.h"

enum { REFERENCE_ROWS = 64 };

/* Over the keys that a row sees. */
struct logit_range {
    double min, max;
    double largest_product; /* the magnitude of a score before the scale */
};

struct reference {
    double *output; /* [rows][value_dim], the caller's */
    double lse[REFERENCE_ROWS];
    struct logit_range range[REFERENCE_ROWS];
    int64_t pairs; /* visible */
};

/* Computes up to REFERENCE_ROWS unpadded rows that read the same key head.
 * False if the request has stopped. */
bool reference_rows(const struct problem *problem, const struct row_ops *ops, int64_t batch,
                    const struct row_id *ids, int rows, struct worker *worker,
                    struct reference *result);

/* Of one row that sees this many keys. */
static inline double reference_cost_ns(const struct problem *problem, double keys)
{
    return (keys + 8) * (8 + 0.04 * (problem->head_dim + problem->value_dim));
}

#endif
