/* The passes that answer a problem: choose blocks, attend, verify, and while the accuracy budget
 * is missed, attend again with an approximation fewer. */
#ifndef ATTN_PASSES_H
#define ATTN_PASSES_H

#include "core/problem/run.h"

/* Fills the outputs, `block_mask` if it is present, and the metrics but for queue and compute time.
 */
attn_status passes_run(struct run *run, const struct options *options,
                       const attn_tensor *block_mask, struct metrics *metrics);

#endif
