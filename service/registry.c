#include "registry.h"

#include "core/base/tree.h"
#include "core/plan/engine.h"
#include "proto/values.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

/* A named_cache starts with its name, so a name alone serves as a key. */
static int compare_names(const void *a, const void *b)
{
    return compare_stored_names(a, b);
}

static struct owner *owner_of(struct registry *registry, const char *name)
{
    mutex_lock(&registry->mutex);
    struct owner *owner = owners_find(&registry->owners, name);
    mutex_unlock(&registry->mutex);
    return owner;
}

struct owner *registry_owner(struct registry *registry, const char *tenant)
{
    struct stored_name name;
    snprintf(name.text, sizeof name.text, "%s/", tenant);
    return owner_of(registry, name.text);
}

static void destroy_cache(attn_cache *cache)
{
    storage_detach(cache);
    attn_cache_destroy(cache);
}

static void destroy(void *entry)
{
    destroy_cache(((struct named_cache *)entry)->cache);
    free(entry);
}

/* ---- Lifetimes. These need the mutex. ---- */

static struct cache_life life_of(const struct registry *registry, struct named_cache *entry)
{
    struct cache_life life =
        registry->storage ? storage_life(entry->cache) : (struct cache_life){.ttl_s = entry->ttl_s};
    entry->ttl_s = life.ttl_s;
    life.used_ns = max64(life.used_ns, entry->last_used_ns);
    return life;
}

static int64_t expiry_ns(struct cache_life life)
{
    return life.ttl_s ? life.used_ns + duration_ns(life.ttl_s) : INT64_MAX;
}

/* It lives until its last holder is done, or else until the next call of free_expired. */
static void withdraw(struct registry *registry, struct named_cache *entry)
{
    tdelete(entry, &registry->by_name, compare_names);
    entry->deleted = true;
    if (entry->holders == 0) {
        entry->next_expired = registry->expired;
        registry->expired = entry;
    }
}

static struct named_cache *hold_unless_ended(struct registry *registry, struct named_cache *entry)
{
    struct cache_life life = life_of(registry, entry);
    if (life.ended || (!life.shared && entry->holders == 0 && expiry_ns(life) < now_ns())) {
        withdraw(registry, entry);
        return NULL;
    }
    entry->holders++;
    return entry;
}

/* ---- Holding ---- */

static void free_expired(struct registry *registry)
{
    mutex_lock(&registry->mutex);
    struct named_cache *entry = registry->expired;
    registry->expired = NULL;
    mutex_unlock(&registry->mutex);
    for (struct named_cache *next; entry; entry = next) {
        next = entry->next_expired;
        if (registry->storage && !storage_life(entry->cache).ended)
            storage_expire(entry->cache, entry->last_used_ns, &(struct control){0});
        destroy(entry);
    }
}

static struct named_cache *hold_here(struct registry *registry, const char *name)
{
    mutex_lock(&registry->mutex);
    struct named_cache **node = tfind(name, &registry->by_name, compare_names),
                       *entry = node ? hold_unless_ended(registry, *node) : NULL;
    mutex_unlock(&registry->mutex);
    return entry;
}

/* For a held cache: when it expires unless it is used again, and when this server last used it. */
static int64_t idle_until(struct registry *registry, struct named_cache *held, int64_t *used_ns)
{
    mutex_lock(&registry->mutex);
    struct cache_life life = life_of(registry, held);
    *used_ns = held->last_used_ns;
    if (held->holders > 1)
        life.used_ns = now_ns();
    mutex_unlock(&registry->mutex);
    return expiry_ns(life);
}

/* Takes the cache, and holds it, or else the one that has got the name meanwhile. */
static attn_status add(struct registry *registry, const char *name, attn_cache *cache,
                       int64_t used_ns, struct named_cache **held, attn_error *error)
{
    struct owner *owner = owner_of(registry, name);
    struct named_cache *entry = owner ? malloc(sizeof *entry) : NULL;
    *held = NULL;
    if (entry) {
        cache_join(cache, &owner->quota);
        *entry = (struct named_cache){.cache = cache, .last_used_ns = used_ns};
        snprintf(entry->name, sizeof entry->name, "%s", name);
        mutex_lock(&registry->mutex);
        struct named_cache **node = tsearch(entry, &registry->by_name, compare_names);
        if ((*held = node ? *node : NULL)) {
            life_of(registry, *held);
            (*held)->holders++;
        }
        mutex_unlock(&registry->mutex);
    }
    if (!entry || *held != entry) {
        destroy_cache(cache);
        free(entry);
    }
    return *held ? ATTN_OK : out_of_memory(error);
}

/* Gives NULL if neither this server nor the bucket has it. To create a cache, it asks the bucket
 * afresh, but goes on without an answer. */
static attn_status hold_anywhere(struct registry *registry, const char *name, bool creating,
                                 struct control *control, struct named_cache **held,
                                 attn_error *error)
{
    int64_t used_ns;
    *held = hold_here(registry, name);
    if (!registry->storage)
        return ATTN_OK;
    for (; *held; *held = hold_here(registry, name)) {
        if (idle_until(registry, *held, &used_ns) < now_ns())
            storage_expire((*held)->cache, used_ns, control);
        storage_check(registry->storage, (*held)->cache, used_ns, creating, control);
        if (!storage_life((*held)->cache).ended)
            return ATTN_OK;
        registry_release(registry, *held, false);
    }
    attn_cache *cache;
    TRY(storage_adopt(registry->storage, name, !creating, &cache, control, error));
    return cache ? add(registry, name, cache, 0, held, error) : ATTN_OK;
}

attn_status registry_hold(struct registry *registry, const char *name, struct control *control,
                          struct named_cache **held, attn_error *error)
{
    TRY(hold_anywhere(registry, name, false, control, held, error));
    if (*held)
        return ATTN_OK;
    return attn_fail(error, ATTN_NOT_FOUND, "name", "there is no cache '%s'; it may have expired%s",
                     plain_name(name), registry->storage ? "" : ", or the server restarted");
}

int64_t registry_used_ns(struct registry *registry, struct named_cache *held)
{
    mutex_lock(&registry->mutex);
    int64_t used_ns = life_of(registry, held).used_ns;
    mutex_unlock(&registry->mutex);
    return used_ns;
}

void registry_release(struct registry *registry, struct named_cache *held, bool used)
{
    mutex_lock(&registry->mutex);
    if (used)
        held->last_used_ns = now_ns();
    if (!held->deleted && life_of(registry, held).ended)
        withdraw(registry, held);
    bool last = --held->holders == 0 && held->deleted;
    mutex_unlock(&registry->mutex);
    if (last)
        destroy(held);
}

struct named_cache *registry_hold_next(struct registry *registry, const char *after)
{
    struct named_cache *entry;
    mutex_lock(&registry->mutex);
    while ((entry = tree_next(&registry->by_name, after, compare_names)) &&
           !hold_unless_ended(registry, entry))
        continue;
    mutex_unlock(&registry->mutex);
    return entry;
}

/* ---- Creating and deleting ---- */

static attn_status check_name(const char *name, attn_error *error)
{
    if (*name && strlen(name) <= MAX_NAME_LENGTH && !name[strspn(name, NAME_CHARACTERS)])
        return ATTN_OK;
    return attn_fail(
        error, ATTN_INVALID, "name",
        "the cache's name is '%s', but must be 1 to %d of A-Z, a-z, 0-9, '.', '_' and '-'", name,
        MAX_NAME_LENGTH);
}

static attn_status create_within_quota(struct registry *registry, const char *name,
                                       const struct cache_config *config, struct control *control,
                                       attn_cache **cache, attn_error *error)
{
    struct owner *owner = owner_of(registry, name);
    if (!owner)
        return out_of_memory(error);
    TRY(cache_create(registry->manager, config, cache, error));
    attn_status status = quota_make_room(&owner->quota, attn_cache_bytes(*cache), control, error);
    if (status != ATTN_OK)
        attn_cache_destroy(*cache);
    return status;
}

static attn_status hold_or_make(struct registry *registry, const char *name,
                                const struct cache_config *config, struct control *control,
                                struct named_cache **held, attn_error *error)
{
    TRY(check_name(plain_name(name), error));
    TRY(hold_anywhere(registry, name, true, control, held, error));
    if (*held)
        return ATTN_OK;
    attn_cache *cache;
    free_expired(registry);
    TRY(create_within_quota(registry, name, config, control, &cache, error));
    if (registry->storage)
        TRY(storage_attach(registry->storage, cache, name, error));
    return add(registry, name, cache, now_ns(), held, error);
}

static attn_status define(struct registry *registry, struct named_cache *entry,
                          const struct cache_request *request, struct control *control,
                          attn_error *error)
{
    attn_cache *cache = entry->cache;
    bool sketch = request->config->sketch && !cache->config->sketch;
    if (!cache_config_satisfies(cache->config, request->config))
        return attn_fail(error, ATTN_CONFLICT, "name",
                         "cache '%s' exists with another geometry: %.400s%s",
                         plain_name(entry->name), cache->text, sketch ? ", and no sketch" : "");
    if (registry->storage)
        TRY(storage_define(cache, request->ttl_s, request->sequence_ttl_s, control, error));
    entry->ttl_s = request->ttl_s;
    cache->sequence_ttl_s = request->sequence_ttl_s;
    cache->next_expiry_ns = 0;
    return ATTN_OK;
}

attn_status registry_create(struct registry *registry, const char *name,
                            const struct cache_request *request, struct control *control,
                            struct named_cache **held, attn_error *error)
{
    TRY(hold_or_make(registry, name, request->config, control, held, error));
    attn_status status = define(registry, *held, request, control, error);
    if (status != ATTN_OK) {
        registry_release(registry, *held, false);
        *held = NULL;
    }
    return status;
}

attn_status registry_delete(struct registry *registry, const char *name, struct control *control,
                            attn_error *error)
{
    struct named_cache *entry;
    TRY(registry_hold(registry, name, control, &entry, error));
    attn_status status = registry->storage ? storage_delete(entry->cache, control, error) : ATTN_OK;
    mutex_lock(&registry->mutex);
    if (status == ATTN_OK && !entry->deleted)
        withdraw(registry, entry);
    mutex_unlock(&registry->mutex);
    registry_release(registry, entry, false);
    return status;
}

/* Gives the time until which nothing more of it expires. */
static int64_t expire(struct registry *registry, struct named_cache *held)
{
    int64_t used_ns;
    if (registry->storage && idle_until(registry, held, &used_ns) < now_ns())
        storage_expire(held->cache, used_ns, &(struct control){0});
    attn_cache_expire(held->cache);
    int64_t next = idle_until(registry, held, &used_ns);
    next =
        next < now_ns() && registry->storage ? now_ns() + SECOND_NS : next; /* the bucket is down */
    return held->cache->sequence_ttl_s ? min64(next, held->cache->next_expiry_ns) : next;
}

int64_t registry_expire(struct registry *registry)
{
    int64_t next = INT64_MAX;
    char last[sizeof(struct stored_name)] = "";
    for (struct named_cache *entry; (entry = registry_hold_next(registry, last));) {
        memcpy(last, entry->name, sizeof last);
        next = min64(next, expire(registry, entry));
        registry_release(registry, entry, false);
    }
    free_expired(registry);
    return next;
}

/* ---- Opening and closing ---- */

/* Of two caches with one name, the earlier had expired. */
static attn_status restore(void *context, const char *name, attn_cache *cache, attn_error *error)
{
    struct registry *registry = context;
    struct named_cache **node = tfind(name, &registry->by_name, compare_names), *entry;
    if (node)
        withdraw(registry, *node);
    TRY(add(registry, name, cache, now_ns(), &entry, error));
    entry->holders--;
    return ATTN_OK;
}

attn_status registry_open(struct registry *registry, attn_engine *engine,
                          const struct storage_settings *settings, attn_error *error)
{
    *registry = (struct registry){MUTEX(RANK_REGISTRY), .manager = &engine->caches};
    quota_init(&registry->owners.quota, registry->manager, registry->owners.prefix);
    if (!settings->folder)
        return ATTN_OK;
    return storage_open(settings, registry->manager, restore, registry, &registry->storage, error);
}

attn_status registry_close(struct registry *registry, attn_error *error)
{
    registry_expire(registry);
    attn_status status = registry->storage ? storage_finish(registry->storage, error) : ATTN_OK;
    tdestroy(registry->by_name, destroy);
    storage_close(registry->storage);
    owners_free(&registry->owners);
    return status;
}
