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
    exchange->out.media_type =
        reply->encoding == ENCODING_SAFETENSORS ? MEDIA_SAFETENSORS : MEDIA_JSON;
    if (reply->encoding == ENCODING_V2 && reply->raw_size) {
        exchange->out.media_type = "application/octet-stream";
        snprintf(exchange->out.text_size, sizeof exchange->out.text_size, "%zu",
                 exchange->out.body.size - reply->raw_size);
    }
}

attn_status attend(struct exchange *exchange)
{
    TRY(plan_call(exchange));
    const struct call *call = &exchange->held.call;
    attn_plan *plan = exchange->held.plan;
    struct reply reply;
    TRY(exchange_reserve_reply(
        exchange,
        reply_plan(&reply, call, &plan->control, reply_encoding(exchange, call), &plan->outputs)));
    reply_place(&reply, &plan->outputs, exchange->out.buffer.data);

    attn_status status = attn_plan_execute(plan, &exchange->error);
    exchange->record.metrics = plan->metrics;
    TRY(status);
    report_metrics(&exchange->out.metrics, &plan->metrics, exchange->record.ms[PARSE]);
    exchange->out.body =
        reply_finish(&reply, exchange->out.buffer.data, exchange->out.metrics.text);
    if (plan->cached.transaction.lock.writes.count)
        control_confirm(&plan->control);
    TRY(control_explain(&plan->control, plan->control.status, &exchange->error));
    label(exchange, &reply);
    return ATTN_OK;
}

attn_status serve_attention(struct exchange *exchange)
{
    call_init(&exchange->held.call, exchange->held.cache ? CALL_CACHED : CALL_ATTENTION);
    return attend(exchange);
}
