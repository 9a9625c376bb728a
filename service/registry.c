#include "registry.h"

#include "core/base/tree.h"
#include "core/plan/engine.h"
#include "proto/values.h"

#include <math.h>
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
    entry->deleted = true;
}

static void set_aside(struct registry *registry, struct named_cache *entry)
{
    withdraw(registry, entry);
    entry->next_expired = registry->expired;
    registry->expired = entry;
}

/* Sets an expired cache aside, and then gives NULL. */
static struct named_cache *unless_expired(struct registry *registry, struct named_cache *entry)
{
    if (!entry || entry->holders > 0 || !entry->ttl_s ||
        ms_since(entry->last_used_ns) <= entry->ttl_s * 1e3)
        return entry;
    set_aside(registry, entry);
    return NULL;
}

static struct named_cache *find(struct registry *registry, const char *name)
{
    struct named_cache **node = tfind(name, &registry->by_name, compare_names);
    return unless_expired(registry, node ? *node : NULL);
}

/* Other servers may still use the bucket's copy. One that cannot be dropped expires again after a
 * restart. */
static void free_expired(struct registry *registry)
{
    pthread_mutex_lock(&registry->lock);
    struct named_cache *entry = registry->expired;
    registry->expired = NULL;
    pthread_mutex_unlock(&registry->lock);
    for (struct named_cache *next; entry; entry = next) {
        next = entry->next_expired;
        if (registry->storage)
            storage_drop(entry->cache, false, &(struct control){0}, &(attn_error){0});
        destroy(entry);
    }
}

static struct named_cache *hold_here(struct registry *registry, const char *name)
{
    pthread_mutex_lock(&registry->lock);
    struct named_cache *entry = find(registry, name);
    if (entry)
        entry->holders++;
    pthread_mutex_unlock(&registry->lock);
    return entry;
}

/* Takes the cache, and holds it, or else the one that has got the name meanwhile. */
static attn_status add(struct registry *registry, const char *name, attn_cache *cache, double ttl_s,
                       struct named_cache **held, attn_error *error)
{
    struct named_cache *entry = malloc(sizeof *entry);
    *held = NULL;
    if (entry &&
        (!registry->storage || cache->kept ||
         storage_attach(registry->storage, cache, name, ttl_s, &(attn_error){0}) == ATTN_OK)) {
        *entry = (struct named_cache){.cache = cache, .ttl_s = ttl_s, .last_used_ns = now_ns()};
        snprintf(entry->name, sizeof entry->name, "%s", name);
        pthread_mutex_lock(&registry->lock);
        struct named_cache **node = tsearch(entry, &registry->by_name, compare_names);
        if ((*held = node ? *node : NULL))
            (*held)->holders++;
        pthread_mutex_unlock(&registry->lock);
    }
    if (!entry || *held != entry) {
        attn_cache_destroy(cache);
        free(entry);
    }
    return *held ? ATTN_OK : out_of_memory(error);
}

/* Gives NULL if neither this server nor the bucket has it. */
static attn_status hold_anywhere(struct registry *registry, const char *name, bool needed,
                                 struct control *control, struct named_cache **held,
                                 attn_error *error)
{
    if ((*held = hold_here(registry, name)) || !registry->storage)
        return ATTN_OK;
    attn_cache *cache;
    double ttl_s;
    TRY(storage_adopt(registry->storage, name, needed, &cache, &ttl_s, control, error));
    return cache ? add(registry, name, cache, ttl_s, held, error) : ATTN_OK;
}

static attn_status check_name(const char *name, attn_error *error)
{
    if (*name && strlen(name) <= MAX_NAME_LENGTH && !name[strspn(name, NAME_CHARACTERS)])
        return ATTN_OK;
    return attn_fail(
        error, ATTN_INVALID, "name",
        "the cache's name is '%s', but must be 1 to %d of A-Z, a-z, 0-9, '.', '_' and '-'", name,
        MAX_NAME_LENGTH);
}

static attn_status settle(struct registry *registry, struct named_cache *entry,
                          const struct cache_request *request, attn_error *error)
{
    attn_cache *cache = entry->cache;
    bool sketch = request->config->sketch && !cache->config->sketch;
    if (!cache_config_satisfies(cache->config, request->config))
        return attn_fail(error, ATTN_CONFLICT, "name",
                         "cache '%s' exists with another geometry: %.400s%s", entry->name,
                         cache->text, sketch ? ", and no sketch" : "");
    entry->ttl_s = request->ttl_s;
    cache->sequence_ttl_s = request->sequence_ttl_s;
    cache->next_expiry_ns = 0;
    return registry->storage ? storage_define(cache, request->ttl_s, error) : ATTN_OK;
}

static attn_status hold_or_make(struct registry *registry, const char *name,
                                const struct cache_request *request, struct control *control,
                                struct named_cache **held, attn_error *error)
{
    TRY(check_name(name, error));
    TRY(hold_anywhere(registry, name, false, control, held, error));
    if (*held)
        return ATTN_OK;
    attn_cache *cache;
    free_expired(registry);
    TRY(cache_create(registry->page_pool, request->config, &cache, error));
    return add(registry, name, cache, request->ttl_s, held, error);
}

attn_status registry_create(struct registry *registry, const char *name,
                            const struct cache_request *request, struct control *control,
                            struct named_cache **held, attn_error *error)
{
    TRY(hold_or_make(registry, name, request, control, held, error));
    attn_status status = settle(registry, *held, request, error);
    if (status != ATTN_OK) {
        registry_release(registry, *held, false);
        *held = NULL;
    }
    return status;
}

attn_status registry_hold(struct registry *registry, const char *name, struct control *control,
                          struct named_cache **held, attn_error *error)
{
    TRY(hold_anywhere(registry, name, true, control, held, error));
    if (*held)
        return ATTN_OK;
    return attn_fail(error, ATTN_NOT_FOUND, "name", "there is no cache '%s'; it may have expired%s",
                     name, registry->storage ? "" : ", or the server restarted");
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

attn_status registry_delete(struct registry *registry, const char *name, struct control *control,
                            attn_error *error)
{
    struct named_cache *entry;
    TRY(registry_hold(registry, name, control, &entry, error));
    attn_status status =
        registry->storage ? storage_drop(entry->cache, true, control, error) : ATTN_OK;
    pthread_mutex_lock(&registry->lock);
    if (status == ATTN_OK && !entry->deleted)
        withdraw(registry, entry);
    pthread_mutex_unlock(&registry->lock);
    registry_release(registry, entry, false);
    return status;
}

struct named_cache *registry_hold_next(struct registry *registry, const char *after)
{
    struct named_cache *entry;
    pthread_mutex_lock(&registry->lock);
    while ((entry = tree_next(&registry->by_name, after, compare_names)) &&
           !unless_expired(registry, entry))
        continue;
    if (entry)
        entry->holders++;
    pthread_mutex_unlock(&registry->lock);
    return entry;
}

static int64_t next_expiry_ns(struct registry *registry, const struct named_cache *entry)
{
    pthread_mutex_lock(&registry->lock);
    int64_t idle_since = entry->holders > 1 ? now_ns() : entry->last_used_ns;
    pthread_mutex_unlock(&registry->lock);
    return min64(entry->ttl_s ? idle_since + (int64_t)fmin(entry->ttl_s * 1e9, 0x1p62) : INT64_MAX,
                 entry->cache->sequence_ttl_s ? entry->cache->next_expiry_ns : INT64_MAX);
}

int64_t registry_expire(struct registry *registry)
{
    int64_t next = INT64_MAX;
    char last[MAX_NAME_LENGTH + 1] = "";
    for (struct named_cache *entry; (entry = registry_hold_next(registry, last));) {
        memcpy(last, entry->name, sizeof last);
        attn_cache_expire(entry->cache);
        next = min64(next, next_expiry_ns(registry, entry));
        registry_release(registry, entry, false);
    }
    free_expired(registry);
    return next;
}

/* Of two caches with one name, the earlier had expired. */
static attn_status restore(void *context, const char *name, attn_cache *cache, double ttl_s,
                           attn_error *error)
{
    struct registry *registry = context;
    struct named_cache *entry = find(registry, name);
    if (entry)
        set_aside(registry, entry);
    TRY(add(registry, name, cache, ttl_s, &entry, error));
    entry->holders--;
    return ATTN_OK;
}

attn_status registry_open(struct registry *registry, attn_engine *engine,
                          const struct storage_settings *settings, attn_error *error)
{
    *registry = (struct registry){PTHREAD_MUTEX_INITIALIZER, .page_pool = &engine->page_pool};
    if (!settings->folder)
        return ATTN_OK;
    return storage_open(settings, registry->page_pool, restore, registry, &registry->storage,
                        error);
}

static void destroy_node(void *entry)
{
    destroy(entry);
}

attn_status registry_close(struct registry *registry, attn_error *error)
{
    registry_expire(registry);
    attn_status status = registry->storage ? storage_finish(registry->storage, error) : ATTN_OK;
    tdestroy(registry->by_name, destroy_node);
    storage_close(registry->storage);
    return status;
}
