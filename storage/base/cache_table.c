#include "cache_table.h"

#include "core/base/tree.h"

#include <search.h>

bool cache_table_add(struct cache_table *table, struct cache_state *state)
{
    mutex_lock(&table->mutex);
    state->key = table->last_key = state->key ? state->key : table->last_key + 1;
    bool added = tsearch(state, &table->by_key, compare_ids);
    mutex_unlock(&table->mutex);
    return added;
}

void cache_table_remove(struct cache_table *table, struct cache_state *state)
{
    mutex_lock(&table->mutex);
    tdelete(state, &table->by_key, compare_ids);
    while (state->pins)
        mutex_wait(&table->mutex, &table->unpinned, INT64_MAX, &(struct control){0});
    mutex_unlock(&table->mutex);
}

static attn_cache *pin(struct cache_table *table, int64_t *key, bool exactly)
{
    mutex_lock(&table->mutex);
    struct cache_state *state = tree_next(&table->by_key, &(int64_t){*key - exactly}, compare_ids);
    bool found = state && (!exactly || state->key == *key);
    if (found) {
        state->pins++;
        *key = state->key;
    }
    mutex_unlock(&table->mutex);
    return found ? state->cache : NULL;
}

attn_cache *cache_pin(struct cache_table *table, int64_t key)
{
    return pin(table, &key, true);
}

attn_cache *cache_pin_next(struct cache_table *table, int64_t *key)
{
    return pin(table, key, false);
}

void cache_unpin(struct cache_table *table, attn_cache *cache)
{
    if (!cache)
        return;
    mutex_lock(&table->mutex);
    cache_state(cache)->pins--;
    pthread_cond_broadcast(&table->unpinned);
    mutex_unlock(&table->mutex);
}
