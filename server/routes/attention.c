/* The attention routes, with a cache and without: compute and encode. */
#include "call.h"
#include "routes.h"

static enum encoding reply_encoding(const struct exchange *exchange, const struct call *call)
{
    if (call->encoding == ENCODING_V2)
        return ENCODING_V2;
    if (exchange_prefers(exchange, MEDIA_JSON, MEDIA_SAFETENSORS))
        return ENCODING_JSON;
    return exchange_prefers(exchange, MEDIA_SAFETENSORS, MEDIA_JSON) ? ENCODING_SAFETENSORS
                                                                     : call->encoding;
}

static void label(struct exchange *exchange, const struct reply *reply)
{
    exchange->media_type = reply->encoding == ENCODING_SAFETENSORS ? MEDIA_SAFETENSORS : MEDIA_JSON;
    if (reply->encoding == ENCODING_V2 && reply->raw_size) {
        exchange->media_type = "application/octet-stream";
        snprintf(exchange->reply_text_size, sizeof exchange->reply_text_size, "%zu",
                 exchange->reply.size - reply->raw_size);
    }
}

attn_status attend(struct exchange *exchange)
{
    TRY(plan_call(exchange));
    const struct call *call = &exchange->call;
    struct reply reply;
    attn_outputs outputs = attn_plan_outputs(exchange->plan);
    TRY(exchange_reserve_reply(exchange,
                               reply_plan(&reply, call, reply_encoding(exchange, call), &outputs)));
    reply_place(&reply, &outputs, exchange->reply_buffer.data);

    TRY(attn_plan_run(exchange->plan, &outputs, &exchange->measured, &exchange->error));
    report_metrics(&exchange->metrics, &exchange->measured, exchange->parse_ms);
    exchange->reply = reply_finish(&reply, exchange->reply_buffer.data, exchange->metrics.text);

    if (!exchange->reply.data)
        return out_of_memory(&exchange->error);
    if (exchange->cache && exchange_abandoned(exchange))
        return attn_fail(&exchange->error, ATTN_CANCELLED, NULL,
                         "the client closed its connection");
    label(exchange, &reply);
    return ATTN_OK;
}

attn_status serve_attention(struct exchange *exchange)
{
    call_init(&exchange->call, exchange->cache ? CALL_CACHED : CALL_ATTENTION);
    return attend(exchange);
}
