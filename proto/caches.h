/* The messages that manage caches. A `root` of NULL stands for an empty body. */
#ifndef PROTO_CACHES_H
#define PROTO_CACHES_H

#include "core/cache/prefixes.h"
#include "reply.h"

struct cache_request {
    struct cache_config *config;  /* for the caller to free */
    double ttl_s, sequence_ttl_s; /* 0: no expiry */
};

attn_status decode_cache(json_t *root, struct cache_request *request, attn_error *error);

/* `replace` is NULL where the message has no such member. The tokens are freed with `owner`. */
attn_status decode_prompt(json_t *root, struct prompt *prompt, bool *replace, struct call *owner,
                          attn_error *error);

/* Fills all of `fork` but `from`. */
attn_status decode_fork(json_t *root, attn_fork *fork, attn_error *error);
attn_status decode_save(json_t *root, bool *replace, attn_error *error);

/* An id that is too large for any sequence saturates, and is left for the cache to refuse. */
attn_status decode_sequence_id(const char *text, const char *field, int64_t *id, attn_error *error);

/* A description of a cache is printed in pieces, since it may list any number of sequences.
 * `next` is the id after which the listing goes on, or -1. The name needs no escaping. */
bool print_cache_start(FILE *out, const char *name, const attn_cache *cache, double ttl_s,
                       int64_t used_ns); /* false if memory ran out */
void print_sequence(FILE *out, bool first, int64_t id, const int64_t *lengths, int64_t layers,
                    struct sequence_usage usage);
void print_cache_end(FILE *out, int64_t next);

#endif
