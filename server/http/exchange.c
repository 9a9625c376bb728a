#include "exchange.h"

#include "server/state/pacing.h"

#include <microhttpd.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

const char *exchange_header(const struct exchange *exchange, const char *name)
{
    return MHD_lookup_connection_value(exchange->connection, MHD_HEADER_KIND, name);
}

struct query {
    struct exchange *exchange;
    struct argument *arguments;
    int count;
};

static enum MHD_Result read_argument(void *context, enum MHD_ValueKind kind, const char *name,
                                     const char *text)
{
    struct query *query = context;
    attn_error *error = &query->exchange->error;
    const char *last = MHD_lookup_connection_value(query->exchange->connection, kind, name);
    if (!*name && !text) /* a stray & */
        return MHD_YES;
    if (strcmp(last ? last : "", text ? text : "") != 0)
        attn_fail(error, ATTN_INVALID, name,
                  "the query string gives %.64s twice, with different values", name);
    else if (query->count == MAX_ARGUMENTS)
        attn_fail(error, ATTN_INVALID, NULL, "the query string has more than %d arguments",
                  MAX_ARGUMENTS);
    else
        query->arguments[query->count++] = (struct argument){name, text};
    return error->status == ATTN_OK ? MHD_YES : MHD_NO;
}

attn_status exchange_query(struct exchange *exchange, struct argument arguments[MAX_ARGUMENTS],
                           int *count)
{
    struct query query = {exchange, arguments, 0};
    MHD_get_connection_values(exchange->connection, MHD_GET_ARGUMENT_KIND, read_argument, &query);
    *count = query.count;
    return exchange->error.status;
}

static double rating(const char *accept, const char *media_type)
{
    const char *entry = accept ? strcasestr(accept, media_type) : NULL;
    if (!entry)
        return 0;
    const char *quality = strcasestr(entry, "q=");
    return quality && quality < strchrnul(entry, ',') ? strtod(quality + 2, NULL) : 1;
}

/* By the Accept header, in which a wildcard rates neither. */
static bool prefers(void *exchange, const char *a, const char *b)
{
    const char *accept = exchange_header(exchange, MHD_HTTP_HEADER_ACCEPT);
    return rating(accept, a) > rating(accept, b);
}

int exchange_socket(const struct exchange *exchange)
{
    return exchange->peer->socket;
}

static bool is_abandoned(void *exchange)
{
    return poll(&(struct pollfd){.fd = exchange_socket(exchange), .events = POLLRDHUP}, 1, 0) > 0;
}

attn_status exchange_charge(void *context, double bytes)
{
    struct exchange *exchange = context;
    return admission_charge(&exchange->server->admission, &exchange->permit, bytes, false,
                            &exchange->error);
}

void exchange_pace(struct exchange *exchange, double cost_ns)
{
    if (!exchange->tenant || exchange->closes)
        return;
    int64_t slept_ns = pace(&exchange->server->admission, exchange->permit.allotment, cost_ns);
    exchange->record.ms[QUEUE] += (double)slept_ns * 1e-6;
    if (slept_ns && exchange->peer->deadline_ns != NO_DEADLINE)
        exchange->peer->deadline_ns += slept_ns;
}

static char *allocate_reply(void *context, size_t size)
{
    struct exchange *exchange = context;
    buffers_give(&exchange->server->buffers, &exchange->reply_buffer);
    buffers_take(&exchange->server->buffers, size, &exchange->reply_buffer, &exchange->error);
    return exchange->reply_buffer.data;
}

const struct caller exchange_caller = {is_abandoned, allocate_reply, exchange_charge, prefers};
