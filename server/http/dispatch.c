#include "dispatch.h"

#include "body.h"
#include "core/plan/plan.h"
#include "cross_site.h"
#include "router.h"

#include <string.h>

static attn_status approach_queue(struct exchange *exchange)
{
    int64_t start = now_ns();
    attn_status status = admission_approach(&exchange->service->admission,
                                            exchange->peer->invited_ns, &exchange->error);
    exchange->record.ms[QUEUE] = ms_since(start);
    return status;
}

attn_status dispatch_admit(struct exchange *exchange, const char *method, const char *path)
{
    struct service *service = exchange->service;
    attn_status matched = router_match(exchange, method, path);
    TRY(cross_site_check(exchange));
    if (exchange->in.preflight) {
        exchange->error = (attn_error){0}; /* OPTIONS matched no route */
        return ATTN_OK;
    }
    if (matched == ATTN_OK && exchange->in.route->traits & PROBE)
        return ATTN_OK;
    TRY(access_check(&service->access, exchange_header(exchange, "Authorization"),
                     &exchange->error));
    TRY(matched);
    TRY(admission_enter(&service->admission, &exchange->pass, &exchange->error));
    TRY(body_begin(exchange));
    return exchange->in.route->traits & QUEUED ? approach_queue(exchange) : ATTN_OK;
}

static bool takes_body(const struct route *route)
{
    return strcmp(route->method, "PUT") == 0 || strcmp(route->method, "POST") == 0;
}

static attn_status refuse_argument(void *exchange, const char *name, const char *text,
                                   attn_error *error)
{
    (void)text;
    const struct route *route = ((struct exchange *)exchange)->in.route;
    return attn_fail(error, ATTN_INVALID, name,
                     "the query string gives '%.64s', but %s %s takes %s", name, route->method,
                     route->pattern, takes_body(route) ? "only a body" : "no options");
}

/* DELETE /v1/caches/chat?sequence=3 must not delete the whole cache. */
static attn_status refuse_extras(struct exchange *exchange)
{
    const struct route *route = exchange->in.route;
    if (!(route->traits & QUERIED))
        TRY(exchange_query(exchange, refuse_argument, exchange));
    if (exchange->in.body.size && !takes_body(route))
        return attn_fail(&exchange->error, ATTN_INVALID, NULL,
                         "the body has %zu bytes, but %s %s takes none", exchange->in.body.size,
                         route->method, route->pattern);
    return ATTN_OK;
}

static attn_status handle(struct exchange *exchange)
{
    if (exchange->in.route->traits & STRICT)
        TRY(refuse_extras(exchange));
    if (exchange->in.body.size)
        TRY(exchange_charge(exchange, decode_bound(exchange->in.framing, exchange->in.body)));
    if (exchange->in.route->traits & CACHED) {
        struct control control;
        exchange_control(exchange, 0, &control);
        TRY(registry_hold(&exchange->service->registry, exchange->in.parts[0], &control,
                          &exchange->held.cache, &exchange->error));
    }
    return exchange->in.route->handle(exchange);
}

void dispatch_serve(struct exchange *exchange)
{
    struct admission *admission = &exchange->service->admission;
    if (exchange->in.preflight) {
        exchange_reply_ok(exchange);
        return;
    }
    if (!(exchange->in.route->traits & QUEUED)) {
        handle(exchange);
        return;
    }
    int64_t start = now_ns();
    if (admission_enqueue(admission, &exchange->error) != ATTN_OK)
        return;
    exchange->record.ms[QUEUE] += ms_since(start);
    handle(exchange);
    admission_dequeue(admission);
}

void dispatch_conclude(struct exchange *exchange)
{
    if (exchange->held.plan && exchange->error.status == ATTN_OK) {
        attn_plan_commit(exchange->held.plan);
        exchange->record.changed = exchange->held.plan->cached.transaction.committed;
    }
    attn_plan_destroy(exchange->held.plan);
    call_free(&exchange->held.call);
    if (exchange->held.cache)
        registry_release(&exchange->service->registry, exchange->held.cache, true);
}
