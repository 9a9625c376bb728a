#include "connections.h"

#include <stdlib.h>
#include <sys/socket.h>

/* Its thread wakes to find the socket ended, and cleans up. */
static void drop(struct connections *connections, struct peer *peer)
{
    shutdown(peer->socket, SHUT_RDWR);
    peer->dropped = true;
    connections->count--;
}

struct peer *connections_add(struct connections *connections, int socket, int64_t limit)
{
    struct peer *added = malloc(sizeof *added), *oldest = NULL;
    if (!added)
        return NULL;
    *added = (struct peer){.socket = socket, .deadline_ns = NO_DEADLINE};
    pthread_mutex_lock(&connections->lock);
    for (struct peer *peer = LIST_FIRST(&connections->all); connections->count >= limit && peer;
         peer = LIST_NEXT(peer, link))
        if (!peer->dropped && peer->deadline_ns != NO_DEADLINE &&
            (!oldest || peer->since_ns < oldest->since_ns))
            oldest = peer;
    if (oldest)
        drop(connections, oldest);
    LIST_INSERT_HEAD(&connections->all, added, link);
    connections->count++;
    pthread_mutex_unlock(&connections->lock);
    return added;
}

void connections_remove(struct connections *connections, struct peer *peer)
{
    pthread_mutex_lock(&connections->lock);
    LIST_REMOVE(peer, link);
    connections->count -= !peer->dropped;
    pthread_mutex_unlock(&connections->lock);
    free(peer);
}

void peer_await(struct peer *peer, double seconds)
{
    int64_t now = now_ns();
    peer->since_ns = now;
    peer->deadline_ns = now + (int64_t)(seconds * 1e9);
}

void connections_drop_late(struct connections *connections)
{
    int64_t now = now_ns();
    pthread_mutex_lock(&connections->lock);
    for (struct peer *peer = LIST_FIRST(&connections->all); peer; peer = LIST_NEXT(peer, link))
        if (!peer->dropped && peer->deadline_ns < now)
            drop(connections, peer);
    pthread_mutex_unlock(&connections->lock);
}
