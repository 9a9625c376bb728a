/* The stored caches by key, for the threads that work in the background. A pin keeps a cache from
 * being destroyed. */
#ifndef STORAGE_CACHE_TABLE_H
#define STORAGE_CACHE_TABLE_H

#include "state.h"

struct cache_table {
    struct mutex mutex;
    pthread_cond_t unpinned;
    void *by_key; /* a tsearch tree */
    int64_t last_key;
};

#define CACHE_TABLE_INIT                                                                           \
    ((struct cache_table){MUTEX(RANK_LEAF), .unpinned = PTHREAD_COND_INITIALIZER})

/* Gives the state a key, if it has none. False if memory ran out. */
bool cache_table_add(struct cache_table *table, struct cache_state *state);

/* It waits for the pins. */
void cache_table_remove(struct cache_table *table, struct cache_state *state);

/* Each gives NULL if there is no such cache. */
attn_cache *cache_pin(struct cache_table *table, int64_t key);
attn_cache *cache_pin_next(struct cache_table *table, int64_t *key);
void cache_unpin(struct cache_table *table, attn_cache *cache);

#endif
