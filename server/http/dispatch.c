#include "dispatch.h"

#include "body.h"
#include "cross_site.h"
#include "router.h"
#include "server/state/pacing.h"

#include <inttypes.h>

/* A client that is back before its Retry-After has ended would only send its body again and again.
 * So it waits for the rest of that time, and twice as long each further time, rather than being
 * refused. That lasts while its requests go on finding the queue full. */
static attn_status await_room(struct exchange *exchange)
{
    const int64_t most_ns = 8 * SECOND_NS, remembered_ns = 2 * most_ns;
    struct peer *peer = exchange->peer;
    int64_t start = now_ns();
    if (start > peer->penalty_until_ns)
        peer->penalty_ns = 0;
    if (start < peer->retry_after_ns)
        peer->penalty_ns = clamp64(2 * peer->penalty_ns, peer->retry_after_ns - start, most_ns);
    peer->retry_after_ns = 0;
    attn_status status = admission_await_room(&exchange->server->admission, &exchange->permit,
                                              peer->penalty_ns, &exchange->error);
    int64_t end = now_ns();
    if (end - start > QUEUE_WAIT_NS)
        peer->penalty_until_ns = end + remembered_ns;
    exchange->record.ms[QUEUE] += (double)(end - start) * 1e-6;
    return status;
}

/* A connection whose request waits is never dropped, so one tenant's could otherwise keep all
 * newcomers out. */
static attn_status check_connections(struct exchange *exchange)
{
    const struct server *server = exchange->server;
    int64_t own = connections_for_each(server);
    exchange->closes = own && server->connections.count > server->settings->max_connections &&
                       exchange->permit.allotment->requests > own;
    if (!exchange->closes)
        return ATTN_OK;
    return attn_fail(&exchange->error, ATTN_BUSY, NULL,
                     "all connections are taken, and this tenant is using more than its %" PRId64
                     " (--max-connections)",
                     own);
}

/* From here on, all that the request takes counts as its tenant's. */
static attn_status identify_tenant(struct exchange *exchange)
{
    struct server *server = exchange->server;
    TRY(access_check(&server->access, &server->tenants, exchange_header(exchange, "Authorization"),
                     &exchange->tenant, &exchange->error));
    struct allotment *allotment = exchange->permit.allotment = &exchange->tenant->allotment;
    bool first = !exchange->peer->tenant_count;
    exchange->invocation.owner = exchange->tenant->owner;
    allotment->requests++;
    peer_assign(exchange->peer, &allotment->connections);
    TRY(check_connections(exchange));
    exchange_pace(exchange, REQUEST_COST_NS + (first ? CONNECTION_COST_NS : 0));
    return ATTN_OK;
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
    TRY(identify_tenant(exchange));
    TRY(matched);
    if (exchange->in.route->traits & OPERATOR_ONLY && !tenant_is_operator(exchange->tenant))
        return attn_fail(&exchange->error, ATTN_FORBIDDEN, NULL,
                         "%s needs the operator's key, but this is a key of tenant '%s'",
                         exchange->in.route->pattern, exchange->tenant->name);
    TRY(admission_enter(&server->admission, &exchange->permit, &exchange->error));
    TRY(body_begin(exchange));
    return exchange->in.route->traits & QUEUED ? await_room(exchange) : ATTN_OK;
}

static attn_status pace_parsing(struct exchange *exchange)
{
    const struct inbound *in = &exchange->in;
    if (!exchange->tenant)
        return ATTN_OK;
    size_t text = in->framing.text_size < in->body.size ? in->framing.text_size : in->body.size;
    return pace_text(&exchange->server->admission, exchange->permit.allotment, text,
                     &exchange->error);
}

attn_status dispatch_serve(struct exchange *exchange)
{
    struct server *server = exchange->server;
    if (exchange->in.preflight)
        return reply_ok(&exchange->invocation);
    int64_t start = now_ns();
    bool queued = exchange->in.route->traits & QUEUED;
    TRY(pace_parsing(exchange));
    if (queued)
        TRY(admission_enqueue(&server->admission, &exchange->permit, &exchange->error));
    exchange->record.ms[QUEUE] += ms_since(start);
    thread_share = server->settings->tenants_file && exchange->tenant
                       ? &exchange->tenant->allotment.share
                       : NULL;
    attn_status status = exchange->in.route->handle(exchange);
    if (queued)
        admission_dequeue(&server->admission, &exchange->permit);
    return status;
}

void dispatch_end(struct exchange *exchange)
{
    if (exchange->tenant)
        exchange->permit.allotment->requests--;
}
