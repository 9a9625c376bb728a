/* The locks of caches and storage, and their order. */
#ifndef ATTN_MUTEX_H
#define ATTN_MUTEX_H

#include "control.h"

/* A thread takes locks from the top down. Builds with ATTN_CHECK_LOCKS abort if it does not. */
enum lock_rank {
    /* These are held across I/O. */
    RANK_SEQUENCE,     /* core/cache/sequence_lock.h */
    RANK_CACHE_SYNC,   /* a cache's state towards the bucket */
    RANK_BUCKET_CHECK, /* the check of the bucket's permissions */
    RANK_CREDENTIALS,
    RANK_FOLDER_WRITER,
    /* These are mutexes. Only the index's is held across I/O. */
    RANK_REGISTRY,
    RANK_LRU,
    RANK_CACHE,
    RANK_INDEX,
    RANK_PAGE_POOL,
    RANK_LEAF, /* nothing is taken under it */
};

#ifdef ATTN_CHECK_LOCKS
extern _Thread_local unsigned held_ranks;

/* Aborts if the thread holds a lock of this rank, or a later one. */
void check_rank(enum lock_rank rank);

static inline void note_rank(enum lock_rank rank, bool held)
{
    held_ranks = held ? held_ranks | 1u << rank : held_ranks & ~(1u << rank);
}
#else
#define check_rank(rank)      ((void)0)
#define note_rank(rank, held) ((void)0)
#endif

struct mutex {
    pthread_mutex_t native;
    enum lock_rank rank;
};

#define MUTEX(rank) ((struct mutex){PTHREAD_MUTEX_INITIALIZER, rank})

static inline void mutex_lock(struct mutex *mutex)
{
    check_rank(mutex->rank);
    pthread_mutex_lock(&mutex->native);
    note_rank(mutex->rank, true);
}

static inline void mutex_unlock(struct mutex *mutex)
{
    note_rank(mutex->rank, false);
    pthread_mutex_unlock(&mutex->native);
}

/* Waits for a signal, or until `until_ns`, and may return early. False if `control` says stop.
 * The request's `cancelled` function runs with the mutex released, so test the condition again. */
bool mutex_wait(struct mutex *mutex, pthread_cond_t *condition, int64_t until_ns,
                struct control *control);

/* Sleeps as part of a request. False if that has stopped. */
bool control_sleep(struct control *control, int64_t until_ns);

/* A lock that is held across I/O. Its waiters take turns, and leave when their requests stop. */
struct io_lock {
    struct mutex mutex;
    pthread_cond_t released;
    enum lock_rank rank;
    struct io_waiter *queue;
    bool held;
};

#define IO_LOCK(order)                                                                             \
    ((struct io_lock){MUTEX(RANK_LEAF), PTHREAD_COND_INITIALIZER, .rank = (order)})

attn_status io_lock_take(struct io_lock *lock, struct control *control, attn_error *error);
void io_lock_release(struct io_lock *lock);

/* For what must be done however long it takes. */
static inline void io_lock_take_patiently(struct io_lock *lock)
{
    io_lock_take(lock, &(struct control){0}, &(attn_error){0});
}

#endif
