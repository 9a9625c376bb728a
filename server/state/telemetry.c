#include "server/routes/routes.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const double seconds[BUCKETS] = {1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025,
                                        0.1,  0.25,   1,    2.5,  10,     60,   600};
static const double errors[BUCKETS] = {1e-8, 1e-7, 3e-7, 1e-6, 3e-6, 1e-5, 1e-4, 3e-4,
                                       1e-3, 3e-3, 0.01, 0.03, 0.1,  0.3,  1};
static const char *const phase_names[PHASES] = {"receive", "parse",  "queue",
                                                "compute", "verify", "total"};

static void observe(struct histogram *histogram, const double bounds[BUCKETS], double value)
{
    int bucket = 0;
    while (bucket < BUCKETS && value > bounds[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->sum += isfinite(value) ? value : 0;
}

static void count(struct counters *counters, const struct exchange *exchange,
                  const double ms[PHASES])
{
    const attn_metrics *metrics = &exchange->measured;
    counters->requests[exchange->route ? exchange->route - routes : MAX_ROUTES]
                      [exchange->error.status]++;
    if (!metrics->backend || exchange->error.status != ATTN_OK)
        return;
    for (enum phase phase = 0; phase < PHASES; phase++)
        observe(&counters->phases[phase], seconds, ms[phase] * 1e-3);
    counters->flops += metrics->flops;
    counters->tokens += metrics->tokens;
    if (metrics->verified) {
        observe(&counters->error, errors, metrics->accuracy.rel_l2);
        counters->retries += metrics->accuracy.retries;
        counters->budget_misses += !metrics->accuracy.budget_met;
    }
}

static void log_exchange(const struct exchange *exchange, const double ms[PHASES])
{
    const attn_error *error = &exchange->error;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char time[40], line[8192];
    size_t used = strftime(time, sizeof time, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
    snprintf(time + used, sizeof time - used, ".%03dZ", (int)(now.tv_nsec / 1000000));
    json_t *entry = json_pack(
        "{ss ss so so si sI sI sf sf sf so*}", "time", time, "id", exchange->id, "method",
        json_client_text(exchange->method), "path", json_client_text(exchange->path), "status",
        (int)statuses[error->status].http, "bytes_in", (json_int_t)exchange->body.size, "bytes_out",
        (json_int_t)exchange->reply.size, "ms", ms[TOTAL], "queue_ms", ms[QUEUE], "compute_ms",
        ms[COMPUTE], "error", error->status ? json_client_text(error->message) : NULL);
    size_t size = entry ? json_dumpb(entry, line, sizeof line - 1,
                                     JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(5))
                        : 0;
    json_decref(entry);
    if (size == 0 || size >= sizeof line)
        return;
    line[size] = '\n';
    fwrite(line, 1, size + 1, stderr);
}

void telemetry_record(const struct exchange *exchange)
{
    struct telemetry *telemetry = &exchange->service->telemetry;
    const attn_metrics *metrics = &exchange->measured;
    const double ms[PHASES] = {
        exchange->receive_ms, exchange->parse_ms, exchange->gate_ms + metrics->queue_ms,
        metrics->compute_ms,  metrics->verify_ms, ms_since(exchange->start_ns)};
    pthread_mutex_lock(&telemetry->lock);
    count(&telemetry->counters, exchange, ms);
    pthread_mutex_unlock(&telemetry->lock);
    int64_t level = exchange->service->settings->log;
    if (level == LOG_ALL || (level == LOG_ERRORS && exchange->error.status != ATTN_OK))
        log_exchange(exchange, ms);
}

static void declare(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP attnd_%s %s\n# TYPE attnd_%s %s\n", name, help, name, type);
}

static void print_value(FILE *out, const char *name, double value, const char *help)
{
    declare(out, name, strstr(name, "_total") ? "counter" : "gauge", help);
    fprintf(out, "attnd_%s %.17g\n", name, value);
}

/* `labels` is empty, or ends in a comma. */
static void print_histogram(FILE *out, const char *name, const char *labels,
                            const struct histogram *histogram, const double bounds[BUCKETS])
{
    int64_t total = 0;
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        fprintf(out, "attnd_%s_bucket{%sle=\"%g\"} %" PRId64 "\n", name, labels, bounds[bucket],
                total += histogram->counts[bucket]);
    fprintf(out, "attnd_%s_bucket{%sle=\"+Inf\"} %" PRId64 "\n", name, labels,
            total += histogram->counts[BUCKETS]);
    int length = *labels ? (int)strlen(labels) - 1 : 0;
    fprintf(out, "attnd_%s_sum{%.*s} %.9g\nattnd_%s_count{%.*s} %" PRId64 "\n", name, length,
            labels, histogram->sum, name, length, labels, total);
}

/* Labels hold a route's pattern, never a client's text. */
static void print_requests(FILE *out, const struct counters *counters)
{
    declare(out, "requests_total", "counter", "Requests that have ended.");
    for (int route = 0; route <= MAX_ROUTES; route++)
        for (int status = 0; status < STATUS_COUNT; status++)
            if (counters->requests[route][status])
                fprintf(out,
                        "attnd_requests_total{method=\"%s\",route=\"%s\",status=\"%u\",code=\"%s\"}"
                        " %" PRId64 "\n",
                        route < MAX_ROUTES ? routes[route].method : "other",
                        route < MAX_ROUTES ? routes[route].pattern : "other", statuses[status].http,
                        statuses[status].code, counters->requests[route][status]);
}

static void print_metrics(FILE *out, struct service *service, const struct counters *counters)
{
    print_requests(out, counters);
    declare(out, "phase_seconds", "histogram",
            "Time in each phase of a successful attention call.");
    for (enum phase phase = 0; phase < PHASES; phase++) {
        char labels[32];
        snprintf(labels, sizeof labels, "phase=\"%s\",", phase_names[phase]);
        print_histogram(out, "phase_seconds", labels, &counters->phases[phase], seconds);
    }
    declare(out, "relative_error", "histogram", "Relative L2 error of each verified output.");
    print_histogram(out, "relative_error", "", &counters->error, errors);
    attn_engine_info info = attn_engine_describe(service->engine);
    print_value(out, "flops_total", counters->flops,
                "Floating-point operations on visible query-key pairs.");
    print_value(out, "tokens_total", (double)counters->tokens, "Query positions.");
    print_value(out, "budget_retries_total", (double)counters->retries,
                "Reruns for an accuracy budget.");
    print_value(out, "budget_misses_total", (double)counters->budget_misses,
                "Replies that missed their accuracy budget.");
    print_value(out, "queue_depth", (double)service->admission.queued,
                "Requests that wait for cores or use them.");
    print_value(out, "in_flight_bytes", (double)service->admission.bytes,
                "Memory charged to requests.");
    print_value(out, "connections", (double)service->connections.count, "Open connections.");
    print_value(out, "cache_bytes", (double)info.cache_bytes, "Memory that caches use.");
    print_value(out, "cache_limit_bytes", (double)info.cache_memory, "Memory that caches may use.");
}

attn_status serve_metrics(struct exchange *exchange)
{
    struct telemetry *telemetry = &exchange->service->telemetry;
    pthread_mutex_lock(&telemetry->lock);
    struct counters counters = telemetry->counters;
    pthread_mutex_unlock(&telemetry->lock);

    struct bytes text = {0};
    FILE *out = open_memstream(&text.data, &text.size);
    if (!out)
        return out_of_memory(&exchange->error);
    print_metrics(out, exchange->service, &counters);
    return exchange_reply_text(exchange, close_text(out, &text),
                               "text/plain; version=0.0.4; charset=utf-8");
}
