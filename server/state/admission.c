#include "admission.h"

#include <inttypes.h>

/* How long a request waits for a place in a full queue. It rides out bursts. */
enum { QUEUE_WAIT_NS = 250000000 };

attn_status admission_ready(const struct admission *admission, attn_error *error)
{
    if (admission->state == SERVING)
        return ATTN_OK;
    return attn_fail(error, ATTN_DRAINING, NULL, "the server is shutting down");
}

attn_status admission_enter(struct admission *admission, struct permit *permit, attn_error *error)
{
    admission->in_flight++; /* first, so that a drain that begins now cannot miss it */
    permit->entered = admission->state != DRAINING;
    if (permit->entered)
        return ATTN_OK;
    admission->in_flight--;
    return admission_ready(admission, error);
}

void admission_leave(struct admission *admission, struct permit *permit)
{
    admission_refund(admission, permit, 0);
    admission->in_flight -= permit->entered;
    permit->entered = false;
}

attn_status admission_charge(struct admission *admission, struct permit *permit, double bytes,
                             bool trial, attn_error *error)
{
    int64_t limit = admission->settings->max_in_flight;
    if ((double)permit->bytes + bytes > (double)limit)
        return attn_fail(
            error, ATTN_TOO_LARGE, NULL,
            "the request needs at least %.0f bytes of memory, but the limit is %" PRId64
            " (--max-in-flight)",
            (double)permit->bytes + bytes, limit);
    /* A refused request gives up its share in the same step. Otherwise all of several that cannot
     * fit together might be refused on each other's account. */
    int64_t more = (int64_t)bytes, held = admission->bytes, others, change;
    do {
        others = held - permit->bytes;
        change = held + more <= limit ? more : -permit->bytes;
    } while (!trial && !atomic_compare_exchange_weak(&admission->bytes, &held, held + change));
    permit->bytes += trial ? 0 : change;
    if (held + more <= limit)
        return ATTN_OK;
    return attn_fail(error, ATTN_BUSY, NULL,
                     "other requests hold %" PRId64 " of %" PRId64 " bytes (--max-in-flight)",
                     others, limit);
}

void admission_refund(struct admission *admission, struct permit *permit, int64_t bytes)
{
    int64_t refund = max64(permit->bytes - bytes, 0);
    admission->bytes -= refund;
    permit->bytes -= refund;
}

/* With the lock held. Both kinds wait for the same places, and those with their bodies are served
 * first. */
static attn_status wait_in(struct admission *admission, struct waiters *waiters, int64_t wait_ns,
                           attn_error *error)
{
    int64_t limit = admission->settings->max_queue;
    struct timespec until = timespec_in(wait_ns);
    int late = 0;
    waiters->waiting++;
    while (admission->queued >= limit && !late)
        late = pthread_cond_clockwait(&waiters->vacancy, &admission->lock, CLOCK_MONOTONIC, &until);
    waiters->waiting--;
    if (admission->queued < limit)
        return ATTN_OK;
    return attn_fail(error, ATTN_BUSY, NULL,
                     "the queue is full, with %" PRId64 " requests (--max-queue)", limit);
}

attn_status admission_await_room(struct admission *admission, int64_t retry_after_ns,
                                 attn_error *error)
{
    pthread_mutex_lock(&admission->lock);
    attn_status status = wait_in(admission, &admission->back,
                                 QUEUE_WAIT_NS + max64(retry_after_ns - now_ns(), 0), error);
    pthread_mutex_unlock(&admission->lock);
    return status;
}

attn_status admission_enqueue(struct admission *admission, attn_error *error)
{
    pthread_mutex_lock(&admission->lock);
    attn_status status = wait_in(admission, &admission->front, QUEUE_WAIT_NS, error);
    admission->queued += status == ATTN_OK;
    pthread_mutex_unlock(&admission->lock);
    return status;
}

void admission_dequeue(struct admission *admission)
{
    pthread_mutex_lock(&admission->lock);
    int64_t vacancies = admission->settings->max_queue - --admission->queued;
    pthread_cond_signal(&admission->front.vacancy);
    if (vacancies > admission->front.waiting)
        pthread_cond_signal(&admission->back.vacancy);
    pthread_mutex_unlock(&admission->lock);
}
