#include "save.h"

#include "sequence_sync.h"
#include "storage/bucket/migration.h"
#include "storage/bucket/sweep.h"
#include "storage/folder/load.h"
#include "storage/folder/write.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* ---- Saving ---- */

struct save {
    struct bucket_io io;
    attn_cache *cache;
    int64_t id;
    bool replace;
    struct remote_cache remote;
    struct head head, next;
    bool may_have_garbage;
    bool done; /* or refused: either way, there is no further try */
};

static attn_status report_conflict(struct save *save, struct cached_sequence *sequence)
{
    const struct head *head = &save->head;
    sequence_state(sequence)->record.flags |= CONFLICT_REPORTED;
    return attn_fail(&save->io.error, ATTN_CONFLICT, NULL,
                     "sequence %" PRId64 " has two histories: this server's has %" PRId64
                     " tokens, and the one that another server has saved has %" PRId64
                     "; to keep this server's, save it with replace or fork it; to keep the other, "
                     "delete the sequence on this server",
                     save->id, sequence->tracks->length,
                     head->at.track_count ? head->spans->length : 0);
}

static uint32_t count_older(const struct head *head)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < head->at.extent_count; i++)
        count += head->extents[i].generation < head->at.generation;
    return count;
}

static attn_status upload(struct save *save, struct cached_sequence *sequence)
{
    struct sequence_record *record = &sequence_state(sequence)->record;
    struct bucket_io *io = &save->io;
    save->may_have_garbage |= record->pending != 0;
    if (!record->pending && !record->base)
        record->lineage = head_exists(&save->head) ? save->head.at.lineage : random_id();
    record->pending = record->pending ? record->pending : random_id();
    record->generation = save->head.at.generation;
    TRY(folder_store(sequence, io->control, &io->error));
    TRY(folder_page_in(sequence, io->control, &io->error));
    head_free(&save->next);
    save->next = (struct head){save->head.key,
                               .at = {record->lineage, record->pending, sequence->changes.commits,
                                      .generation = record->generation + 1, .status = HEAD_LIVE}};
    TRY(upload_sequence(io, &save->remote, sequence, &save->head, sequence->changes.first_position,
                        &save->next));
    save->may_have_garbage |= count_older(&save->next) < save->head.at.extent_count;
    return ATTN_OK;
}

static attn_status try_to_save(struct save *save)
{
    struct bucket_io *io = &save->io;
    head_free(&save->head);
    TRY(sequence_sync(io, save->cache, save->id, NEEDS_EXISTENCE, &save->head));
    struct cached_sequence *sequence = cache_find(save->cache, save->id);
    if (!sequence)
        return no_such_sequence(save->id, NULL, &io->error);
    enum standing standing = compare_histories(sequence, save->remote.incarnation, &save->head);
    bool diverged = standing == SUPERSEDED || standing == DELETED;
    save->done = !has_changed(sequence) || (diverged && !save->replace);
    if (save->done)
        return standing == DELETED      ? deleted_elsewhere(sequence, &io->error)
               : standing == SUPERSEDED ? report_conflict(save, sequence)
                                        : ATTN_OK;
    /* A head that only shows a later use does not spoil the extents. */
    if (save->next.at.generation != save->head.at.generation + 1) {
        if (diverged)
            forget_history(sequence, save->remote.incarnation);
        TRY(upload(save, sequence));
    }
    int64_t asked_ns = now_ns();
    memcpy(save->next.etag, save->head.etag, ETAG_BYTES);
    save->next.at.used_until =
        save->cache->sequence_ttl_s ? use_horizon(save->cache->sequence_ttl_s) : wall_ns();
    TRY(head_put(io, &save->next));
    compare_histories(sequence, save->remote.incarnation, &save->next);
    start_lease(sequence, &save->next, asked_ns);
    save->done = true;
    return ATTN_OK;
}

static attn_status save_to_bucket(struct save *save)
{
    bool known = cache_find(save->cache, save->id);
    TRY(cache_sync(&save->io, save->cache, known ? SHARE : CHECK));
    save->remote = cache_remote(save->cache);
    for (int tries = 0; tries < SWAP_TRIES; tries++) {
        attn_status status = try_to_save(save);
        if (save->done || status != ATTN_CONFLICT)
            return status;
    }
    return too_contended(&save->io);
}

attn_status replica_save(attn_cache *cache, int64_t id, bool replace, struct control *control,
                         attn_error *error)
{
    struct save save = {
        {cache_state(cache)->bucket, .control = control}, cache, id, .replace = replace};
    attn_status status = conclude(save_to_bucket(&save), &save.io.error, error);
    struct cached_sequence *sequence = cache_find(cache, id);
    if (sequence) { /* the folder gets it even if the bucket does not */
        attn_status stored = folder_store(sequence, &(struct control){0}, &save.io.error);
        status = status == ATTN_OK ? conclude(stored, &save.io.error, error) : status;
    }
    if (save.next.at.generation && status != ATTN_OK)
        bucket_want_sweep(save.io.bucket);
    else if (save.may_have_garbage || (save.next.at.generation && cache_state(cache)->dropped))
        sweep_sequence(&save.io, &save.remote, id);
    head_free(&save.head);
    head_free(&save.next);
    return status == ATTN_OK && cache_state(cache)->dropped
               ? conclude(cache_sync(&save.io, cache, CHECK), &save.io.error, error)
               : status;
}

/* ---- Deleting ---- */

/* Once a conflict has been reported, deleting the copy is how the user chooses the other history.
 */
static attn_status try_to_erase(struct bucket_io *io, struct cached_sequence *sequence,
                                bool expired, const struct remote_cache *remote, struct head *head)
{
    attn_cache *cache = sequence->cache;
    struct sequence_state *state = sequence_state(sequence);
    TRY(head_find(io, remote, cache, sequence->name.id, head));
    enum standing standing = compare_histories(sequence, remote->incarnation, head);
    bool follows = standing == CURRENT || (standing == SUPERSEDED && !has_changed(sequence));
    if (!head_exists(head) || (!follows && (expired || state->record.flags))) {
        bool may_land = state->record.pending && head->at.generation == state->record.generation;
        return may_land ? head_fence(io, head, 0) : ATTN_OK;
    }
    int64_t idle_since = head_idle_since(head, cache_state(cache)->defined_at);
    if (expired && !has_expired(idle_since, cache->sequence_ttl_s)) {
        sequence->used_ns = monotonic_of(idle_since);
        return attn_fail(&io->error, ATTN_BUSY, NULL, "another server is using the sequence");
    }
    state->checked_ns = 0;
    attn_status status = head_delete(io, head, expired ? HEAD_EXPIRED : HEAD_DELETED);
    if (status != ATTN_OK)
        bucket_want_sweep(io->bucket);
    TRY(status);
    sweep_sequence(io, remote, sequence->name.id);
    return ATTN_OK;
}

static attn_status erase_from_bucket(struct bucket_io *io, struct cached_sequence *sequence,
                                     bool expired)
{
    TRY(cache_sync(io, sequence->cache, CHECK_IF_STALE));
    struct remote_cache remote = cache_remote(sequence->cache);
    attn_status status = remote.incarnation ? ATTN_CONFLICT : ATTN_OK;
    for (int tries = 0; status == ATTN_CONFLICT && tries < SWAP_TRIES; tries++) {
        struct head head;
        status = try_to_erase(io, sequence, expired, &remote, &head);
        head_free(&head);
    }
    return status == ATTN_CONFLICT ? too_contended(io) : status;
}

attn_status replica_erase(struct cached_sequence *sequence, bool expired, struct control *control,
                          attn_error *error)
{
    bool shared = is_shared(sequence);
    struct bucket_io io = {cache_state(sequence->cache)->bucket, control,
                           .patience = shared && !expired ? PATIENT : OPTIONAL};
    if (expired && !shared)
        return ATTN_OK;
    attn_status status = erase_from_bucket(&io, sequence, expired);
    bool excused = status == ATTN_NOT_FOUND || (status == ATTN_BUSY && !shared);
    return conclude(excused ? ATTN_OK : status, &io.error, error);
}
