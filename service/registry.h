/* The caches by their stored names, as owners.h has them, and their expiry. Its mutex is never held
 * while a cache is made or freed. */
#ifndef SERVICE_REGISTRY_H
#define SERVICE_REGISTRY_H

#include "owners.h"
#include "proto/caches.h"
#include "storage/storage.h"

struct named_cache {
    char name[sizeof(struct stored_name)];
    attn_cache *cache;
    _Atomic double ttl_s; /* 0: it never expires */
    int64_t last_used_ns;
    int holders; /* requests that use it; a deleted cache lives until the last is done */
    bool deleted;
    struct named_cache *next_expired;
};

struct registry {
    struct mutex mutex;
    void *by_name;               /* a tsearch tree */
    struct named_cache *expired; /* out of the tree, and soon to be freed */
    struct cache_manager *manager;
    struct owner owners;     /* the operator, and a list of the rest */
    struct storage *storage; /* NULL if caches end with the process */
};

/* Takes the caches of the data directory, if the settings name one. Call registry_close afterwards,
 * whatever it returns. */
attn_status registry_open(struct registry *registry, attn_engine *engine,
                          const struct storage_settings *settings, attn_error *error);

/* Once no request is left. It fails if something unsaved cannot be written. */
attn_status registry_close(struct registry *registry, attn_error *error);

/* The owner of a tenant's caches, which is made if need be. NULL if memory ran out. */
struct owner *registry_owner(struct registry *registry, const char *tenant);

/* Each of these two holds the cache on success. The first makes it, unless it exists as asked. */
attn_status registry_create(struct registry *registry, const char *name,
                            const struct cache_request *request, struct control *control,
                            struct named_cache **held, attn_error *error);
attn_status registry_hold(struct registry *registry, const char *name, struct control *control,
                          struct named_cache **held, attn_error *error);

/* When a held cache was last used, here or by another server, by now_ns. */
int64_t registry_used_ns(struct registry *registry, struct named_cache *held);

/* `used` restarts its idle time; a look at it does not. */
void registry_release(struct registry *registry, struct named_cache *held, bool used);

attn_status registry_delete(struct registry *registry, const char *name, struct control *control,
                            attn_error *error);

/* Holds the cache whose name follows `after`. NULL past the last. */
struct named_cache *registry_hold_next(struct registry *registry, const char *after);

/* Frees the caches and the sequences whose time is up. Gives the time, by now_ns, until which
 * no more will be, unless registry_create or registry_hold brings in a shorter time to live. */
int64_t registry_expire(struct registry *registry);

#endif
