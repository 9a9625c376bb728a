/* Finds a request's route in the server's table. */
#ifndef SERVER_ROUTER_H
#define SERVER_ROUTER_H

#include "exchange.h"

/* Sets the exchange's reply, or its error. */
typedef attn_status handler(struct exchange *exchange);

enum route_trait {
    PROBE = 1,         /* needs no key, and no limit applies to it */
    QUEUED = 2,        /* may take long, so it needs a place in the queue */
    EXACT = 4,         /* a trailing slash does not match: it may be what is left of a missing id */
    OPERATOR_ONLY = 8, /* it tells of all tenants, so each of those gets 403 */
};

struct route {
    const char *method;
    char pattern[64];
    handler *handle;
    unsigned traits;
    const struct operation *operation; /* which the handler runs, if any */
};

/* Sets the exchange's route, or its error. */
attn_status router_match(struct exchange *exchange, const char *method, const char *path);

#endif
