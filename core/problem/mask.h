/* Dense masks, read a key tile at a time, and their summary.
 *
 * One pass over the mask sorts its cells, of CELL_ROWS queries by KEY_TILE keys, into those that
 * hide everything, those that change nothing, and the rest. Only the rest are read again. */
#ifndef ATTN_MASK_H
#define ATTN_MASK_H

#include "core/runtime/pool.h"
#include "problem.h"

enum { CELL_ROWS = 16 };

/* What a region of the score matrix holds. */
enum content { SOME_VISIBLE = 1, SOME_HIDDEN = 2, SOME_BIASED = 4 };

/* Fills `summary`: a view of one byte of `enum content` for each cell. The caller frees its data.
 * Without a mask, the view is absent. */
attn_status mask_summarise(const struct problem *problem, struct pool *pool,
                           struct control *control, struct view *summary);

/* The same, for a problem with a mask, into the caller's memory of this many bytes. */
size_t mask_summary_bytes(const struct problem *problem);
attn_status mask_summarise_into(const struct problem *problem, struct pool *pool,
                                struct control *control, uint8_t *cells, struct view *summary);

/* Bit j is set if the mask's `row` lets key first + j through, for j < count <= KEY_TILE. */
uint64_t mask_visible(const struct view *mask, const char *row, int64_t first, int count);

/* The same keys' entries of a float mask, as f32. */
void mask_bias(const struct view *mask, const char *row, int64_t first, int count,
               const struct row_ops *ops, float *bias);

/* The same as mask_visible, from a row of the block mask. */
uint64_t blocks_visible(const struct problem *problem, const char *row, int64_t first, int count);

/* Bool and integer masks hold 0 or 1, so an element's lowest byte decides. */
static inline bool block_kept(const struct view *block_mask, const char *row, int64_t block)
{
    return row[block * block_mask->stride[3]] != 0;
}

#endif
