#include "control.h"

bool control_proceed(struct control *control, int64_t now)
{
    if (control->status != ATTN_OK)
        return false;
    if (control->deadline_ns && now >= control->deadline_ns) {
        control->status = ATTN_DEADLINE;
    } else if (control->cancelled && now >= control->next_poll_ns) {
        control->next_poll_ns = now + POLL_NS;
        if (control->cancelled(control->context))
            control->status = ATTN_CANCELLED;
    }
    return control->status == ATTN_OK;
}

void nap(pthread_cond_t *condition, pthread_mutex_t *lock)
{
    struct timespec until = timespec_in(INT64_C(10) * POLL_NS);
    pthread_cond_clockwait(condition, lock, CLOCK_MONOTONIC, &until);
}

bool control_wait(struct control *control, pthread_cond_t *condition, pthread_mutex_t *lock)
{
    int64_t start = now_ns();
    nap(condition, lock);
    if (!control)
        return true;
    control->queued_ns += now_ns() - start;
    return control_proceed(control, now_ns());
}
