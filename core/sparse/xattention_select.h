/* XAttention: chooses the blocks that hold most of each block row's estimated weight. */
#ifndef ATTN_XATTENTION_SELECT_H
#define ATTN_XATTENTION_SELECT_H

#include "core/problem/run.h"

/* Whether the options and the sizes allow a choice of blocks. */
attn_status select_check(const struct problem *problem, attn_error *error);

/* Makes `blocks` a bool tensor [batch, q_heads, block rows, block columns] whose data the caller
 * frees. It stays absent if the estimate would pay for no sequence. */
attn_status select_blocks(const struct run *run, attn_tensor *blocks);

/* Makes one head dense again, as far as the client's own block mask allows. */
void select_everything(const struct problem *problem, const attn_tensor *blocks, int64_t batch,
                       int64_t head);

#endif
