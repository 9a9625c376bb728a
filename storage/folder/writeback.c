#include "writeback.h"

#include "scrub.h"
#include "write.h"

/* A sequence is written this long after it first changes, since that rewrites its last pages. */
#define DELAY_NS (5 * SECOND_NS)
#define RETRY_NS SECOND_NS

/* One batch and one segment, so that requests get the writer lock in between. ATTN_NOT_FOUND if
 * there was nothing to do. */
static attn_status do_some_work(struct folder *folder, int64_t dirty_before_ns, attn_error *error)
{
    io_lock_take_patiently(&folder->writer);
    attn_status written = write_dirty(folder, dirty_before_ns, error);
    io_lock_release(&folder->writer);
    io_lock_take_patiently(&folder->writer);
    attn_status scrubbed = scrub_a_segment(folder, error); /* also on a full disk */
    io_lock_release(&folder->writer);
    return written == ATTN_NOT_FOUND || (written == ATTN_OK && scrubbed != ATTN_NOT_FOUND)
               ? scrubbed
               : written;
}

attn_status folder_flush(struct folder *folder, attn_error *error)
{
    attn_status status;
    while ((status = do_some_work(folder, INT64_MAX, error)) == ATTN_OK)
        continue;
    return status == ATTN_NOT_FOUND ? ATTN_OK : status;
}

/* Sleeps until there may be work. `unlocks` is the LRU's count from before the last try. */
static void await_work(struct writeback *writeback, int64_t tried_ns, int64_t unlocks)
{
    struct lru *lru = &writeback->folder->manager->lru;
    const struct cached_sequence *oldest = TAILQ_FIRST(&lru->dirty),
                                 *newest = TAILQ_LAST(&lru->dirty, sequence_queue);
    int64_t due_ns = oldest ? oldest->dirty_ns + DELAY_NS : INT64_MAX;
    if (writeback->folder->unscrubbed || (newest && newest->name.id == BLOCK_ID))
        return;
    if (due_ns >= tried_ns)
        mutex_wait(&lru->mutex, &lru->dirtied, due_ns, &(struct control){0});
    else if (lru->unlocks == unlocks) /* it was in use, and others will come due */
        mutex_wait(&lru->mutex, &lru->unlocked, now_ns() + RETRY_NS, &(struct control){0});
}

static void *write_back(void *context)
{
    struct writeback *writeback = context;
    struct folder *folder = writeback->folder;
    struct lru *lru = &folder->manager->lru;
    mutex_lock(&lru->mutex);
    while (writeback->running) {
        attn_error error;
        int64_t now = now_ns(), unlocks = lru->unlocks;
        folder->unscrubbed = false;
        mutex_unlock(&lru->mutex);
        attn_status status = do_some_work(folder, now - DELAY_NS, &error);
        bool failed = status != ATTN_OK && status != ATTN_NOT_FOUND;
        if (failed)
            report_failure(folder->counters, &error);
        mutex_lock(&lru->mutex);
        if (status == ATTN_NOT_FOUND && writeback->running)
            await_work(writeback, now, unlocks);
        while (failed && writeback->running && now_ns() < now + RETRY_NS)
            mutex_wait(&lru->mutex, &lru->dirtied, now + RETRY_NS, &(struct control){0});
    }
    mutex_unlock(&lru->mutex);
    return NULL;
}

attn_status writeback_start(struct writeback *writeback, struct folder *folder, attn_error *error)
{
    *writeback = (struct writeback){folder, .running = true};
    if (pthread_create(&writeback->thread, NULL, write_back, writeback) == 0)
        return ATTN_OK;
    writeback->folder = NULL;
    return out_of_memory(error);
}

void writeback_stop(struct writeback *writeback)
{
    if (!writeback->folder)
        return;
    struct lru *lru = &writeback->folder->manager->lru;
    mutex_lock(&lru->mutex);
    writeback->running = false;
    pthread_cond_broadcast(&lru->dirtied);
    pthread_cond_broadcast(&lru->unlocked);
    mutex_unlock(&lru->mutex);
    pthread_join(writeback->thread, NULL);
    writeback->folder = NULL;
}
