#include "background.h"

#include "cache_sync.h"
#include "refresh.h"
#include "storage/bucket/sweep.h"

#define REFRESH_AGE_NS  (LEASE_NS / 2)
#define REFRESH_TICK_NS (LEASE_NS / 8)

/* The pause after a sweep is at least this long, and this many times as long as the sweep took. */
#define SWEEP_PAUSE_NS        (60 * SECOND_NS)
#define WANTED_SWEEP_PAUSE_NS (5 * SECOND_NS)
enum { SWEEP_PAUSE_FACTOR = 100, WANTED_SWEEP_PAUSE_FACTOR = 10 };

static bool is_stopping(void *background)
{
    return ((struct background *)background)->stopping;
}

/* ---- Leases ---- */

struct refresh {
    int64_t cache_key, id; /* the id is BLOCK_ID if only the cache is due */
};

/* A lease is due once it has been used and is half over. The first thread to ask takes it on. */
static bool take_if_due(_Atomic int64_t *refreshed_ns, int64_t checked_ns, int64_t used_ns,
                        int64_t age_ns)
{
    int64_t now = now_ns();
    bool due = used_ns > checked_ns && now - max64(checked_ns, *refreshed_ns) >= age_ns;
    if (due)
        *refreshed_ns = now;
    return due;
}

static bool find_due(struct lru *lru, struct refresh *due)
{
    int64_t recent_ns = now_ns() - LEASE_NS;
    bool found = false;
    mutex_lock(&lru->mutex);
    for (const struct cached_sequence *sequence = TAILQ_LAST(&lru->by_use, sequence_queue);
         !found && sequence && sequence->used_ns > recent_ns;
         sequence = TAILQ_PREV(sequence, sequence_queue, by_use)) {
        struct cache_state *cache = cache_state(sequence->cache);
        struct sequence_state *state = sequence_state(sequence);
        int64_t used_ns = min64(sequence->used_ns, now_ns());
        bool may_expire = cache->incarnation && cache->ttl_s && used_ns > cache->used_until_ns;
        cache_note_use(sequence->cache, used_ns);
        *due = (struct refresh){cache->key, BLOCK_ID};
        found = take_if_due(&cache->refreshed_ns, cache->checked_ns, used_ns,
                            may_expire ? 0 : REFRESH_AGE_NS);
        if (!found && state->head_tag &&
            (found = take_if_due(&state->refreshed_ns, state->checked_ns, used_ns, REFRESH_AGE_NS)))
            due->id = sequence->name.id;
    }
    mutex_unlock(&lru->mutex);
    return found;
}

bool refresh_one(struct background *background)
{
    struct refresh due;
    struct control control;
    if (!find_due(&background->folder->manager->lru, &due))
        return false;
    control_start(&control, 0, is_stopping, background);
    struct bucket_io io = {background->bucket, &control, .patience = BRIEF};
    attn_cache *cache = cache_pin(&background->folder->caches, due.cache_key);
    if (cache && due.id == BLOCK_ID)
        cache_sync(&io, cache, CHECK);
    else if (cache && !cache_state(cache)->dropped)
        refresh_sequence(&io, cache, due.id);
    cache_unpin(&background->folder->caches, cache);
    return true;
}

void background_note_request(struct background *background)
{
    int64_t now = now_ns();
    if (atomic_exchange(&background->active_until_ns, now + 2 * LEASE_NS) > now + LEASE_NS)
        return;
    mutex_lock(&background->bucket->mutex);
    pthread_cond_broadcast(&background->bucket->changed);
    mutex_unlock(&background->bucket->mutex);
}

static void *extend_leases(void *context)
{
    struct background *background = context;
    struct bucket *bucket = background->bucket;
    while (!background->stopping) {
        if (refresh_one(background))
            continue;
        mutex_lock(&bucket->mutex);
        int64_t now = now_ns();
        if (!background->stopping)
            mutex_wait(&bucket->mutex, &bucket->changed,
                       now < background->active_until_ns ? now + REFRESH_TICK_NS : INT64_MAX,
                       &(struct control){0});
        mutex_unlock(&bucket->mutex);
    }
    return NULL;
}

/* ---- Sweeps ---- */

/* This replica's uses are recorded first, so that the sweep lets nothing expire that it is using.
 */
void refresh_all_and_sweep(struct background *background)
{
    struct cache_table *caches = &background->folder->caches;
    struct control control;
    control_start(&control, 0, is_stopping, background);
    struct bucket_io io = {background->bucket, &control, .patience = BRIEF};
    attn_status status = ATTN_OK;
    attn_cache *cache;
    for (int64_t key = 0; status != ATTN_BUSY && control_confirm(&control) &&
                          (cache = cache_pin_next(caches, &key));) {
        status = refresh_cache(&io, cache, false);
        cache_unpin(caches, cache);
    }
    io.patience = PATIENT;
    if (status == ATTN_BUSY)
        bucket_want_sweep(io.bucket);
    else
        status = sweep_bucket(&io);
    if (status != ATTN_OK && !background->stopping)
        report_failure(io.bucket->counters, &io.error);
}

/* False if the threads are stopping. */
static bool await_next_sweep(struct background *background, int64_t took_ns)
{
    struct bucket *bucket = background->bucket;
    int64_t now = now_ns(), regular_ns = now + max64(SWEEP_PAUSE_NS, SWEEP_PAUSE_FACTOR * took_ns),
            wanted_ns =
                now + max64(WANTED_SWEEP_PAUSE_NS,
                            bucket_is_down(bucket) ? 0 : WANTED_SWEEP_PAUSE_FACTOR * took_ns);
    mutex_lock(&bucket->mutex);
    while (!background->stopping && now_ns() < (bucket->sweep_wanted ? wanted_ns : regular_ns))
        mutex_wait(&bucket->mutex, &bucket->changed, bucket->sweep_wanted ? wanted_ns : regular_ns,
                   &(struct control){0});
    bucket->sweep_wanted = false;
    mutex_unlock(&bucket->mutex);
    return !background->stopping;
}

static void *sweep_now_and_then(void *background)
{
    int64_t start_ns;
    do {
        start_ns = now_ns();
        refresh_all_and_sweep(background);
    } while (await_next_sweep(background, now_ns() - start_ns));
    return NULL;
}

attn_status background_start(struct background *background, struct folder *folder,
                             struct bucket *bucket, attn_error *error)
{
    *background = (struct background){folder, .bucket = bucket};
    for (int i = 0; i < (int)COUNT(background->threads); i = ++background->started)
        if (pthread_create(&background->threads[i], NULL, i ? extend_leases : sweep_now_and_then,
                           background) != 0)
            return out_of_memory(error);
    return ATTN_OK;
}

void background_stop(struct background *background)
{
    if (!background->started)
        return;
    mutex_lock(&background->bucket->mutex);
    background->stopping = true;
    pthread_cond_broadcast(&background->bucket->changed);
    mutex_unlock(&background->bucket->mutex);
    while (background->started)
        pthread_join(background->threads[--background->started], NULL);
}
