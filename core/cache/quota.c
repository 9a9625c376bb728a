#include "quota.h"

#include <inttypes.h>

void quota_init(struct quota *quota, struct cache_manager *manager, const char *name_prefix)
{
    *quota = (struct quota){manager, name_prefix, .mutex = MUTEX(RANK_LEAF)};
}

struct quota_usage quota_usage(struct quota *quota)
{
    struct quota_usage usage = {0};
    mutex_lock(&quota->mutex);
    for (attn_cache *cache = LIST_FIRST(&quota->caches); cache;
         cache = LIST_NEXT(cache, in_quota)) {
        int64_t resident = cache->account.bytes;
        usage.caches++;
        usage.resident_bytes += resident;
        usage.bytes += cache_total_bytes(cache);
    }
    mutex_unlock(&quota->mutex);
    return usage;
}

int64_t quota_excess(struct quota *quota, int64_t more)
{
    int64_t limit = quota ? quota->limit : 0;
    return limit ? quota_usage(quota).bytes + more - limit : 0;
}

/* Least recently used first. A block whose pages are shared frees little, so those go last. */
static void evict_blocks(struct quota *quota, int64_t excess)
{
    struct lru *lru = &quota->manager->lru;
    mutex_lock(&lru->mutex);
    for (int shared_too = 0; shared_too < 2; shared_too++)
        for (struct cached_sequence *block = TAILQ_FIRST(&lru->by_use), *next; block && excess > 0;
             block = next) {
            next = TAILQ_NEXT(block, by_use);
            attn_cache *cache = block->cache;
            if (cache->quota != quota || (!shared_too && track_own_bytes(block, 0, 0) == 0))
                continue;
            int64_t before = cache->account.bytes;
            block_evict(block);
            excess -= max64(before - cache->account.bytes, 0);
            quota->manager->evictions++;
        }
    mutex_unlock(&lru->mutex);
}

attn_status quota_make_room(struct quota *quota, int64_t more, struct control *control,
                            attn_error *error)
{
    int64_t excess = quota_excess(quota, more);
    if (excess <= 0)
        return ATTN_OK;
    if (more <= quota->limit) { /* or else nothing should make room for it */
        struct pager *pager = quota->manager->pager;
        if (pager)
            TRY(pager->shrink(pager, quota, more, control, error));
        else
            evict_blocks(quota, excess);
        excess = quota_excess(quota, more);
    }
    if (excess <= 0)
        return ATTN_OK;
    return attn_fail(error, ATTN_CACHE_FULL, NULL,
                     "this tenant's caches would pass its cache_limit of %" PRId64
                     " bytes by %" PRId64 "; delete sequences or caches, or have the limit raised",
                     (int64_t)quota->limit, excess);
}
