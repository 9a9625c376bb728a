/* The attention loop: tiled online softmax, for every option and every backend. */
#ifndef ATTN_LOOP_H
#define ATTN_LOOP_H

#include "pool.h"
#include "problem.h"

/* What a run did. */
struct tally {
    _Atomic int64_t pairs; /* visible query-key pairs */
    _Atomic int64_t rows_redone;
    _Atomic int64_t nonfinite;
    attn_dtype precision;
};

/* One pass over a problem: what every stage of it needs. */
struct run {
    const struct problem *problem;
    const struct backend *backend;
    struct pool *pool;
    int threads;
    struct control *control;
    struct view summary; /* of the mask */
    struct tally tally;
};

/* Writes the problem's output and lse. */
attn_status loop_run(struct run *run);

#endif
