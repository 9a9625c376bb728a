/* Makes room in memory, and in the folder.
 *
 * The folder's limit also counts the pages that are only in memory so far. A write is refused
 * unless they would all fit. So a sequence can always move to disk, to make room for another or at
 * the end. */
#include "keeping.h"

#include <inttypes.h>

enum { MOST_SEQUENCES = 16, MOST_BLOCKS = 64 };

/* The least recently used residents that are idle. */
struct leavers {
    struct cached_sequence *sequences[MOST_SEQUENCES];
    struct sequence_lock locks[MOST_SEQUENCES];
    struct {
        attn_cache *cache;
        struct sequence_name name;
    } blocks[MOST_BLOCKS];
    int sequence_count, block_count;
};

static bool enlist(struct leavers *leavers, struct cached_sequence *resident)
{
    if (resident->name.id == BLOCK_ID) {
        leavers->blocks[leavers->block_count].cache = resident->cache;
        leavers->blocks[leavers->block_count++].name = resident->name;
        return true;
    }
    struct sequence_lock *lock = &leavers->locks[leavers->sequence_count];
    *lock = (struct sequence_lock){.writes = {&resident->name.id, 1}};
    if (!sequence_lock_try(&resident->cache->locks, lock))
        return false;
    leavers->sequences[leavers->sequence_count++] = resident;
    return true;
}

/* Takes a share of the memory at a time, since each write costs several syncs. Without a batch, it
 * passes over the sequences that would need one. */
static void choose_leavers(struct storage *storage, struct leavers *leavers, struct batch *batch)
{
    struct residents *residents = &storage->page_pool->residents;
    int64_t wanted = storage->page_pool->limit / 64;
    pthread_mutex_lock(&residents->mutex);
    for (struct cached_sequence *resident = TAILQ_FIRST(&residents->by_use);
         resident && wanted >= 0 && leavers->sequence_count < MOST_SEQUENCES &&
         leavers->block_count < MOST_BLOCKS;
         resident = TAILQ_NEXT(resident, by_use)) {
        if ((!batch && resident->unsaved && resident->name.id != BLOCK_ID) ||
            !enlist(leavers, resident))
            continue;
        for (int64_t t = 0; t < resident->cache->track_count; t++)
            wanted -= track_own_bytes(resident, t, 0);
        if (batch && resident->unsaved)
            batch_add(batch, resident);
    }
    pthread_mutex_unlock(&residents->mutex);
}

static void evict_from_memory(attn_cache *cache, const struct sequence_name *name)
{
    struct residents *residents = residents_of(cache);
    pthread_mutex_lock(&residents->mutex);
    struct cached_sequence *block = block_find(cache, name);
    if (block)
        block_evict(block);
    pthread_mutex_unlock(&residents->mutex);
}

/* A block leaves even if it could not be written. Returns how many have left. */
static int dismiss(struct storage *storage, struct leavers *leavers)
{
    struct residents *residents = &storage->page_pool->residents;
    int left = leavers->block_count;
    for (int i = 0; i < leavers->block_count; i++)
        evict_from_memory(leavers->blocks[i].cache, &leavers->blocks[i].name);
    for (int i = 0; i < leavers->sequence_count; i++) {
        struct cached_sequence *sequence = leavers->sequences[i];
        pthread_mutex_lock(&residents->mutex);
        bool saved = !sequence->unsaved;
        pthread_mutex_unlock(&residents->mutex);
        if (saved) {
            resident_leave(sequence);
            sequence_unload(sequence);
            storage->counters.spills++;
            left++;
        }
        sequence_lock_release(&sequence->cache->locks, &leavers->locks[i]);
    }
    leavers->sequence_count = leavers->block_count = 0;
    return left;
}

attn_status keeper_spill(struct keeper *keeper, struct control *control, attn_error *error)
{
    struct storage *storage = (struct storage *)keeper;
    struct leavers leavers = {0};
    struct batch batch = {0};
    int64_t used = storage->page_pool->used;
    TRY(turn_take(storage, control, error));
    attn_status status = ATTN_OK;
    if (storage->page_pool->used >
        used - storage->page_pool->limit / 128 - 1) { /* or else another has just made room */
        choose_leavers(storage, &leavers, &batch);
        bool chosen = leavers.sequence_count > 0;
        status = batch_write(storage, &batch, error);
        int left = dismiss(storage, &leavers);
        if (chosen && left == 0) { /* only a failed write excuses dropping unwritten blocks */
            choose_leavers(storage, &leavers, NULL);
            left = dismiss(storage, &leavers);
        }
        status = left ? ATTN_OK : status == ATTN_OK ? ATTN_NOT_FOUND : status;
    }
    turn_give(storage);
    return status;
}

/* ---- The folder ---- */

static int64_t excess(const struct storage *storage, int64_t bytes)
{
    enum { SPARE = 32 << 10 }; /* with a share of the limit, for the index to grow */
    return index_folder_bytes(storage->index) + storage->page_pool->unplaced + bytes + SPARE +
           storage->limit / 64 - storage->limit;
}

/* Takes no more than would cover the excess, if their pages were theirs alone. */
static attn_status evict_from_disk(struct storage *storage, int64_t bytes, attn_error *error)
{
    struct entry_row rows[MOST_BLOCKS];
    int found = index_oldest_blocks(storage->index, rows, MOST_BLOCKS), count = 0;
    for (; count < found && bytes > 0; count++) {
        attn_cache *cache = storage_find(storage, rows[count].cache.key);
        for (int64_t t = 0; cache && t < cache->config->layers; t++)
            bytes -= (int64_t)page_bytes(&cache->tracks[t].layout);
        if (cache)
            evict_from_memory(cache, &rows[count].name);
    }
    storage->counters.evictions += count;
    return count ? index_revise(storage->index,
                                &(struct revision){.erase = rows, .erase_count = count}, error)
                 : ATTN_NOT_FOUND;
}

attn_status make_disk_room(struct storage *storage, int64_t bytes, attn_error *error)
{
    attn_error failure;
    attn_status status = ATTN_OK;
    /* Writing frees what has been replaced, and brings the ages of blocks up to date. */
    for (int64_t start = now_ns(); status == ATTN_OK && excess(storage, bytes) > 0;)
        status = write_unsaved(storage, start, &failure);
    bool hopeless = excess(storage, bytes) > index_folder_bytes(storage->index);
    for (status = hopeless ? ATTN_CACHE_FULL : ATTN_OK;
         status == ATTN_OK && excess(storage, bytes) > 0;)
        status = evict_from_disk(storage, excess(storage, bytes), &failure);
    if (status == ATTN_OK)
        return ATTN_OK;
    return attn_fail(error, ATTN_CACHE_FULL, NULL,
                     "the data folder is full: the caches would pass its %" PRId64
                     " bytes; delete sequences or caches, or raise --data-limit",
                     storage->limit);
}

attn_status keeper_admit(struct keeper *keeper, struct control *control, attn_error *error)
{
    struct storage *storage = (struct storage *)keeper;
    if (excess(storage, 0) <= 0)
        return ATTN_OK;
    TRY(turn_take(storage, control, error));
    attn_status status = make_disk_room(storage, 0, error);
    turn_give(storage);
    return status;
}
