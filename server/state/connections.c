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

static bool may_drop(const struct peer *peer, int64_t spared)
{
    _Atomic int64_t *tenant_count = peer->tenant_count;
    return !peer->dropped && peer->deadline_ns != NO_DEADLINE &&
           (!tenant_count || *tenant_count > spared);
}

struct peer *connections_add(struct connections *connections, int socket, int64_t limit,
                             int64_t spared)
{
    struct peer *added = malloc(sizeof *added), *oldest = NULL;
    if (!added)
        return NULL;
    *added = (struct peer){.socket = socket, .deadline_ns = NO_DEADLINE};
    pthread_mutex_lock(&connections->lock);
    for (struct peer *peer = LIST_FIRST(&connections->all); connections->count >= limit && peer;
         peer = LIST_NEXT(peer, link))
        if (may_drop(peer, spared) && (!oldest || peer->since_ns < oldest->since_ns))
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
    peer_assign(peer, NULL);
    free(peer);
}

void peer_assign(struct peer *peer, _Atomic int64_t *tenant_count)
{
    _Atomic int64_t *before = peer->tenant_count;
    if (before == tenant_count)
        return;
    if (before)
        --*before;
    if (tenant_count)
        ++*tenant_count;
    peer->tenant_count = tenant_count;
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
