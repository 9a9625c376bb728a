/* The table of routes, and their handlers. */
#ifndef SERVER_ROUTES_H
#define SERVER_ROUTES_H

#include "exchange.h"

/* Sets the exchange's reply, or its error. */
typedef attn_status handler(struct exchange *exchange);

struct route {
    const char *method, *pattern;
    handler *handle;
    bool needs_cache; /* the one that the path's first placeholder names */
};

/* Sets the exchange's route, or its error. */
attn_status routes_match(struct exchange *exchange, const char *method, const char *path);

void routes_serve(struct exchange *exchange);

handler serve_info;                                                       /* about.c */
handler serve_attention;                                                  /* attention.c */
handler serve_diagnosis;                                                  /* diagnose.c */
handler list_caches, create_cache, show_cache, delete_cache;              /* caches.c */
handler fork_sequence, export_sequence, import_sequence, delete_sequence; /* likewise */

#endif
