/* A pointer says which incarnation of a cache is the live one. Its tombstone stays for good, so
 * that a replica learns of a deletion however long it was away. */
#ifndef STORAGE_POINTER_H
#define STORAGE_POINTER_H

#include "bucket.h"

/* The object has these bytes, little-endian, and then the text of the cache's config. */
struct pointer_fields {
    uint64_t origin;      /* the same for all incarnations of the name; 0 if there is no pointer */
    uint64_t incarnation; /* random */
    uint32_t live;
    uint32_t migrating; /* some of it may still be in version 1 */
    double ttl_s, sequence_ttl_s;
    int64_t defined_at; /* when those last changed, in wall_ns */
    int64_t used_until; /* no replica has used the cache later, but for the last second */
};

struct pointer {
    struct hex_digest name;
    struct pointer_fields at;
    char *config; /* for the caller to free */
    char etag[ETAG_BYTES];
};

/* A pointer that is absent is all zeros. */
attn_status pointer_get(struct bucket_io *io, struct hex_digest name, struct pointer *pointer);

/* These swap the object that `pointer` was read from. ATTN_CONFLICT if that has changed. */
attn_status pointer_put(struct bucket_io *io, struct pointer *pointer, const char *config);
attn_status pointer_delete(struct bucket_io *io, struct pointer *pointer);

/* A cache of the pointer's config, in no registry. */
attn_status pointer_make_cache(struct bucket_io *io, const struct pointer *pointer,
                               attn_cache **cache);

static inline struct remote_cache remote_of(const struct pointer *pointer)
{
    return (struct remote_cache){pointer->name, pointer->at.incarnation, pointer->at.migrating};
}

/* Use is recorded an eighth of the time to live ahead, so that it need not be recorded often. */
static inline int64_t use_horizon(double ttl_s)
{
    return wall_ns() + (ttl_s ? duration_ns(ttl_s) / 8 : 3600 * SECOND_NS);
}

static inline bool has_expired(int64_t used_until, double ttl_s)
{
    return ttl_s && wall_ns() - used_until >= duration_ns(ttl_s);
}

/* Converting between the clocks is not exact, and must not pass for a use. */
static inline bool needs_renewal(int64_t used_until, int64_t used_ns)
{
    return wall_of(used_ns) - SECOND_NS / 100 > used_until;
}

#endif
