/* Who may read and who may change each sequence of a cache.
 *
 * A lock names all its sequences at once, and locks are granted in order of arrival, so there is
 * neither deadlock nor starvation. */
#ifndef ATTN_SEQUENCE_LOCK_H
#define ATTN_SEQUENCE_LOCK_H

#include "core/runtime/mutex.h"

#include <sys/queue.h>

struct ids {
    const int64_t *sorted;
    int64_t count;
};

struct sequence_lock {
    struct ids reads, writes;
    bool patient;   /* while it waits for earlier locks, later readers may pass it */
    bool exclusive; /* it shares nothing, not even what it reads */
    bool granted;
    TAILQ_ENTRY(sequence_lock) link;
};

struct lock_queue {
    struct mutex mutex;
    pthread_cond_t released;
    TAILQ_HEAD(, sequence_lock) queue;
};

void lock_queue_init(struct lock_queue *locks);

/* Waits for the lock's turn. Fails, holding nothing, only if `control` says stop. */
attn_status sequence_lock_take(struct lock_queue *locks, struct sequence_lock *lock,
                               struct control *control);

/* False, holding nothing, if it would have to wait. */
bool sequence_lock_try(struct lock_queue *locks, struct sequence_lock *lock);

/* Does nothing if the lock is not held. */
void sequence_lock_release(struct lock_queue *locks, struct sequence_lock *lock);

#endif
