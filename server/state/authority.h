/* The host and port of a Host header or an origin, in a form that compares by strcmp. */
#ifndef SERVER_AUTHORITY_H
#define SERVER_AUTHORITY_H

#include "core/base/base.h"

#include <netinet/in.h>

enum { NO_PORT = -1 };

struct authority {
    char host[256]; /* lower case, without brackets or a trailing dot */
    int port;       /* or NO_PORT */
    bool numeric;   /* an IP address, which DNS cannot rebind */
    bool loopback;  /* localhost, or a loopback address */
};

struct origin {
    char scheme[32];            /* lower case */
    struct authority authority; /* NO_PORT also stands for the scheme's default */
};

/* HOST or HOST:PORT. False if the text is anything else. */
bool authority_parse(struct authority *authority, const char *text);

/* SCHEME://HOST or SCHEME://HOST:PORT, and perhaps a slash. False for anything else, as "null". */
bool origin_parse(struct origin *origin, const char *text);

/* 80 for http, 443 for https, and otherwise NO_PORT. */
int origin_default_port(const struct origin *origin);

bool is_loopback_v4(const struct in_addr *address);
bool is_loopback_v6(const struct in6_addr *address);

#endif
