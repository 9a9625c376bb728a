/* The open connections, and the deadlines by which their clients must act.
 *
 * libmicrohttpd 0.9.75 times out on silence alone, which a byte a minute defeats, and at its
 * connection limit it resets newcomers while idle connections stay. */
#ifndef SERVER_CONNECTIONS_H
#define SERVER_CONNECTIONS_H

#include "core/base/base.h"

#include <pthread.h>
#include <sys/queue.h>

#define NO_DEADLINE INT64_MAX

struct peer {
    int64_t retry_after_ns;               /* when its last Retry-After ends */
    int64_t penalty_ns, penalty_until_ns; /* for having ignored that */
    int socket;
    _Atomic int64_t
        *_Atomic tenant_count;   /* of the connections of the tenant that last used it; or NULL */
    _Atomic int64_t deadline_ns; /* NO_DEADLINE while it is the server's turn */
    _Atomic int64_t since_ns;    /* when the client last began something */
    bool dropped;
    LIST_ENTRY(peer) link;
};

struct connections {
    pthread_mutex_t lock;
    LIST_HEAD(, peer) all;
    _Atomic int64_t count; /* not dropped */
};

#define CONNECTIONS_INIT                                                                           \
    {                                                                                              \
        .lock = PTHREAD_MUTEX_INITIALIZER                                                          \
    }

/* Past `limit`, drops the connection that has kept the server waiting longest, but none of a tenant
 * that has no more than `spared`. NULL without memory. */
struct peer *connections_add(struct connections *connections, int socket, int64_t limit,
                             int64_t spared);
void connections_remove(struct connections *connections, struct peer *peer);

/* Counts the connection as one tenant's, or with NULL as nobody's. */
void peer_assign(struct peer *peer, _Atomic int64_t *tenant_count);

/* Gives the client this long, from now. */
void peer_await(struct peer *peer, double seconds);

void connections_drop_late(struct connections *connections);

#endif
