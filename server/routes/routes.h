/* The table of routes, and their handlers. */
#ifndef SERVER_ROUTES_H
#define SERVER_ROUTES_H

#include "server/http/exchange.h"

/* Sets the exchange's reply, or its error. */
typedef attn_status handler(struct exchange *exchange);

enum route_trait {
    PROBE = 1,  /* needs no key, and no limit applies to it */
    QUEUED = 2, /* may take long, so it needs a place in the queue */
    CACHED = 4, /* uses the cache that the path's first placeholder names */
    STRICT = 8, /* refuses a query string, or a body, that it would not read */
};

struct route {
    const char *method, *pattern;
    handler *handle;
    unsigned traits;
};

extern const struct route routes[];

/* Sets the exchange's route, or its error. */
attn_status routes_match(struct exchange *exchange, const char *method, const char *path);

/* Each line's are in one file. */
handler serve_info, serve_readiness, serve_openapi;
handler serve_metrics;
handler serve_attention, attend; /* the second is for a route that has begun the call itself */
handler serve_diagnosis;
handler list_caches, create_cache, show_cache, delete_cache, fork_sequence, export_sequence,
    import_sequence, delete_sequence;
handler serve_v2_server, serve_v2_live, serve_v2_ready, serve_model_metadata, serve_model_ready,
    serve_model_config, serve_inference;

#endif
