/* Requests from web pages. state/sites.h says which are let in, and why. */
#ifndef SERVER_CROSS_SITE_H
#define SERVER_CROSS_SITE_H

#include "exchange.h"

/* Without a key, refuses a foreign Host and a foreign page. With or without one, notes what CORS
 * needs for a page that --allow-origin names. */
attn_status cross_site_check(struct exchange *exchange);

#endif
