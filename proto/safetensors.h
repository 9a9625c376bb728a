/* The safetensors format: an 8-byte length, a JSON header of that length, and the tensors' bytes.
 */
#ifndef PROTO_SAFETENSORS_H
#define PROTO_SAFETENSORS_H

#include "core/base/base.h"

#include <jansson.h>

enum { SAFETENSORS_MAX_HEADER = 1 << 20, SAFETENSORS_MAX_TENSORS = 24 };

struct named_tensor {
    const char *name;
    attn_tensor tensor;
};

/* An opened file. Its tensors point into the caller's bytes, and its names into `header`. */
struct safetensors {
    json_t *header;
    struct named_tensor tensors[SAFETENSORS_MAX_TENSORS];
    int count;
};

/* Whether a body that starts with these bytes is safetensors. No JSON text has zero bytes. */
bool safetensors_detect(const char *start, size_t size);

/* Where the tensors' bytes begin, by the first 8 bytes of a detected file. */
size_t safetensors_data_offset(const char *start);

/* Vets each tensor's name before its entry is read. */
typedef attn_status name_check(const void *context, const char *name, attn_error *error);

/* Call safetensors_close afterwards, whatever it returns. */
attn_status safetensors_open(struct safetensors *file, char *bytes, size_t size, name_check *check,
                             const void *context, attn_error *error);
void safetensors_close(struct safetensors *file);

/* NULL if the file has no such entry. */
const json_t *safetensors_metadata(const struct safetensors *file, const char *key);

/* Writes a header that ends at `data`, from where the tensors lie end to end.
 * There must be `room` bytes before it. `metadata` holds keys and values by turns, up to a NULL;
 * they are the server's own ASCII. Returns the file's start. */
char *safetensors_write_header(char *data, const struct named_tensor *tensors, int count,
                               const char *const metadata[], size_t room);

#endif
