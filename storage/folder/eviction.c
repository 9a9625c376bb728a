#include "eviction.h"

#include "core/cache/quota.h"
#include "scrub.h"
#include "write.h"

#include <inttypes.h>

enum { MOST_SEQUENCES = 16, MOST_BLOCKS = 64 };

/* ---- Memory ---- */

/* The least recently used residents that are idle. */
struct victims {
    struct cached_sequence *sequences[MOST_SEQUENCES];
    struct sequence_lock locks[MOST_SEQUENCES];
    struct {
        attn_cache *cache;
        struct sequence_name name;
    } blocks[MOST_BLOCKS];
    int sequence_count, block_count;
};

static bool add_victim(struct victims *victims, struct cached_sequence *resident)
{
    if (resident->name.id == BLOCK_ID) {
        victims->blocks[victims->block_count].cache = resident->cache;
        victims->blocks[victims->block_count++].name = resident->name;
        return true;
    }
    struct sequence_lock *lock = &victims->locks[victims->sequence_count];
    *lock = (struct sequence_lock){.writes = {&resident->name.id, 1}};
    if (!sequence_lock_try(&resident->cache->locks, lock))
        return false;
    victims->sequences[victims->sequence_count++] = resident;
    return true;
}

/* Takes a share of the memory at a time, since each write costs several syncs. Without a batch, it
 * passes over the sequences that would need one. */
static void choose_victims(struct cache_manager *manager, struct victims *victims,
                           struct batch *batch)
{
    int64_t wanted = manager->pool.limit / 64;
    mutex_lock(&manager->lru.mutex);
    for (struct cached_sequence *resident = TAILQ_FIRST(&manager->lru.by_use);
         resident && wanted >= 0 && victims->sequence_count < MOST_SEQUENCES &&
         victims->block_count < MOST_BLOCKS;
         resident = TAILQ_NEXT(resident, by_use)) {
        if ((!batch && resident->dirty && resident->name.id != BLOCK_ID) ||
            !add_victim(victims, resident))
            continue;
        for (int64_t t = 0; t < resident->cache->track_count; t++)
            wanted -= track_own_bytes(resident, t, 0);
        if (batch && resident->dirty)
            batch_add(batch, resident);
    }
    mutex_unlock(&manager->lru.mutex);
}

static void unload_block(attn_cache *cache, const struct sequence_name *name)
{
    mutex_lock(&cache->manager->lru.mutex);
    struct cached_sequence *block = block_find(cache, name);
    if (block)
        block_evict(block);
    mutex_unlock(&cache->manager->lru.mutex);
}

/* A block leaves even if it could not be written. Returns how many have left. */
static int unload_victims(struct folder *folder, struct victims *victims)
{
    int left = victims->block_count;
    for (int i = 0; i < victims->block_count; i++)
        unload_block(victims->blocks[i].cache, &victims->blocks[i].name);
    for (int i = 0; i < victims->sequence_count; i++) {
        struct cached_sequence *sequence = victims->sequences[i];
        mutex_lock(&folder->manager->lru.mutex);
        bool written = !sequence->dirty;
        mutex_unlock(&folder->manager->lru.mutex);
        if (written) {
            sequence_unload(sequence);
            folder->counters->spills++;
            left++;
        }
        sequence_lock_release(&sequence->cache->locks, &victims->locks[i]);
    }
    victims->sequence_count = victims->block_count = 0;
    return left;
}

static attn_status spill(struct folder *folder, attn_error *error)
{
    struct victims victims = {0};
    struct batch batch = {0};
    choose_victims(folder->manager, &victims, &batch);
    bool chosen = victims.sequence_count > 0;
    attn_status status = batch_write(folder, &batch, error);
    int left = unload_victims(folder, &victims);
    if (chosen && left == 0) { /* only a failed write excuses dropping unwritten blocks */
        choose_victims(folder->manager, &victims, NULL);
        left = unload_victims(folder, &victims);
    }
    return left ? ATTN_OK : status == ATTN_OK ? ATTN_NOT_FOUND : status;
}

attn_status folder_evict(struct folder *folder, struct control *control, attn_error *error)
{
    const struct page_pool *pool = &folder->manager->pool;
    int64_t used = pool->used;
    TRY(io_lock_take(&folder->writer, control, error));
    bool freed_meanwhile = pool->used < used - pool->limit / 128;
    attn_status status = freed_meanwhile ? ATTN_OK : spill(folder, error);
    io_lock_release(&folder->writer);
    return status;
}

/* ---- The folder ---- */

static int64_t excess(const struct folder *folder)
{
    enum { SPARE = 32 << 10 }; /* with a share of the limit, for the index to grow */
    return index_folder_bytes(folder->index) + folder->manager->pool.unplaced + SPARE +
           folder->limit / 64 - folder->limit;
}

/* Takes no more than would cover `bytes`, if their pages were theirs alone. */
static attn_status evict_blocks(struct folder *folder, const char *name_prefix, int64_t bytes,
                                attn_error *error)
{
    struct entry_row rows[MOST_BLOCKS];
    int found = index_oldest_blocks(folder->index, name_prefix, rows, MOST_BLOCKS), count = 0;
    for (; count < found && bytes > 0; count++) {
        attn_cache *cache = cache_pin(&folder->caches, rows[count].cache.key);
        for (int64_t t = 0; cache && t < cache->config->layers; t++)
            bytes -= (int64_t)page_bytes(&cache->tracks[t].layout);
        if (cache)
            unload_block(cache, &rows[count].name);
        cache_unpin(&folder->caches, cache);
    }
    folder->counters->evictions += count;
    return count ? folder_revise(folder, &(struct revision){.erase = rows, .erase_count = count},
                                 error)
                 : ATTN_NOT_FOUND;
}

static bool make_room_on_disk(struct folder *folder)
{
    attn_error failure;
    /* Writing frees what has been replaced, and brings the ages of blocks up to date. */
    for (int64_t start = now_ns();
         excess(folder) > 0 && write_dirty(folder, start, &failure) == ATTN_OK;)
        continue;
    bool hopeless = excess(folder) > index_folder_bytes(folder->index);
    while (!hopeless && excess(folder) > 0)
        hopeless = evict_blocks(folder, NULL, excess(folder), &failure) != ATTN_OK;
    return !hopeless;
}

attn_status folder_reserve(struct folder *folder, struct control *control, attn_error *error)
{
    if (excess(folder) <= 0)
        return ATTN_OK;
    TRY(io_lock_take(&folder->writer, control, error));
    bool fits = make_room_on_disk(folder);
    io_lock_release(&folder->writer);
    return fits ? ATTN_OK
                : attn_fail(error, ATTN_CACHE_FULL, NULL,
                            "the data directory is full: the caches would pass its %" PRId64
                            " bytes; delete sequences or caches, or raise --data-limit",
                            folder->limit);
}

/* ---- Quotas ---- */

/* Writing and scrubbing free what has been replaced or deleted, so they come before eviction. */
attn_status folder_shrink(struct folder *folder, struct quota *quota, int64_t more,
                          struct control *control, attn_error *error)
{
    attn_error failure;
    TRY(io_lock_take(&folder->writer, control, error));
    int64_t start = now_ns(), bytes;
    while ((bytes = quota_excess(quota, more)) > 0 &&
           (write_dirty_of(folder, quota, start, &failure) == ATTN_OK ||
            scrub_a_segment(folder, &failure) == ATTN_OK ||
            evict_blocks(folder, quota->name_prefix, bytes, &failure) == ATTN_OK))
        continue;
    io_lock_release(&folder->writer);
    return ATTN_OK;
}
