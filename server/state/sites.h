/* The host names by which a server with no key may be called, and the web pages that may call it.
 *
 * Loopback keeps other machines out, but not the pages in this machine's browser. A page can send
 * a request across sites, which its Origin or Sec-Fetch-Site gives away. Or it can rebind its own
 * DNS name to 127.0.0.1, which its Host gives away. A key stops both, since no page has it. */
#ifndef SERVER_SITES_H
#define SERVER_SITES_H

#include "authority.h"
#include "settings.h"

struct sites {
    struct authority *hosts; /* of --host and --allow-host */
    struct origin *origins;  /* of --allow-origin */
    size_t host_count, origin_count;
};

attn_status sites_load(struct sites *sites, const struct settings *settings, attn_error *error);
void sites_free(struct sites *sites);

/* Whether the server is known by this name. A tunnel may have changed the port. */
bool sites_has_host(const struct sites *sites, const struct authority *host);

/* Whether --allow-origin names this origin. */
bool sites_has_origin(const struct sites *sites, const struct origin *origin);

/* Whether a page of this origin came from the server itself, given the Host of its request. */
bool sites_is_same_origin(const struct sites *sites, const struct origin *origin,
                          const struct authority *host);

#endif
