/* The table of routes, and their handlers. */
#ifndef SERVER_ROUTES_H
#define SERVER_ROUTES_H

#include "server/http/router.h"

extern const struct route routes[];

/* Each line's are in one file. */
handler serve_index, serve_info, serve_readiness, serve_openapi;
handler serve_metrics;
handler serve_attention, attend; /* the second is for a route that has begun the call itself */
handler serve_diagnosis;
handler list_caches, create_cache, show_cache, delete_cache;
handler begin_sequence, save_sequence, publish_prefix, match_prefix, fork_sequence, export_sequence,
    import_sequence, delete_sequence;
handler serve_v2_server, serve_v2_live, serve_v2_ready, serve_model_metadata, serve_model_ready,
    serve_model_config, serve_inference;

#endif
