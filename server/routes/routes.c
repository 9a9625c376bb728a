#include "routes.h"

#include "proto/values.h"

#include <stdio.h>
#include <string.h>

const struct route routes[] = {
    {"POST", "/v1/attention", serve_attention, QUEUED},
    {"POST", "/v1/caches/{name}/attention", serve_attention, QUEUED | CACHED},
    {"POST", "/v1/diagnose", serve_diagnosis, QUEUED},
    {"GET", "/v1/caches", list_caches, STRICT},
    {"PUT", "/v1/caches/{name}", create_cache, STRICT},
    {"GET", "/v1/caches/{name}", show_cache, STRICT},
    {"DELETE", "/v1/caches/{name}", delete_cache, STRICT},
    {"POST", "/v1/caches/{name}/sequences/{id}/fork", fork_sequence, STRICT | QUEUED | CACHED},
    {"GET", "/v1/caches/{name}/sequences/{id}", export_sequence, STRICT | QUEUED | CACHED},
    {"PUT", "/v1/caches/{name}/sequences/{id}", import_sequence, STRICT | QUEUED | CACHED},
    {"DELETE", "/v1/caches/{name}/sequences/{id}", delete_sequence, STRICT | QUEUED | CACHED},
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
