#include "admission.h"

#include <inttypes.h>

/* How long a request waits for a place in a full queue. It rides out bursts. */
enum { PATIENCE_NS = 250000000 };

attn_status admission_ready(const struct admission *admission, attn_error *error)
{
    if (admission->state == SERVING)
        return ATTN_OK;
    return attn_fail(error, ATTN_DRAINING, NULL, "the server is shutting down");
}

attn_status admission_enter(struct admission *admission, struct pass *pass, attn_error *error)
{
    admission->in_flight++; /* first, so that a drain that begins now cannot miss it */
    pass->entered = admission->state != DRAINING;
    if (pass->entered)
        return ATTN_OK;
    admission->in_flight--;
    return admission_ready(admission, error);
}

void admission_leave(struct admission *admission, struct pass *pass)
{
    admission_refund(admission, pass, 0);
    admission->in_flight -= pass->entered;
    pass->entered = false;
}

attn_status admission_charge(struct admission *admission, struct pass *pass, double bytes,
                             bool trial, attn_error *error)
{
    int64_t limit = admission->settings->max_in_flight;
    if ((double)pass->bytes + bytes > (double)limit)
        return attn_fail(
            error, ATTN_TOO_LARGE, NULL,
            "the request needs at least %.0f bytes of memory, but the limit is %" PRId64
            " (--max-in-flight)",
            (double)pass->bytes + bytes, limit);
    /* A refused request gives up its share in the same step. Otherwise all of several that cannot
     * fit together might be refused on each other's account. */
    int64_t more = (int64_t)bytes, held = admission->bytes, others, change;
    do {
        others = held - pass->bytes;
        change = held + more <= limit ? more : -pass->bytes;
    } while (!trial && !atomic_compare_exchange_weak(&admission->bytes, &held, held + change));
    pass->bytes += trial ? 0 : change;
    if (held + more <= limit)
        return ATTN_OK;
    return attn_fail(error, ATTN_BUSY, NULL,
                     "other requests hold %" PRId64 " of %" PRId64 " bytes (--max-in-flight)",
                     others, limit);
}

void admission_refund(struct admission *admission, struct pass *pass, int64_t bytes)
{
    int64_t refund = max64(pass->bytes - bytes, 0);
    admission->bytes -= refund;
    pass->bytes -= refund;
}

/* With the lock held. Both lines wait for the same places, and the front one is served first. */
static attn_status wait_in(struct admission *admission, struct line *line, int64_t patience_ns,
                           attn_error *error)
{
    int64_t limit = admission->settings->max_queue;
    struct timespec until = timespec_in(patience_ns);
    int late = 0;
    line->waiting++;
    while (admission->queued >= limit && !late)
        late = pthread_cond_clockwait(&line->vacancy, &admission->lock, CLOCK_MONOTONIC, &until);
    line->waiting--;
    if (admission->queued < limit)
        return ATTN_OK;
    return attn_fail(error, ATTN_BUSY, NULL,
                     "the queue is full, with %" PRId64 " requests (--max-queue)", limit);
}

attn_status admission_approach(struct admission *admission, int64_t invited_ns, attn_error *error)
{
    pthread_mutex_lock(&admission->lock);
    attn_status status =
        wait_in(admission, &admission->back, PATIENCE_NS + max64(invited_ns - now_ns(), 0), error);
    pthread_mutex_unlock(&admission->lock);
    return status;
}

attn_status admission_enqueue(struct admission *admission, attn_error *error)
{
    pthread_mutex_lock(&admission->lock);
    attn_status status = wait_in(admission, &admission->front, PATIENCE_NS, error);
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
