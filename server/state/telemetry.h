/* The counters behind /metrics, and the history behind /v1/status. */
#ifndef SERVER_TELEMETRY_H
#define SERVER_TELEMETRY_H

#include "history.h"
#include "proto/statuses.h"

#include <pthread.h>

enum { MAX_ROUTES = 48, BUCKETS = 15 };
enum phase { RECEIVE, PARSE, QUEUE, COMPUTE, VERIFY, TOTAL, PHASES };

struct histogram {
    int64_t counts[BUCKETS + 1]; /* not cumulative; the last is unbounded */
    double sum;
};

struct counters {
    int64_t requests[MAX_ROUTES + 1][STATUS_COUNT]; /* the last row is for no route */
    struct histogram phases[PHASES], error;
    double flops;
    int64_t tokens, retries, budget_misses, unacknowledged;
};

struct telemetry {
    pthread_mutex_t lock;
    struct counters counters;
    struct history history;
};

#define TELEMETRY_INIT                                                                             \
    {                                                                                              \
        .lock = PTHREAD_MUTEX_INITIALIZER                                                          \
    }

/* What one request took, and how it ended. */
struct record {
    int64_t start_ns;
    double ms[PHASES];
    struct metrics metrics; /* of an attention call */
    bool changed;           /* it changed a cache */
    bool delivered;         /* its reply went out whole */
};

extern const double bounds_in_seconds[BUCKETS], bounds_of_errors[BUCKETS];
extern const char *const phase_names[PHASES];

/* `route` is an index, or MAX_ROUTES for none. */
void telemetry_count(struct telemetry *telemetry, const struct record *record, int route,
                     attn_status status);
struct counters telemetry_read(struct telemetry *telemetry);
void telemetry_history(struct telemetry *telemetry, int64_t at_ns,
                       struct interval intervals[INTERVALS]);

/* The requests on all routes that ended with this status. */
int64_t counters_requests(const struct counters *counters, attn_status status);

#endif
