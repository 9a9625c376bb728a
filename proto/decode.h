/* From a request's body to a call. */
#ifndef PROTO_DECODE_H
#define PROTO_DECODE_H

#include "bytes.h"
#include "fields.h"

/* A body is JSON text and then, maybe, raw tensors. */
struct framing {
    enum encoding encoding;
    size_t text_size; /* or ALL_TEXT */
};

#define ALL_TEXT SIZE_MAX

/* JSON or safetensors, by a body's first 8 bytes. */
struct framing framing_detect(struct bytes start);

/* Fails if the body starts like a format that people often send instead. */
attn_status framing_refuse_foreign(struct bytes start, attn_error *error);

/* v2, by the value of its length header, which may be NULL. */
attn_status framing_of_v2(struct framing *framing, const char *length, attn_error *error);

/* Raw tensors stay where they are, so the body must outlive the call. */
attn_status call_decode(struct call *call, struct framing framing, struct bytes body,
                        attn_error *error);

/* An upper bound on the memory that decoding a body takes. */
double decode_bound(struct framing framing, struct bytes body);

#endif
