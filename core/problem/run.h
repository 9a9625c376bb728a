/* One pass over a problem: what every stage of it needs. */
#ifndef ATTN_RUN_H
#define ATTN_RUN_H

#include "core/kernels/backend.h"
#include "core/runtime/pool.h"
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

struct run {
    const struct problem *problem;
    const struct backend *backend;
    struct pool *pool;
    int threads;
    struct control *control;
    struct view summary; /* of the mask */
    struct tally tally;
};

#endif
