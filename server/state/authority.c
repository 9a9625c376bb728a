#include "authority.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS  "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

bool is_loopback_v4(const struct in_addr *address)
{
    return ntohl(address->s_addr) >> 24 == IN_LOOPBACKNET;
}

bool is_loopback_v6(const struct in6_addr *address)
{
    return IN6_IS_ADDR_LOOPBACK(address) ||
           (IN6_IS_ADDR_V4MAPPED(address) && address->s6_addr[12] == IN_LOOPBACKNET);
}

/* False if the text is empty, or does not fit. */
static bool copy_lower(char *copy, size_t capacity, const char *text, size_t length)
{
    if (length == 0 || length >= capacity)
        return false;
    for (size_t i = 0; i < length; i++)
        copy[i] = (char)tolower((unsigned char)text[i]);
    copy[length] = '\0';
    return true;
}

/* Each of these reads the start of `text`, and returns the rest of it, or NULL. */

static const char *read_ipv6(struct authority *authority, const char *text)
{
    struct in6_addr address;
    const char *end = strchr(text, ']');
    if (!end ||
        !copy_lower(authority->host, sizeof authority->host, text + 1, (size_t)(end - text - 1)) ||
        inet_pton(AF_INET6, authority->host, &address) != 1)
        return NULL;
    inet_ntop(AF_INET6, &address, authority->host, sizeof authority->host);
    authority->numeric = true;
    authority->loopback = is_loopback_v6(&address);
    return end + 1;
}

static const char *read_name(struct authority *authority, const char *text)
{
    size_t length = strspn(text, LETTERS DIGITS "._-");
    bool rooted = length && text[length - 1] == '.';
    if (!copy_lower(authority->host, sizeof authority->host, text, length - rooted))
        return NULL;
    struct in_addr address;
    authority->numeric = inet_pton(AF_INET, authority->host, &address) == 1;
    authority->loopback =
        authority->numeric ? is_loopback_v4(&address) : strcmp(authority->host, "localhost") == 0;
    return text + length;
}

static const char *read_authority(struct authority *authority, const char *text)
{
    authority->port = NO_PORT;
    text = *text == '[' ? read_ipv6(authority, text) : read_name(authority, text);
    if (!text || *text != ':')
        return text;
    size_t digits = strspn(++text, DIGITS);
    if (digits)
        authority->port = (int)min64(strtoll(text, NULL, 10), UINT16_MAX + 1);
    return authority->port <= UINT16_MAX ? text + digits : NULL;
}

/* libmicrohttpd 0.9.75 leaves the white space at the end of a header. */
static bool is_blank(const char *rest)
{
    return rest && !rest[strspn(rest, " \t")];
}

bool authority_parse(struct authority *authority, const char *text)
{
    return is_blank(read_authority(authority, text));
}

int origin_default_port(const struct origin *origin)
{
    if (strcmp(origin->scheme, "http") == 0)
        return 80;
    return strcmp(origin->scheme, "https") == 0 ? 443 : NO_PORT;
}

bool origin_parse(struct origin *origin, const char *text)
{
    size_t length = strspn(text, LETTERS DIGITS "+-.");
    if (!copy_lower(origin->scheme, sizeof origin->scheme, text, length) ||
        strncmp(text + length, "://", 3) != 0)
        return false;
    const char *rest = read_authority(&origin->authority, text + length + 3);
    if (origin->authority.port == origin_default_port(origin))
        origin->authority.port = NO_PORT;
    return rest && is_blank(rest + (*rest == '/'));
}
