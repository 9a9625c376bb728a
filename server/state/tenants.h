/* The tenants, and their keys. The operator is a tenant too, and the only one of a server with no
 * tenants file.
 *
 * A tenant lasts as long as the server, so requests hold it and walk the list without a lock. One
 * that leaves the file only loses its keys, and finds its caches again if it comes back. */
#ifndef SERVER_TENANTS_H
#define SERVER_TENANTS_H

#include "admission.h"
#include "service/registry.h"
#include "telemetry.h"
#include "tenants_file.h"

struct tenant {
    char name[MAX_OWNER_LENGTH + 1]; /* it needs no escaping */
    struct owner *owner;             /* of its caches; the quota has their bytes and prefix hits */
    atomic_bool listed;              /* it is in the file now, or is the operator */
    struct telemetry telemetry;      /* of its own requests */
    struct allotment allotment;
    struct tenant *_Atomic next;
};

struct tenants {
    struct tenant operator_tenant; /* the first of the list */
    struct registry *registry;
    struct admission *admission;
    pthread_rwlock_t lock; /* guards the keys */
    struct tenant_key {
        struct key_digest digest; /* first */
        struct tenant *tenant;
    } * keys; /* sorted */
    size_t key_count;
};

static inline bool tenant_is_operator(const struct tenant *tenant)
{
    return !*tenant->owner->prefix;
}

/* Starts with the operator, and, not yet listed, whoever has caches in the data directory. */
attn_status tenants_open(struct tenants *tenants, struct registry *registry,
                         struct admission *admission, attn_error *error);
void tenants_close(struct tenants *tenants);

/* Makes the file's tenants, keys and limits the present ones, or changes nothing. Calls must not
 * overlap. */
attn_status tenants_apply(struct tenants *tenants, const struct tenants_file *file,
                          attn_error *error);

/* NULL if the file has no such key. */
struct tenant *tenants_find(struct tenants *tenants, const struct key_digest *digest);

#endif
