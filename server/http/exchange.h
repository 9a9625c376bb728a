/* One request and its reply, as a route's handler sees them. */
#ifndef SERVER_EXCHANGE_H
#define SERVER_EXCHANGE_H

#include "server/state/server.h"
#include "service/operations.h"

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
    struct body_buffer buffer;
    struct framing framing;
    const char *cors_origin; /* the Origin, if --allow-origin names it */
    bool preflight;          /* that origin's browser asks what it may send; there is no route */
    bool unread;             /* the reply went out before the body came in */
};

/* Where a reply's body comes from, if it is not in memory. The body's size is known all the same.
 */
struct reply_stream {
    ssize_t (*read)(void *context, char *buffer, size_t size); /* -1 cuts the connection */
    void (*close)(void *context);
    void *context;
};

struct exchange {
    struct server *server;
    struct MHD_Connection *connection;
    struct peer *peer;
    struct tenant *tenant; /* NULL for a probe, and until the key has been accepted */
    struct permit permit;
    struct inbound in;
    struct invocation invocation;
    struct body_buffer reply_buffer; /* which holds the invocation's reply, unless that is short */
    struct reply_stream stream;
    bool closes;                /* the connection ends with the reply */
    char allow[32];             /* for the Allow header of a 405 */
    const char *content_policy; /* of a page; otherwise NULL */
    attn_error error;           /* the reply, if its status is not ATTN_OK */
    struct record record;
};

/* How the service reaches an exchange, which is the context. */
extern const struct caller exchange_caller;

/* NULL if the request has no such header. */
const char *exchange_header(const struct exchange *exchange, const char *name);

/* Lists the arguments of the query string. */
attn_status exchange_query(struct exchange *exchange, struct argument arguments[MAX_ARGUMENTS],
                           int *count);

/* Charges an exchange for memory that it is about to use. */
attn_status exchange_charge(void *context, double bytes);

/* Waits for its tenant's turn to spend this much, as pacing.h has it. The client gets the time
 * back. */
void exchange_pace(struct exchange *exchange, double cost_ns);

int exchange_socket(const struct exchange *exchange);

#endif
