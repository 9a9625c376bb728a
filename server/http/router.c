#include "router.h"

#include "core/base/names.h"

#include <stdio.h>
#include <string.h>

/* A {placeholder} matches one segment, and a trailing slash is ignored. */
static bool matches(const char *pattern, const char *path, struct exchange *exchange)
{
    int part = 0;
    exchange->in.parts[1][0] = '\0';
    while (*pattern) {
        if (*pattern != '{') {
            if (*pattern++ != *path++)
                return false;
            continue;
        }
        int length = (int)strcspn(path, "/");
        if (length == 0)
            return false;
        snprintf(exchange->in.parts[part++], sizeof exchange->in.parts[0], "%.*s", length, path);
        path += length;
        pattern = strchr(pattern, '}') + 1;
    }
    return !*path || strcmp(path, "/") == 0;
}

attn_status router_match(struct exchange *exchange, const char *method, const char *path)
{
    const char *wanted = strcmp(method, "HEAD") == 0 ? "GET" : method;
    struct name_list allowed = {0};
    bool slash_refused = false;
    exchange->in.v2 = strcmp(path, "/v2") == 0 || strncmp(path, "/v2/", 4) == 0;
    for (const struct route *route = exchange->server->routes; route->method; route++) {
        if (!matches(route->pattern, path, exchange))
            continue;
        slash_refused |= strcmp(route->method, wanted) == 0 && route->traits & EXACT &&
                         path[strlen(path) - 1] == '/';
        if (strcmp(route->method, wanted) == 0 && !slash_refused) {
            exchange->in.route = route;
            return ATTN_OK;
        }
        name_list_add(&allowed, route->method);
    }
    if (!allowed.text[0] || slash_refused)
        return attn_fail(&exchange->error, ATTN_NOT_FOUND, NULL,
                         "there is no route %.200s; attention is POST %s", path,
                         exchange->in.v2 ? "/v2/models/attention/infer" : "/v1/attention");
    snprintf(exchange->allow, sizeof exchange->allow, "%.31s", allowed.text);
    return attn_fail(&exchange->error, ATTN_BAD_METHOD, NULL, "%.200s takes %s, not %.16s", path,
                     exchange->allow, method);
}
