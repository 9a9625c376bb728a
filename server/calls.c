#include "calls.h"

#include "proto/decode.h"

static attn_status read_call(struct exchange *exchange, struct call *call)
{
    TRY(call_decode(call, exchange->body.data, exchange->body.size, &exchange->error));
    TRY(exchange_query(exchange, call));
    if (call->request.options.timeout_ms == 0)
        call->request.options.timeout_ms = (double)exchange->service->settings->timeout_ms;
    call->request.cancelled = exchange_abandoned;
    call->request.context = exchange;
    call->request.cache = exchange->cache ? exchange->cache->cache : NULL;
    return ATTN_OK;
}

attn_status serve_call(struct exchange *exchange, enum call_kind kind, answerer *answer)
{
    int64_t start = now_ns();
    struct call call;
    attn_plan *plan = NULL;
    call_init(&call, kind);
    attn_status status = read_call(exchange, &call);
    double parse_ms = ms_since(start);
    if (status == ATTN_OK)
        status =
            attn_plan_create(exchange->service->engine, &call.request, &plan, &exchange->error);
    if (status == ATTN_OK)
        status = answer(exchange, &call, plan, parse_ms);
    attn_plan_destroy(plan);
    call_free(&call);
    return status;
}
