/* Replaces a diagnosis' fp8 and scaled tensors with f32 copies of what they stand for. */
#ifndef ATTN_WIDEN_H
#define ATTN_WIDEN_H

#include "core/problem/request.h"

enum { WIDENED = 4 }; /* q, k, v and the candidate */

struct wide_copy {
    struct view from, to, scales; /* `to` is owned; it has no data if the tensor stays as it is */
    struct extent shape;
    int64_t run[4]; /* how many neighbours along each axis share a scale */
};

struct widening {
    struct wide_copy copies[WIDENED];
    attn_dtype queries, candidate; /* as they were given */
    double bytes;
};

/* Points the request at the copies. Call widening_free afterwards, whatever it returns. */
attn_status widen_request(struct widening *widening, struct request *request, attn_error *error);

/* Writes them, which waits until the caller has seen what the plan will take. */
attn_status widening_fill(const struct widening *widening, struct control *control);
void widening_free(struct widening *widening);

#endif
