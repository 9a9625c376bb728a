#include "peers.h"

#include <stdlib.h>
#include <sys/socket.h>

/* Its thread wakes to find the socket ended, and cleans up. */
static void drop(struct peers *peers, struct peer *peer)
{
    shutdown(peer->socket, SHUT_RDWR);
    peer->dropped = true;
    peers->count--;
}

struct peer *peers_add(struct peers *peers, int socket, int64_t limit)
{
    struct peer *added = malloc(sizeof *added), *oldest = NULL;
    if (!added)
        return NULL;
    *added = (struct peer){.socket = socket, .deadline_ns = NO_DEADLINE};
    pthread_mutex_lock(&peers->lock);
    for (struct peer *peer = LIST_FIRST(&peers->all); peers->count >= limit && peer;
         peer = LIST_NEXT(peer, link))
        if (!peer->dropped && peer->deadline_ns != NO_DEADLINE &&
            (!oldest || peer->since_ns < oldest->since_ns))
            oldest = peer;
    if (oldest)
        drop(peers, oldest);
    LIST_INSERT_HEAD(&peers->all, added, link);
    peers->count++;
    pthread_mutex_unlock(&peers->lock);
    return added;
}

void peers_remove(struct peers *peers, struct peer *peer)
{
    pthread_mutex_lock(&peers->lock);
    LIST_REMOVE(peer, link);
    peers->count -= !peer->dropped;
    pthread_mutex_unlock(&peers->lock);
    free(peer);
}

void peer_await(struct peer *peer, double seconds)
{
    int64_t now = now_ns();
    peer->since_ns = now;
    peer->deadline_ns = now + (int64_t)(seconds * 1e9);
}

void peers_drop_late(struct peers *peers)
{
    int64_t now = now_ns();
    pthread_mutex_lock(&peers->lock);
    for (struct peer *peer = LIST_FIRST(&peers->all); peer; peer = LIST_NEXT(peer, link))
        if (!peer->dropped && peer->deadline_ns < now)
            drop(peers, peer);
    pthread_mutex_unlock(&peers->lock);
}
