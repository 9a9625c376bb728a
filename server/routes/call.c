#include "call.h"

static attn_status take_option(void *call, const char *name, const char *text, attn_error *error)
{
    return call_set_option(call, name, text, error);
}

static attn_status read_call(struct exchange *exchange, struct call *call)
{
    TRY(call_decode(call, exchange->in.framing, exchange->in.body, &exchange->error));
    TRY(exchange_query(exchange, take_option, call));
    TRY(call_check_metadata(call, &exchange->error));
    call->request.options.timeout_ms =
        exchange_timeout_ms(exchange, call->request.options.timeout_ms);
    call->request.most_flops = 1e9 * (double)exchange->service->settings->max_gflop;
    call->request.cancelled = exchange_abandoned;
    call->request.context = exchange;
    call->request.cache = exchange->held.cache ? exchange->held.cache->cache : NULL;
    return ATTN_OK;
}

attn_status plan_call(struct exchange *exchange)
{
    const struct service *service = exchange->service;
    int64_t start = now_ns();
    attn_status status = read_call(exchange, &exchange->held.call);
    exchange->record.ms[PARSE] = ms_since(start);
    TRY(status);
    TRY(plan_create(service->engine, &exchange->held.call.request, &exchange->held.plan,
                    &exchange->error));
    return exchange_charge(exchange, attn_plan_demand(exchange->held.plan).bytes);
}
