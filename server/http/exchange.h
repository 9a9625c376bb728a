/* One request and its reply, as a route's handler sees them. */
#ifndef SERVER_EXCHANGE_H
#define SERVER_EXCHANGE_H

#include "proto/decode.h"
#include "proto/reply.h"
#include "proto/report.h"
#include "server/state/access.h"
#include "server/state/admission.h"
#include "server/state/buffers.h"
#include "server/state/connections.h"
#include "server/state/registry.h"
#include "server/state/telemetry.h"

/* What all exchanges share. */
struct service {
    const struct settings *settings;
    attn_engine *engine;
    struct buffers buffers;
    struct registry registry;
    struct access access;
    struct admission admission;
    struct connections connections;
    struct telemetry telemetry;
};

#define MEDIA_JSON        "application/json"
#define MEDIA_SAFETENSORS "application/x-safetensors"

enum { MAX_PATH_PARTS = 2 };

struct exchange {
    struct service *service;
    struct MHD_Connection *connection;
    struct peer *peer;
    struct pass pass;
    char id[65], method[16], path[256]; /* the last two may be cut short */
    bool v2;                            /* the path is under /v2, whose bodies and errors differ */
    const struct route *route;
    char parts[MAX_PATH_PARTS][MAX_NAME_LENGTH + 2]; /* what the route's {placeholders} matched */
    struct named_cache *cache;                       /* held until the reply is queued */
    struct call call;                                /* likewise */
    attn_plan *plan;                                 /* likewise, and then committed */
    attn_error error;                                /* the reply, if its status is not ATTN_OK */

    struct bytes body; /* within body_buffer */
    struct buffer body_buffer;
    struct framing framing;
    bool body_unread; /* the reply went out before the body came in */

    struct bytes reply; /* within reply_buffer, or static */
    struct buffer reply_buffer;
    const char *media_type;
    char reply_text_size[24];    /* for the length header of a binary v2 reply */
    struct metrics_text metrics; /* for the Attnd-Metrics header, if not empty */
    char allow[32];              /* for the Allow header of a 405 */

    int64_t start_ns;
    double receive_ms, gate_ms, parse_ms;
    attn_metrics measured; /* of an attention call */
};

/* NULL if the request has no such header. */
const char *exchange_header(const struct exchange *exchange, const char *name);

/* The first name in the query string, or NULL. */
const char *exchange_first_argument(const struct exchange *exchange);

/* Sets the call's options from the query string. */
attn_status exchange_query(struct exchange *exchange, struct call *call);

/* Whether the Accept header rates media type `a` above `b`. Wildcards rate neither. */
bool exchange_prefers(const struct exchange *exchange, const char *a, const char *b);

/* Whether the client has closed its connection. Takes an exchange; any thread may call it. */
bool exchange_abandoned(void *exchange);

/* Charges the exchange for memory that it is about to use. */
attn_status exchange_charge(struct exchange *exchange, double bytes);

/* Gives the exchange a reply buffer of this size, if the limits allow. */
attn_status exchange_reserve_reply(struct exchange *exchange, size_t size);

/* Makes `value` the reply, and releases it. NULL stands for a failed allocation. */
attn_status exchange_reply_json(struct exchange *exchange, json_t *value);

/* Makes `text` the reply, and frees it. No data stands for a failed allocation. */
attn_status exchange_reply_text(struct exchange *exchange, struct bytes text,
                                const char *media_type);

/* Replies {"status":"ok"}. It cannot fail, so it may follow a change. */
attn_status exchange_reply_ok(struct exchange *exchange);

int exchange_socket(const struct exchange *exchange);

#endif
