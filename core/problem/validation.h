/* Turns a request into a problem, or names the rule that it breaks. */
#ifndef ATTN_VALIDATION_H
#define ATTN_VALIDATION_H

#include "problem.h"

/* Validation has two halves, between which a cache supplies the lengths that the masks must fit.
 * `geometry` is that cache's, or NULL. Call problem_free afterwards, whatever they return. */
attn_status problem_begin(struct problem *problem, const struct request *request,
                          const attn_cache_geometry *geometry, attn_error *error);
attn_status problem_complete(struct problem *problem, const struct request *request,
                             attn_outputs *outputs, attn_error *error);

#endif
