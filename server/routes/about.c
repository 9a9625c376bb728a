/* Routes that tell about the server itself. */
#include "proto/openapi.h"
#include "proto/values.h"
#include "routes.h"

#include <string.h>

attn_status serve_index(struct exchange *exchange)
{
    json_t *list = json_array();
    for (const struct route *route = routes; route->method; route++)
        list = json_appended(list, json_pack("s++", route->method, " ", route->pattern));
    return reply_json(&exchange->invocation,
                      json_pack("{ss ss ss ss so}", "name", "attnd", "version", ATTN_VERSION,
                                "description",
                                "Scaled dot-product attention on CPUs, with measured accuracy.",
                                "openapi", "/openapi.json", "routes", list));
}

attn_status serve_health(struct exchange *exchange)
{
    return reply_ok(&exchange->invocation);
}

attn_status serve_readiness(struct exchange *exchange)
{
    TRY(admission_ready(&exchange->server->admission, &exchange->error));
    return reply_ok(&exchange->invocation);
}

attn_status serve_info(struct exchange *exchange)
{
    const struct settings *settings = exchange->server->settings;
#define LIMIT(name) #name, (json_int_t)settings->name
    json_t *limits = json_pack("{sI sI sI sI sI sI sI sI}", LIMIT(max_body), LIMIT(max_json),
                               LIMIT(max_reply), LIMIT(max_in_flight), LIMIT(max_gflop),
                               LIMIT(max_queue), LIMIT(max_connections), LIMIT(timeout_ms));
    return reply_json(&exchange->invocation,
                      report_engine(exchange->server->service.engine, limits));
}

attn_status serve_openapi(struct exchange *exchange)
{
    exchange->invocation.reply.body = (struct bytes){(char *)openapi_json, strlen(openapi_json)};
    exchange->invocation.reply.media_type = MEDIA_JSON;
    return ATTN_OK;
}
