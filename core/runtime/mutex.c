#include "mutex.h"

#include <assert.h>

#ifdef ATTN_CHECK_LOCKS
_Thread_local unsigned held_ranks;

void check_rank(enum lock_rank rank)
{
    assert(held_ranks >> rank == 0 && "locks are taken in the order of enum lock_rank");
}
#endif

bool mutex_wait(struct mutex *mutex, pthread_cond_t *condition, int64_t until_ns,
                struct control *control)
{
    int64_t start = now_ns();
    if (control->deadline_ns)
        until_ns = min64(until_ns, control->deadline_ns);
    if (control->cancelled) /* which has no way to signal */
        until_ns = min64(until_ns, start + INT64_C(10) * POLL_NS);
    struct timespec until = {until_ns / 1000000000, until_ns % 1000000000};
    pthread_cond_clockwait(condition, &mutex->native, CLOCK_MONOTONIC, &until);
    mutex_unlock(mutex);
    control->queued_ns += now_ns() - start;
    bool proceed = control_proceed(control, now_ns());
    mutex_lock(mutex);
    return proceed;
}

bool control_sleep(struct control *control, int64_t until_ns)
{
    struct mutex mutex = MUTEX(RANK_LEAF);
    pthread_cond_t never = PTHREAD_COND_INITIALIZER;
    mutex_lock(&mutex);
    while (now_ns() < until_ns && mutex_wait(&mutex, &never, until_ns, control))
        continue;
    mutex_unlock(&mutex);
    return control->status == ATTN_OK;
}

struct io_waiter {
    struct io_waiter *next;
};

static struct io_waiter **link_to(struct io_lock *lock, const struct io_waiter *waiter)
{
    struct io_waiter **link = &lock->queue;
    while (*link != waiter)
        link = &(*link)->next;
    return link;
}

attn_status io_lock_take(struct io_lock *lock, struct control *control, attn_error *error)
{
    struct io_waiter waiter = {0};
    bool proceed = true;
    check_rank(lock->rank);
    mutex_lock(&lock->mutex);
    *link_to(lock, NULL) = &waiter;
    while (proceed && (lock->held || lock->queue != &waiter))
        proceed = mutex_wait(&lock->mutex, &lock->released, INT64_MAX, control);
    *link_to(lock, &waiter) = waiter.next;
    lock->held |= proceed;
    if (!proceed) /* the next may have been waiting for this one alone */
        pthread_cond_broadcast(&lock->released);
    mutex_unlock(&lock->mutex);
    note_rank(lock->rank, proceed);
    return proceed ? ATTN_OK : control_explain(control, control->status, error);
}

void io_lock_release(struct io_lock *lock)
{
    note_rank(lock->rank, false);
    mutex_lock(&lock->mutex);
    lock->held = false;
    pthread_cond_broadcast(&lock->released);
    mutex_unlock(&lock->mutex);
}
