#include "sequence_sync.h"

#include "storage/bucket/migration.h"
#include "storage/folder/eviction.h"
#include "storage/folder/load.h"
#include "storage/folder/write.h"

#include <inttypes.h>

static bool is_idle(const struct cached_sequence *sequence)
{
    return has_expired(wall_of(sequence->used_ns), sequence->cache->sequence_ttl_s);
}

static bool is_usable_offline(const struct cached_sequence *sequence)
{
    return !is_shared(sequence) || (has_changed(sequence) && !is_idle(sequence));
}

/* A write from position 0 must know whether it begins a new sequence, lease or not. */
static bool starts_over(const struct cached_sequence *sequence, struct sequence_use use)
{
    return use.may_be_new && sequence->changes.first_position > 0;
}

static bool needs_sync(const attn_cache *cache, const struct cached_sequence *sequence,
                       struct sequence_use use)
{
    if (!sequence || (sequence_state(sequence)->remote && use.need == NEEDS_CONTENTS))
        return true;
    if (!is_shared(sequence) ||
        (is_usable_offline(sequence) && bucket_is_down(cache_state(cache)->bucket)))
        return false;
    return starts_over(sequence, use) || !is_fresh(sequence_state(sequence)->checked_ns) ||
           !is_fresh(cache_state(cache)->checked_ns);
}

static bool is_refused(const struct cached_sequence *sequence, struct sequence_use use)
{
    return sequence_state(sequence)->record.flags & DELETED_ELSEWHERE && use.need == NEEDS_CONTENTS;
}

bool replica_is_ready(const attn_cache *cache, const struct cached_sequence *sequence,
                      struct sequence_use use)
{
    return !needs_sync(cache, sequence, use) && !is_refused(sequence, use);
}

attn_status deleted_elsewhere(const struct cached_sequence *sequence, attn_error *error)
{
    return attn_fail(
        error, ATTN_CONFLICT, NULL,
        "sequence %" PRId64 " has expired or been deleted in the store, but this server "
        "has %" PRId64 " tokens with changes that it had not saved; save it with replace "
        "to keep them, or delete it",
        sequence->name.id, sequence->tracks->length);
}

attn_status record_use(struct bucket_io *io, const attn_cache *cache, struct head *head,
                       int64_t used_ns)
{
    double ttl_s = cache->sequence_ttl_s;
    if (!ttl_s || head->at.status != HEAD_LIVE || !needs_renewal(head->at.used_until, used_ns))
        return ATTN_OK;
    head->at.used_until = use_horizon(ttl_s);
    return head_put(io, head);
}

/* ---- Following the head ---- */

struct sync {
    struct bucket_io *io;
    attn_cache *cache;
    struct remote_cache remote;
    int64_t id;
    enum need need;
    struct head *head;
    struct cached_sequence
        *download; /* an outline of the head, with the pages that are here already */
};

static attn_status erase_from_folder(const struct sync *sync, struct cached_sequence *sequence)
{
    if (sequence_state(sequence)->in_folder)
        TRY(folder_erase(sync->cache, &sequence->name, &(struct control){0}, &sync->io->error));
    sequence_state(sequence)->in_folder = false;
    return ATTN_OK;
}

static attn_status discard(const struct sync *sync, struct cached_sequence *sequence)
{
    sequence_unload(sequence); /* so that it is not written again */
    sequence->changes.first_position = UNCHANGED;
    sequence_state(sequence)->remote = true;
    sequence_state(sequence)->checked_ns = 0;
    TRY(erase_from_folder(sync, sequence));
    cache_remove(sequence);
    return ATTN_OK;
}

/* Tokens that were added to a deleted sequence go with it. A rewrite may be a new sequence, though,
 * and an expiry was decided without knowing of the changes. Those are left to the user. */
static attn_status follow_deletion(const struct sync *sync, struct cached_sequence *sequence)
{
    struct sequence_record *record = &sequence_state(sequence)->record;
    bool was_meant = sync->head->at.status == HEAD_DELETED || head_exists(sync->head);
    if (record->flags & DELETED_ELSEWHERE)
        return ATTN_OK;
    if (!has_changed(sequence) || is_idle(sequence) ||
        (was_meant && sequence->changes.first_position > 0))
        return discard(sync, sequence);
    record->flags |= DELETED_ELSEWHERE;
    return folder_store(sequence, &(struct control){0}, &sync->io->error);
}

static const struct track_span *spans_in(const struct sync *sync)
{
    const struct head *head = sync->head;
    return spans_are_valid(sync->cache, head->spans, head->at.track_count) ? head->spans : NULL;
}

/* Starts the download with the pages that the later version has not changed. */
static attn_status reuse_pages(struct sync *sync, struct cached_sequence *sequence)
{
    struct bucket_io *io = sync->io;
    const struct sequence_state *state = sequence_state(sequence);
    int64_t pages = tokens_unchanged_since(sync->head, state->record.generation) / KEY_TILE;
    if (sync->need != NEEDS_CONTENTS || state->remote || !spans_in(sync) || !pages ||
        folder_page_in(sequence, io->control, &io->error) != ATTN_OK)
        return ATTN_OK;
    TRY(sequence_outline(sync->cache, &sequence->name, spans_in(sync), &sync->download,
                         &io->error));
    TRY(outline_reserve(sync->download, io->control, &io->error));
    for (int64_t t = 0; t < sync->cache->track_count; t++) {
        struct page_table *table = &sync->download->tracks[t];
        for (int64_t i = 0; i < pages; i++)
            if (track_holds(&sync->cache->tracks[t], table->start, i))
                table->pages[i] = page_shared(sequence->tracks[t].pages[i]);
    }
    return ATTN_OK;
}

static attn_status adopt_head(const struct sync *sync, bool known)
{
    const struct head_fields *at = &sync->head->at;
    struct cached_sequence *sequence;
    TRY(install_outline(sync->cache, sync->id, spans_in(sync), &sequence, &sync->io->error));
    sequence_state(sequence)->record = (struct sequence_record){
        sync->remote.incarnation, at->lineage, at->version, .generation = at->generation};
    sequence_state(sequence)->remote = true;
    sequence->changes.first_position = UNCHANGED;
    if (!known)
        sequence->used_ns = monotonic_of(at->used_until);
    return ATTN_OK;
}

static attn_status follow_head(struct sync *sync)
{
    struct cached_sequence *sequence = cache_find(sync->cache, sync->id);
    enum standing standing =
        sequence ? compare_histories(sequence, sync->remote.incarnation, sync->head) : UNSAVED;
    if (standing == DELETED) {
        TRY(follow_deletion(sync, sequence));
        sequence = cache_find(sync->cache, sync->id);
    }
    if (sequence && standing == SUPERSEDED && !has_changed(sequence)) {
        TRY(reuse_pages(sync, sequence));
        return adopt_head(sync, true);
    }
    return !sequence && head_exists(sync->head) ? adopt_head(sync, false) : ATTN_OK;
}

/* Lets the sequence expire if no replica has used it for long, or else records this one's use. */
static attn_status update_head(const struct sync *sync)
{
    const struct cached_sequence *sequence = cache_find(sync->cache, sync->id);
    struct head *head = sync->head;
    int64_t idle_since = head_idle_since(head, cache_state(sync->cache)->defined_at);
    if (head_exists(head) && has_expired(idle_since, sync->cache->sequence_ttl_s) &&
        (!sequence || is_idle(sequence))) {
        bucket_want_sweep(sync->io->bucket);
        return head_delete(sync->io, head, HEAD_EXPIRED);
    }
    int64_t used_ns = sync->need != NEEDS_NOTHING ? now_ns() : sequence ? sequence->used_ns : 0;
    return used_ns ? record_use(sync->io, sync->cache, head, used_ns) : ATTN_OK;
}

static attn_status download(struct sync *sync, struct cached_sequence *sequence)
{
    struct bucket_io *io = sync->io;
    if (sync->head->at.status == HEAD_DAMAGED || !spans_in(sync))
        return attn_fail(&io->error, ATTN_DAMAGED, NULL, "its head in the store fails its checks");
    if (!sync->download)
        TRY(sequence_outline(sync->cache, &sequence->name, spans_in(sync), &sync->download,
                             &io->error));
    io->patience = PATIENT;
    TRY(download_sequence(io, &sync->remote, sync->head, sync->download));
    TRY(folder_reserve(cache_state(sync->cache)->folder, io->control, &io->error));
    sequence_exchange(sequence, sync->download);
    sequence_state(sequence)->remote = false;
    sequence_touch(sequence, true);
    return ATTN_OK;
}

static attn_status sync_once(struct sync *sync)
{
    int64_t asked_ns = now_ns();
    TRY(head_find(sync->io, &sync->remote, sync->cache, sync->id, sync->head));
    TRY(update_head(sync));
    TRY(follow_head(sync));
    struct cached_sequence *sequence = cache_find(sync->cache, sync->id);
    if (!sequence)
        return ATTN_OK;
    start_lease(sequence, sync->head, asked_ns);
    if (sync->need != NEEDS_NOTHING)
        sequence->used_ns = now_ns();
    bool remote = sequence_state(sequence)->remote;
    return remote && sync->need == NEEDS_CONTENTS ? download(sync, sequence) : ATTN_OK;
}

/* An extent goes missing if another replica saves meanwhile. If the head stays, it is damage. */
static attn_status sync_until_stable(struct sync *sync)
{
    uint64_t incomplete_version = 0;
    for (int tries = 0; tries < SWAP_TRIES; tries++) {
        head_free(sync->head);
        attn_status status = sync_once(sync);
        sequence_destroy(sync->download);
        sync->download = NULL;
        if (status == ATTN_DAMAGED ||
            (status == ATTN_NOT_FOUND && sync->head->at.version == incomplete_version)) {
            attn_error cause = sync->io->error;
            return report_damage(sync->io->bucket->counters, cache_state(sync->cache)->name,
                                 sync->id, cause.message, &sync->io->error);
        }
        if (status == ATTN_NOT_FOUND) {
            incomplete_version = sync->head->at.version;
            TRY(cache_sync(sync->io, sync->cache, CHECK));
        } else if (status != ATTN_CONFLICT) {
            return status;
        }
    }
    return too_contended(sync->io);
}

attn_status sequence_sync(struct bucket_io *io, attn_cache *cache, int64_t id, enum need need,
                          struct head *head)
{
    struct sync sync = {io, cache, cache_remote(cache), id, need, .head = head};
    *head = (struct head){0};
    attn_status status = sync.remote.incarnation ? sync_until_stable(&sync) : ATTN_OK;
    struct cached_sequence *sequence = cache_find(cache, id);
    if (!sequence || !sequence_state(sequence)->remote)
        return status;
    if (!sync.remote.incarnation)
        return discard(&sync, sequence);
    attn_status erased = erase_from_folder(&sync, sequence); /* the version that was replaced */
    return status == ATTN_OK ? erased : status;
}

/* ---- Loading ---- */

static attn_status sync_for_use(struct bucket_io *io, attn_cache *cache, struct sequence_use use)
{
    const struct cached_sequence *sequence = cache_find(cache, use.id);
    bool optional = sequence ? is_usable_offline(sequence) && !sequence_state(sequence)->remote
                             : use.may_be_new;
    struct head head = {0};
    io->patience = optional ? OPTIONAL : PATIENT;
    attn_status status = cache_sync(io, cache,
                                    !sequence                    ? CHECK_GEOMETRY
                                    : starts_over(sequence, use) ? CHECK
                                                                 : CHECK_IF_STALE);
    if (status == ATTN_OK)
        status = sequence_sync(io, cache, use.id, use.need, &head);
    head_free(&head);
    sequence = cache_find(cache, use.id);
    bool excused =
        status == ATTN_BUSY && optional && !(sequence && sequence_state(sequence)->remote);
    return excused ? ATTN_OK : status;
}

static attn_status load(struct bucket_io *io, attn_cache *cache, struct sequence_use use)
{
    if (use.id >= 0 && needs_sync(cache, cache_find(cache, use.id), use))
        TRY(sync_for_use(io, cache, use));
    struct cached_sequence *sequence = cache_find(cache, use.id);
    if (!sequence || use.need != NEEDS_CONTENTS)
        return ATTN_OK;
    if (is_refused(sequence, use))
        return deleted_elsewhere(sequence, &io->error);
    attn_status status = folder_page_in(sequence, io->control, &io->error);
    /* The bucket's copy would silently undo any changes. */
    if (status != ATTN_DAMAGED || !is_shared(sequence) || has_changed(sequence))
        return status;
    sequence_state(sequence)->remote = true;
    return sync_for_use(io, cache, use);
}

attn_status replica_load(attn_cache *cache, struct sequence_use use, struct control *control,
                         attn_error *error)
{
    struct bucket_io io = {cache_state(cache)->bucket, .control = control};
    return conclude(load(&io, cache, use), &io.error, error);
}
