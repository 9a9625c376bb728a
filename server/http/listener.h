/* The listening socket. */
#ifndef SERVER_LISTENER_H
#define SERVER_LISTENER_H

#include "core/base/base.h"

#include <sys/socket.h>

struct listener {
    const char *host; /* as it was given */
    int port;
    struct sockaddr_storage address;
    socklen_t address_size;
    int socket;
    char authority[96]; /* as in a URL: 127.0.0.1:8080 or [::1]:8080 */
};

/* Finds the address, and binds nothing. It must be a loopback one, unless `exposed` is set. */
attn_status listener_resolve(struct listener *listener, const char *host, int port, bool exposed,
                             attn_error *error);

attn_status listener_open(struct listener *listener, attn_error *error);

/* A Unix socket. It takes the place of one that a killed server left behind, but of nothing else.
 */
attn_status listener_open_local(struct listener *listener, const char *path, attn_error *error);

#endif
