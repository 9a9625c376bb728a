/* A KV cache: its sequences by id, and its published blocks by name.
 *
 * Whoever reads or changes a sequence holds a sequence lock on it, and changes go through a
 * transaction. The cache's mutex guards only the tree of sequences, and their lengths. */
#ifndef ATTN_CACHE_H
#define ATTN_CACHE_H

#include "lru.h"
#include "pager.h"
#include "sequence_lock.h"

enum { ROLLBACK_MARGIN = 128 }; /* tokens that a layer keeps beyond its window */

/* What the caches of an engine share. */
struct cache_manager {
    struct page_pool pool; /* first */
    struct lru lru;
    struct pager *pager; /* or NULL; it is set before there is a cache */
    _Atomic int64_t matches, hits, hit_tokens, evictions;
};

struct prefix_counters {
    _Atomic int64_t matches, hits, hit_tokens;
};

/* What the caches of one owner share. quota.h applies the limit. */
struct quota {
    struct cache_manager *manager;
    const char *name_prefix; /* of the names under which a pager keeps them */
    struct mutex mutex;      /* guards the list */
    LIST_HEAD(, attn_cache) caches;
    _Atomic int64_t limit; /* bytes; 0: none */
    struct prefix_counters prefixes;
};

struct attn_cache {
    struct cache_config *config;
    char *text;                    /* the config's */
    uint8_t digest[DIGEST_BYTES];  /* of that text */
    _Atomic double sequence_ttl_s; /* 0: sequences never expire */
    _Atomic int64_t next_expiry_ns;
    struct cache_manager *manager;
    struct account account;
    struct quota *quota; /* or NULL */
    LIST_ENTRY(attn_cache) in_quota;
    _Atomic int64_t stored_bytes, placed_bytes; /* in storage, and of those also in memory */
    struct lock_queue locks;
    struct mutex mutex;
    void *sequences, *blocks; /* tsearch trees; the LRU's mutex guards the second */
    void *pager_state;
    int64_t track_count;
    struct track tracks[]; /* the layers, and then their residual tracks */
};

attn_status cache_create(struct cache_manager *manager, const struct cache_config *config,
                         attn_cache **created, attn_error *error);

/* In memory or not. A page counts once. */
static inline int64_t cache_total_bytes(const attn_cache *cache)
{
    return cache->account.bytes + max64(cache->stored_bytes - cache->placed_bytes, 0);
}

/* Before anyone uses the cache. It leaves as it is destroyed. */
void cache_join(attn_cache *cache, struct quota *quota);

attn_cache_geometry cache_layer_geometry(const attn_cache *cache, int64_t layer);

/* Finds the sequence whose id follows `*id`, which may be -1, and gives its id and each layer's
 * length. False past the last. It needs no lock. */
bool cache_next(attn_cache *cache, int64_t *id, int64_t lengths[MOST_LAYERS]);

struct sequence_usage {
    int64_t bytes; /* of its pages, whether or not they are in memory or shared */
    int64_t used_ns;
};

/* The same, and also gives the sequence's usage. */
bool cache_next_usage(attn_cache *cache, int64_t *id, int64_t lengths[MOST_LAYERS],
                      struct sequence_usage *usage);

int compare_ids(const void *a, const void *b);

/* Takes all of a cache out of the LRU, so that no pager finds it any more. */
void cache_unlist(attn_cache *cache);

/* After a write that failed. It needs no lock, and does nothing unless the name is resident. */
void cache_mark_dirty(attn_cache *cache, const struct sequence_name *name);

/* A lock that a thread which waits for memory knows of. Taking it fails only if `control` stops. */
attn_status cache_lock(attn_cache *cache, struct sequence_lock *lock, struct control *control);
void cache_unlock(attn_cache *cache, struct sequence_lock *lock);

/* These need the LRU's mutex. block_adopt takes the block, and destroys it if it has a twin. */
struct cached_sequence *block_find(attn_cache *cache, const struct sequence_name *name);
void block_adopt(struct cached_sequence *block);
void block_touch(struct cached_sequence *block);
void block_evict(struct cached_sequence *block);

/* The rest need a lock on the sequence, and those that change it an exclusive one. */

attn_status check_sequence_id(int64_t id, const char *field, attn_error *error);
attn_status no_such_sequence(int64_t id, const char *field, attn_error *error);

struct cached_sequence *cache_find(attn_cache *cache, int64_t id); /* NULL if there is none */

/* An empty sequence, not yet committed and not in the tree. */
attn_status sequence_create(attn_cache *cache, int64_t id, struct allocator allocator,
                            struct cached_sequence **sequence, attn_error *error);
void sequence_destroy(struct cached_sequence *sequence);

/* A sequence in no tree, with the other's name, pages and change log. It may pass the memory limit.
 */
attn_status sequence_snapshot(const struct cached_sequence *sequence, struct cached_sequence **copy,
                              attn_error *error);

/* Makes it the most recently used. A pager then writes it if it has `changed`. */
void sequence_touch(struct cached_sequence *sequence, bool changed);

/* Takes it out of the LRU and frees its pages, but keeps its lengths. */
void sequence_unload(struct cached_sequence *sequence);

/* Exchanges the contents of a sequence in the tree with those of one that is not. */
void sequence_exchange(struct cached_sequence *sequence, struct cached_sequence *other);

/* Puts a sequence in the tree, which has none of its id. */
attn_status cache_insert(struct cached_sequence *sequence, attn_error *error);

/* Takes it out of the tree, and destroys it. */
void cache_remove(struct cached_sequence *sequence);

/* What freeing a track's pages from `first` on would give back. Shared ones give nothing. */
int64_t track_own_bytes(const struct cached_sequence *sequence, int64_t track, int64_t first);

/* Gives an empty page table, or any other, a table for this many pages. New entries are NULL. */
attn_status page_table_reserve(struct page_table *table, int64_t pages, struct allocator allocator,
                               attn_error *error);
attn_status page_table_grow(attn_cache *cache, struct page_table *table, int64_t pages,
                            struct allocator allocator, attn_error *error);
void page_table_free(attn_cache *cache, struct page_table *table);

/* Makes an empty page table share the first `length` tokens of another. */
attn_status page_table_share(struct page_table *to, const struct page_table *from, int64_t length,
                             struct allocator allocator, attn_error *error);

static inline struct page *page_shared(struct page *page)
{
    if (page)
        page->owners++;
    return page;
}

#endif
