#include "body.h"

#include "proto/v2.h"
#include "server/state/pacing.h"

#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>

enum { LINGER_MS = 10000, LINGER_SILENCE_MS = 1000 };

size_t body_declared(const struct exchange *exchange)
{
    const char *length = exchange_header(exchange, "Content-Length");
    return length && !exchange_header(exchange, "Transfer-Encoding") ? strtoull(length, NULL, 10)
                                                                     : 0;
}

static attn_status check_size(struct exchange *exchange, size_t size)
{
    int64_t limit = exchange->server->settings->max_body;
    if (size <= (size_t)limit)
        return ATTN_OK;
    return attn_fail(&exchange->error, ATTN_TOO_LARGE, NULL,
                     "the body has %zu bytes, but the limit is %" PRId64 " (--max-body)", size,
                     limit);
}

/* A safetensors header has a limit of its own. */
static attn_status check_text(struct exchange *exchange, size_t size)
{
    int64_t limit = exchange->server->settings->max_json;
    size_t text = exchange->in.framing.text_size < size ? exchange->in.framing.text_size : size;
    if (exchange->in.framing.encoding == ENCODING_SAFETENSORS || text <= (size_t)limit)
        return ATTN_OK;
    return attn_fail(&exchange->error, ATTN_TOO_LARGE, NULL,
                     "the body has %zu bytes of JSON, but the limit is %" PRId64
                     " (--max-json); send large tensors as %s",
                     text, limit, exchange->in.v2 ? "binary data" : "safetensors");
}

attn_status body_begin(struct exchange *exchange)
{
    const char *encoding = exchange_header(exchange, "Content-Encoding");
    if (encoding && strcasecmp(encoding, "identity") != 0)
        return attn_fail(&exchange->error, ATTN_INVALID, NULL,
                         "Content-Encoding is '%.32s', but bodies must not be compressed",
                         encoding);
    size_t declared = body_declared(exchange);
    TRY(check_size(exchange, declared));
    if (exchange->in.v2)
        TRY(framing_of_v2(&exchange->in.framing, exchange_header(exchange, V2_LENGTH_HEADER),
                          &exchange->error));
    /* Only a trial: the body is charged as it comes, so that one that never comes holds nothing. */
    return admission_charge(&exchange->server->admission, &exchange->permit, (double)declared, true,
                            &exchange->error);
}

/* Moves the body to a buffer for `size` bytes, placed so that its tensors start on a cache line. */
static attn_status grow(struct exchange *exchange, size_t size)
{
    struct buffers *buffers = &exchange->server->buffers;
    struct body_buffer larger;
    TRY(buffers_take(buffers, size + CACHE_LINE, &larger, &exchange->error));
    char *body = larger.data + -exchange->in.framing.text_size % CACHE_LINE;
    if (exchange->in.body.size)
        memcpy(body, exchange->in.body.data, exchange->in.body.size);
    buffers_give(buffers, &exchange->in.buffer);
    exchange->in.buffer = larger;
    exchange->in.body.data = body;
    return ATTN_OK;
}

static void detect(struct exchange *exchange, struct bytes start)
{
    if (!exchange->in.v2)
        exchange->in.framing = framing_detect(start);
}

attn_status body_append(struct exchange *exchange, const char *data, size_t size)
{
    struct bytes *body = &exchange->in.body;
    size_t needed = body->size + size, declared = body_declared(exchange);
    if (body->size == 0)
        detect(exchange, (struct bytes){(char *)data, size});
    TRY(check_size(exchange, needed));
    if (needed + CACHE_LINE > exchange->in.buffer.capacity)
        TRY(grow(exchange, declared ? declared : 2 * needed));
    /* A large buffer is touched a huge page at a time; a growing one is there twice as it moves. */
    int64_t touched =
        min64(round_up((int64_t)needed, 2 << 20), (int64_t)exchange->in.buffer.capacity);
    TRY(exchange_charge(exchange,
                        (double)max64((declared ? 1 : 2) * touched - exchange->permit.bytes, 0)));
    memcpy(body->data + body->size, data, size);
    body->size = needed;
    detect(exchange, *body); /* again, in case the first piece was too short to tell */
    if (!exchange->in.v2)
        TRY(framing_refuse_foreign(*body, &exchange->error));
    return needed < 8 ? ATTN_OK : check_text(exchange, declared ? declared : needed);
}

void body_drop(struct exchange *exchange)
{
    buffers_give(&exchange->server->buffers, &exchange->in.buffer);
    admission_refund(&exchange->server->admission, &exchange->permit,
                     (int64_t)exchange->reply_buffer.capacity);
}

void body_linger(struct exchange *exchange)
{
    struct pollfd socket = {.fd = exchange_socket(exchange), .events = POLLIN};
    int64_t start = now_ns();
    shutdown(socket.fd, SHUT_WR);
    char dropped[64 << 10];
    while (ms_since(start) < LINGER_MS && poll(&socket, 1, LINGER_SILENCE_MS) > 0) {
        ssize_t size = recv(socket.fd, dropped, sizeof dropped, MSG_TRUNC); /* TCP copies nothing */
        if (size <= 0)
            return;
        exchange_pace(exchange, BYTE_COST_NS * (double)size);
    }
}
