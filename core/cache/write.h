/* Puts a call's tensors into the form that its cache holds. */
#ifndef ATTN_WRITE_H
#define ATTN_WRITE_H

#include "cached_call.h"
#include "core/problem/metrics.h"
#include "core/problem/run.h"

/* Writes k and v into the updates. If the format rotates keys, it also points the problem at
 * rotated queries. Sets `error` only for ATTN_INVALID. */
attn_status cached_call_write(struct cached_call *call, struct problem *problem,
                              const struct run *run, struct metrics *metrics, attn_error *error);

#endif
