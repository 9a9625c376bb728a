#include "pacing.h"

enum {
    CORES_FOR_EACH = 8,      /* that a paced tenant may use */
    LEAST_SLEEP_NS = 200000, /* a shorter one would cost as much as it saves */
    LARGE_TEXT_BYTES = 64 << 10,
    MOST_TEXT_WAIT_NS = 1000000000,
};

/* Books the cost after the tenant's earlier ones, unless those last longer than `most_wait_ns`.
 * Returns the time until they end. */
static int64_t book(struct admission *admission, struct allotment *allotment, int64_t *until_ns,
                    double cost_ns, int64_t most_wait_ns)
{
    if (admission->tenants == 1 || allotment->requests <= 1)
        return 0;
    int64_t now = now_ns(), wait_ns = 0;
    pthread_mutex_lock(&admission->pacing);
    if (recent_other(&admission->working, &allotment->share, now)) {
        wait_ns = max64(*until_ns - now, 0);
        if (wait_ns <= most_wait_ns)
            *until_ns = now + wait_ns + (int64_t)(cost_ns * CORES_FOR_EACH / admission->cores);
    }
    pthread_mutex_unlock(&admission->pacing);
    return wait_ns;
}

static int64_t sleep_for(int64_t wait_ns)
{
    if (wait_ns < LEAST_SLEEP_NS)
        return 0;
    struct timespec until = timespec_in(wait_ns);
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
    return wait_ns;
}

int64_t pace(struct admission *admission, struct allotment *allotment, double cost_ns)
{
    return sleep_for(book(admission, allotment, &allotment->paced_until_ns, cost_ns, INT64_MAX));
}

attn_status pace_text(struct admission *admission, struct allotment *allotment, size_t bytes,
                      attn_error *error)
{
    double cost_ns = (double)bytes * TEXT_BYTE_COST_NS;
    if (bytes < LARGE_TEXT_BYTES) {
        pace(admission, allotment, cost_ns);
        return ATTN_OK;
    }
    int64_t wait_ns =
        book(admission, allotment, &allotment->parsing_until_ns, cost_ns, MOST_TEXT_WAIT_NS);
    if (wait_ns > MOST_TEXT_WAIT_NS)
        return attn_fail(error, ATTN_BUSY, NULL,
                         "this tenant has more JSON waiting than its share of the cores can parse; "
                         "send large tensors as safetensors");
    sleep_for(wait_ns);
    return ATTN_OK;
}
