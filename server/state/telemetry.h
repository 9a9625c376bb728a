/* What the server tells its operator: counters for /metrics, and a log line for each request. */
#ifndef SERVER_TELEMETRY_H
#define SERVER_TELEMETRY_H

#include "statuses.h"

#include <pthread.h>

enum { MAX_ROUTES = 32, BUCKETS = 15 };
enum phase { RECEIVE, PARSE, QUEUE, COMPUTE, VERIFY, TOTAL, PHASES };

struct histogram {
    int64_t counts[BUCKETS + 1]; /* not cumulative; the last is unbounded */
    double sum;
};

struct counters {
    int64_t requests[MAX_ROUTES + 1][STATUS_COUNT]; /* the last row is for no route */
    struct histogram phases[PHASES], error;
    double flops;
    int64_t tokens, retries, budget_misses;
};

struct telemetry {
    pthread_mutex_t lock;
    struct counters counters;
};

#define TELEMETRY_INIT                                                                             \
    {                                                                                              \
        .lock = PTHREAD_MUTEX_INITIALIZER                                                          \
    }

struct exchange;

/* Counts and logs an exchange that has ended. */
void telemetry_record(const struct exchange *exchange);

#endif
