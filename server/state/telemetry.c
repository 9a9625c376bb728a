#include "telemetry.h"

#include <math.h>

const double bounds_in_seconds[BUCKETS] = {1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025,
                                           0.1,  0.25,   1,    2.5,  10,     60,   600};
const double bounds_of_errors[BUCKETS] = {1e-8, 1e-7, 3e-7, 1e-6, 3e-6, 1e-5, 1e-4, 3e-4,
                                          1e-3, 3e-3, 0.01, 0.03, 0.1,  0.3,  1};
const char *const phase_names[PHASES] = {"receive", "parse", "queue", "compute", "verify", "total"};

static void observe(struct histogram *histogram, const double bounds[BUCKETS], double value)
{
    int bucket = 0;
    while (bucket < BUCKETS && value > bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum += isfinite(value) ? value : 0;
}

static void count(struct counters *counters, const struct record *record, int route,
                  attn_status status)
{
    const struct metrics *metrics = &record->metrics;
    counters->requests[route][status]++;
    counters->unacknowledged += record->changed && !record->delivered;
    if (!metrics->backend || status != ATTN_OK)
        return;
    for (enum phase phase = 0; phase < PHASES; phase++)
        observe(&counters->phases[phase], bounds_in_seconds, record->ms[phase] * 1e-3);
    counters->flops += metrics->flops;
    counters->tokens += metrics->tokens;
    if (metrics->verified) {
        observe(&counters->error, bounds_of_errors, metrics->accuracy.rel_l2);
        counters->retries += metrics->accuracy.retries;
        counters->budget_misses += !metrics->accuracy.budget_met;
    }
}

void telemetry_count(struct telemetry *telemetry, const struct record *record, int route,
                     attn_status status)
{
    bool attended = record->metrics.backend && status == ATTN_OK;
    int64_t ended_ns = record->start_ns + (int64_t)(record->ms[TOTAL] * 1e6);
    pthread_mutex_lock(&telemetry->lock);
    count(&telemetry->counters, record, route, status);
    history_add(&telemetry->history, ended_ns, status != ATTN_OK,
                attended ? &record->metrics : NULL, record->ms[TOTAL] * 1e-3);
    pthread_mutex_unlock(&telemetry->lock);
}

struct counters telemetry_read(struct telemetry *telemetry)
{
    pthread_mutex_lock(&telemetry->lock);
    struct counters counters = telemetry->counters;
    pthread_mutex_unlock(&telemetry->lock);
    return counters;
}

void telemetry_history(struct telemetry *telemetry, int64_t at_ns,
                       struct interval intervals[INTERVALS])
{
    pthread_mutex_lock(&telemetry->lock);
    history_read(&telemetry->history, at_ns, intervals);
    pthread_mutex_unlock(&telemetry->lock);
}

int64_t counters_requests(const struct counters *counters, attn_status status)
{
    int64_t total = 0;
    for (int route = 0; route <= MAX_ROUTES; route++)
        total += counters->requests[route][status];
    return total;
}
