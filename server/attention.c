/* The attention routes, with a cache and without: compute and encode. */
#include "calls.h"
#include "routes.h"

static enum encoding reply_encoding(const struct exchange *exchange, const struct call *call)
{
    if (exchange_prefers(exchange, MEDIA_JSON, MEDIA_SAFETENSORS))
        return ENCODING_JSON;
    return exchange_prefers(exchange, MEDIA_SAFETENSORS, MEDIA_JSON) ? ENCODING_SAFETENSORS
                                                                     : call->encoding;
}

static attn_status answer(struct exchange *exchange, const struct call *call)
{
    struct reply reply;
    attn_outputs outputs = attn_plan_outputs(exchange->plan);
    TRY(exchange_reserve_reply(
        exchange, reply_plan(&reply, &outputs, reply_encoding(exchange, call), call->base64)));
    reply_place(&reply, &outputs, exchange->reply_buffer.data);

    TRY(attn_plan_run(exchange->plan, &outputs, &exchange->measured, &exchange->error));
    report_metrics(&exchange->metrics, &exchange->measured, exchange->parse_ms);
    exchange->reply = reply_finish(&reply, exchange->reply_buffer.data, exchange->metrics.text);
    exchange->media_type = reply.encoding == ENCODING_JSON ? MEDIA_JSON : MEDIA_SAFETENSORS;
    if (!exchange->reply.data)
        return out_of_memory(&exchange->error);
    if (exchange->cache && exchange_abandoned(exchange))
        return attn_fail(&exchange->error, ATTN_CANCELLED, NULL,
                         "the client closed its connection");
    return ATTN_OK;
}

attn_status serve_attention(struct exchange *exchange)
{
    return serve_call(exchange, exchange->cache ? CALL_CACHED : CALL_ATTENTION, answer);
}
