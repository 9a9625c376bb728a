/* GET /v1/tenants: what each tenant holds, and the work that it has had done. */
#include "proto/values.h"
#include "routes.h"

static json_t *describe(struct tenant *tenant)
{
    struct quota *quota = &tenant->owner->quota;
    struct quota_usage usage = quota_usage(quota);
    struct counters counters = telemetry_read(&tenant->telemetry);
    int64_t requests = 0, limit = quota->limit;
    for (attn_status status = 0; (int)status < STATUS_COUNT; status++)
        requests += counters_requests(&counters, status);
    // clang-format off
    return json_pack("{ss sI sI sI so sI sI sI sf sf sI sI sI}",
        "name", tenant->name,
        "caches", (json_int_t)usage.caches,
        "bytes", (json_int_t)usage.bytes,
        "memory_bytes", (json_int_t)usage.resident_bytes,
        "cache_limit", limit ? json_integer(limit) : json_null(),
        "requests", (json_int_t)requests,
        "failed_requests", (json_int_t)(requests - counters_requests(&counters, ATTN_OK)),
        "tokens", (json_int_t)counters.tokens,
        "flops", counters.flops,
        "compute_s", counters.phases[COMPUTE].sum,
        "prefix_matches", (json_int_t)quota->prefixes.matches,
        "prefix_hits", (json_int_t)quota->prefixes.hits,
        "prefix_hit_tokens", (json_int_t)quota->prefixes.hit_tokens);
    // clang-format on
}

attn_status serve_tenants(struct exchange *exchange)
{
    struct tenant *first = &exchange->server->tenants.operator_tenant;
    json_t *listed = json_array(), *removed = json_array();
    for (struct tenant *tenant = first->next; tenant; tenant = tenant->next)
        if (tenant->listed)
            listed = json_appended(listed, describe(tenant));
        else if (quota_usage(&tenant->owner->quota).caches)
            removed = json_appended(removed, describe(tenant));
    return reply_json(&exchange->invocation, json_pack("{so so so}", "tenants", listed, "removed",
                                                       removed, "operator", describe(first)));
}
