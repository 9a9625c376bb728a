/* Counts what a run covered: tokens, bytes and blocks. */
#ifndef ATTN_COVERAGE_H
#define ATTN_COVERAGE_H

#include "core/problem/run.h"

/* Fills the counts in `metrics`, and `block_mask` if it is present. */
attn_status coverage_count(const struct run *run, struct metrics *metrics,
                           const attn_tensor *block_mask);

#endif
