/* Keys and values in a caller's own pages, which block_table assigns to sequences. */
#ifndef ATTN_PAGES_H
#define ATTN_PAGES_H

#include "problem.h"

/* Checks that the request's other tensors suit a block_table. */
attn_status pages_check(const struct request *request, attn_error *error);

/* Turns the problem's kv_rows from a page's size into the most that the table could address. */
attn_status pages_size(struct problem *problem, const attn_tensor *table, attn_error *error);

/* Once the lengths are known: copies the entries in use, and makes the pages the source of keys. */
attn_status pages_open(struct problem *problem, const attn_tensor *table, int64_t page_count,
                       attn_error *error);

/* The row of k or v that holds a sequence's token, which must lie in one of its pages. */
static inline char *paged_row(const struct problem *problem, const struct view *pool, int64_t batch,
                              int64_t kv_head, int64_t token)
{
    const struct block_table *pages = &problem->pages;
    return view_row(pool, pages->entries[batch * pages->width + token / pages->page_rows], kv_head,
                    token % pages->page_rows);
}

#endif
