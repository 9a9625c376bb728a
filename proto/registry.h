/* The caches by name, and their expiry. Its lock is never held while a cache is made or freed. */
#ifndef PROTO_REGISTRY_H
#define PROTO_REGISTRY_H

#include "caches.h"

#include <pthread.h>

enum { MAX_NAME_LENGTH = 128 };

struct named_cache {
    char name[MAX_NAME_LENGTH + 1];
    attn_cache *cache;
    _Atomic double ttl_s; /* 0: it never expires */
    int64_t last_used_ns;
    int holders; /* requests that use it; a deleted cache lives until the last is done */
    bool deleted;
    struct named_cache *next_expired;
};

struct shelf;

/* Where caches outlive the process. keep/shelf.h says what each function does. */
struct archive {
    struct shelf *shelf; /* or NULL, if nowhere */
    attn_status (*attach)(struct shelf *shelf, attn_cache *cache, const char *name, double ttl_s,
                          attn_error *error);
    attn_status (*define)(attn_cache *cache, double ttl_s, attn_error *error);
    attn_status (*drop)(attn_cache *cache, bool everywhere, struct control *control,
                        attn_error *error);
    attn_status (*adopt)(struct shelf *shelf, const char *name, bool needed, attn_cache **cache,
                         double *ttl_s, struct control *control, attn_error *error);
};

struct registry {
    pthread_mutex_t lock;
    void *by_name;               /* a tsearch tree */
    struct named_cache *expired; /* out of the tree, and soon to be freed */
    struct store *store;
    struct archive archive;
};

void registry_init(struct registry *registry, attn_engine *engine);

/* Takes a cache that the archive held at start-up. `context` is the registry. */
attn_status registry_restore(void *context, const char *name, attn_cache *cache, double ttl_s,
                             attn_error *error);

/* Once no request is left. */
void registry_free(struct registry *registry);

/* Each of these two holds the cache on success. The first makes it, unless it exists as asked. */
attn_status registry_create(struct registry *registry, const char *name,
                            const struct cache_request *request, struct control *control,
                            struct named_cache **held, attn_error *error);
attn_status registry_hold(struct registry *registry, const char *name, struct control *control,
                          struct named_cache **held, attn_error *error);

/* `used` restarts its idle time; a look at it does not. */
void registry_release(struct registry *registry, struct named_cache *held, bool used);

attn_status registry_delete(struct registry *registry, const char *name, struct control *control,
                            attn_error *error);

/* Holds the cache whose name follows `after`. NULL past the last. */
struct named_cache *registry_hold_next(struct registry *registry, const char *after);

/* Frees the caches and the sequences whose time is up. */
void registry_expire(struct registry *registry);

#endif
