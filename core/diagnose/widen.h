/* Replaces a diagnosis' fp8 and scaled tensors with f32 copies of what they stand for. */
#ifndef ATTN_WIDEN_H
#define ATTN_WIDEN_H

#include "core/problem/request.h"

enum { WIDENED = 4 }; /* q, k, v and the candidate */

struct widening {
    void *copies[WIDENED];
    attn_dtype queries, candidate; /* as they were given */
    double bytes;
};

/* Call widening_free afterwards, whatever it returns. */
attn_status widen_request(struct widening *widening, struct request *request, attn_error *error);
void widening_free(struct widening *widening);

#endif
