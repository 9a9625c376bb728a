#include "call.h"

static attn_status read_call(struct exchange *exchange, struct call *call)
{
    TRY(call_decode(call, exchange->framing, exchange->body, &exchange->error));
    TRY(exchange_query(exchange, call));
    if (call->request.options.timeout_ms == 0)
        call->request.options.timeout_ms = (double)exchange->service->settings->timeout_ms;
    call->request.cancelled = exchange_abandoned;
    call->request.context = exchange;
    call->request.cache = exchange->cache ? exchange->cache->cache : NULL;
    return ATTN_OK;
}

attn_status plan_call(struct exchange *exchange)
{
    const struct service *service = exchange->service;
    int64_t start = now_ns();
    attn_status status = read_call(exchange, &exchange->call);
    exchange->parse_ms = ms_since(start);
    TRY(status);
    TRY(attn_plan_create(service->engine, &exchange->call.request, &exchange->plan,
                         &exchange->error));
    attn_demand demand = attn_plan_demand(exchange->plan);
    if (demand.flops * 1e-9 > (double)service->settings->max_gflop)
        return attn_fail(
            &exchange->error, ATTN_TOO_LARGE, NULL,
            "the request is worth %.0f GFLOP of work, but the limit is %.0f (--max-gflop)",
            demand.flops * 1e-9, (double)service->settings->max_gflop);
    return exchange_charge(exchange, demand.bytes);
}
