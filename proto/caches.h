/* The messages that manage caches. */
#ifndef PROTO_CACHES_H
#define PROTO_CACHES_H

#include "core/cache/prefixes.h"
#include "reply.h"

struct cache_request {
    struct cache_config *config;  /* for the caller to free */
    double ttl_s, sequence_ttl_s; /* 0: no expiry */
};

attn_status decode_cache(struct bytes body, struct cache_request *request, attn_error *error);

struct prompt_request {
    struct prompt prompt;
    bool replace; /* only when `matching` */
};

/* Call prompt_request_free afterwards, whatever it returns. */
attn_status decode_prompt(struct bytes body, bool matching, struct prompt_request *request,
                          attn_error *error);
void prompt_request_free(struct prompt_request *request);

/* Fills all of `fork` but `from`. */
attn_status decode_fork(struct bytes body, attn_fork *fork, attn_error *error);

/* A description of a cache is printed in pieces, since it may list any number of sequences.
 * `next` is the id after which the listing goes on, or -1. The name needs no escaping. */
bool print_cache_start(FILE *out, const char *name, const attn_cache *cache,
                       double ttl_s); /* false if memory ran out */
void print_sequence(FILE *out, bool first, int64_t id, const int64_t *lengths, int64_t layers);
void print_cache_end(FILE *out, int64_t next);

#endif
