/* An attention call's hold on a cache.
 *
 * New tokens go where no reader looks: past the end of a page that the sequence alone owns, or into
 * fresh pages. The call attends over that draft, and only a commit, which cannot fail, makes it
 * the sequence's history. So a call that fails, for whatever reason, has changed nothing. */
#ifndef ATTN_TRANSACTION_H
#define ATTN_TRANSACTION_H

#include "cache.h"
#include "core/problem/problem.h"

/* One sequence of the batch. */
struct draft {
    struct stored_sequence *sequence;
    int64_t id, position, rows; /* `rows` new tokens stand from `position` on */
    struct page_list pages;
    struct history larger; /* a page table for the commit, if the present one is too small */
};

struct transaction {
    attn_cache *cache; /* NULL: the call has none, and every function below does nothing */
    int64_t layer, batch;
    bool writes, claimed, committed;
    struct claim claim;
    int64_t *sorted_ids;
    struct draft *drafts;
    struct view incoming[2]; /* by side */
    float *rotated_queries;
};

/* Claims the sequences, sets pages aside, and makes `problem` read them instead of k and v.
 * Call transaction_close afterwards, whatever it returns. */
attn_status transaction_open(struct transaction *transaction, const attn_request *request,
                             struct problem *problem, struct control *control, attn_error *error);
void transaction_commit(struct transaction *transaction);
void transaction_close(struct transaction *transaction);

#endif
