#include "account.h"

#include "proto/values.h"
#include "router.h"

#include <string.h>

/* The longest text is an error's message, and an escape has up to six bytes for one. */
enum { MOST_ESCAPED_BYTES = 6 * sizeof(attn_error) };

/* Text that a client had a hand in, as a JSON string. Most needs no escaping, and so no tree. */
static char *write_client_text(char *line, const char *text)
{
    if (!text[strspn(text, NAME_CHARACTERS "/:= ")])
        return write_quoted(line, text);
    json_t *string = json_client_text(text);
    size_t size = json_dumpb(string, line, MOST_ESCAPED_BYTES, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
    json_decref(string);
    return size ? line + size : stpcpy(line, "null");
}

static void log_exchange(const struct exchange *exchange)
{
    const attn_error *error = &exchange->error;
    const struct record *record = &exchange->record;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    char line[2 * MOST_ESCAPED_BYTES], *end = line;
    end += strftime(end, 64, "{\"time\":\"%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
    end += sprintf(end, ".%03dZ\",\"id\":\"%s\",\"method\":", (int)(now.tv_nsec / 1000000),
                   exchange->in.id);
    end = write_client_text(end, exchange->in.method);
    end = write_client_text(stpcpy(end, ",\"path\":"), exchange->in.path);
    end += sprintf(end,
                   ",\"status\":%u,\"bytes_in\":%zu,\"bytes_out\":%zu,\"ms\":%.3f,\"queue_ms\":%."
                   "3f,\"compute_ms\":%.3f",
                   statuses[error->status].http, exchange->in.body.size,
                   exchange->invocation.reply.body.size, record->ms[TOTAL], record->ms[QUEUE],
                   record->ms[COMPUTE]);
    if (exchange->tenant && exchange->server->settings->tenants_file)
        end = write_quoted(stpcpy(end, ",\"tenant\":"), exchange->tenant->name);
    if (error->status)
        end = write_client_text(stpcpy(end, ",\"error\":"), error->message);
    end =
        stpcpy(end, record->changed && !record->delivered ? ",\"unacknowledged\":true}\n" : "}\n");
    log_line(exchange->server->log, line, (size_t)(end - line));
}

void account_for(struct exchange *exchange)
{
    struct server *server = exchange->server;
    struct record *record = &exchange->record;
    if (record->changed) /* that stands, whatever became of the reply */
        exchange->error.status = ATTN_OK;
    else if (!record->delivered && exchange->error.status == ATTN_OK)
        attn_fail(&exchange->error, ATTN_CANCELLED, NULL, "the connection ended first");
    record->ms[QUEUE] += record->metrics.queue_ms;
    record->ms[COMPUTE] = record->metrics.compute_ms;
    record->ms[VERIFY] = record->metrics.verify_ms;
    record->ms[TOTAL] = ms_since(record->start_ns);
    int route = exchange->in.route ? (int)(exchange->in.route - server->routes) : MAX_ROUTES;
    telemetry_count(&server->telemetry, record, route, exchange->error.status);
    if (exchange->tenant)
        telemetry_count(&exchange->tenant->telemetry, record, route, exchange->error.status);
    int64_t level = server->settings->log;
    if (level == LOG_ALL ||
        (level == LOG_ERRORS && (exchange->error.status != ATTN_OK || !record->delivered)))
        log_exchange(exchange);
}
