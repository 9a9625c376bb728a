#include "cache_sync.h"

#include "storage/bucket/migration.h"
#include "storage/bucket/sweep.h"
#include "storage/folder/folder.h"

#include <stdlib.h>
#include <string.h>

struct remote_cache cache_remote(const attn_cache *cache)
{
    const struct cache_state *state = cache_state(cache);
    return (struct remote_cache){hash_name(state->name), state->incarnation, state->migrating};
}

void cache_note_use(const attn_cache *cache, int64_t used_ns)
{
    struct cache_state *state = cache_state(cache);
    if (used_ns > state->used_ns)
        state->used_ns = used_ns;
}

/* Once the bucket has changed, no deadline counts. */
static attn_status drop(struct bucket_io *io, attn_cache *cache)
{
    bucket_want_sweep(io->bucket); /* a save may have been under way */
    return folder_drop(cache, &(struct control){0}, &io->error);
}

static attn_status delete_everywhere(struct bucket_io *io, attn_cache *cache,
                                     struct pointer *pointer)
{
    struct remote_cache remote = remote_of(pointer);
    cache_state(cache)->checked_ns = 0;
    TRY(pointer_delete(io, pointer));
    TRY(drop(io, cache));
    sweep_cache(io, &remote);
    return ATTN_OK;
}

static attn_status store_record(struct bucket_io *io, attn_cache *cache, struct cache_record record)
{
    bool same = memcmp(&record, &cache_state(cache)->record, sizeof record) == 0;
    return same ? ATTN_OK : folder_define(cache, &record, &io->error);
}

/* The later of two definitions of the times to live wins. */
static attn_status follow(struct bucket_io *io, attn_cache *cache, struct pointer *pointer,
                          enum cache_intent intent)
{
    struct cache_state *state = cache_state(cache);
    struct pointer_fields *at = &pointer->at;
    bool redefines = state->record.defined_at > at->defined_at &&
                     (state->ttl_s != at->ttl_s || cache->sequence_ttl_s != at->sequence_ttl_s);
    if (redefines) {
        at->ttl_s = state->ttl_s;
        at->sequence_ttl_s = cache->sequence_ttl_s;
        at->defined_at = state->record.defined_at;
    }
    if (intent == DELETE ||
        (intent == CHECK_OR_EXPIRE &&
         has_expired(max64(at->used_until, wall_of(state->used_ns)), at->ttl_s)))
        return delete_everywhere(io, cache, pointer);
    if (redefines || needs_renewal(at->used_until, state->used_ns)) {
        at->used_until = use_horizon(at->ttl_s);
        TRY(pointer_put(io, pointer, cache->text));
    }
    if (cache->sequence_ttl_s != at->sequence_ttl_s)
        cache->next_expiry_ns = 0;
    state->ttl_s = at->ttl_s;
    cache->sequence_ttl_s = at->sequence_ttl_s;
    TRY(store_record(io, cache,
                     (struct cache_record){at->origin, at->incarnation, true, at->defined_at}));
    state->used_until_ns = monotonic_of(at->used_until);
    state->migrating = at->migrating;
    state->incarnation = at->incarnation;
    return ATTN_OK;
}

/* The record is on disk first, so that a deletion knows to fence a write that lands late. */
static attn_status begin_incarnation(struct bucket_io *io, attn_cache *cache,
                                     struct pointer *pointer)
{
    const struct cache_state *state = cache_state(cache);
    struct cache_record record = {pointer->at.origin ? pointer->at.origin : random_id(),
                                  random_id(), false, state->record.defined_at};
    TRY(store_record(io, cache, record));
    pointer->at = (struct pointer_fields){record.origin,
                                          record.incarnation,
                                          true,
                                          false,
                                          state->ttl_s,
                                          cache->sequence_ttl_s,
                                          record.defined_at,
                                          use_horizon(state->ttl_s)};
    TRY(pointer_put(io, pointer, cache->text));
    return follow(io, cache, pointer, CHECK);
}

/* The bucket has no cache of this name and config. That alone is no deletion: it may be another
 * bucket than last time. */
static attn_status stand_alone(struct bucket_io *io, attn_cache *cache, struct pointer *pointer,
                               enum cache_intent intent)
{
    struct cache_state *state = cache_state(cache);
    struct cache_record record = state->record;
    bool expired = intent == CHECK_OR_EXPIRE && has_expired(wall_of(state->used_ns), state->ttl_s);
    state->incarnation = 0;
    state->used_until_ns = 0;
    if (pointer->at.live && (intent == SHARE || intent == CHECK_GEOMETRY))
        return attn_fail(&io->error, ATTN_CONFLICT, "name",
                         "the store has cache '%s' with another geometry: %.300s", state->name,
                         pointer->config);
    if (intent == SHARE)
        return begin_incarnation(io, cache, pointer);
    if (intent != DELETE && !expired)
        return pointer->at.live && record.incarnation
                   ? store_record(io, cache, (struct cache_record){.defined_at = record.defined_at})
                   : ATTN_OK;
    if (pointer->at.live || !record.incarnation)
        return drop(io, cache);
    pointer->at.origin = pointer->at.origin ? pointer->at.origin : record.origin;
    pointer->at.incarnation = record.incarnation;
    return delete_everywhere(io, cache, pointer);
}

static attn_status reconcile(struct bucket_io *io, attn_cache *cache, struct pointer *pointer,
                             enum cache_intent intent)
{
    const struct cache_record *record = &cache_state(cache)->record;
    const struct pointer_fields *at = &pointer->at;
    if (record->incarnation && at->origin == record->origin &&
        (at->incarnation == record->incarnation ? !at->live : record->confirmed))
        return drop(io, cache);
    return at->live && strcmp(pointer->config, cache->text) == 0
               ? follow(io, cache, pointer, intent)
               : stand_alone(io, cache, pointer, intent);
}

/* A conflict that names a field is the user's, and any other a lost race. */
static attn_status sync_locked(struct bucket_io *io, attn_cache *cache, enum cache_intent intent)
{
    struct cache_state *state = cache_state(cache);
    for (int tries = 0; tries < SWAP_TRIES; tries++) {
        struct pointer pointer;
        int64_t asked_ns = now_ns();
        attn_status status = pointer_find(io, hash_name(state->name), &pointer);
        if (status == ATTN_OK)
            status = reconcile(io, cache, &pointer, intent);
        free(pointer.config);
        if (status == ATTN_OK)
            state->checked_ns = asked_ns;
        if (status != ATTN_CONFLICT || *io->error.field)
            return status;
    }
    return too_contended(io);
}

static bool is_done(const struct cache_state *state, enum cache_intent intent)
{
    return state->dropped || (intent == CHECK_IF_STALE && is_fresh(state->checked_ns));
}

attn_status cache_sync(struct bucket_io *io, attn_cache *cache, enum cache_intent intent)
{
    struct cache_state *state = cache_state(cache);
    if (io->patience == OPTIONAL && bucket_is_down(io->bucket) && !is_done(state, intent))
        return attn_fail(&io->error, ATTN_BUSY, NULL, "the store has just failed");
    if (!is_done(state, intent)) {
        TRY(io_lock_take(&state->sync, io->control, &io->error));
        attn_status status = is_done(state, intent) ? ATTN_OK : sync_locked(io, cache, intent);
        io_lock_release(&state->sync);
        TRY(status);
    }
    return state->dropped ? attn_fail(&io->error, ATTN_NOT_FOUND, "name",
                                      "cache '%s' has been deleted, or has expired", state->name)
                          : ATTN_OK;
}

attn_status cache_look_up(struct bucket_io *io, const char *name, struct pointer *pointer)
{
    for (int tries = 0; tries < SWAP_TRIES; tries++) {
        TRY(pointer_find(io, hash_name(name), pointer));
        if (!has_expired(pointer->at.used_until, pointer->at.ttl_s))
            return ATTN_OK;
        free(pointer->config);
        pointer->config = NULL;
        attn_status status = pointer_delete(io, pointer);
        if (status != ATTN_CONFLICT)
            return status;
    }
    return too_contended(io);
}
