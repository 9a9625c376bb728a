/* The HTTP front: libmicrohttpd, with a thread for each connection. */
#ifndef SERVER_HTTP_H
#define SERVER_HTTP_H

#include "exchange.h"
#include "listener.h"

struct http {
    struct MHD_Daemon *daemon,
        *local_daemon; /* the second is on the Unix socket, if there is one */
    const char *socket_path;
    char url[128];
};

/* Opens `listener`, which has been resolved, and any Unix socket. */
attn_status http_start(struct http *http, struct server *server, struct listener *listener,
                       attn_error *error);
void http_stop(struct http *http);

#endif
