/* The messages that manage caches, and the file format of an exported sequence. */
#ifndef PROTO_CACHES_H
#define PROTO_CACHES_H

#include "core/cache/design.h"
#include "reply.h"

/* `ttl_s` is 0 if the cache never expires. */
attn_status decode_cache(struct bytes body, struct cache_design *design, double *ttl_s,
                         attn_error *error);

/* Fills all of `fork` but `from`. */
attn_status decode_fork(struct bytes body, attn_fork *fork, attn_error *error);

/* A description of a cache is printed in pieces, since it may list any number of sequences.
 * `next` is the id after which the listing goes on, or -1. The name needs no escaping. */
void print_cache_start(FILE *out, const char *name, const attn_cache *cache, double ttl_s);
void print_sequence(FILE *out, bool first, int64_t id, const int64_t *lengths, int64_t layers);
void print_cache_end(FILE *out, int64_t next);

/* An export is written in place, like a reply: size, place, fill, finish. */
size_t sequence_file_bytes(const attn_sequence_data *data);
void sequence_file_place(attn_sequence_data *data, char *buffer);
struct bytes sequence_file_finish(const attn_sequence_data *data, char *buffer);

/* Points `data` into the file. */
attn_status sequence_file_read(struct bytes file, attn_sequence_data *data, attn_error *error);

#endif
