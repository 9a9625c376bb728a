/* From outputs and metrics to a reply's body.
 *
 * The buffer holds room for text, then the outputs that are sent raw, then the others. Outputs are
 * computed in place, and the text is put right in front of them, so raw ones are never copied. */
#ifndef PROTO_REPLY_H
#define PROTO_REPLY_H

#include "bytes.h"
#include "core/runtime/control.h"
#include "fields.h"
#include "safetensors.h"

enum { REPLY_HEADER_ROOM = 4096 }; /* for the text around the tensors, with the metrics */

struct reply {
    const struct call *call;
    struct control *control;
    enum encoding encoding;
    struct named_tensor tensors[MAX_CALL_OUTPUTS];
    const struct output_field *fields[MAX_CALL_OUTPUTS];
    enum output_form forms[MAX_CALL_OUTPUTS];
    int count;
    size_t room, raw_size;
};

/* The buffer that the call's reply needs, with these outputs; SIZE_MAX if that overflows. */
size_t reply_plan(struct reply *reply, const struct call *call, struct control *control,
                  enum encoding encoding, const attn_outputs *outputs);

/* Points the outputs into that buffer. */
void reply_place(struct reply *reply, attn_outputs *outputs, char *buffer);

/* Finishes the body, within the buffer. `metrics` is JSON text. No data if the
 * request has stopped. */
struct bytes reply_finish(const struct reply *reply, char *buffer, const char *metrics);

#endif
