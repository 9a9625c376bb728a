/* Reads q, k and v, and where each sequence lies in them: padded, packed or in pages. */
#ifndef ATTN_OPERANDS_H
#define ATTN_OPERANDS_H

#include "problem.h"

/* Fills the problem's sizes, views, lengths and source. `geometry` is its cache's, or NULL. */
attn_status operands_read(struct problem *problem, const struct request *request,
                          const attn_cache_geometry *geometry, attn_error *error);

#endif
