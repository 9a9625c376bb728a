/* Keeps a replica's cache in step with its pointer in the bucket.
 *
 * A cache is the replica's alone until its first save or publish, or until it finds a pointer with
 * its name and config. From then on it shares that incarnation, and is dropped when that ends. */
#ifndef STORAGE_CACHE_SYNC_H
#define STORAGE_CACHE_SYNC_H

#include "storage/bucket/pointer.h"

/* What the bucket has said counts for this long from when it was asked. It bounds staleness. */
#define LEASE_NS (2 * SECOND_NS)

static inline bool is_fresh(int64_t checked_ns)
{
    return checked_ns && now_ns() - checked_ns < LEASE_NS;
}

enum cache_intent {
    CHECK_IF_STALE,
    CHECK,
    CHECK_GEOMETRY,  /* fails if the bucket has another cache of this name */
    CHECK_OR_EXPIRE, /* no request is using it */
    SHARE,           /* gives it a pointer, if there is none */
    DELETE,
};

/* ATTN_NOT_FOUND if the cache has been dropped, now or before. */
attn_status cache_sync(struct bucket_io *io, attn_cache *cache, enum cache_intent intent);

/* Its incarnation is 0 if the cache is this replica's alone. */
struct remote_cache cache_remote(const attn_cache *cache);

/* Reads the pointer of a cache that this replica lacks. It is not live if there is no such cache.
 */
attn_status cache_look_up(struct bucket_io *io, const char *name, struct pointer *pointer);

/* Records a use at this time, for the other replicas to learn of. */
void cache_note_use(const attn_cache *cache, int64_t used_ns);

#endif
