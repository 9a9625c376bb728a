#include "cache.h"

#include "core/base/sha256.h"
#include "core/base/tree.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

enum { OWNER_BYTES = 256 }; /* for a name and the like */

static int64_t count_tracks(const struct cache_config *config)
{
    return config->format->residual ? 2 * config->layers : config->layers;
}

static size_t cache_bytes(const struct cache_config *config, const char *text)
{
    return sizeof(attn_cache) + (size_t)count_tracks(config) * sizeof(struct track) +
           cache_config_bytes(config) + strlen(text) + 1 + OWNER_BYTES;
}

/* One allocation holds the cache, its tracks, its config and that config's text. */
static void lay_out(attn_cache *cache, const struct cache_config *config, const char *text)
{
    cache->track_count = count_tracks(config);
    cache->config = memcpy(cache->tracks + cache->track_count, config, cache_config_bytes(config));
    cache->text =
        memcpy((char *)cache->config + cache_config_bytes(config), text, strlen(text) + 1);
    for (int64_t t = 0; t < cache->track_count; t++) {
        int64_t layer = t % config->layers, window = config->sizes[layer][SIZE_WINDOW];
        bool residual = t >= config->layers;
        cache->tracks[t] = (struct track){page_layout_of(config, layer, residual),
                                          residual              ? KEY_TILE
                                          : window == NO_WINDOW ? INT64_MAX
                                                                : window + ROLLBACK_MARGIN,
                                          residual};
    }
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, strlen(text), (const uint8_t *)text);
    sha256_finish(&hash, cache->digest);
    cache->mutex = MUTEX(RANK_CACHE);
    lock_queue_init(&cache->locks);
}

attn_status cache_create(struct cache_manager *manager, const struct cache_config *config,
                         attn_cache **created, attn_error *error)
{
    struct account account = {.pool = &manager->pool};
    char *text = cache_config_to_text(config);
    attn_status status = text ? account_alloc((struct allocator){&account, 0, &(struct control){0}},
                                              cache_bytes(config, text), created, error)
                              : out_of_memory(error);
    if (status == ATTN_OK) {
        (*created)->manager = manager;
        (*created)->account = account;
        lay_out(*created, config, text);
    }
    free(text);
    return status;
}

void cache_join(attn_cache *cache, struct quota *quota)
{
    cache->quota = quota;
    mutex_lock(&quota->mutex);
    LIST_INSERT_HEAD(&quota->caches, cache, in_quota);
    mutex_unlock(&quota->mutex);
}

static void leave_quota(attn_cache *cache)
{
    if (!cache->quota)
        return;
    mutex_lock(&cache->quota->mutex);
    LIST_REMOVE(cache, in_quota);
    mutex_unlock(&cache->quota->mutex);
}

static void unlist_node(const void *node, VISIT visit, void *lru)
{
    if (visit == postorder || visit == leaf)
        lru_remove(lru, *(struct cached_sequence *const *)node);
}

void cache_unlist(attn_cache *cache)
{
    struct lru *lru = &cache->manager->lru;
    mutex_lock(&lru->mutex);
    twalk_r(cache->sequences, unlist_node, lru);
    twalk_r(cache->blocks, unlist_node, lru);
    mutex_unlock(&lru->mutex);
}

static void destroy_node(void *sequence)
{
    sequence_destroy(sequence);
}

void attn_cache_destroy(attn_cache *cache)
{
    if (!cache)
        return;
    cache_unlist(cache);
    leave_quota(cache);
    tdestroy(cache->blocks, destroy_node);
    tdestroy(cache->sequences, destroy_node);
    account_free(&cache->account, cache, cache_bytes(cache->config, cache->text));
}

attn_cache_geometry cache_layer_geometry(const attn_cache *cache, int64_t layer)
{
    const int64_t *sizes = cache->config->sizes[layer];
    return (attn_cache_geometry){cache->config->layers, sizes[SIZE_KV_HEADS], sizes[SIZE_HEAD_DIM],
                                 sizes[SIZE_VALUE_DIM], cache->config->format->dtype};
}

int64_t attn_cache_bytes(const attn_cache *cache)
{
    return cache->account.bytes;
}

attn_status check_sequence_id(int64_t id, const char *field, attn_error *error)
{
    if (id >= 0 && id < INT64_C(1) << 53)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, field,
                     "a sequence id is %" PRId64 ", but must be from 0 to 2^53 - 1", id);
}

attn_status no_such_sequence(int64_t id, const char *field, attn_error *error)
{
    return attn_fail(error, ATTN_NOT_FOUND, field, "the cache has no sequence %" PRId64, id);
}

/* A sequence starts with its id, so an id alone serves as a key. */
int compare_ids(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

struct cached_sequence *cache_find(attn_cache *cache, int64_t id)
{
    mutex_lock(&cache->mutex);
    struct cached_sequence **node = tfind(&id, &cache->sequences, compare_ids);
    struct cached_sequence *sequence = node ? *node : NULL;
    mutex_unlock(&cache->mutex);
    return sequence;
}

attn_status cache_lock(attn_cache *cache, struct sequence_lock *lock, struct control *control)
{
    struct lru *lru = &cache->manager->lru;
    TRY(sequence_lock_take(&cache->locks, lock, control));
    if (cache->manager->pager) {
        mutex_lock(&lru->mutex);
        while (lru->pauses)
            mutex_wait(&lru->mutex, &lru->unlocked, INT64_MAX, &(struct control){0});
        lru->lockers++;
        mutex_unlock(&lru->mutex);
    }
    return ATTN_OK;
}

void cache_unlock(attn_cache *cache, struct sequence_lock *lock)
{
    struct lru *lru = &cache->manager->lru;
    bool counted = lock->granted && cache->manager->pager;
    sequence_lock_release(&cache->locks, lock);
    if (counted) {
        mutex_lock(&lru->mutex);
        lru->lockers--;
        lru->unlocks++;
        pthread_cond_broadcast(&lru->unlocked);
        mutex_unlock(&lru->mutex);
    }
}

static int compare_digests(const void *a, const void *b)
{
    return memcmp(((const struct sequence_name *)a)->digest,
                  ((const struct sequence_name *)b)->digest, DIGEST_BYTES);
}

struct cached_sequence *block_find(attn_cache *cache, const struct sequence_name *name)
{
    struct cached_sequence **node = tfind(name, &cache->blocks, compare_digests);
    return node ? *node : NULL;
}

void cache_mark_dirty(attn_cache *cache, const struct sequence_name *name)
{
    struct lru *lru = &cache->manager->lru;
    mutex_lock(&lru->mutex);
    mutex_lock(&cache->mutex); /* which keeps one that is leaving from being freed */
    struct cached_sequence **node = name->id == BLOCK_ID
                                        ? tfind(name, &cache->blocks, compare_digests)
                                        : tfind(name, &cache->sequences, compare_ids);
    if (node && (*node)->listed)
        lru_mark_dirty(lru, *node);
    mutex_unlock(&cache->mutex);
    mutex_unlock(&lru->mutex);
}

/* Its age in storage changes too. */
void block_touch(struct cached_sequence *block)
{
    struct cache_manager *manager = block->cache->manager;
    block->used_ns = now_ns();
    lru_touch(&manager->lru, block);
    if (manager->pager)
        lru_mark_dirty(&manager->lru, block);
}

void block_adopt(struct cached_sequence *block)
{
    struct cached_sequence **node = tsearch(block, &block->cache->blocks, compare_digests);
    (node && *node == block ? block_touch : sequence_destroy)(block);
}

void block_evict(struct cached_sequence *block)
{
    lru_remove(&block->cache->manager->lru, block);
    tdelete(block, &block->cache->blocks, compare_digests);
    sequence_destroy(block);
}

static size_t pager_state_bytes(const attn_cache *cache)
{
    return cache->manager->pager ? cache->manager->pager->sequence_bytes : 0;
}

static size_t sequence_bytes(const attn_cache *cache)
{
    return sizeof(struct cached_sequence) + (size_t)cache->track_count * sizeof(struct page_table) +
           pager_state_bytes(cache);
}

attn_status sequence_create(attn_cache *cache, int64_t id, struct allocator allocator,
                            struct cached_sequence **sequence, attn_error *error)
{
    TRY(account_alloc(allocator, sequence_bytes(cache), sequence, error));
    (*sequence)->name.id = id;
    (*sequence)->cache = cache;
    (*sequence)->resident = true;
    (*sequence)->used_ns = now_ns();
    (*sequence)->pager_state = (*sequence)->tracks + cache->track_count;
    return ATTN_OK;
}

static void release_pages(struct cached_sequence *sequence)
{
    attn_cache *cache = sequence->cache;
    for (struct page_table *table = sequence->tracks; table < sequence->tracks + cache->track_count;
         table++) {
        if (table->pages)
            pages_release(&cache->account, table->pages, pages_for(table->length));
        page_table_free(cache, table);
    }
}

void sequence_destroy(struct cached_sequence *sequence)
{
    if (!sequence)
        return;
    release_pages(sequence);
    account_free(&sequence->cache->account, sequence, sequence_bytes(sequence->cache));
}

attn_status sequence_snapshot(const struct cached_sequence *sequence, struct cached_sequence **copy,
                              attn_error *error)
{
    attn_cache *cache = sequence->cache;
    struct allocator allocator = {&cache->account, UNLIMITED_CREDIT, &(struct control){0}};
    TRY(sequence_create(cache, sequence->name.id, allocator, copy, error));
    (*copy)->name = sequence->name;
    (*copy)->used_ns = sequence->used_ns;
    (*copy)->changes = sequence->changes;
    attn_status status = ATTN_OK;
    for (int64_t t = 0; status == ATTN_OK && t < cache->track_count; t++)
        status = page_table_share(&(*copy)->tracks[t], &sequence->tracks[t],
                                  sequence->tracks[t].length, allocator, error);
    if (status != ATTN_OK) {
        sequence_destroy(*copy);
        *copy = NULL;
    }
    return status;
}

void sequence_touch(struct cached_sequence *sequence, bool changed)
{
    struct cache_manager *manager = sequence->cache->manager;
    sequence->used_ns = now_ns();
    if (!manager->pager || !sequence->resident)
        return;
    mutex_lock(&manager->lru.mutex);
    lru_touch(&manager->lru, sequence);
    if (changed)
        lru_mark_dirty(&manager->lru, sequence);
    mutex_unlock(&manager->lru.mutex);
}

void sequence_unload(struct cached_sequence *sequence)
{
    struct lru *lru = &sequence->cache->manager->lru;
    mutex_lock(&lru->mutex);
    lru_remove(lru, sequence);
    mutex_unlock(&lru->mutex);
    release_pages(sequence);
    sequence->resident = false;
}

void sequence_exchange(struct cached_sequence *sequence, struct cached_sequence *other)
{
    mutex_lock(&sequence->cache->mutex);
    for (int64_t t = 0; t < sequence->cache->track_count; t++) {
        struct page_table replaced = sequence->tracks[t];
        sequence->tracks[t] = other->tracks[t];
        other->tracks[t] = replaced;
    }
    sequence->committed = true;
    mutex_unlock(&sequence->cache->mutex);
    sequence->resident = other->resident;
}

attn_status cache_insert(struct cached_sequence *sequence, attn_error *error)
{
    attn_cache *cache = sequence->cache;
    mutex_lock(&cache->mutex);
    void *node = tsearch(sequence, &cache->sequences, compare_ids);
    mutex_unlock(&cache->mutex);
    return node ? ATTN_OK : out_of_memory(error);
}

void cache_remove(struct cached_sequence *sequence)
{
    attn_cache *cache = sequence->cache;
    sequence_unload(sequence);
    mutex_lock(&cache->mutex);
    tdelete(sequence, &cache->sequences, compare_ids);
    mutex_unlock(&cache->mutex);
    sequence_destroy(sequence);
}

attn_status page_table_reserve(struct page_table *table, int64_t pages, struct allocator allocator,
                               attn_error *error)
{
    if (pages)
        TRY(account_alloc(allocator, (size_t)pages * sizeof(struct page *), &table->pages, error));
    table->capacity = pages;
    return ATTN_OK;
}

attn_status page_table_grow(attn_cache *cache, struct page_table *table, int64_t pages,
                            struct allocator allocator, attn_error *error)
{
    struct page_table larger = {table->length, .start = table->start};
    TRY(page_table_reserve(&larger, pages, allocator, error));
    for (int64_t i = 0; larger.pages && i < pages_for(table->length); i++)
        larger.pages[i] = table->pages[i];
    page_table_free(cache, table);
    *table = larger;
    return ATTN_OK;
}

void page_table_free(attn_cache *cache, struct page_table *table)
{
    account_free(&cache->account, table->pages, (size_t)table->capacity * sizeof(struct page *));
    table->pages = NULL;
    table->capacity = 0;
}

attn_status page_table_share(struct page_table *to, const struct page_table *from, int64_t length,
                             struct allocator allocator, attn_error *error)
{
    TRY(page_table_reserve(to, pages_for(length), allocator, error));
    for (int64_t i = 0; i < pages_for(length); i++)
        to->pages[i] = page_shared(from->pages[i]);
    to->length = length;
    to->start = min64(from->start, round_up(length, KEY_TILE));
    return ATTN_OK;
}

int64_t track_own_bytes(const struct cached_sequence *sequence, int64_t track, int64_t first)
{
    const struct page_table *table = &sequence->tracks[track];
    int64_t pages = 0;
    for (int64_t i = first; table->pages && i < pages_for(table->length); i++)
        pages += table->pages[i] && table->pages[i]->owners == 1;
    return pages * (int64_t)page_bytes(&sequence->cache->tracks[track].layout);
}

static struct sequence_usage usage_of(const struct cached_sequence *sequence)
{
    struct sequence_usage usage = {.used_ns = sequence->used_ns};
    for (int64_t t = 0; t < sequence->cache->track_count; t++) {
        const struct track *track = &sequence->cache->tracks[t];
        int64_t start = sequence->tracks[t].start;
        int64_t pages = pages_for(sequence->tracks[t].length) - start / KEY_TILE +
                        (start > 0 && track_holds(track, start, 0));
        usage.bytes += pages * (int64_t)page_bytes(&track->layout);
    }
    return usage;
}

bool cache_next(attn_cache *cache, int64_t *id, int64_t lengths[MOST_LAYERS])
{
    return cache_next_usage(cache, id, lengths, NULL);
}

bool cache_next_usage(attn_cache *cache, int64_t *id, int64_t lengths[MOST_LAYERS],
                      struct sequence_usage *usage)
{
    mutex_lock(&cache->mutex);
    const struct cached_sequence *sequence = tree_next(&cache->sequences, id, compare_ids);
    while (sequence && !sequence->committed)
        sequence = tree_next(&cache->sequences, sequence, compare_ids);
    for (int64_t layer = 0; sequence && layer < cache->config->layers; layer++)
        lengths[layer] = sequence->tracks[layer].length;
    if (sequence && usage)
        *usage = usage_of(sequence);
    *id = sequence ? sequence->name.id : *id;
    mutex_unlock(&cache->mutex);
    return sequence;
}

void attn_cache_list(attn_cache *cache, attn_sequence_visitor *visit, void *context)
{
    int64_t lengths[MOST_LAYERS];
    for (int64_t id = -1; cache_next(cache, &id, lengths);)
        visit(context, id, lengths);
}
