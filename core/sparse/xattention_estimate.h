/* XAttention's estimate of where attention's weight lies.
 *
 * With stride S, cell (r, c) stands for queries rS.. and keys cS.., S of each. Its score is the
 * mean of the S scores on its antidiagonal, which is one product of S queries, reversed, with S
 * keys. The scores of a row of cells go through a softmax, and a block's mass is the sum of its
 * cells. A cell's bias is the largest of its pairs'. That costs 1/2S of attention, and runs on the
 * same kernels. */
#ifndef ATTN_XATTENTION_ESTIMATE_H
#define ATTN_XATTENTION_ESTIMATE_H

#include "query_mask.h"

enum { ESTIMATE_ROWS = 256, MOST_CELL_WIDTH = 8 * ATTN_MAX_HEAD_DIM /* S times D */ };

/* The first key that a block row's last queries see. Behind padding that is the sink, whose weight
 * lies in one column, and so hardly shows on an antidiagonal. */
struct leading_key {
    int64_t key;
    double log_weights; /* the sum of its estimated log weight over `rows` rows of cells */
    int rows;
};

/* Some block rows of the query heads that read one key head. */
struct region {
    int64_t batch, kv_head;
    struct span block_rows;
    int64_t columns; /* key blocks */
    float *mass;     /* [block row][head of the group][column], the caller's; it starts at zero */
    struct leading_key *leading; /* [block row][head of the group], likewise */
    const struct view *peaks;    /* the mask's */
};

attn_status estimate_mass(const struct run *run, const struct region *region,
                          struct worker *worker);

#endif
