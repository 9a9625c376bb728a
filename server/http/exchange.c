#include "exchange.h"

#include <inttypes.h>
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
    argument_taker *take;
    void *context;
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
    else
        query->take(query->context, name, text, error);
    return error->status == ATTN_OK ? MHD_YES : MHD_NO;
}

attn_status exchange_query(struct exchange *exchange, argument_taker *take, void *context)
{
    MHD_get_connection_values(exchange->connection, MHD_GET_ARGUMENT_KIND, read_argument,
                              &(struct query){exchange, take, context});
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

bool exchange_prefers(const struct exchange *exchange, const char *a, const char *b)
{
    const char *accept = exchange_header(exchange, MHD_HTTP_HEADER_ACCEPT);
    return rating(accept, a) > rating(accept, b);
}

void exchange_control(struct exchange *exchange, double timeout_ms, struct control *control)
{
    control_start(control, exchange_timeout_ms(exchange, timeout_ms), exchange_abandoned, exchange);
}

int exchange_socket(const struct exchange *exchange)
{
    return exchange->peer->socket;
}

bool exchange_abandoned(void *exchange)
{
    return poll(&(struct pollfd){.fd = exchange_socket(exchange), .events = POLLRDHUP}, 1, 0) > 0;
}

attn_status exchange_charge(struct exchange *exchange, double bytes)
{
    return admission_charge(&exchange->service->admission, &exchange->pass, bytes, false,
                            &exchange->error);
}

attn_status exchange_reserve_reply(struct exchange *exchange, size_t size)
{
    struct service *service = exchange->service;
    if (size > (size_t)service->settings->max_reply)
        return attn_fail(&exchange->error, ATTN_TOO_LARGE, NULL,
                         "the reply needs %zu bytes, but the limit is %" PRId64 " (--max-reply)",
                         size, service->settings->max_reply);
    TRY(exchange_charge(exchange, (double)size));
    return buffers_take(&service->buffers, size, &exchange->out.buffer, &exchange->error);
}

attn_status exchange_reply_json(struct exchange *exchange, json_t *value)
{
    struct buffers *buffers = &exchange->service->buffers;
    size_t size = value ? json_dumpb(value, NULL, 0, REPORT_FORMAT) : 0;
    buffers_give(buffers, &exchange->out.buffer);
    bool done =
        size &&
        buffers_take(buffers, size + 1, &exchange->out.buffer, &exchange->error) == ATTN_OK &&
        json_dumpb(value, exchange->out.buffer.data, size, REPORT_FORMAT) == size;
    json_decref(value);
    if (!done)
        return out_of_memory(&exchange->error);
    exchange->out.buffer.data[size] = '\n';
    exchange->out.body = (struct bytes){exchange->out.buffer.data, size + 1};
    exchange->out.media_type = MEDIA_JSON;
    return ATTN_OK;
}

attn_status exchange_reply_text(struct exchange *exchange, struct bytes text,
                                const char *media_type)
{
    attn_error *error = &exchange->error;
    attn_status status = text.data ? buffers_take(&exchange->service->buffers, text.size,
                                                  &exchange->out.buffer, error)
                                   : out_of_memory(error);
    if (status == ATTN_OK) {
        exchange->out.body =
            (struct bytes){memcpy(exchange->out.buffer.data, text.data, text.size), text.size};
        exchange->out.media_type = media_type;
    }
    free(text.data);
    return status;
}

attn_status exchange_reply_ok(struct exchange *exchange)
{
    static char text[] = "{\"status\":\"ok\"}\n";
    exchange->out.body = (struct bytes){text, sizeof text - 1};
    exchange->out.media_type = MEDIA_JSON;
    return ATTN_OK;
}

attn_status exchange_reply_changed(struct exchange *exchange)
{
    exchange->record.changed = true;
    return exchange_reply_ok(exchange);
}

double exchange_timeout_ms(const struct exchange *exchange, double asked)
{
    return asked ? asked : (double)exchange->service->settings->timeout_ms;
}
