#include "account.h"

#include "router.h"

static void log_exchange(const struct exchange *exchange)
{
    const attn_error *error = &exchange->error;
    const double *ms = exchange->record.ms;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char time[40], line[8192];
    size_t used = strftime(time, sizeof time, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
    snprintf(time + used, sizeof time - used, ".%03dZ", (int)(now.tv_nsec / 1000000));
    json_t *entry = json_pack(
        "{ss ss so so si sI sI sf sf sf so* so*}", "time", time, "id", exchange->in.id, "method",
        json_client_text(exchange->in.method), "path", json_client_text(exchange->in.path),
        "status", (int)statuses[error->status].http, "bytes_in", (json_int_t)exchange->in.body.size,
        "bytes_out", (json_int_t)exchange->out.body.size, "ms", ms[TOTAL], "queue_ms", ms[QUEUE],
        "compute_ms", ms[COMPUTE], "error", error->status ? json_client_text(error->message) : NULL,
        "unacknowledged",
        exchange->record.changed && !exchange->record.delivered ? json_true() : NULL);
    size_t size = entry ? json_dumpb(entry, line, sizeof line - 1,
                                     JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(5))
                        : 0;
    json_decref(entry);
    if (size == 0 || size >= sizeof line) {
        exchange->service->log->dropped++;
        return;
    }
    line[size] = '\n';
    log_line(exchange->service->log, line, size + 1);
}

void account_for(struct exchange *exchange)
{
    struct service *service = exchange->service;
    struct record *record = &exchange->record;
    if (record->changed) /* that stands, whatever became of the reply */
        exchange->error.status = ATTN_OK;
    else if (!record->delivered && exchange->error.status == ATTN_OK)
        attn_fail(&exchange->error, ATTN_CANCELLED, NULL, "the connection ended first");
    record->ms[QUEUE] += record->metrics.queue_ms;
    record->ms[COMPUTE] = record->metrics.compute_ms;
    record->ms[VERIFY] = record->metrics.verify_ms;
    record->ms[TOTAL] = ms_since(record->start_ns);
    telemetry_count(&service->telemetry, record,
                    exchange->in.route ? (int)(exchange->in.route - service->routes) : MAX_ROUTES,
                    exchange->error.status);
    int64_t level = service->settings->log;
    if (level == LOG_ALL ||
        (level == LOG_ERRORS && (exchange->error.status != ATTN_OK || !record->delivered)))
        log_exchange(exchange);
}
