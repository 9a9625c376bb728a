/* libmicrohttpd calls on_request once for the headers, once for each piece of the body, and once
 * when the body is whole. A handler runs in that last call, on the connection's own thread: in
 * version 0.9.75 a hand-over to another thread costs more than a small request does. */
#include "http.h"

#include "account.h"
#include "body.h"
#include "dispatch.h"
#include "proto/v2.h"
#include "proto/values.h"
#include "server/state/pacing.h"

#include <inttypes.h>
#include <microhttpd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    CONNECTION_MEMORY = 64 << 10, /* zeroed for each request; half of it takes in the body */
    DRAINED_BYTES = 1 << 20,      /* a refused body up to this size keeps its connection */
    SPARE_CONNECTIONS = 256, /* for those that are closing, and for probes when all others work */
    LEAST_BYTES_PER_S = 1 << 20, /* at which a client must send a body, or take a reply */
    STREAM_BYTES = 256 << 10,
    MOST_PACED_REPLY =
        16 << 20, /* a reply is paced as a whole, and its tenant's other requests wait for that */
    STACK_BYTES = 1 << 20,
    RETRY_AFTER_S = 1,
};

#define RETRY_AFTER "1"

static uint64_t next_id(void)
{
    static _Atomic uint64_t counter;
    uint64_t start = 0, unset = 0;
    if (counter == 0 && getrandom(&start, sizeof start, 0) > 0)
        atomic_compare_exchange_strong(&counter, &unset, start);
    return ++counter;
}

/* The client's own id, if it is plain enough for a header and a log. */
static void identify(struct exchange *exchange)
{
    const char *given = exchange_header(exchange, "X-Request-Id");
    if (given && *given && strlen(given) < sizeof exchange->in.id &&
        !given[strspn(given, NAME_CHARACTERS ":=+/")])
        snprintf(exchange->in.id, sizeof exchange->in.id, "%s", given);
    else
        snprintf(exchange->in.id, sizeof exchange->in.id, "%016" PRIx64, next_id());
}

static void reply_with_error(struct exchange *exchange)
{
    const attn_error *error = &exchange->error;
    exchange->invocation.reply.metrics.text[0] = '\0';
    json_t *report =
        exchange->in.v2 ? v2_error(error) : report_error(error, statuses[error->status].code);
    if (reply_json(&exchange->invocation, report) != ATTN_OK) {
        char *text = exchange->in.v2 ? V2_NO_MEMORY : REPORT_NO_MEMORY;
        exchange->invocation.reply.body = (struct bytes){text, strlen(text)};
        exchange->invocation.reply.media_type = MEDIA_JSON;
    }
}

static ssize_t read_stream(void *context, uint64_t position, char *buffer, size_t size)
{
    (void)position;
    const struct reply_stream *stream = context;
    ssize_t got = stream->read(stream->context, buffer, size);
    return got > 0 ? got : MHD_CONTENT_READER_END_WITH_ERROR;
}

/* The reply's memory is the exchange's, which lives until on_completed. */
static struct MHD_Response *create_response(struct exchange *exchange)
{
    struct bytes body = exchange->invocation.reply.body;
    return exchange->stream.read
               ? MHD_create_response_from_callback(body.size, STREAM_BYTES, read_stream,
                                                   &exchange->stream, NULL)
               : MHD_create_response_from_buffer(body.size, body.data, MHD_RESPMEM_PERSISTENT);
}

static enum MHD_Result queue_reply(struct exchange *exchange)
{
    unsigned status = statuses[exchange->error.status].http;
    const char *origin = exchange->in.cors_origin;
    const char *asked =
        exchange->in.preflight ? exchange_header(exchange, "Access-Control-Request-Headers") : NULL;
    char text_size[24] = "";
    if (exchange->invocation.reply.text_size)
        sprintf(text_size, "%zu", exchange->invocation.reply.text_size);
    const char *const headers[][2] = {
        {"Content-Type", exchange->invocation.reply.media_type},
        {"Content-Security-Policy", exchange->content_policy ? exchange->content_policy : ""},
        {"X-Request-Id", exchange->in.id},
        {"Attnd-Metrics", exchange->invocation.reply.metrics.text},
        {V2_LENGTH_HEADER, text_size},
        {"Allow", status == MHD_HTTP_METHOD_NOT_ALLOWED ? exchange->allow : ""},
        {"Retry-After", status == MHD_HTTP_SERVICE_UNAVAILABLE ? RETRY_AFTER : ""},
        {"WWW-Authenticate", status == MHD_HTTP_UNAUTHORIZED ? "Bearer" : ""},
        {"Vary", exchange->server->access.sites.origin_count ? "Origin" : ""},
        {"Access-Control-Allow-Origin", origin ? origin : ""},
        {"Access-Control-Expose-Headers", origin ? "*" : ""},
        {"Access-Control-Allow-Methods", exchange->in.preflight ? "*" : ""},
        {"Access-Control-Allow-Headers", asked ? asked : ""},
        {"Connection",
         exchange->closes || exchange->server->admission.state != SERVING ? "close" : ""},
    };
    struct MHD_Response *response = create_response(exchange);
    if (!response)
        return MHD_NO;
    bool ready = true;
    for (size_t i = 0; i < COUNT(headers); i++)
        ready &= !headers[i][1][0] ||
                 MHD_add_response_header(response, headers[i][0], headers[i][1]) == MHD_YES;
    enum MHD_Result result =
        ready ? MHD_queue_response(exchange->connection, status, response) : MHD_NO;
    MHD_destroy_response(response);
    return result;
}

/* What the request wrote to a cache is committed once its reply is queued. */
static enum MHD_Result respond(struct exchange *exchange)
{
    struct server *server = exchange->server;
    if (exchange->error.status != ATTN_OK)
        reply_with_error(exchange);
    if (exchange->error.status == ATTN_BUSY)
        exchange->peer->retry_after_ns = now_ns() + RETRY_AFTER_S * INT64_C(1000000000);
    enum MHD_Result result = queue_reply(exchange);
    if (result != MHD_YES)
        out_of_memory(&exchange->error);
    struct invocation *invocation = &exchange->invocation;
    if (invocation->plan)
        exchange->record.metrics = invocation->plan->metrics;
    invocation_end(invocation, exchange->error.status == ATTN_OK);
    exchange->record.changed = invocation->changed;
    exchange->record.ms[PARSE] = invocation->parse_ms;
    body_drop(exchange);
    exchange_pace(exchange, BYTE_COST_NS * (double)min64((int64_t)invocation->reply.body.size,
                                                         MOST_PACED_REPLY));
    peer_await(exchange->peer,
               (double)server->settings->transfer_timeout_s +
                   (double)exchange->invocation.reply.body.size / LEAST_BYTES_PER_S);
    return result;
}

static enum MHD_Result on_headers(struct exchange *exchange, const char *method, const char *path)
{
    snprintf(exchange->in.method, sizeof exchange->in.method, "%s", method);
    snprintf(exchange->in.path, sizeof exchange->in.path, "%s", path);
    identify(exchange);
    exchange->peer->deadline_ns = NO_DEADLINE;
    attn_status status = dispatch_admit(exchange, method, path);
    peer_await(exchange->peer, (double)exchange->server->settings->transfer_timeout_s);
    if (status == ATTN_OK)
        return MHD_YES;
    if (body_declared(exchange) <= DRAINED_BYTES && !exchange_header(exchange, "Expect") &&
        !exchange_header(exchange, "Transfer-Encoding"))
        return MHD_YES;
    exchange->in.unread = true;
    return respond(exchange);
}

/* libmicrohttpd 0.9.75 queues no reply in mid-upload, and this upload may never end. So the refusal
 * goes straight to the socket, unless that carries TLS. */
static void refuse_at_once(struct exchange *exchange)
{
    size_t declared = body_declared(exchange);
    if ((declared && declared <= DRAINED_BYTES) ||
        MHD_get_connection_info(exchange->connection, MHD_CONNECTION_INFO_GNUTLS_SESSION))
        return;
    reply_with_error(exchange);
    unsigned status = statuses[exchange->error.status].http;
    dprintf(exchange_socket(exchange),
            "HTTP/1.1 %u %s\r\nConnection: close\r\nContent-Type: " MEDIA_JSON
            "\r\nX-Request-Id: %s\r\n%s"
            "Content-Length: %zu\r\n\r\n%.*s",
            status, MHD_get_reason_phrase_for(status), exchange->in.id,
            status == MHD_HTTP_SERVICE_UNAVAILABLE ? "Retry-After: " RETRY_AFTER "\r\n" : "",
            exchange->invocation.reply.body.size, (int)exchange->invocation.reply.body.size,
            exchange->invocation.reply.body.data);
    shutdown(exchange_socket(exchange), SHUT_WR);
    exchange->in.unread = true;
}

/* After an error the rest of a body is dropped, since closing with data unread would reset the
 * connection, and lose the reply. A probe's body is dropped too. */
static void on_body(struct exchange *exchange, const char *data, size_t size)
{
    exchange_pace(exchange, BYTE_COST_NS * (double)size);
    if (exchange->error.status != ATTN_OK || !exchange->permit.entered)
        return;
    exchange->peer->deadline_ns += (int64_t)(1e9 * (double)size / LEAST_BYTES_PER_S);
    if (body_append(exchange, data, size) == ATTN_OK)
        return;
    body_drop(exchange);
    refuse_at_once(exchange);
}

static enum MHD_Result on_request(void *server, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *data,
                                  size_t *size, void **state)
{
    (void)version;
    struct exchange *exchange = *state;
    if (!exchange) {
        struct peer *peer =
            MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
        *state = exchange = peer ? malloc(sizeof *exchange) : NULL;
        if (!exchange)
            return MHD_NO;
        *exchange = (struct exchange){
            .server = server, .connection = connection, .peer = peer, .record.start_ns = now_ns()};
        invocation_init(&exchange->invocation, &exchange->server->service, &exchange_caller,
                        exchange, &exchange->error);
        return on_headers(exchange, method, path);
    }
    if (*size) {
        on_body(exchange, data, *size);
        *size = 0;
        return MHD_YES;
    }
    if (exchange->in.unread)
        return MHD_NO;
    exchange->peer->deadline_ns = NO_DEADLINE;
    exchange->record.ms[RECEIVE] = ms_since(exchange->record.start_ns) - exchange->record.ms[QUEUE];
    if (exchange->error.status == ATTN_OK)
        dispatch_serve(exchange);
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
    struct server *server = exchange->server;
    exchange->record.delivered = how == MHD_REQUEST_TERMINATED_COMPLETED_OK;
    if (exchange->stream.close)
        exchange->stream.close(exchange->stream.context);
    buffers_give(&server->buffers, &exchange->in.buffer);
    buffers_give(&server->buffers, &exchange->reply_buffer);
    account_for(exchange);
    admission_leave(&server->admission, &exchange->permit);
    peer_await(exchange->peer, (double)server->settings->idle_timeout_s);
    if (exchange->in.unread && how == MHD_REQUEST_TERMINATED_COMPLETED_OK)
        body_linger(exchange);
    dispatch_end(exchange);
    free(exchange);
    *state = NULL;
}

static void on_connection(void *context, struct MHD_Connection *connection, void **peer,
                          enum MHD_ConnectionNotificationCode event)
{
    struct server *server = context;
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        if (*peer)
            connections_remove(&server->connections, *peer);
        return;
    }
    int socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    *peer = connections_add(&server->connections, socket, server->settings->max_connections,
                            connections_for_each(server));
    if (*peer)
        peer_await(*peer, (double)server->settings->idle_timeout_s);
}

/* Decoding %2F or %00 would change what a path names. A text with either stays as it is, and its
 * percent signs then match nothing. */
static size_t unescape(void *unused, struct MHD_Connection *connection, char *text)
{
    (void)unused;
    (void)connection;
    return strstr(text, "%00") || strcasestr(text, "%2f") ? strlen(text) : MHD_http_unescape(text);
}

static struct MHD_Daemon *start_daemon(struct server *server, int socket, bool secure)
{
    struct MHD_OptionItem tls[] = {
        {secure ? MHD_OPTION_HTTPS_MEM_CERT : MHD_OPTION_END, 0, server->access.certificate},
        {MHD_OPTION_HTTPS_MEM_KEY, 0, server->access.private_key},
        {MHD_OPTION_HTTPS_PRIORITIES, 0, "NORMAL:-VERS-ALL:+VERS-TLS1.3:+VERS-TLS1.2"},
        {MHD_OPTION_END, 0, NULL},
    };
    // clang-format off
    return MHD_start_daemon(
        MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC |
            (secure ? MHD_USE_TLS : 0),
        0, NULL, NULL, on_request, server,
        MHD_OPTION_LISTEN_SOCKET, socket,
        MHD_OPTION_NOTIFY_COMPLETED, on_completed, NULL,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
        MHD_OPTION_UNESCAPE_CALLBACK, unescape, NULL,
        MHD_OPTION_CONNECTION_LIMIT,
            (unsigned)server->settings->max_connections + SPARE_CONNECTIONS,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)CONNECTION_MEMORY,
        MHD_OPTION_THREAD_STACK_SIZE, (size_t)STACK_BYTES,
        MHD_OPTION_ARRAY, tls,
        MHD_OPTION_END);
    // clang-format on
}

attn_status http_start(struct http *http, struct server *server, struct listener *listener,
                       attn_error *error)
{
    const struct settings *settings = server->settings;
    bool secure = server->access.certificate;
    TRY(listener_open(listener, error));
    *http = (struct http){.daemon = start_daemon(server, listener->socket, secure)};
    snprintf(http->url, sizeof http->url, "%s://%s", secure ? "https" : "http",
             listener->authority);
    if (!http->daemon)
        return attn_fail(error, ATTN_INVALID, NULL, "could not start the HTTP server%s",
                         secure ? ": --tls-cert and --tls-key must be a matching pair in PEM" : "");
    if (!settings->socket)
        return ATTN_OK;
    struct listener local;
    TRY(listener_open_local(&local, settings->socket, error));
    http->socket_path = settings->socket;
    http->local_daemon = start_daemon(server, local.socket, false);
    return http->local_daemon ? ATTN_OK : out_of_memory(error);
}

void http_stop(struct http *http)
{
    if (http->local_daemon) {
        unlink(http->socket_path);
        MHD_stop_daemon(http->local_daemon);
    }
    MHD_stop_daemon(http->daemon);
}
