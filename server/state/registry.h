/* The caches by name, and their expiry. */
#ifndef SERVER_REGISTRY_H
#define SERVER_REGISTRY_H

#include "core/cache/design.h"

#include <pthread.h>
#include <sys/queue.h>

enum { MAX_NAME_LENGTH = 128 };

struct named_cache {
    char name[MAX_NAME_LENGTH + 1];
    attn_cache *cache;
    _Atomic double ttl_s; /* 0: it never expires */
    int64_t last_used_ns;
    int holders; /* requests that use it; a deleted cache lives until the last is done */
    bool deleted;
    LIST_ENTRY(named_cache) link;
};

struct registry {
    pthread_mutex_t lock;
    void *by_name; /* a tsearch tree */
    LIST_HEAD(, named_cache) all;
};

#define REGISTRY_INIT                                                                              \
    {                                                                                              \
        .lock = PTHREAD_MUTEX_INITIALIZER                                                          \
    }

/* Each of these two holds the cache on success. The first makes it, unless it exists as asked. */
attn_status registry_create(struct registry *registry, attn_engine *engine, const char *name,
                            const struct cache_design *design, double ttl_s,
                            struct named_cache **held, attn_error *error);
attn_status registry_hold(struct registry *registry, const char *name, struct named_cache **held,
                          attn_error *error);

/* `used` restarts its idle time; a look at it does not. */
void registry_release(struct registry *registry, struct named_cache *held, bool used);

attn_status registry_delete(struct registry *registry, const char *name, attn_error *error);

/* Holds the cache whose name follows `after`. NULL past the last. */
struct named_cache *registry_hold_next(struct registry *registry, const char *after);

void registry_expire(struct registry *registry);
void registry_clear(struct registry *registry);

#endif
