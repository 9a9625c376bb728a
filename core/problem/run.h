/* One pass over a problem: what every stage of it needs. */
#ifndef ATTN_RUN_H
#define ATTN_RUN_H

#include "core/base/buffer.h"
#include "core/kernels/backend.h"
#include "core/runtime/pool.h"
#include "metrics.h"
#include "problem.h"

/* What a run did. */
struct tally {
    _Atomic int64_t pairs; /* visible query-key pairs */
    _Atomic int64_t rows_redone;
    _Atomic int64_t nonfinite;
    /* Of its last pass: */
    attn_dtype precision; /* the narrowest that ran */
    const char *kernel;   /* the one that computed most pairs */
};

/* What --max-gflop counts for a query-key pair: exponentials and f64 count for what they cost. */
static inline double pair_flops(const struct problem *problem, bool exact)
{
    enum { EXP_FLOPS = 128, F64_FACTOR = 10 };
    return (2.0 * (problem->head_dim + problem->value_dim) + EXP_FLOPS) * (exact ? F64_FACTOR : 1);
}

/* The memory of a schedule. A caller that keeps it between runs spares them all allocation. */
struct workspace {
    struct growing_buffer cuts, lists, results;
};

static inline void workspace_free(struct workspace *workspace)
{
    buffer_free(&workspace->cuts);
    buffer_free(&workspace->lists);
    buffer_free(&workspace->results);
}

struct run {
    const struct problem *problem;
    const struct backend *backend;
    struct pool *pool;
    int threads;
    struct control *control;
    struct view summary; /* of the mask */
    struct tally tally;
    struct workspace *workspace; /* or NULL */
};

#endif
