#include "admission.h"

#include <inttypes.h>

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
    if (permit->expected) /* it may have been woken in another's stead */
        pthread_cond_signal(&permit->allotment->back.vacancy);
    admission_refund(admission, permit, 0);
    admission->in_flight -= permit->entered;
    permit->entered = false;
}

/* Among tenants, a quarter of the memory is kept for those that hold no more than their part of
 * that quarter. */
static int64_t shared_bytes(const struct admission *admission)
{
    int64_t limit = admission->settings->max_in_flight;
    return admission->tenants > 1 ? limit - limit / 4 : limit;
}

attn_status admission_charge(struct admission *admission, struct permit *permit, double bytes,
                             bool trial, attn_error *error)
{
    int64_t whole = admission->settings->max_in_flight, limit = shared_bytes(admission);
    if ((double)permit->bytes + bytes > (double)limit)
        return attn_fail(
            error, ATTN_TOO_LARGE, NULL,
            "the request needs at least %.0f bytes of memory, but the limit is %" PRId64
            " (%s--max-in-flight)",
            (double)permit->bytes + bytes, limit,
            limit < whole ? "for a tenant, three quarters of " : "");
    int64_t more = (int64_t)bytes, held = admission->bytes, change;
    if (permit->allotment->bytes + more <= (whole - limit) / admission->tenants)
        limit = whole;
    /* A refused request gives up its share in the same step. Otherwise all of several that cannot
     * fit together might be refused on each other's account. */
    do
        change = held + more <= limit ? more : -permit->bytes;
    while (!trial && !atomic_compare_exchange_weak(&admission->bytes, &held, held + change));
    if (!trial) {
        permit->bytes += change;
        permit->allotment->bytes += change;
    }
    if (held + more <= limit)
        return ATTN_OK;
    return attn_fail(error, ATTN_BUSY, NULL,
                     "other requests hold too much of the %" PRId64 " bytes (--max-in-flight)",
                     whole);
}

void admission_refund(struct admission *admission, struct permit *permit, int64_t bytes)
{
    int64_t refund = permit->bytes - bytes;
    if (refund <= 0)
        return;
    admission->bytes -= refund;
    permit->allotment->bytes -= refund;
    permit->bytes -= refund;
}

/* With the lock held. Both kinds wait for the same places, and those with their bodies are served
 * first. */
static attn_status wait_in(struct allotment *allotment, struct waiters *waiters, int64_t limit,
                           int64_t wait_ns, attn_error *error)
{
    struct timespec until = timespec_in(wait_ns);
    int late = 0;
    waiters->waiting++;
    while (allotment->queued >= limit && !late)
        late = pthread_cond_clockwait(&waiters->vacancy, &allotment->lock, CLOCK_MONOTONIC, &until);
    waiters->waiting--;
    if (allotment->queued < limit)
        return ATTN_OK;
    return attn_fail(error, ATTN_BUSY, NULL,
                     "the queue is full, with %" PRId64 " requests (--max-queue)", limit);
}

attn_status admission_await_room(struct admission *admission, struct permit *permit,
                                 int64_t penalty_ns, attn_error *error)
{
    struct allotment *allotment = permit->allotment;
    pthread_mutex_lock(&allotment->lock);
    attn_status status = wait_in(allotment, &allotment->back, admission->settings->max_queue,
                                 QUEUE_WAIT_NS + penalty_ns, error);
    pthread_mutex_unlock(&allotment->lock);
    permit->expected = status == ATTN_OK;
    return status;
}

attn_status admission_enqueue(struct admission *admission, struct permit *permit, attn_error *error)
{
    struct allotment *allotment = permit->allotment;
    permit->expected = false;
    if (admission->tenants > 1) {
        pthread_mutex_lock(&admission->pacing);
        recent_note(&admission->working, &allotment->share, now_ns());
        pthread_mutex_unlock(&admission->pacing);
    }
    pthread_mutex_lock(&allotment->lock);
    attn_status status =
        wait_in(allotment, &allotment->front, admission->settings->max_queue, QUEUE_WAIT_NS, error);
    allotment->queued += status == ATTN_OK;
    pthread_mutex_unlock(&allotment->lock);
    admission->queued += status == ATTN_OK;
    return status;
}

void admission_dequeue(struct admission *admission, struct permit *permit)
{
    struct allotment *allotment = permit->allotment;
    admission->queued--;
    pthread_mutex_lock(&allotment->lock);
    int64_t vacancies = admission->settings->max_queue - --allotment->queued;
    pthread_cond_signal(&allotment->front.vacancy);
    if (vacancies > allotment->front.waiting)
        pthread_cond_signal(&allotment->back.vacancy);
    pthread_mutex_unlock(&allotment->lock);
}
