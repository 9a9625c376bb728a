/* Puts a call's tensors into the form that its cache holds. */
#ifndef ATTN_WRITE_H
#define ATTN_WRITE_H

#include "core/problem/run.h"
#include "transaction.h"

/* Writes k and v into the drafts. For an int8 cache, also points the problem at rotated queries.
 * Sets `error` only for ATTN_INVALID. */
attn_status transaction_write(struct transaction *transaction, struct problem *problem,
                              const struct run *run, attn_error *error);

#endif
