/* The messages that manage caches, and the file format of an exported sequence. */
#ifndef PROTO_CACHES_H
#define PROTO_CACHES_H

#include "reply.h"

/* `ttl_s` is 0 if the cache never expires. */
attn_status decode_cache(struct bytes body, attn_cache_geometry *geometry, double *ttl_s,
                         attn_error *error);

/* Fills all of `fork` but `from`. */
attn_status decode_fork(struct bytes body, attn_fork *fork, attn_error *error);

/* NULL if memory ran out. */
json_t *encode_cache(const char *name, attn_cache *cache, double ttl_s);

/* An export is written in place, like a reply: size, place, fill, finish. */
size_t sequence_file_bytes(const attn_sequence_data *data);
void sequence_file_place(attn_sequence_data *data, char *buffer);
struct bytes sequence_file_finish(const attn_sequence_data *data, char *buffer);

/* Points `data` into the file. */
attn_status sequence_file_read(struct bytes file, attn_sequence_data *data, attn_error *error);

#endif
