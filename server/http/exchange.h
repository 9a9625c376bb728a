/* One request and its reply, as a route's handler sees them. */
#ifndef SERVER_EXCHANGE_H
#define SERVER_EXCHANGE_H

#include "proto/decode.h"
#include "proto/reply.h"
#include "proto/report.h"
#include "server/state/service.h"

#define MEDIA_JSON        "application/json"
#define MEDIA_SAFETENSORS "application/x-safetensors"

enum { MAX_PATH_PARTS = 2 };

/* What came in. */
struct inbound {
    char id[65], method[16], path[256]; /* the last two may be cut short */
    bool v2;                            /* the path is under /v2, whose bodies and errors differ */
    const struct route *route;
    /* What the route's {placeholders} matched. One that was too long is cut to a length that no
     * name or id may have. */
    char parts[MAX_PATH_PARTS][MAX_NAME_LENGTH + 2];
    struct bytes body; /* within `buffer` */
    struct buffer buffer;
    struct framing framing;
    const char *cors_origin; /* the Origin, if --allow-origin names it */
    bool preflight;          /* that origin's browser asks what it may send; there is no route */
    bool unread;             /* the reply went out before the body came in */
};

/* What the handler holds until the reply is queued. The plan is then committed. */
struct holdings {
    struct named_cache *cache;
    struct call call;
    attn_plan *plan;
};

/* What goes out. */
struct outbound {
    struct bytes body; /* within `buffer` or `short_text`, or static */
    struct buffer buffer;
    char short_text[40];
    const char *media_type;
    char text_size[24];          /* for the length header of a binary v2 reply */
    struct metrics_text metrics; /* for the Attnd-Metrics header, if not empty */
    char allow[32];              /* for the Allow header of a 405 */
};

struct exchange {
    struct service *service;
    struct MHD_Connection *connection;
    struct peer *peer;
    struct pass pass;
    struct inbound in;
    struct holdings held;
    struct outbound out;
    attn_error error; /* the reply, if its status is not ATTN_OK */
    struct record record;
};

/* NULL if the request has no such header. */
const char *exchange_header(const struct exchange *exchange, const char *name);

/* Passes each argument of the query string to `take`, whose text may be NULL. */
typedef attn_status argument_taker(void *context, const char *name, const char *text,
                                   attn_error *error);
attn_status exchange_query(struct exchange *exchange, argument_taker *take, void *context);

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

/* The same after a change to a cache, which the log then knows of. */
attn_status exchange_reply_changed(struct exchange *exchange);

/* The request's own timeout, or if that is 0 the server's. */
double exchange_timeout_ms(const struct exchange *exchange, double asked);

/* Starts the clock of a request that is no attention call. `timeout_ms` may be 0 likewise. */
void exchange_control(struct exchange *exchange, double timeout_ms, struct control *control);

int exchange_socket(const struct exchange *exchange);

#endif
