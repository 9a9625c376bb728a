#include "owners.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct stored_name owner_qualify(const struct owner *owner, const char *name)
{
    struct stored_name stored;
    const char *prefix = !*owner->prefix && strchr(name, '/') ? "/" : owner->prefix;
    *stpncpy(stpcpy(stored.text, prefix), name, MAX_NAME_LENGTH + 1) = '\0';
    return stored;
}

const char *plain_name(const char *stored)
{
    const char *slash = strchr(stored, '/');
    return slash ? slash + 1 : stored;
}

bool owner_has(const struct owner *owner, const char *stored)
{
    size_t length = (size_t)(plain_name(stored) - stored);
    return length == strlen(owner->prefix) && memcmp(stored, owner->prefix, length) == 0;
}

int compare_stored_names(const void *a, const void *b)
{
    int order = (plain_name(a) != a) - (plain_name(b) != b);
    return order ? order : strcmp(a, b);
}

struct owner *owners_find(struct owner *first, const char *stored)
{
    struct owner *last = first;
    while (!owner_has(last, stored) && last->next)
        last = last->next;
    if (owner_has(last, stored))
        return last;
    struct owner *added = calloc(1, sizeof *added);
    if (!added)
        return NULL;
    snprintf(added->prefix, sizeof added->prefix, "%.*s", (int)(plain_name(stored) - stored),
             stored);
    quota_init(&added->quota, first->quota.manager, added->prefix);
    last->next = added;
    return added;
}

void owners_free(struct owner *first)
{
    for (struct owner *owner = first->next, *next; owner; owner = next) {
        next = owner->next;
        free(owner);
    }
}
