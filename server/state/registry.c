#include "registry.h"

#include "core/api/engine.h"
#include "core/cache/cache.h"

#include "core/base/tree.h"
#include "proto/values.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

/* A named_cache starts with its name, so a name alone serves as a key. */
static int compare_names(const void *a, const void *b)
{
    return strcmp(a, b);
}

static void destroy(struct named_cache *entry)
{
    attn_cache_destroy(entry->cache);
    free(entry);
}

static void withdraw(struct registry *registry, struct named_cache *entry)
{
    tdelete(entry, &registry->by_name, compare_names);
    LIST_REMOVE(entry, link);
    entry->deleted = true;
    if (entry->holders == 0)
        destroy(entry);
}

static bool has_expired(const struct named_cache *entry)
{
    return entry->holders == 0 && entry->ttl_s &&
           ms_since(entry->last_used_ns) > entry->ttl_s * 1e3;
}

static struct named_cache *find(struct registry *registry, const char *name)
{
    struct named_cache **node = tfind(name, &registry->by_name, compare_names),
                       *entry = node ? *node : NULL;
    if (!entry || !has_expired(entry))
        return entry;
    withdraw(registry, entry);
    return NULL;
}

static attn_status not_found(const char *name, attn_error *error)
{
    return attn_fail(error, ATTN_NOT_FOUND, "name",
                     "there is no cache '%s'; it may have expired, or the server restarted", name);
}

static attn_status check_name(const char *name, attn_error *error)
{
    if (strlen(name) <= MAX_NAME_LENGTH && !name[strspn(name, NAME_CHARACTERS)])
        return ATTN_OK;
    return attn_fail(
        error, ATTN_INVALID, "name",
        "the cache's name is '%s', but must be at most %d of A-Z, a-z, 0-9, '.', '_' and '-'", name,
        MAX_NAME_LENGTH);
}

static attn_status check_same(const struct named_cache *entry, const struct cache_design *design,
                              attn_error *error)
{
    const attn_cache_geometry has = attn_cache_describe(entry->cache), *asked = &design->geometry;
    bool sketch = cache_design(entry->cache).sketch;
    if (has.layers == asked->layers && has.kv_heads == asked->kv_heads &&
        has.head_dim == asked->head_dim && has.value_dim == asked->value_dim &&
        has.dtype == asked->dtype && sketch == design->sketch)
        return ATTN_OK;
    return attn_fail(error, ATTN_CONFLICT, "name",
                     "cache '%s' exists with another geometry: layers %" PRId64
                     ", kv_heads %" PRId64 ", head_dim %" PRId64 ", value_dim %" PRId64
                     ", dtype %s, sketch %s",
                     entry->name, has.layers, has.kv_heads, has.head_dim, has.value_dim,
                     attn_dtype_name(has.dtype), sketch ? "true" : "false");
}

static attn_status add(struct registry *registry, attn_engine *engine, const char *name,
                       const struct cache_design *design, struct named_cache **added,
                       attn_error *error)
{
    struct named_cache *entry = calloc(1, sizeof *entry);
    if (!entry)
        return out_of_memory(error);
    memcpy(entry->name, name, strlen(name) + 1);
    attn_status status = cache_create(&engine->store, design, &entry->cache, error);
    if (status == ATTN_OK && !tsearch(entry, &registry->by_name, compare_names))
        status = out_of_memory(error);
    if (status != ATTN_OK) {
        destroy(entry);
        return status;
    }
    LIST_INSERT_HEAD(&registry->all, entry, link);
    *added = entry;
    return ATTN_OK;
}

attn_status registry_create(struct registry *registry, attn_engine *engine, const char *name,
                            const struct cache_design *design, double ttl_s,
                            struct named_cache **held, attn_error *error)
{
    TRY(check_name(name, error));
    pthread_mutex_lock(&registry->lock);
    struct named_cache *entry = find(registry, name);
    attn_status status = entry ? check_same(entry, design, error)
                               : add(registry, engine, name, design, &entry, error);
    if (status == ATTN_OK) {
        entry->ttl_s = ttl_s;
        entry->holders++;
        *held = entry;
    }
    pthread_mutex_unlock(&registry->lock);
    return status;
}

attn_status registry_hold(struct registry *registry, const char *name, struct named_cache **held,
                          attn_error *error)
{
    pthread_mutex_lock(&registry->lock);
    *held = find(registry, name);
    if (*held)
        (*held)->holders++;
    pthread_mutex_unlock(&registry->lock);
    return *held ? ATTN_OK : not_found(name, error);
}

void registry_release(struct registry *registry, struct named_cache *held, bool used)
{
    pthread_mutex_lock(&registry->lock);
    if (used)
        held->last_used_ns = now_ns();
    bool last = --held->holders == 0 && held->deleted;
    pthread_mutex_unlock(&registry->lock);
    if (last)
        destroy(held);
}

attn_status registry_delete(struct registry *registry, const char *name, attn_error *error)
{
    /* Holding it moves the freeing of its pages out from under the lock. */
    struct named_cache *entry;
    TRY(registry_hold(registry, name, &entry, error));
    pthread_mutex_lock(&registry->lock);
    if (!entry->deleted)
        withdraw(registry, entry);
    pthread_mutex_unlock(&registry->lock);
    registry_release(registry, entry, false); // NOLINT(clang-analyzer-unix.Malloc): it is held
    return ATTN_OK;
}

struct named_cache *registry_hold_next(struct registry *registry, const char *after)
{
    pthread_mutex_lock(&registry->lock);
    struct named_cache *entry = tree_next(&registry->by_name, after, compare_names);
    while (entry && has_expired(entry))
        entry = tree_next(&registry->by_name, entry, compare_names);
    if (entry)
        entry->holders++;
    pthread_mutex_unlock(&registry->lock);
    return entry;
}

static void sweep(struct registry *registry, bool everything)
{
    pthread_mutex_lock(&registry->lock);
    for (struct named_cache *entry = LIST_FIRST(&registry->all), *next; entry; entry = next) {
        next = LIST_NEXT(entry, link);
        if (everything || has_expired(entry))
            withdraw(registry, entry);
    }
    pthread_mutex_unlock(&registry->lock);
}

void registry_expire(struct registry *registry)
{
    sweep(registry, false);
}
void registry_clear(struct registry *registry)
{
    sweep(registry, true);
}
