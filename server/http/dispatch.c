#include "dispatch.h"

#include "body.h"
#include "server/routes/routes.h"

#include <string.h>

static attn_status approach_queue(struct exchange *exchange)
{
    int64_t start = now_ns();
    attn_status status = admission_approach(&exchange->service->admission,
                                            exchange->peer->invited_ns, &exchange->error);
    exchange->gate_ms = ms_since(start);
    return status;
}

attn_status dispatch_admit(struct exchange *exchange, const char *method, const char *path)
{
    struct service *service = exchange->service;
    attn_status matched = routes_match(exchange, method, path);
    if (matched == ATTN_OK && exchange->route->traits & PROBE)
        return ATTN_OK;
    TRY(access_check(&service->access, exchange_header(exchange, "Authorization"),
                     &exchange->error));
    TRY(matched);
    TRY(admission_enter(&service->admission, &exchange->pass, &exchange->error));
    TRY(body_begin(exchange));
    return exchange->route->traits & QUEUED ? approach_queue(exchange) : ATTN_OK;
}

/* DELETE /v1/caches/chat?sequence=3 must not delete the whole cache. */
static attn_status refuse_extras(struct exchange *exchange)
{
    const struct route *route = exchange->route;
    bool takes_body = strcmp(route->method, "PUT") == 0 || strcmp(route->method, "POST") == 0;
    const char *name = exchange_first_argument(exchange);
    if (name)
        return attn_fail(&exchange->error, ATTN_INVALID, name,
                         "the query string gives '%.64s', but %s %s takes %s", name, route->method,
                         route->pattern, takes_body ? "only a body" : "no options");
    if (exchange->body.size && !takes_body)
        return attn_fail(&exchange->error, ATTN_INVALID, NULL,
                         "the body has %zu bytes, but %s %s takes none", exchange->body.size,
                         route->method, route->pattern);
    return ATTN_OK;
}

static attn_status handle(struct exchange *exchange)
{
    if (exchange->route->traits & STRICT)
        TRY(refuse_extras(exchange));
    if (exchange->body.size)
        TRY(exchange_charge(exchange, decode_bound(exchange->framing, exchange->body)));
    if (exchange->route->traits & CACHED)
        TRY(registry_hold(&exchange->service->registry, exchange->parts[0], &exchange->cache,
                          &exchange->error));
    return exchange->route->handle(exchange);
}

void dispatch_serve(struct exchange *exchange)
{
    struct admission *admission = &exchange->service->admission;
    if (!(exchange->route->traits & QUEUED)) {
        handle(exchange);
        return;
    }
    int64_t start = now_ns();
    if (admission_enqueue(admission, &exchange->error) != ATTN_OK)
        return;
    exchange->gate_ms += ms_since(start);
    handle(exchange);
    admission_dequeue(admission);
}

void dispatch_conclude(struct exchange *exchange)
{
    if (exchange->plan && exchange->error.status == ATTN_OK)
        attn_plan_commit(exchange->plan);
    attn_plan_destroy(exchange->plan);
    call_free(&exchange->call);
    if (exchange->cache)
        registry_release(&exchange->service->registry, exchange->cache, true);
}
