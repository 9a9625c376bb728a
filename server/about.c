/* Routes that tell about the server itself. */
#include "proto/values.h"
#include "routes.h"

static json_t *backend_names(void)
{
    json_t *names = json_array();
    for (int i = 0; attn_backend_name(i); i++)
        names = json_appended(names, json_string(attn_backend_name(i)));
    return names;
}

static json_t *limits(const struct settings *settings, const attn_engine_info *info)
{
    return json_pack("{sI sI sI sI sI si si}", "cache_memory", (json_int_t)info->cache_memory,
                     "max_body", (json_int_t)settings->max_body, "max_json",
                     (json_int_t)settings->max_json, "max_reply", (json_int_t)settings->max_reply,
                     "timeout_ms", (json_int_t)settings->timeout_ms, "max_rank", ATTN_MAX_RANK,
                     "max_head_dim", ATTN_MAX_HEAD_DIM);
}

attn_status serve_info(struct exchange *exchange)
{
    attn_engine_info info = attn_engine_describe(exchange->service->engine);
    return exchange_reply_json(
        exchange, json_pack("{ss ss so ss ss si so}", "version", ATTN_VERSION, "backend",
                            info.backend, "backends", backend_names(), "simd", info.simd,
                            "openblas_kernel", info.blas_kernel, "threads", info.threads, "limits",
                            limits(exchange->service->settings, &info)));
}
