#include "routes.h"

#include "proto/values.h"

#include <stdio.h>
#include <string.h>

const struct route routes[] = {
    {"POST", "/v1/attention", serve_attention, QUEUED},
    {"POST", "/v1/caches/{name}/attention", serve_attention, QUEUED | CACHED},
    {"POST", "/v1/diagnose", serve_diagnosis, QUEUED},
    {"GET", "/v1/caches", list_caches, 0},
    {"PUT", "/v1/caches/{name}", create_cache, 0},
    {"GET", "/v1/caches/{name}", show_cache, 0},
    {"DELETE", "/v1/caches/{name}", delete_cache, 0},
    {"POST", "/v1/caches/{name}/sequences/{id}/fork", fork_sequence, QUEUED | CACHED},
    {"GET", "/v1/caches/{name}/sequences/{id}", export_sequence, QUEUED | CACHED},
    {"PUT", "/v1/caches/{name}/sequences/{id}", import_sequence, QUEUED | CACHED},
    {"DELETE", "/v1/caches/{name}/sequences/{id}", delete_sequence, QUEUED | CACHED},
    {"GET", "/v1/info", serve_info, 0},
    {"GET", "/healthz", exchange_reply_ok, PROBE},
    {"GET", "/readyz", serve_readiness, PROBE},
    {"GET", "/metrics", serve_metrics, 0},
    {"GET", "/openapi.json", serve_openapi, 0},
    {"GET", "/v2", serve_v2_server, 0},
    {"GET", "/v2/health/live", serve_v2_live, PROBE},
    {"GET", "/v2/health/ready", serve_v2_ready, PROBE},
    {"GET", "/v2/models/{model}", serve_model_metadata, 0},
    {"GET", "/v2/models/{model}/ready", serve_model_ready, 0},
    {"GET", "/v2/models/{model}/config", serve_model_config, 0},
    {"POST", "/v2/models/{model}/infer", serve_inference, QUEUED},
    {"GET", "/v2/models/{model}/versions/{version}", serve_model_metadata, 0},
    {"GET", "/v2/models/{model}/versions/{version}/ready", serve_model_ready, 0},
    {"GET", "/v2/models/{model}/versions/{version}/config", serve_model_config, 0},
    {"POST", "/v2/models/{model}/versions/{version}/infer", serve_inference, QUEUED},
};

_Static_assert(COUNT(routes) <= MAX_ROUTES, "each route has counters");

/* A {placeholder} matches one segment, and a trailing slash is ignored. */
static bool matches(const char *pattern, const char *path, struct exchange *exchange)
{
    int part = 0;
    exchange->parts[1][0] = '\0';
    while (*pattern) {
        if (*pattern != '{') {
            if (*pattern++ != *path++)
                return false;
            continue;
        }
        int length = (int)strcspn(path, "/");
        if (length == 0)
            return false;
        snprintf(exchange->parts[part++], sizeof exchange->parts[0], "%.*s", length, path);
        path += length;
        pattern = strchr(pattern, '}') + 1;
    }
    return !*path || strcmp(path, "/") == 0;
}

attn_status routes_match(struct exchange *exchange, const char *method, const char *path)
{
    const char *wanted = strcmp(method, "HEAD") == 0 ? "GET" : method;
    struct name_list allowed = {0};
    exchange->v2 = strcmp(path, "/v2") == 0 || strncmp(path, "/v2/", 4) == 0;
    for (const struct route *route = routes; route < routes + COUNT(routes); route++) {
        if (!matches(route->pattern, path, exchange))
            continue;
        if (strcmp(route->method, wanted) == 0) {
            exchange->route = route;
            return ATTN_OK;
        }
        name_list_add(&allowed, route->method);
    }
    if (!allowed.text[0])
        return attn_fail(&exchange->error, ATTN_NOT_FOUND, NULL,
                         "there is no route %.200s; attention is POST %s", path,
                         exchange->v2 ? "/v2/models/attention/infer" : "/v1/attention");
    snprintf(exchange->allow, sizeof exchange->allow, "%.31s", allowed.text);
    return attn_fail(&exchange->error, ATTN_BAD_METHOD, NULL, "%.200s takes %s, not %.16s", path,
                     exchange->allow, method);
}

static attn_status dispatch(struct exchange *exchange)
{
    if (exchange->body.size)
        TRY(exchange_charge(exchange, decode_bound(exchange->framing, exchange->body)));
    if (exchange->route->traits & CACHED)
        TRY(registry_hold(&exchange->service->registry, exchange->parts[0], &exchange->cache,
                          &exchange->error));
    return exchange->route->handle(exchange);
}

attn_status routes_approach(struct exchange *exchange)
{
    if (!(exchange->route->traits & QUEUED))
        return ATTN_OK;
    int64_t start = now_ns();
    attn_status status = admission_approach(&exchange->service->admission,
                                            exchange->peer->invited_ns, &exchange->error);
    exchange->gate_ms = ms_since(start);
    return status;
}

void routes_serve(struct exchange *exchange)
{
    struct admission *admission = &exchange->service->admission;
    if (!(exchange->route->traits & QUEUED)) {
        dispatch(exchange);
        return;
    }
    int64_t start = now_ns();
    if (admission_enqueue(admission, &exchange->error) != ATTN_OK)
        return;
    exchange->gate_ms += ms_since(start);
    dispatch(exchange);
    admission_dequeue(admission);
}

void routes_conclude(struct exchange *exchange)
{
    if (exchange->plan && exchange->error.status == ATTN_OK)
        attn_plan_commit(exchange->plan);
    attn_plan_destroy(exchange->plan);
    if (exchange->cache)
        registry_release(&exchange->service->registry, exchange->cache, true);
}
