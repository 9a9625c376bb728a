#include "routes.h"

#include <assert.h>
#include <string.h>

static const struct route own_routes[] = {
    {"GET", "/v1/info", serve_info, .traits = 0},
    {"GET", "/v1/backup", serve_backup, .traits = OPERATOR_ONLY},
    {"GET", "/healthz", serve_health, .traits = PROBE},
    {"GET", "/readyz", serve_readiness, .traits = PROBE},
    {"GET", "/metrics", serve_metrics, .traits = OPERATOR_ONLY},
    {"GET", "/v1/tenants", serve_tenants, .traits = OPERATOR_ONLY},
    {"GET", "/v1/status", serve_status, .traits = 0},
    {"GET", "/ui", serve_ui, .traits = PROBE},
    {"GET", "/openapi.json", serve_openapi, .traits = 0},
    {"GET", "/v2", serve_v2_server, .traits = 0},
    {"GET", "/v2/health/live", serve_v2_live, .traits = PROBE},
    {"GET", "/v2/health/ready", serve_v2_ready, .traits = PROBE},
    {"GET", "/v2/models/{model}", serve_model_metadata, .traits = 0},
    {"GET", "/v2/models/{model}/ready", serve_model_ready, .traits = 0},
    {"GET", "/v2/models/{model}/config", serve_model_config, .traits = 0},
    {"POST", "/v2/models/{model}/infer", serve_inference, .traits = QUEUED},
    {"GET", "/v2/models/{model}/versions/{version}", serve_model_metadata, .traits = 0},
    {"GET", "/v2/models/{model}/versions/{version}/ready", serve_model_ready, .traits = 0},
    {"GET", "/v2/models/{model}/versions/{version}/config", serve_model_config, .traits = 0},
    {"POST", "/v2/models/{model}/versions/{version}/infer", serve_inference, .traits = QUEUED},
    {"GET", "/", serve_index, .traits = 0},
};

struct route routes[MAX_ROUTES + 1];

void routes_init(void)
{
    struct route *route = routes;
    for (const struct operation *operation = operations; operation->name; operation++) {
        assert(route + COUNT(own_routes) < routes + MAX_ROUTES);
        *route++ = route_to(operation);
    }
    memcpy(route, own_routes, sizeof own_routes);
}
