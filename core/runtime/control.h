/* What all stages of one request share: the reasons to stop, and the time spent waiting. */
#ifndef ATTN_CONTROL_H
#define ATTN_CONTROL_H

#include "core/base/base.h"

#include <pthread.h>
#include <stdatomic.h>

enum { POLL_NS = 1000000 }; /* between calls of `cancelled` */

/* Threads of the host program that a request may borrow. */
struct team {
    attn_team_runner *run;
    int threads; /* with the caller; 0 if there is no team */
};

struct control {
    double timeout_ms;
    int64_t deadline_ns; /* 0: none */
    bool (*cancelled)(void *context);
    void *context;
    struct team team;
    bool step;         /* of decoding, for which a model waits however large the batch is */
    double most_flops; /* 0: no limit */
    _Atomic int64_t spent_mflop;
    _Atomic attn_status status;
    _Atomic int64_t next_poll_ns;
    int64_t queued_ns;
};

/* Starts a request's clock. `timeout_ms` may be 0, and `cancelled` NULL. */
void control_start(struct control *control, double timeout_ms, bool (*cancelled)(void *context),
                   void *context);

/* A clock that stands still while the request waits in a queue. */
static inline int64_t busy_ns(const struct control *control)
{
    return now_ns() - control->queued_ns;
}

/* False if the request has stopped. Any thread may ask. */
bool control_proceed(struct control *control, int64_t now);

/* The same, but asks the caller now, however lately it was asked. For the moment before a change.
 */
bool control_confirm(struct control *control);

/* Counts work that is about to be done. Past the limit, it stops the request with ATTN_TOO_LARGE.
 */
bool control_spend(struct control *control, double flops);

/* Gives words to the failures that the pool and the stages report by status alone. */
attn_status control_explain(const struct control *control, attn_status status, attn_error *error);

#endif
