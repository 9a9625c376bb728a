#include "storage.h"

#include "folder/eviction.h"
#include "folder/load.h"
#include "folder/write.h"
#include "folder/writeback.h"
#include "replica/background.h"
#include "replica/blocks.h"
#include "replica/refresh.h"
#include "replica/save.h"
#include "replica/sequence_sync.h"

#include <stdlib.h>

struct storage {
    struct pager pager; /* first */
    struct storage_counters counters;
    struct folder folder;
    struct writeback writeback;
    struct bucket *bucket; /* or NULL */
    struct background background;
};

/* ---- The pager ---- */

static bool is_ready(const attn_cache *cache, const struct cached_sequence *sequence,
                     struct sequence_use use)
{
    if (sequence && !sequence->resident && use.need == NEEDS_CONTENTS)
        return false;
    if (!cache_state(cache)->bucket)
        return true;
    return sequence && sequence->name.id == BLOCK_ID ? block_is_ready(sequence)
                                                     : replica_is_ready(cache, sequence, use);
}

static attn_status load(attn_cache *cache, struct sequence_use use, struct control *control,
                        attn_error *error)
{
    return cache_state(cache)->bucket ? replica_load(cache, use, control, error)
                                      : folder_page_in(cache_find(cache, use.id), control, error);
}

static attn_status erase(struct cached_sequence *sequence, bool expired, struct control *control,
                         attn_error *error)
{
    struct control patient = {0}; /* once the bucket has changed, no deadline counts */
    if (cache_state(sequence->cache)->bucket) {
        TRY(replica_erase(sequence, expired, control, error));
        control = &patient;
    }
    return sequence_state(sequence)->in_folder
               ? folder_erase(sequence->cache, &sequence->name, control, error)
               : ATTN_OK;
}

static attn_status evict(struct pager *pager, struct control *control, attn_error *error)
{
    return folder_evict(&((struct storage *)pager)->folder, control, error);
}

static attn_status shrink(struct pager *pager, struct quota *quota, int64_t more,
                          struct control *control, attn_error *error)
{
    return folder_shrink(&((struct storage *)pager)->folder, quota, more, control, error);
}

static attn_status reserve(struct pager *pager, struct control *control, attn_error *error)
{
    return folder_reserve(&((struct storage *)pager)->folder, control, error);
}

/* ---- Caches ---- */

attn_status storage_attach(struct storage *storage, attn_cache *cache, const char *name,
                           attn_error *error)
{
    return folder_attach(&storage->folder, cache, &(struct cache_row){.name = name},
                         storage->bucket, error);
}

void storage_detach(attn_cache *cache)
{
    folder_detach(cache);
}

attn_status storage_adopt(struct storage *storage, const char *name, bool needed,
                          attn_cache **cache, struct control *control, attn_error *error)
{
    struct bucket_io io = {storage->bucket, control, .patience = needed ? PATIENT : OPTIONAL};
    struct pointer pointer = {0};
    const struct pointer_fields *at = &pointer.at;
    attn_cache *adopted = NULL;
    int64_t asked_ns = now_ns();
    *cache = NULL;
    attn_status status = io.bucket ? cache_look_up(&io, name, &pointer) : ATTN_OK;
    if (status == ATTN_OK && at->live)
        status = pointer_make_cache(&io, &pointer, &adopted);
    free(pointer.config);
    if (status != ATTN_OK || !adopted)
        return conclude(status == ATTN_BUSY && !needed ? ATTN_OK : status, &io.error, error);
    struct cache_row row = {0,
                            name,
                            adopted->text,
                            at->ttl_s,
                            at->sequence_ttl_s,
                            {at->origin, at->incarnation, true, at->defined_at}};
    TRY(folder_attach(&storage->folder, adopted, &row, storage->bucket, error));
    cache_state(adopted)->used_ns = monotonic_of(at->used_until); /* a look is no use */
    cache_state(adopted)->migrating = at->migrating;
    cache_state(adopted)->used_until_ns = monotonic_of(at->used_until);
    cache_state(adopted)->checked_ns = asked_ns;
    *cache = adopted;
    return ATTN_OK;
}

attn_status storage_define(attn_cache *cache, double ttl_s, double sequence_ttl_s,
                           struct control *control, attn_error *error)
{
    struct cache_state *state = cache_state(cache);
    TRY(io_lock_take(&state->sync, control, error));
    struct cache_record record = state->record;
    bool changes = state->ttl_s != ttl_s || cache->sequence_ttl_s != sequence_ttl_s;
    if (changes)
        record.defined_at = max64(wall_ns(), record.defined_at + 1);
    state->ttl_s = ttl_s;
    cache->sequence_ttl_s = sequence_ttl_s;
    attn_status status = folder_define(cache, &record, error);
    io_lock_release(&state->sync);
    cache_note_use(cache, now_ns());
    if (status == ATTN_OK && state->bucket && state->incarnation &&
        (changes || now_ns() > state->used_until_ns))
        cache_sync(&(struct bucket_io){state->bucket, control, .patience = OPTIONAL}, cache, CHECK);
    return status;
}

attn_status storage_delete(attn_cache *cache, struct control *control, attn_error *error)
{
    struct bucket_io io = {cache_state(cache)->bucket, .control = control};
    if (!io.bucket)
        return folder_drop(cache, control, error);
    attn_status status = cache_sync(&io, cache, DELETE);
    return conclude(cache_state(cache)->dropped ? ATTN_OK : status, &io.error, error);
}

struct cache_life storage_life(const attn_cache *cache)
{
    const struct cache_state *state = cache_state(cache);
    return (struct cache_life){state->dropped, state->bucket && state->may_be_in_bucket,
                               state->ttl_s, max64(state->used_ns, state->used_until_ns)};
}

void storage_check(struct storage *storage, attn_cache *cache, int64_t used_ns, bool now,
                   struct control *control)
{
    if (!storage->bucket)
        return;
    cache_note_use(cache, used_ns);
    background_note_request(&storage->background);
    cache_sync(&(struct bucket_io){storage->bucket, control, .patience = OPTIONAL}, cache,
               now ? CHECK : CHECK_IF_STALE);
}

/* One that cannot be dropped from the folder expires again after a restart. */
void storage_expire(attn_cache *cache, int64_t used_ns, struct control *control)
{
    struct bucket_io io = {cache_state(cache)->bucket, control, .patience = OPTIONAL};
    cache_note_use(cache, used_ns);
    if (storage_life(cache).shared)
        cache_sync(&io, cache, CHECK_OR_EXPIRE);
    else
        folder_drop(cache, control, &io.error);
}

/* ---- Sequences and prefixes ---- */

attn_status storage_save(attn_cache *cache, int64_t id, bool replace, struct control *control,
                         attn_error *error)
{
    struct sequence_lock lock = {.writes = {&id, 1}, .patient = true};
    if (id < 0)
        return no_such_sequence(id, NULL, error);
    TRY(control_explain(control, cache_lock(cache, &lock, control), error));
    struct cached_sequence *sequence = cache_find(cache, id);
    attn_status status = cache_state(cache)->bucket
                             ? replica_save(cache, id, replace, control, error)
                         : sequence ? folder_store(sequence, control, error)
                                    : no_such_sequence(id, NULL, error);
    if ((sequence = cache_find(cache, id)))
        sequence_touch(sequence, false);
    cache_unlock(cache, &lock);
    return status;
}

void storage_discover(attn_cache *cache, struct control *control)
{
    struct bucket_io io = {cache_state(cache)->bucket, control, .patience = OPTIONAL};
    if (io.bucket)
        refresh_cache(&io, cache, true);
}

void storage_share_prefix(attn_cache *cache, const struct prompt *prompt, struct control *control)
{
    share_prefix(cache, prompt, control);
}

/* ---- Opening and closing ---- */

struct restore {
    struct storage *storage;
    cache_taker *take;
    void *context;
    attn_cache *cache; /* the latest */
    bool has_version_1;
};

static attn_status restore_cache(void *context, const struct cache_row *row, attn_error *error)
{
    struct restore *restore = context;
    struct cache_config *config;
    TRY(cache_config_from_text(row->config, &config, error));
    attn_status status =
        cache_create(restore->storage->folder.manager, config, &restore->cache, error);
    free(config);
    TRY(status);
    TRY(folder_attach(&restore->storage->folder, restore->cache, row, restore->storage->bucket,
                      error));
    return restore->take(restore->context, row->name, restore->cache, error);
}

static void restore_segment(void *context, struct segment segment)
{
    usage_add(&((struct restore *)context)->storage->folder.usage, segment);
}

/* A damaged one becomes known too, so that it can be deleted or replaced. */
static attn_status restore_sequence(void *context, const struct entry_row *row, attn_error *error)
{
    struct restore *restore = context;
    struct cached_sequence *sequence;
    bool sound = manifest_is_sound(row->manifest, row->size, restore->cache, &row->name);
    if (!sound)
        report_damage(&restore->storage->counters, cache_state(restore->cache)->name, row->name.id,
                      "its entry in the index fails its checksum", &(attn_error){0});
    TRY(install_outline(restore->cache, row->name.id, sound ? row->manifest->spans : NULL,
                        &sequence, error));
    restore->has_version_1 |= row->version_1;
    sequence->changes = row->state.changes;
    sequence_state(sequence)->record = row->state.record;
    sequence_state(sequence)->in_folder = true;
    return ATTN_OK;
}

attn_status storage_open(const struct storage_settings *settings, struct cache_manager *manager,
                         cache_taker *take, void *context, struct storage **opened,
                         attn_error *error)
{
    struct storage *storage = *opened = malloc(sizeof *storage);
    if (!storage)
        return out_of_memory(error);
    *storage = (struct storage){.pager = {sizeof(struct sequence_state), is_ready, load, load_block,
                                          erase, evict, shrink, reserve}};
    struct folder *folder = &storage->folder;
    TRY(folder_open(folder, settings->folder, settings->limit, manager, &storage->counters, error));
    if (settings->store_url) {
        if (!(storage->bucket = malloc(sizeof *storage->bucket)))
            return out_of_memory(error);
        TRY(bucket_open(storage->bucket, settings->store_url, manager, &storage->counters, error));
    }
    manager->pager = &storage->pager;
    struct restore restore = {storage, take, .context = context};
    TRY(index_visit(
        folder->index,
        &(struct index_visitor){restore_cache, restore_segment, restore_sequence, &restore},
        error));
    if (restore.has_version_1)
        rewrite_last_pages(folder);
    TRY(writeback_start(&storage->writeback, folder, error));
    return storage->bucket ? background_start(&storage->background, folder, storage->bucket, error)
                           : ATTN_OK;
}

attn_status storage_finish(struct storage *storage, attn_error *error)
{
    bool opened = storage->writeback.folder;
    background_stop(&storage->background);
    writeback_stop(&storage->writeback);
    return opened ? folder_flush(&storage->folder, error) : ATTN_OK;
}

void storage_close(struct storage *storage)
{
    if (!storage)
        return;
    storage->folder.manager->pager = NULL;
    folder_close(&storage->folder);
    if (storage->bucket)
        bucket_close(storage->bucket);
    free(storage->bucket);
    free(storage);
}

const struct storage_counters *storage_counters(const struct storage *storage)
{
    return &storage->counters;
}

struct folder *storage_folder(struct storage *storage)
{
    return &storage->folder;
}

int64_t storage_bytes(const struct storage *storage)
{
    return index_folder_bytes(storage->folder.index);
}
