/* The thread pool: runs the tasks of any number of concurrent jobs on a fixed number of cores. */
#ifndef ATTN_POOL_H
#define ATTN_POOL_H

#include "core/base/base.h"

#include <pthread.h>
#include <stdatomic.h>

struct pool;
struct worker;

enum { POLL_NS = 1000000 }; /* between calls of `cancelled` */

/* What all jobs of one request share: the reasons to stop, and the time spent waiting. */
struct control {
    int64_t deadline_ns; /* 0: none */
    bool (*cancelled)(void *context);
    void *context;
    _Atomic attn_status status;
    _Atomic int64_t next_poll_ns;
    int64_t queued_ns;
};

/* A clock that stands still while the request waits in a queue. */
static inline int64_t busy_ns(const struct control *control)
{
    return now_ns() - control->queued_ns;
}

/* Waits on a condition for a short while. False if the request has stopped; `control` may be NULL.
 */
bool control_wait(struct control *control, pthread_cond_t *condition, pthread_mutex_t *lock);

struct job {
    void (*run)(void *context, int64_t task, struct worker *worker);
    void *context;
    int64_t tasks;
    double cost_ns; /* of all tasks on one core, within a small factor */
};

/* The most scratch memory that one task may take. */
enum { TASK_SCRATCH_BYTES = 6 << 20 };

/* Below this cost, waking a second thread loses more than it gains. */
enum { PARALLEL_COST_NS = 60000 };

struct pool *pool_create(int threads); /* NULL on failure */
void pool_destroy(struct pool *pool);

/* Returns when every task has run, or when `control` says stop and no task is running. */
attn_status pool_run(struct pool *pool, const struct job *job, struct control *control);

/* Scratch memory, aligned to a cache line. It is free again when the task ends, or when it is
 * released along with all that was taken after it. */
void *worker_scratch(struct worker *worker, size_t bytes);
void worker_release(struct worker *worker, void *scratch);

/* A long task calls this every few tiles. It may run other jobs' tasks meanwhile.
 * False means that the request has stopped, and the task should return. */
bool worker_proceed(struct worker *worker);

#endif
