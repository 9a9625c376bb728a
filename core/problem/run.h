/* One pass over a problem: what every stage of it needs. */
#ifndef ATTN_RUN_H
#define ATTN_RUN_H

#include "core/runtime/pool.h"
#include "problem.h"

/* What a run did. */
struct tally {
    _Atomic int64_t pairs; /* visible query-key pairs */
    _Atomic int64_t rows_redone;
    _Atomic int64_t nonfinite;
    attn_dtype precision;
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
