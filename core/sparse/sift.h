/* sparse=sketch: finds the keys that matter to a decode step, from the sketches of a cache. */
#ifndef ATTN_SIFT_H
#define ATTN_SIFT_H

#include "core/problem/run.h"

attn_status sift_check(const struct problem *problem, attn_error *error);

/* The memory that sift_keys takes. */
double sift_bytes(const struct problem *problem);

/* Gives a sieve for each sequence, or NULL if none would gain. Call sieves_free afterwards,
 * whatever it returns. */
attn_status sift_keys(struct run *run, struct sieve **sieves);
void sieves_free(struct sieve *sieves, int64_t count);

#endif
