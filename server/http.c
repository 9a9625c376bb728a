/* libmicrohttpd calls on_request once for the headers, once for each piece of the body, and once
 * when the body is whole. A handler runs in that last call, on the connection's own thread: in
 * version 0.9.75 a hand-over to another thread costs more than a small request does. */
#include "http.h"

#include "body.h"
#include "listener.h"
#include "routes.h"

#include <microhttpd.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    CONNECTION_MEMORY = 256 << 10, /* zeroed for each request; half of it takes in the body */
    DRAINED_BYTES = 1 << 20,       /* a refused body up to this size keeps its connection */
};

static const struct {
    unsigned http;
    const char *code;
} statuses[] = {
    [ATTN_OK] = {MHD_HTTP_OK, "ok"},
    [ATTN_INVALID] = {MHD_HTTP_BAD_REQUEST, "invalid_request"},
    [ATTN_TOO_LARGE] = {413, "too_large"},
    [ATTN_NO_MEMORY] = {MHD_HTTP_SERVICE_UNAVAILABLE, "out_of_memory"},
    [ATTN_DEADLINE] = {MHD_HTTP_GATEWAY_TIMEOUT, "deadline_exceeded"},
    [ATTN_CANCELLED] = {499, "cancelled"},
    [ATTN_NOT_FOUND] = {MHD_HTTP_NOT_FOUND, "not_found"},
    [ATTN_CONFLICT] = {MHD_HTTP_CONFLICT, "conflict"},
    [ATTN_CACHE_FULL] = {MHD_HTTP_INSUFFICIENT_STORAGE, "cache_full"},
    [ATTN_BAD_METHOD] = {MHD_HTTP_METHOD_NOT_ALLOWED, "method_not_allowed"},
};

static void reply_with_error(struct exchange *exchange)
{
    static char no_memory[] =
        "{\"error\":{\"code\":\"out_of_memory\",\"message\":\"out of memory\",\"field\":null}}\n";
    exchange->metrics.text[0] = '\0';
    if (exchange_reply_json(
            exchange, report_error(&exchange->error, statuses[exchange->error.status].code)) !=
        ATTN_OK) {
        exchange->reply = (struct bytes){no_memory, sizeof no_memory - 1};
        exchange->media_type = MEDIA_JSON;
    }
}

static bool add_header(struct MHD_Response *response, const char *name, const char *value)
{
    return !value || !value[0] || MHD_add_response_header(response, name, value) == MHD_YES;
}

/* The reply's memory is the exchange's, which lives until on_completed. */
static enum MHD_Result respond(struct exchange *exchange)
{
    buffers_give(&exchange->service->buffers, &exchange->body_buffer);
    if (exchange->error.status != ATTN_OK)
        reply_with_error(exchange);
    unsigned status = statuses[exchange->error.status].http;
    struct MHD_Response *response = MHD_create_response_from_buffer(
        exchange->reply.size, exchange->reply.data, MHD_RESPMEM_PERSISTENT);
    if (!response)
        return MHD_NO;
    bool ready = add_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, exchange->media_type) &&
                 add_header(response, "Attnd-Metrics", exchange->metrics.text) &&
                 add_header(response, MHD_HTTP_HEADER_ALLOW, exchange->allow) &&
                 add_header(response, MHD_HTTP_HEADER_RETRY_AFTER,
                            status == MHD_HTTP_SERVICE_UNAVAILABLE ? "1" : NULL);
    enum MHD_Result result =
        ready ? MHD_queue_response(exchange->connection, status, response) : MHD_NO;
    MHD_destroy_response(response);
    return result;
}

static enum MHD_Result on_headers(struct exchange *exchange, const char *method, const char *path)
{
    if (routes_match(exchange, method, path) == ATTN_OK && body_begin(exchange) == ATTN_OK)
        return MHD_YES;
    if (body_declared(exchange) <= DRAINED_BYTES &&
        !exchange_header(exchange, MHD_HTTP_HEADER_EXPECT))
        return MHD_YES;
    exchange->body_unread = true;
    return respond(exchange);
}

static enum MHD_Result on_request(void *service, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *data, size_t *size, void **state)
{
    (void)version;
    struct exchange *exchange = *state;
    if (!exchange) {
        *state = exchange = malloc(sizeof *exchange);
        if (!exchange)
            return MHD_NO;
        *exchange = (struct exchange){.service = service, .connection = connection};
        return on_headers(exchange, method, path);
    }
    if (*size) {
        /* No reply can be queued in mid-upload, so after an error the rest is dropped. */
        if (exchange->error.status == ATTN_OK && body_append(exchange, data, *size) != ATTN_OK)
            buffers_give(&exchange->service->buffers, &exchange->body_buffer);
        *size = 0;
        return MHD_YES;
    }
    if (exchange->error.status == ATTN_OK)
        routes_serve(exchange);
    return respond(exchange);
}

static void on_completed(void *unused, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode how)
{
    (void)unused;
    (void)connection;
    struct exchange *exchange = *state;
    if (!exchange)
        return;
    buffers_give(&exchange->service->buffers, &exchange->body_buffer);
    buffers_give(&exchange->service->buffers, &exchange->reply_buffer);
    if (exchange->body_unread && how == MHD_REQUEST_TERMINATED_COMPLETED_OK)
        body_linger(exchange);
    free(exchange);
    *state = NULL;
}

attn_status http_start(struct http *http, struct service *service, attn_error *error)
{
    const struct settings *settings = service->settings;
    struct listener listener;
    TRY(listener_open(&listener, settings->host, (int)settings->port, error));
    snprintf(http->url, sizeof http->url, "http://%s", listener.address);
    http->daemon = MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC, 0, NULL, NULL,
        on_request, service, MHD_OPTION_LISTEN_SOCKET, listener.socket, MHD_OPTION_NOTIFY_COMPLETED,
        on_completed, NULL, MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_MEMORY,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)settings->idle_timeout_s, MHD_OPTION_END);
    if (!http->daemon)
        return attn_fail(error, ATTN_NO_MEMORY, NULL, "could not start the HTTP server");
    return ATTN_OK;
}

void http_stop(struct http *http)
{
    MHD_stop_daemon(http->daemon);
}
