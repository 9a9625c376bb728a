/* The KServe Open Inference Protocol, with Triton's binary extension.
 *
 * A body is a JSON object and then the bytes of the tensors that it gives a `binary_data_size`.
 * An HTTP header tells where the one ends and the others begin. */
#ifndef PROTO_V2_H
#define PROTO_V2_H

#include "bytes.h"
#include "fields.h"

struct reply;

#define V2_LENGTH_HEADER "Inference-Header-Content-Length"
#define V2_MODEL_VERSION "1"

enum { V2_MAX_MODEL_NAME = 128 };

/* ---- v2_models.c ---- */

/* Gives a fresh call its model, and the options that the name carries. The name must outlive it. */
attn_status v2_select_model(struct call *call, const char *name, attn_error *error);

/* NULL if memory ran out. */
json_t *v2_server_metadata(void);
json_t *v2_model_metadata(const struct call *call);
json_t *v2_model_config(const struct call *call);

const char *v2_datatype(attn_dtype dtype);

/* ---- v2_request.c ---- */

/* Binary tensors stay in `data`. */
attn_status v2_decode(struct call *call, struct bytes text, struct bytes data, attn_error *error);

/* ---- v2_reply.c ---- */

/* Writes the JSON part of a reply, and returns its end. */
char *v2_write_reply(char *text, const struct reply *reply, const char *metrics);

/* NULL if memory ran out; the text below then serves. */
json_t *v2_error(const attn_error *error);

#define V2_NO_MEMORY "{\"error\":\"out of memory\"}\n"

#endif
