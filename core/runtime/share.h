/* A tenant's share of the thread pool. Without shares, the pool serves all jobs as one tenant's. */
#ifndef ATTN_SHARE_H
#define ATTN_SHARE_H

#include "core/base/base.h"

/* Zero it first. The pool's lock guards it. */
struct share {
    int jobs, workers; /* that are queued, and that run its tasks */
    double load;       /* the mean of `workers` over the last tenth of a second or so */
    int64_t load_ns;
};

/* The share that the calling thread's jobs belong to, or NULL. Either all jobs of a pool have a
 * share, or none has. */
extern _Thread_local struct share *thread_share;

/* Brings the load up to date. Call it before `workers` changes. */
double share_load(struct share *share, int64_t now);

/* The last two tenants to have done something, and when. Zero it first. */
struct recent_shares {
    struct recent_share {
        struct share *share;
        int64_t ns;
    } last, before;
};

void recent_note(struct recent_shares *recent, struct share *share, int64_t now);

/* One that is not `share`, and was noted in the last quarter of a second; or NULL. */
struct share *recent_other(const struct recent_shares *recent, const struct share *share,
                           int64_t now);

#endif
