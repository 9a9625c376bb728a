/* The table of routes, and their handlers. */
#ifndef SERVER_ROUTES_H
#define SERVER_ROUTES_H

#include "server/http/router.h"

/* One for each of the service's operations, and then the server's own. */
extern struct route routes[];
void routes_init(void);

/* operations.c */
struct route route_to(const struct operation *operation);
attn_status run_operation(struct exchange *exchange, const struct operation *operation);

/* Each line's are in one file. */
handler serve_index, serve_info, serve_health, serve_readiness, serve_openapi;
handler serve_status;
handler serve_ui;
handler serve_metrics;
handler serve_tenants;
handler serve_backup;
handler serve_v2_server, serve_v2_live, serve_v2_ready, serve_model_metadata, serve_model_ready,
    serve_model_config, serve_inference;

#endif
