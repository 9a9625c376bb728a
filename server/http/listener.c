#include "listener.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

/* Names the address that was bound, whose port the system may have chosen. */
static bool describe(struct listener *listener)
{
    struct sockaddr_storage bound = {0};
    socklen_t size = sizeof bound;
    char host[64], port[8];
    if (getsockname(listener->socket, (struct sockaddr *)&bound, &size) != 0 ||
        getnameinfo((struct sockaddr *)&bound, size, host, sizeof host, port, sizeof port,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return false;
    listener->loopback = strncmp(host, "127.", 4) == 0 || strcmp(host, "::1") == 0;
    snprintf(listener->address, sizeof listener->address,
             bound.ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
    return true;
}

attn_status listener_open(struct listener *listener, const char *host, int port, attn_error *error)
{
    char service[8];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *address;
    int failure =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &address);
    if (failure)
        return attn_fail(error, ATTN_INVALID, "host", "cannot listen on '%s': %s", host,
                         gai_strerror(failure));

    listener->socket = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool listening =
        listener->socket >= 0 &&
        setsockopt(listener->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(listener->socket, address->ai_addr, address->ai_addrlen) == 0 &&
        listen(listener->socket, SOMAXCONN) == 0 && describe(listener);
    failure = errno;
    freeaddrinfo(address);
    if (listening)
        return ATTN_OK;
    if (listener->socket >= 0)
        close(listener->socket);
    return attn_fail(error, ATTN_CONFLICT, "port", "cannot listen on %s port %d: %s", host, port,
                     strerror(failure));
}

static bool is_stale(const struct sockaddr_un *address)
{
    struct stat file;
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (probe < 0)
        return false;
    bool stale = lstat(address->sun_path, &file) == 0 && S_ISSOCK(file.st_mode) &&
                 connect(probe, (const struct sockaddr *)address, sizeof *address) != 0 &&
                 errno == ECONNREFUSED;
    close(probe);
    return stale;
}

attn_status listener_open_local(struct listener *listener, const char *path, attn_error *error)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path)
        return attn_fail(error, ATTN_INVALID, "socket",
                         "--socket has %zu bytes, but the most is %zu", strlen(path),
                         sizeof address.sun_path - 1);
    memcpy(address.sun_path, path, strlen(path));
    if (is_stale(&address))
        unlink(path);
    listener->socket = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener->socket >= 0 &&
        bind(listener->socket, (struct sockaddr *)&address, sizeof address) == 0 &&
        listen(listener->socket, SOMAXCONN) == 0)
        return ATTN_OK;
    int failure = errno;
    if (listener->socket >= 0)
        close(listener->socket);
    return attn_fail(error, ATTN_CONFLICT, "socket", "cannot listen on %s: %s", path,
                     strerror(failure));
}
