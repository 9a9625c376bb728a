/* The table of routes, and their handlers. */
#ifndef SERVER_ROUTES_H
#define SERVER_ROUTES_H

#include "exchange.h"

/* Sets the exchange's reply, or its error. */
typedef attn_status handler(struct exchange *exchange);

struct route {
    const char *method, *pattern;
    handler *handle;
};

/* Sets the exchange's route, or its error. */
attn_status routes_match(struct exchange *exchange, const char *method, const char *path);

handler serve_health, serve_info; /* about.c */
handler serve_attention;          /* attention.c */

#endif
