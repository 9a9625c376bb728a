/* Tensors as JSON: nested arrays, or objects with a dtype, a shape and `data` or `base64`. */
#ifndef PROTO_JSON_TENSOR_H
#define PROTO_JSON_TENSOR_H

#include "core/runtime/control.h"
#include "fields.h"

/* Reads a tensor in any of those forms into memory that the call owns. */
attn_status json_tensor_read(struct call *call, const struct tensor_field *field, json_t *value,
                             attn_error *error);

/* Reads flat or nested `data` into a tensor of the call whose dtype and shape are set. */
attn_status json_tensor_fill(struct call *call, const struct tensor_field *field,
                             const json_t *data, attn_error *error);

/* The most bytes that json_data_write can write. */
size_t json_data_bound(const attn_tensor *tensor, bool base64);

/* Writes the members `"shape":[...],"data":[...]`, or with `"base64"`. Returns the end. Printing
 * numbers is slow, so it stops short if `control` says so. */
char *json_data_write(char *text, const attn_tensor *tensor, bool base64, struct control *control);

#endif
