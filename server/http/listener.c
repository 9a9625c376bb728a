#include "listener.h"

#include "server/state/authority.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

static bool name_address(struct listener *listener)
{
    char host[64], port[8];
    if (getnameinfo((struct sockaddr *)&listener->address, listener->address_size, host,
                    sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return false;
    snprintf(listener->authority, sizeof listener->authority,
             listener->address.ss_family == AF_INET6 ? "[%s]:%s" : "%s:%s", host, port);
    return true;
}

static bool is_loopback(const struct sockaddr_storage *address)
{
    return address->ss_family == AF_INET6
               ? is_loopback_v6(&((const struct sockaddr_in6 *)address)->sin6_addr)
               : is_loopback_v4(&((const struct sockaddr_in *)address)->sin_addr);
}

attn_status listener_resolve(struct listener *listener, const char *host, int port, bool exposed,
                             attn_error *error)
{
    char service[8];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *found;
    int failure =
        getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (failure)
        return attn_fail(error, ATTN_INVALID, "host", "cannot listen on '%s': %s", host,
                         gai_strerror(failure));
    *listener = (struct listener){.host = host, .port = port, .address_size = found->ai_addrlen};
    memcpy(&listener->address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    if (exposed || is_loopback(&listener->address))
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, "host",
                     "with no key, anyone who can reach %s could read and change every cache; set "
                     "a key with ATTND_API_KEY or --api-key-file, or pass --allow-anonymous",
                     host);
}

attn_status listener_open(struct listener *listener, attn_error *error)
{
    struct sockaddr *address = (struct sockaddr *)&listener->address;
    listener->socket = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (listener->socket >= 0 &&
        setsockopt(listener->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        bind(listener->socket, address, listener->address_size) == 0 &&
        listen(listener->socket, SOMAXCONN) == 0 &&
        getsockname(listener->socket, address, &listener->address_size) == 0 && /* for port 0 */
        name_address(listener))
        return ATTN_OK;
    int failure = errno;
    if (listener->socket >= 0)
        close(listener->socket);
    return attn_fail(error, ATTN_CONFLICT, "port", "cannot listen on %s port %d: %s",
                     listener->host, listener->port, strerror(failure));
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
