#include "sequence_lock.h"

void lock_queue_init(struct lock_queue *locks)
{
    *locks = (struct lock_queue){MUTEX(RANK_LEAF), PTHREAD_COND_INITIALIZER,
                                 TAILQ_HEAD_INITIALIZER(locks->queue)};
}

static bool overlap(struct ids a, struct ids b)
{
    for (int64_t i = 0, j = 0; i < a.count && j < b.count; a.sorted[i] < b.sorted[j] ? i++ : j++)
        if (a.sorted[i] == b.sorted[j])
            return true;
    return false;
}

static bool conflict(const struct sequence_lock *a, const struct sequence_lock *b)
{
    return overlap(a->writes, b->writes) || overlap(a->writes, b->reads) ||
           overlap(a->reads, b->writes) ||
           ((a->exclusive || b->exclusive) && overlap(a->reads, b->reads));
}

static bool waits_for_earlier(const struct lock_queue *locks, const struct sequence_lock *lock)
{
    const struct sequence_lock *earlier = TAILQ_FIRST(&locks->queue);
    while (earlier != lock && !conflict(earlier, lock))
        earlier = TAILQ_NEXT(earlier, link);
    return earlier != lock;
}

static bool must_wait(const struct lock_queue *locks, const struct sequence_lock *lock)
{
    bool earlier = true;
    for (const struct sequence_lock *other = TAILQ_FIRST(&locks->queue); other;
         other = TAILQ_NEXT(other, link)) {
        earlier &= other != lock;
        if (other == lock || !(earlier || other->granted) || !conflict(other, lock))
            continue;
        if (other->granted || !other->patient || lock->writes.count ||
            !waits_for_earlier(locks, other))
            return true;
    }
    return false;
}

static void withdraw(struct lock_queue *locks, struct sequence_lock *lock)
{
    TAILQ_REMOVE(&locks->queue, lock, link);
    pthread_cond_broadcast(&locks->released);
    lock->granted = false;
}

attn_status sequence_lock_take(struct lock_queue *locks, struct sequence_lock *lock,
                               struct control *control)
{
    bool proceed = true;
    check_rank(RANK_SEQUENCE);
    mutex_lock(&locks->mutex);
    TAILQ_INSERT_TAIL(&locks->queue, lock, link);
    while (proceed && must_wait(locks, lock))
        proceed = mutex_wait(&locks->mutex, &locks->released, INT64_MAX, control);
    lock->granted = proceed;
    if (!proceed)
        withdraw(locks, lock);
    mutex_unlock(&locks->mutex);
    return proceed ? ATTN_OK : control->status;
}

bool sequence_lock_try(struct lock_queue *locks, struct sequence_lock *lock)
{
    mutex_lock(&locks->mutex);
    TAILQ_INSERT_TAIL(&locks->queue, lock, link);
    lock->granted = !must_wait(locks, lock);
    if (!lock->granted)
        TAILQ_REMOVE(&locks->queue, lock, link);
    mutex_unlock(&locks->mutex);
    return lock->granted;
}

void sequence_lock_release(struct lock_queue *locks, struct sequence_lock *lock)
{
    if (!lock->granted)
        return;
    mutex_lock(&locks->mutex);
    withdraw(locks, lock);
    mutex_unlock(&locks->mutex);
}
