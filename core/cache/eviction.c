#include "eviction.h"

#define PATIENCE_NS INT64_C(5000000000) /* for other requests to finish with their memory */

/* A block whose pages a sequence shares would free next to nothing, and counts as in use. */
static bool evict_a_block(struct cache_manager *manager)
{
    struct lru *lru = &manager->lru;
    mutex_lock(&lru->mutex);
    struct cached_sequence *block, *first_kept = NULL;
    while ((block = TAILQ_FIRST(&lru->by_use)) != first_kept && track_own_bytes(block, 0, 0) == 0) {
        first_kept = first_kept ? first_kept : block;
        lru_touch(lru, block);
    }
    bool found = block != first_kept;
    if (found) {
        block_evict(block);
        manager->evictions++;
    }
    mutex_unlock(&lru->mutex);
    return found;
}

/* Waits until more than `unlocks` have happened. ATTN_BUSY if all who hold sequences wait too: the
 * last to run short gives up, so that the rest can go on. ATTN_CACHE_FULL if waiting is no use. */
static attn_status await_unlock(struct lru *lru, int64_t unlocks, int64_t until_ns,
                                struct control *control)
{
    attn_status status = ATTN_OK;
    mutex_lock(&lru->mutex);
    lru->starved++;
    while (status == ATTN_OK && lru->unlocks == unlocks)
        if (lru->lockers <= lru->starved && !lru->pauses) /* or else others are about to run */
            status = lru->lockers > 1 ? ATTN_BUSY : ATTN_CACHE_FULL;
        else if (now_ns() >= until_ns)
            status = ATTN_CACHE_FULL;
        else if (!mutex_wait(&lru->mutex, &lru->unlocked, until_ns, control))
            status = control->status;
    lru->starved--;
    mutex_unlock(&lru->mutex);
    return status;
}

static attn_status make_room(struct page_pool *pool, int64_t used, struct control *control,
                             attn_error *error)
{
    struct cache_manager *manager = (struct cache_manager *)pool;
    if (!manager->pager)
        return pool->used < used || evict_a_block(manager) ? ATTN_OK : ATTN_CACHE_FULL;
    attn_status status = ATTN_OK;
    for (int64_t until_ns = now_ns() + PATIENCE_NS; status == ATTN_OK;) {
        mutex_lock(&manager->lru.mutex);
        int64_t unlocks = manager->lru.unlocks;
        mutex_unlock(&manager->lru.mutex);
        status = manager->pager->evict(manager->pager, control, error);
        if (status != ATTN_NOT_FOUND)
            return status;
        if (pool->used < used)
            return ATTN_OK;
        status = now_ns() < until_ns ? await_unlock(&manager->lru, unlocks, until_ns, control)
                                     : ATTN_CACHE_FULL;
    }
    return status == ATTN_BUSY ? attn_fail(error, status, NULL,
                                           "other requests are using all cache memory; try again")
                               : control_explain(control, status, error);
}

void cache_manager_init(struct cache_manager *manager, int64_t limit)
{
    *manager = (struct cache_manager){.pool = {MUTEX(RANK_PAGE_POOL), make_room, .limit = limit}};
    lru_init(&manager->lru);
}
