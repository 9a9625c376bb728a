/* Routes that tell about the server itself. */
#include "proto/openapi.h"
#include "proto/values.h"
#include "routes.h"

#include <string.h>

static json_t *limits(const struct settings *settings, const attn_engine_info *info)
{
    const struct {
        const char *name;
        int64_t value;
    } all[] = {{"max_body", settings->max_body},
               {"max_json", settings->max_json},
               {"max_reply", settings->max_reply},
               {"max_in_flight", settings->max_in_flight},
               {"max_gflop", settings->max_gflop},
               {"max_queue", settings->max_queue},
               {"max_connections", settings->max_connections},
               {"cache_memory", info->cache_memory},
               {"timeout_ms", settings->timeout_ms},
               {"max_rank", ATTN_MAX_RANK},
               {"max_head_dim", ATTN_MAX_HEAD_DIM}};
    json_t *object = json_object();
    for (size_t i = 0; i < COUNT(all); i++)
        if (json_object_set_new(object, all[i].name, json_integer(all[i].value)) != 0) {
            json_decref(object);
            return NULL;
        }
    return object;
}

attn_status serve_index(struct exchange *exchange)
{
    json_t *list = json_array();
    for (const struct route *route = routes; route->method; route++)
        list = json_appended(list, json_pack("s++", route->method, " ", route->pattern));
    return exchange_reply_json(
        exchange,
        json_pack("{ss ss ss ss so}", "name", "attnd", "version", ATTN_VERSION, "description",
                  "Scaled dot-product attention on CPUs, with measured accuracy.", "openapi",
                  "/openapi.json", "routes", list));
}

attn_status serve_readiness(struct exchange *exchange)
{
    TRY(admission_ready(&exchange->service->admission, &exchange->error));
    return exchange_reply_ok(exchange);
}

attn_status serve_info(struct exchange *exchange)
{
    attn_engine_info info = attn_engine_describe(exchange->service->engine);
    return exchange_reply_json(exchange, report_engine(exchange->service->engine,
                                                       limits(exchange->service->settings, &info)));
}

attn_status serve_openapi(struct exchange *exchange)
{
    exchange->out.body = (struct bytes){(char *)openapi_json, strlen(openapi_json)};
    exchange->out.media_type = MEDIA_JSON;
    return ATTN_OK;
}
