/* From outputs and metrics to a reply's body.
 *
 * The outputs are placed in the reply's buffer before they are computed, behind room for a header,
 * so a binary reply is never copied. */
#ifndef PROTO_REPLY_H
#define PROTO_REPLY_H

#include "fields.h"
#include "safetensors.h"

#include <stdio.h>

enum { REPLY_HEADER_ROOM = 4096 };

struct reply {
    enum encoding encoding;
    bool base64;
    struct named_tensor tensors[3];
    int count;
};

struct bytes {
    char *data;
    size_t size;
};

/* Closes a stream from open_memstream into `text`, and returns that; no data if any write failed.
 */
struct bytes close_text(FILE *stream, const struct bytes *text);

/* The buffer that a reply with these outputs needs; SIZE_MAX if that overflows. */
size_t reply_plan(struct reply *reply, const attn_outputs *outputs, enum encoding encoding,
                  bool base64);

/* Points the outputs into that buffer. */
void reply_place(struct reply *reply, attn_outputs *outputs, char *buffer);

/* Finishes the body, within the buffer. `metrics` is JSON text. No data if memory ran out. */
struct bytes reply_finish(const struct reply *reply, char *buffer, const char *metrics);

#endif
