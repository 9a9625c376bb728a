#include "sites.h"

#include <stdlib.h>
#include <string.h>

attn_status sites_load(struct sites *sites, const struct settings *settings, attn_error *error)
{
    const struct text_list *hosts = &settings->allow_host, *origins = &settings->allow_origin;
    *sites = (struct sites){.hosts = calloc(hosts->count + 1, sizeof *sites->hosts),
                            .origins = calloc(origins->count + 1, sizeof *sites->origins)};
    if (!sites->hosts || !sites->origins)
        return out_of_memory(error);
    if (authority_parse(sites->hosts, settings->host))
        sites->host_count++;
    for (size_t i = 0; i < hosts->count; i++)
        if (!authority_parse(&sites->hosts[sites->host_count++], hosts->items[i]))
            return attn_fail(error, ATTN_INVALID, "allow-host",
                             "--allow-host is '%.256s', but must be one name, such as "
                             "attnd.example, attnd.example:8080 or [2001:db8::1]",
                             hosts->items[i]);
    for (size_t i = 0; i < origins->count; i++)
        if (!origin_parse(&sites->origins[sites->origin_count++], origins->items[i]))
            return attn_fail(error, ATTN_INVALID, "allow-origin",
                             "--allow-origin is '%.256s', but must be one origin with no path, "
                             "such as https://app.example or http://localhost:3000",
                             origins->items[i]);
    return ATTN_OK;
}

void sites_free(struct sites *sites)
{
    free(sites->hosts);
    free(sites->origins);
}

bool sites_has_host(const struct sites *sites, const struct authority *host)
{
    for (const struct authority *each = sites->hosts; each < sites->hosts + sites->host_count;
         each++)
        if (strcmp(each->host, host->host) == 0 &&
            (each->port == NO_PORT || host->port == NO_PORT || each->port == host->port))
            return true;
    return host->loopback;
}

bool sites_has_origin(const struct sites *sites, const struct origin *origin)
{
    for (const struct origin *each = sites->origins; each < sites->origins + sites->origin_count;
         each++)
        if (strcmp(each->scheme, origin->scheme) == 0 &&
            strcmp(each->authority.host, origin->authority.host) == 0 &&
            each->authority.port == origin->authority.port)
            return true;
    return false;
}

bool sites_is_same_origin(const struct sites *sites, const struct origin *origin,
                          const struct authority *host)
{
    const struct authority *page = &origin->authority;
    int default_port = origin_default_port(origin);
    if (default_port == NO_PORT ||
        page->port != (host->port == default_port ? NO_PORT : host->port))
        return false;
    /* A rebound page's origin equals its Host too, so the name must be one that we know. */
    return (page->loopback && host->loopback) ||
           (strcmp(page->host, host->host) == 0 && (host->numeric || sites_has_host(sites, host)));
}
