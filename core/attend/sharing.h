/* Finds the runs of keys that several sequences of a batch hold in the same memory, as forks of one
 * prompt do. They form a tree: all may share a system prompt, and some a document after it. */
#ifndef ATTN_SHARING_H
#define ATTN_SHARING_H

#include "core/problem/problem.h"

struct shared_run {
    int64_t *members; /* sequences of the batch */
    int64_t count;
    struct span keys; /* whole tiles */
};

struct sharing {
    struct shared_run *runs; /* a run comes before those that continue it */
    int64_t count;
};

/* Looks among the sequences with at most `most_rows` queries for a key head.
 * Call sharing_free afterwards, whatever it returns. */
attn_status sharing_find(struct sharing *sharing, const struct problem *problem, int64_t most_rows);
void sharing_free(struct sharing *sharing);

#endif
