#include "routes.h"

#include "proto/values.h"

#include <stdio.h>
#include <string.h>

static const struct route routes[] = {
    {"POST", "/v1/attention", serve_attention, false},
    {"POST", "/v1/caches/{name}/attention", serve_attention, true},
    {"POST", "/v1/diagnose", serve_diagnosis, false},
    {"GET", "/v1/caches", list_caches, false},
    {"PUT", "/v1/caches/{name}", create_cache, false},
    {"GET", "/v1/caches/{name}", show_cache, false},
    {"DELETE", "/v1/caches/{name}", delete_cache, false},
    {"POST", "/v1/caches/{name}/sequences/{id}/fork", fork_sequence, true},
    {"GET", "/v1/caches/{name}/sequences/{id}", export_sequence, true},
    {"PUT", "/v1/caches/{name}/sequences/{id}", import_sequence, true},
    {"DELETE", "/v1/caches/{name}/sequences/{id}", delete_sequence, true},
    {"GET", "/v1/info", serve_info, false},
    {"GET", "/healthz", exchange_reply_ok, false},
};

/* A {placeholder} matches one segment, and a trailing slash is ignored. */
static bool matches(const char *pattern, const char *path, struct exchange *exchange)
{
    int part = 0;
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
                         "there is no route %.200s; attention is POST /v1/attention", path);
    snprintf(exchange->allow, sizeof exchange->allow, "%.31s", allowed.text);
    return attn_fail(&exchange->error, ATTN_BAD_METHOD, NULL, "%.200s takes %s, not %.16s", path,
                     exchange->allow, method);
}

void routes_serve(struct exchange *exchange)
{
    struct registry *registry = &exchange->service->registry;
    if (exchange->route->needs_cache &&
        registry_hold(registry, exchange->parts[0], &exchange->cache, &exchange->error) != ATTN_OK)
        return;
    exchange->route->handle(exchange);
    if (exchange->cache)
        registry_release(registry, exchange->cache, true);
}
