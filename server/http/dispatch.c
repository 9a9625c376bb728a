#include "dispatch.h"

#include "body.h"
#include "cross_site.h"
#include "router.h"

static attn_status await_room(struct exchange *exchange)
{
    int64_t start = now_ns();
    attn_status status = admission_await_room(&exchange->server->admission,
                                              exchange->peer->retry_after_ns, &exchange->error);
    exchange->record.ms[QUEUE] = ms_since(start);
    return status;
}

attn_status dispatch_admit(struct exchange *exchange, const char *method, const char *path)
{
    struct server *server = exchange->server;
    attn_status matched = router_match(exchange, method, path);
    TRY(cross_site_check(exchange));
    if (exchange->in.preflight) {
        exchange->error = (attn_error){0}; /* OPTIONS matched no route */
        return ATTN_OK;
    }
    if (matched == ATTN_OK && exchange->in.route->traits & PROBE)
        return ATTN_OK;
    TRY(access_check(&server->access, &server->tenants, exchange_header(exchange, "Authorization"),
                     &exchange->tenant, &exchange->error));
    exchange->invocation.owner = exchange->tenant->owner;
    TRY(matched);
    if (exchange->in.route->traits & OPERATOR_ONLY && !tenant_is_operator(exchange->tenant))
        return attn_fail(&exchange->error, ATTN_FORBIDDEN, NULL,
                         "%s needs the operator's key, but this is a key of tenant '%s'",
                         exchange->in.route->pattern, exchange->tenant->name);
    TRY(admission_enter(&server->admission, &exchange->permit, &exchange->error));
    TRY(body_begin(exchange));
    return exchange->in.route->traits & QUEUED ? await_room(exchange) : ATTN_OK;
}

void dispatch_serve(struct exchange *exchange)
{
    struct admission *admission = &exchange->server->admission;
    int64_t start = now_ns();
    if (exchange->in.preflight) {
        reply_ok(&exchange->invocation);
    } else if (!(exchange->in.route->traits & QUEUED)) {
        exchange->in.route->handle(exchange);
    } else if (admission_enqueue(admission, &exchange->error) == ATTN_OK) {
        exchange->record.ms[QUEUE] += ms_since(start);
        exchange->in.route->handle(exchange);
        admission_dequeue(admission);
    }
}
