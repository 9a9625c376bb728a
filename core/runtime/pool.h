/* The thread pool: runs the tasks of any number of concurrent jobs on a fixed number of cores. */
#ifndef ATTN_POOL_H
#define ATTN_POOL_H

#include "control.h"

struct pool;
struct worker;

struct job {
    void (*run)(void *context, int64_t task, struct worker *worker);
    void *context;
    int64_t tasks;
    double cost_ns; /* of all tasks on one core, within a small factor */
};

/* The most scratch memory that one task may take. */
enum { TASK_SCRATCH_BYTES = 8 << 20 };

/* Below this cost, waking a second thread loses more than it gains. */
enum { PARALLEL_COST_NS = 60000 };

struct pool *pool_create(int threads); /* NULL on failure */
/* Starts no threads: its jobs run on their caller, and on a team of up to this size. */
struct pool *pool_create_for_team(int threads);
void pool_destroy(struct pool *pool);
void pool_discard(struct pool *pool); /* one whose threads are gone, as after a fork */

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
