#include "tenants.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int compare_digests(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct key_digest));
}

/* Finds the owner's tenant, or appends it. NULL if memory ran out, or `owner` is. */
static struct tenant *tenant_of(struct tenants *tenants, struct owner *owner)
{
    struct tenant *last = &tenants->operator_tenant;
    while (last->owner != owner && last->next)
        last = last->next;
    if (last->owner == owner)
        return last;
    struct tenant *added = owner ? malloc(sizeof *added) : NULL;
    if (!added)
        return NULL;
    *added =
        (struct tenant){.owner = owner, .telemetry = TELEMETRY_INIT, .allotment = ALLOTMENT_INIT};
    snprintf(added->name, sizeof added->name, "%.*s", (int)strcspn(owner->prefix, "/"),
             owner->prefix);
    last->next = added;
    return added;
}

attn_status tenants_open(struct tenants *tenants, struct registry *registry,
                         struct admission *admission, attn_error *error)
{
    *tenants = (struct tenants){{OPERATOR_NAME, &registry->owners, .listed = true,
                                 .telemetry = TELEMETRY_INIT, .allotment = ALLOTMENT_INIT},
                                registry,
                                admission,
                                .lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
    for (struct owner *owner = registry->owners.next; owner; owner = owner->next)
        if (!tenant_of(tenants, owner))
            return out_of_memory(error);
    return ATTN_OK;
}

void tenants_close(struct tenants *tenants)
{
    for (struct tenant *tenant = tenants->operator_tenant.next, *next; tenant; tenant = next) {
        next = tenant->next;
        free(tenant);
    }
    free(tenants->keys);
}

/* `named` has the tenant of each of the file's entries. It takes `keys`, and fills them in. */
static void install(struct tenants *tenants, const struct tenants_file *file,
                    struct tenant *const named[], struct tenant_key *keys)
{
    for (struct tenant *tenant = tenants->operator_tenant.next; tenant; tenant = tenant->next) {
        size_t i = 0;
        while (i < file->entry_count && named[i] != tenant)
            i++;
        tenant->listed = i < file->entry_count;
        if (tenant->listed)
            tenant->owner->quota.limit = file->entries[i].cache_limit;
    }
    tenants->admission->tenants = 1 + (int64_t)file->entry_count;
    for (size_t i = 0; i < file->key_count; i++)
        keys[i] = (struct tenant_key){file->keys[i].digest, named[file->keys[i].entry]};
    qsort(keys, file->key_count, sizeof *keys, compare_digests);
    pthread_rwlock_wrlock(&tenants->lock);
    free(tenants->keys);
    tenants->keys = keys;
    tenants->key_count = file->key_count;
    pthread_rwlock_unlock(&tenants->lock);
}

attn_status tenants_apply(struct tenants *tenants, const struct tenants_file *file,
                          attn_error *error)
{
    struct tenant **named = calloc(file->entry_count + 1, sizeof(struct tenant *));
    struct tenant_key *keys = calloc(file->key_count + 1, sizeof *keys);
    bool ready = named && keys;
    for (size_t i = 0; ready && i < file->entry_count; i++) {
        named[i] = tenant_of(tenants, registry_owner(tenants->registry, file->entries[i].name));
        ready = named[i];
    }
    if (ready)
        install(tenants, file, named, keys);
    else
        free(keys);
    free(named);
    return ready ? ATTN_OK : out_of_memory(error);
}

/* The time of the search tells something of a digest, and so nothing of a key. */
struct tenant *tenants_find(struct tenants *tenants, const struct key_digest *digest)
{
    pthread_rwlock_rdlock(&tenants->lock);
    const struct tenant_key *key =
        tenants->keys
            ? bsearch(digest, tenants->keys, tenants->key_count, sizeof *key, compare_digests)
            : NULL;
    struct tenant *tenant = key ? key->tenant : NULL;
    pthread_rwlock_unlock(&tenants->lock);
    return tenant;
}
