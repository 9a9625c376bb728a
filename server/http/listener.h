/* The listening socket. */
#ifndef SERVER_LISTENER_H
#define SERVER_LISTENER_H

#include "core/base/base.h"

struct listener {
    int socket;
    bool loopback;
    char address[96]; /* as in a URL: 127.0.0.1:8080 or [::1]:8080 */
};

attn_status listener_open(struct listener *listener, const char *host, int port, attn_error *error);

/* A Unix socket. It takes the place of one that a killed server left behind, but of nothing else.
 */
attn_status listener_open_local(struct listener *listener, const char *path, attn_error *error);

#endif
