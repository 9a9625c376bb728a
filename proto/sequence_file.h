/* An exported sequence as a safetensors file. */
#ifndef PROTO_SEQUENCE_FILE_H
#define PROTO_SEQUENCE_FILE_H

#include "reply.h"

/* An export is written in place, like a reply: size, place, fill, finish. */
size_t sequence_file_bytes(const attn_sequence_data *data);
void sequence_file_place(attn_sequence_data *data, char *buffer);
struct bytes sequence_file_finish(const attn_sequence_data *data, char *buffer);

/* Points `data` into the file. */
attn_status sequence_file_read(struct bytes file, attn_sequence_data *data, attn_error *error);

#endif
