/* The last minutes of requests, as a ring of intervals, for the status page.
 *
 * Only the present interval has histograms. It is reduced to a few numbers when a later request or
 * reader finds that its time is over, so no timer is needed. Zeroed memory is an empty history. The
 * caller holds a lock around each function. */
#ifndef SERVER_HISTORY_H
#define SERVER_HISTORY_H

#include "core/problem/metrics.h"

enum { INTERVAL_S = 5, INTERVALS = 120, BINS_PER_OCTAVE = 8, OCTAVES = 48 };

/* The first two are within 5% of the true ones. */
struct quantiles {
    float p50, p99, max;
};

struct interval {
    int64_t number;             /* now_ns, over the length of an interval */
    int64_t requests, failures; /* on any route */
    int64_t calls, verified;    /* of attention, that succeeded; and those whose error is known */
    int64_t tokens;
    double flops;
    struct quantiles latency_s, rel_l2;
};

struct log_histogram {
    uint32_t counts[OCTAVES * BINS_PER_OCTAVE];
    double max;
};

struct history {
    struct interval ring[INTERVALS];
    int64_t present; /* the number of the interval that the histograms are of */
    struct log_histogram latency_s, rel_l2;
};

static inline int64_t interval_at(int64_t ns)
{
    return ns / (INTERVAL_S * INT64_C(1000000000));
}

/* `call` is NULL unless the request was an attention call that succeeded. */
void history_add(struct history *history, int64_t at_ns, bool failed, const struct metrics *call,
                 double latency_s);

/* The oldest comes first. The last is the one that `at_ns` lies in, as far as it has got. */
void history_read(struct history *history, int64_t at_ns, struct interval intervals[INTERVALS]);

#endif
