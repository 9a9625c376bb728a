#include "eviction.h"

#include <search.h>
#include <string.h>
#include <unistd.h>

enum { PATIENCE_MS = 5000 }; /* for other requests to finish with their memory */

static int compare_digests(const void *a, const void *b)
{
    return memcmp(((const struct sequence_name *)a)->digest,
                  ((const struct sequence_name *)b)->digest, DIGEST_BYTES);
}

void resident_mark_saved(struct cached_sequence *sequence)
{
    if (sequence->unsaved)
        TAILQ_REMOVE(&residents_of(sequence->cache)->unsaved, sequence, by_change);
    sequence->unsaved = false;
}

static void unlist(struct cached_sequence *sequence)
{
    if (sequence->listed)
        TAILQ_REMOVE(&residents_of(sequence->cache)->by_use, sequence, by_use);
    sequence->listed = false;
}

static void mark_unsaved(struct cached_sequence *sequence)
{
    if (!sequence->unsaved) {
        TAILQ_INSERT_TAIL(&residents_of(sequence->cache)->unsaved, sequence, by_change);
        sequence->unsaved_ns = now_ns();
    }
    sequence->unsaved = true;
}

void resident_mark_unsaved(attn_cache *cache, const struct sequence_name *name)
{
    struct residents *residents = residents_of(cache);
    pthread_mutex_lock(&residents->mutex);
    pthread_mutex_lock(&cache->mutex); /* which keeps one that is leaving from being freed */
    struct cached_sequence **node = name->id == BLOCK_ID
                                        ? tfind(name, &cache->blocks, compare_digests)
                                        : tfind(name, &cache->sequences, compare_ids);
    if (node && (*node)->listed)
        mark_unsaved(*node);
    pthread_mutex_unlock(&cache->mutex);
    pthread_mutex_unlock(&residents->mutex);
}

void resident_touch_locked(struct cached_sequence *sequence, bool changed)
{
    struct residents *residents = residents_of(sequence->cache);
    sequence->used_ns = now_ns();
    unlist(sequence);
    TAILQ_INSERT_TAIL(&residents->by_use, sequence, by_use);
    sequence->listed = true;
    if (changed && residents->keeper)
        mark_unsaved(sequence);
}

void resident_touch(struct cached_sequence *sequence, bool changed)
{
    struct residents *residents = residents_of(sequence->cache);
    sequence->used_ns = now_ns();
    if (!residents->keeper || !sequence->resident)
        return;
    pthread_mutex_lock(&residents->mutex);
    resident_touch_locked(sequence, changed);
    pthread_mutex_unlock(&residents->mutex);
}

void resident_leave(struct cached_sequence *sequence)
{
    struct residents *residents = residents_of(sequence->cache);
    pthread_mutex_lock(&residents->mutex);
    unlist(sequence);
    resident_mark_saved(sequence);
    pthread_mutex_unlock(&residents->mutex);
}

struct cached_sequence *block_find(attn_cache *cache, const struct sequence_name *name)
{
    struct cached_sequence **node = tfind(name, &cache->blocks, compare_digests);
    return node ? *node : NULL;
}

bool block_insert(struct cached_sequence *block)
{
    struct cached_sequence **node = tsearch(block, &block->cache->blocks, compare_digests);
    return node && *node == block;
}

void block_evict(struct cached_sequence *block)
{
    unlist(block);
    resident_mark_saved(block);
    tdelete(block, &block->cache->blocks, compare_digests);
    sequence_destroy(block);
}

static void unlist_node(const void *node, VISIT visit, int depth)
{
    (void)depth;
    if (visit == postorder || visit == leaf) {
        unlist(*(struct cached_sequence *const *)node);
        resident_mark_saved(*(struct cached_sequence *const *)node);
    }
}

void residents_unlist(attn_cache *cache)
{
    struct residents *residents = residents_of(cache);
    pthread_mutex_lock(&residents->mutex);
    twalk(cache->sequences, unlist_node);
    twalk(cache->blocks, unlist_node);
    pthread_mutex_unlock(&residents->mutex);
}

void residents_dismiss(attn_cache *cache)
{
    struct residents *residents = residents_of(cache);
    if (cache->kept)
        residents->keeper->detach(cache);
    pthread_mutex_lock(&residents->mutex);
    while (cache->blocks) /* a tree's root, like any node, starts with its key */
        block_evict(*(struct cached_sequence **)cache->blocks);
    pthread_mutex_unlock(&residents->mutex);
}

/* A block whose pages a sequence shares would free next to nothing, and counts as in use. */
static bool evict_a_block(struct residents *residents)
{
    pthread_mutex_lock(&residents->mutex);
    struct cached_sequence *block, *first_kept = NULL;
    while ((block = TAILQ_FIRST(&residents->by_use)) != first_kept &&
           track_own_bytes(block, 0, 0) == 0) {
        first_kept = first_kept ? first_kept : block;
        resident_touch_locked(block, false);
    }
    bool found = block != first_kept;
    if (found) {
        block_evict(block);
        residents->evictions++;
    }
    pthread_mutex_unlock(&residents->mutex);
    return found;
}

static bool others_run(const struct residents *residents)
{
    return residents->active > residents->starved;
}

attn_status make_room(struct page_pool *page_pool, int64_t used, struct control *control,
                      attn_error *error)
{
    struct residents *residents = &page_pool->residents;
    if (!residents->keeper)
        return page_pool->used < used || evict_a_block(residents) ? ATTN_OK : ATTN_CACHE_FULL;
    /* What other requests hold can leave once they end, which may be in the middle of a try. The
     * last to run short gives up, so that the rest can go on. */
    int64_t start = now_ns();
    attn_status status;
    bool alone;
    residents->starved++;
    for (;; usleep(POLL_NS / 1000)) {
        bool others_ran = others_run(residents);
        alone = residents->active <= 1;
        status = residents->keeper->spill(residents->keeper, control, error);
        if (status != ATTN_NOT_FOUND || page_pool->used < used ||
            !(others_ran || others_run(residents)) || ms_since(start) >= PATIENCE_MS ||
            !control_proceed(control, now_ns()))
            break;
    }
    residents->starved--;
    status = status == ATTN_NOT_FOUND && control->status != ATTN_OK ? control->status : status;
    if (status != ATTN_NOT_FOUND)
        return control_explain(control, status, error);
    if (page_pool->used < used)
        return ATTN_OK;
    if ((!alone || residents->active > 1) && ms_since(start) < PATIENCE_MS)
        return attn_fail(error, ATTN_BUSY, NULL,
                         "other requests are using all cache memory; try again");
    return ATTN_CACHE_FULL;
}
