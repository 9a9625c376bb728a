/* From a request's body to a call. */
#ifndef PROTO_DECODE_H
#define PROTO_DECODE_H

#include "fields.h"

/* Takes JSON or safetensors. Binary tensors stay where they are, so the body must outlive the call.
 */
attn_status call_decode(struct call *call, char *body, size_t size, attn_error *error);

/* An upper bound on the memory that decoding a body takes. */
double decode_bound(const char *body, size_t size);

#endif
