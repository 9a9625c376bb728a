/* The service's operations as routes under /v1. */
#include "routes.h"

attn_status run_operation(struct exchange *exchange, const struct operation *operation)
{
    const struct inbound *in = &exchange->in;
    struct argument arguments[MAX_ARGUMENTS];
    int count;
    TRY(exchange_query(exchange, arguments, &count));
    return operation_run(
        &exchange->invocation, operation,
        (struct message){in->parts[0], in->parts[1], arguments, count, in->body, in->framing});
}

static attn_status serve_operation(struct exchange *exchange)
{
    const struct route *route = exchange->in.route;
    enum verb verb = route->operation->verb;
    if (exchange->in.body.size && (verb == VERB_GET || verb == VERB_DELETE))
        return attn_fail(&exchange->error, ATTN_INVALID, NULL,
                         "the body has %zu bytes, but %s %s takes none", exchange->in.body.size,
                         route->method, route->pattern);
    return run_operation(exchange, route->operation);
}

struct route route_to(const struct operation *operation)
{
    static const char *const methods[VERBS] = {
        [VERB_GET] = "GET", [VERB_PUT] = "PUT", [VERB_DELETE] = "DELETE", [VERB_RUN] = "POST"};
    static const char *const paths[] = {[ON_SERVICE] = "/v1",
                                        [ON_CACHE] = "/v1/caches/{name}",
                                        [ON_SEQUENCE] = "/v1/caches/{name}/sequences/{id}"};
    bool deletes_cache = operation->verb == VERB_DELETE && operation->scope == ON_CACHE;
    struct route route = {methods[operation->verb], .handle = serve_operation,
                          .traits =
                              (operation->traits & SLOW ? QUEUED : 0) | (deletes_cache ? EXACT : 0),
                          .operation = operation};
    snprintf(route.pattern, sizeof route.pattern, "%s%s%s", paths[operation->scope],
             *operation->name ? "/" : "", operation->name);
    return route;
}
