#include "cross_site.h"

#include <microhttpd.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>

/* The values of the headers that say where a request is from. Each may be NULL. */
struct provenance {
    const char *host, *origin, *fetch_site;
    const char *repeated; /* the name of one that came twice */
};

static enum MHD_Result note_header(void *context, enum MHD_ValueKind kind, const char *name,
                                   const char *value)
{
    (void)kind;
    struct provenance *from = context;
    const char **place = strcasecmp(name, "Host") == 0             ? &from->host
                         : strcasecmp(name, "Origin") == 0         ? &from->origin
                         : strcasecmp(name, "Sec-Fetch-Site") == 0 ? &from->fetch_site
                                                                   : NULL;
    if (place && *place)
        from->repeated = name;
    if (place)
        *place = value;
    return MHD_YES;
}

static bool is(const char *value, const char *word)
{
    return value && strcasecmp(value, word) == 0;
}

/* No browser reaches a Unix socket, and its clients make up their Host. */
static bool came_by_unix_socket(const struct exchange *exchange)
{
    int family = 0;
    getsockopt(exchange_socket(exchange), SOL_SOCKET, SO_DOMAIN, &family,
               &(socklen_t){sizeof family});
    return family == AF_UNIX;
}

/* The user followed a link. That changes nothing, and the page that held it sees no reply. */
static bool is_navigation(const struct exchange *exchange)
{
    return is(exchange->in.method, "GET") &&
           is(exchange_header(exchange, "Sec-Fetch-Mode"), "navigate") &&
           is(exchange_header(exchange, "Sec-Fetch-Dest"), "document");
}

attn_status cross_site_check(struct exchange *exchange)
{
    const struct access *access = &exchange->server->access;
    attn_error *error = &exchange->error;
    struct provenance from = {0};
    MHD_get_connection_values(exchange->connection, MHD_HEADER_KIND, note_header, &from);

    struct origin origin;
    bool has_origin = from.origin && origin_parse(&origin, from.origin);
    if (has_origin && !from.repeated && sites_has_origin(&access->sites, &origin)) {
        exchange->in.cors_origin = from.origin;
        exchange->in.preflight = is(exchange->in.method, "OPTIONS") &&
                                 exchange_header(exchange, "Access-Control-Request-Method");
    }
    if (access->has_key)
        return ATTN_OK;
    if (from.repeated)
        return attn_fail(error, ATTN_INVALID, NULL, "the request has more than one %s header",
                         from.repeated);

    /* Every browser sends a Host, so a request without one is not from a page. */
    struct authority host;
    bool has_host = from.host && authority_parse(&host, from.host);
    if (from.host && !(has_host && sites_has_host(&access->sites, &host)) &&
        !exchange->server->settings->allow_anonymous && !came_by_unix_socket(exchange))
        return attn_fail(error, ATTN_FORBIDDEN, NULL,
                         "Host is '%.256s', but a server with no key answers only to its own "
                         "address and localhost; start it with a key, or with --allow-host",
                         from.host);

    if (exchange->in.cors_origin ||
        (has_origin && has_host && sites_is_same_origin(&access->sites, &origin, &host)))
        return ATTN_OK;
    if (from.origin)
        return attn_fail(error, ATTN_FORBIDDEN, NULL,
                         "Origin is '%.256s', but a server with no key refuses other sites' "
                         "pages; start it with a key, or with --allow-origin",
                         from.origin);
    /* An image, a script or a frame is fetched with no Origin. */
    if (from.fetch_site && !is(from.fetch_site, "same-origin") && !is(from.fetch_site, "none") &&
        !is_navigation(exchange))
        return attn_fail(error, ATTN_FORBIDDEN, NULL,
                         "Sec-Fetch-Site is '%.32s', but a server with no key refuses other "
                         "sites' pages; start it with a key, or with --allow-origin",
                         from.fetch_site);
    return ATTN_OK;
}
