/* Counts what a run covered: tokens, bytes and blocks. */
#ifndef ATTN_CENSUS_H
#define ATTN_CENSUS_H

#include "loop.h"

/* Fills the counts in `metrics`, and `block_mask` if it is present. */
void census_take(const struct run *run, attn_metrics *metrics, const attn_tensor *block_mask);

#endif
