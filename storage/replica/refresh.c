#include "refresh.h"

#include "core/base/tree.h"
#include "sequence_sync.h"
#include "storage/bucket/migration.h"

#include <stdlib.h>
#include <string.h>

/* What can be read of a sequence without its lock. */
struct glimpse {
    int64_t id; /* -1 if there is none */
    uint64_t head_tag;
    int64_t used_ns, checked_ns;
};

/* Of the first sequence from this id on. */
static struct glimpse glimpse_from(attn_cache *cache, int64_t id)
{
    struct glimpse glimpse = {.id = -1};
    mutex_lock(&cache->mutex);
    const struct cached_sequence *sequence =
        tree_next(&cache->sequences, &(int64_t){id - 1}, compare_ids);
    if (sequence)
        glimpse = (struct glimpse){sequence->name.id, sequence_state(sequence)->head_tag,
                                   sequence->used_ns, sequence_state(sequence)->checked_ns};
    mutex_unlock(&cache->mutex);
    return glimpse;
}

/* It does nothing if the sequence has moved on from the head that had `tag`. */
static void extend_lease(attn_cache *cache, int64_t id, uint64_t tag, const char *etag,
                         int64_t asked_ns)
{
    mutex_lock(&cache->mutex);
    const struct cached_sequence *sequence =
        tree_next(&cache->sequences, &(int64_t){id - 1}, compare_ids);
    if (sequence && sequence->name.id == id &&
        atomic_compare_exchange_strong(&sequence_state(sequence)->head_tag, &tag, tag_of(etag)))
        sequence_state(sequence)->checked_ns = asked_ns;
    mutex_unlock(&cache->mutex);
}

static attn_status sync_under_lock(struct bucket_io *io, attn_cache *cache, int64_t id,
                                   bool discovers)
{
    struct sequence_lock lock = {.writes = {&id, 1}, .patient = true};
    struct head head = {0};
    TRY(control_explain(io->control, cache_lock(cache, &lock, io->control), &io->error));
    struct cached_sequence *sequence = cache_find(cache, id);
    attn_status status = ATTN_OK;
    if (sequence ? is_shared(sequence) : discovers)
        status = sequence_sync(io, cache, id, NEEDS_NOTHING, &head);
    else if (sequence)
        start_lease(sequence, &head, now_ns());
    cache_unlock(cache, &lock);
    head_free(&head);
    return status;
}

attn_status refresh_sequence(struct bucket_io *io, attn_cache *cache, int64_t id)
{
    struct remote_cache remote = cache_remote(cache);
    struct glimpse known = glimpse_from(cache, id);
    struct head head;
    int64_t asked_ns = now_ns();
    if (known.id != id || !remote.incarnation)
        return ATTN_OK;
    attn_status status = head_get(io, &remote, id, &head);
    bool same = tag_of(head.etag) == known.head_tag;
    if (status == ATTN_OK && same)
        status = record_use(io, cache, &head, known.used_ns);
    if (status == ATTN_OK && same)
        extend_lease(cache, id, known.head_tag, head.etag, asked_ns);
    head_free(&head);
    return status == ATTN_OK && !same ? sync_under_lock(io, cache, id, false) : status;
}

struct listing {
    struct bucket_io *io;
    attn_cache *cache;
    bool discovers;
};

static attn_status follow_listed(void *context, const struct s3_entry *entry)
{
    const struct listing *listing = context;
    int64_t id = strtoll(strrchr(entry->key, '/') + 1, NULL, 10);
    if (cache_state(listing->cache)->dropped ||
        check_sequence_id(id, NULL, &(attn_error){0}) != ATTN_OK)
        return ATTN_OK;
    struct glimpse known = glimpse_from(listing->cache, id);
    bool differs = known.id == id ? known.head_tag && known.head_tag != tag_of(entry->etag)
                                  : listing->discovers && entry->size != TOMBSTONE_BYTES;
    return differs ? sync_under_lock(listing->io, listing->cache, id, listing->discovers) : ATTN_OK;
}

attn_status refresh_cache(struct bucket_io *io, attn_cache *cache, bool discovers)
{
    const struct cache_state *state = cache_state(cache);
    struct listing listing = {io, cache, discovers};
    TRY(cache_sync(io, cache, state->incarnation ? CHECK_IF_STALE : CHECK));
    struct remote_cache remote = cache_remote(cache);
    if (!remote.incarnation)
        return ATTN_OK;
    if (remote.migrating && discovers)
        TRY(bucket_list(io, format_key("v1/%s/heads/", remote.name.text).text, follow_listed,
                        &listing));
    TRY(bucket_list(io, data_key(&remote, "heads/").text, follow_listed, &listing));
    /* Those that came from the folder have no tag to compare. */
    for (struct glimpse known = glimpse_from(cache, 0); known.id >= 0 && !state->dropped;
         known = glimpse_from(cache, known.id + 1))
        if (!known.checked_ns)
            TRY(sync_under_lock(io, cache, known.id, false));
    return ATTN_OK;
}
