#include "routes.h"

enum { ON_A_SEQUENCE = STRICT | QUERIED | QUEUED | CACHED };

const struct route routes[] = {
    {"POST", "/v1/attention", serve_attention, QUEUED},
    {"POST", "/v1/caches/{name}/attention", serve_attention, QUEUED | CACHED},
    {"POST", "/v1/diagnose", serve_diagnosis, QUEUED},
    {"GET", "/v1/caches", list_caches, STRICT | QUERIED},
    {"PUT", "/v1/caches/{name}", create_cache, STRICT},
    {"GET", "/v1/caches/{name}", show_cache, STRICT | QUERIED},
    {"DELETE", "/v1/caches/{name}", delete_cache, STRICT | EXACT},
    {"POST", "/v1/caches/{name}/sequences", begin_sequence, ON_A_SEQUENCE},
    {"POST", "/v1/caches/{name}/sequences/{id}/publish", publish_prefix, ON_A_SEQUENCE},
    {"POST", "/v1/caches/{name}/sequences/{id}/match", match_prefix, ON_A_SEQUENCE},
    {"POST", "/v1/caches/{name}/sequences/{id}/save", save_sequence, ON_A_SEQUENCE},
    {"POST", "/v1/caches/{name}/sequences/{id}/fork", fork_sequence, ON_A_SEQUENCE},
    {"GET", "/v1/caches/{name}/sequences/{id}", export_sequence, ON_A_SEQUENCE},
    {"PUT", "/v1/caches/{name}/sequences/{id}", import_sequence, ON_A_SEQUENCE},
    {"DELETE", "/v1/caches/{name}/sequences/{id}", delete_sequence, ON_A_SEQUENCE},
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
    {"GET", "/", serve_index, 0},
    {0},
};

_Static_assert(COUNT(routes) <= MAX_ROUTES, "each route has counters");
