/* Who a cache belongs to: a tenant, or the operator.
 *
 * A tenant's cache is stored as TENANT/NAME, and the operator's as NAME. No name holds a slash, so
 * memory, the folder and the bucket keep owners apart without knowing of them. */
#ifndef SERVICE_OWNERS_H
#define SERVICE_OWNERS_H

#include "core/cache/quota.h"

enum { MAX_NAME_LENGTH = 128, MAX_OWNER_LENGTH = 64 };

/* An owner lasts as long as the registry, so the list may be walked without a lock. */
struct owner {
    char prefix[MAX_OWNER_LENGTH + 2]; /* of its stored names: TENANT/, or empty */
    struct quota quota;
    struct owner *_Atomic next;
};

/* A name that is too long is cut to a length that is still too long. */
struct stored_name {
    char text[MAX_OWNER_LENGTH + 1 + MAX_NAME_LENGTH + 2];
};

/* Whatever `name` holds, the result names no cache of another owner. */
struct stored_name owner_qualify(const struct owner *owner, const char *name);

/* The name as its owner knows it. */
const char *plain_name(const char *stored);

bool owner_has(const struct owner *owner, const char *stored);

/* Each owner's names lie together, and the operator's come first. */
int compare_stored_names(const void *a, const void *b);

/* Finds the owner of a stored name in the list that starts with the operator, or appends it. Calls
 * must not overlap. NULL if memory ran out. */
struct owner *owners_find(struct owner *first, const char *stored);

/* Frees all but the first. */
void owners_free(struct owner *first);

#endif
