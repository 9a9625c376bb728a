/* What storage keeps beside each cache and each sequence of the core. */
#ifndef STORAGE_STATE_H
#define STORAGE_STATE_H

#include "core/cache/cache.h"

/* What came from a bucket of version 1 has this for its origin, incarnation and lineage. */
enum { MIGRATED = 1 };

/* A cache's tie to the bucket. The index holds these bytes, so they must never change. */
struct cache_record {
    uint64_t origin, incarnation; /* as in struct pointer; 0 until a first save */
    uint64_t confirmed;           /* the bucket has been seen to have that incarnation */
    int64_t defined_at;           /* when the times to live last changed, in wall_ns */
};

enum { CONFLICT_REPORTED = 1, DELETED_ELSEWHERE = 2 };

/* A sequence's or a block's tie to the bucket. The index holds these bytes too. */
struct sequence_record {
    uint64_t incarnation; /* of the cache, in which the rest is valid */
    uint64_t lineage;     /* as in struct head */
    uint64_t base;        /* the version that the change log starts from, or 0 */
    uint64_t pending;     /* a version that was sent, and may land at any time; or 0 */
    uint32_t generation;  /* of the last head that was seen to be the base, or to be absent */
    uint32_t flags;
};

/* The sequence's lock guards these, but for the atomic ones. */
struct sequence_state {
    struct sequence_record record;
    atomic_bool in_folder;     /* the folder may have a row for it */
    bool remote;               /* only the bucket has its tokens */
    _Atomic uint64_t head_tag; /* the checksum of the ETag of the head, when that was last read */
    _Atomic int64_t checked_ns, refreshed_ns; /* when that read began, and when the last try did */
};

struct cache_state {
    int64_t key; /* in the index; first */
    attn_cache *cache;
    struct bucket *bucket; /* or NULL */
    struct folder *folder;
    _Atomic double ttl_s;
    atomic_bool dropped; /* it has been deleted, and nothing more is written of it */
    int pins;            /* the cache table's mutex guards it */

    /* Changing the record needs both `sync` and the folder's writer lock; reading it, either. */
    struct io_lock sync;
    struct cache_record record;
    _Atomic uint64_t incarnation; /* that this replica shares through the bucket, or 0 */
    atomic_bool may_be_in_bucket; /* the record has an incarnation */
    atomic_bool migrating;        /* as in struct pointer */
    _Atomic int64_t checked_ns, refreshed_ns;
    _Atomic int64_t defined_at;    /* the record's */
    _Atomic int64_t used_ns;       /* by this replica */
    _Atomic int64_t used_until_ns; /* no replica had used it later than this, when checked */
    char name[];
};

static inline struct cache_state *cache_state(const attn_cache *cache)
{
    return cache->pager_state;
}

static inline struct sequence_state *sequence_state(const struct cached_sequence *sequence)
{
    return sequence->pager_state;
}

struct track_span {
    int64_t length, start;
};

/* An outline is a sequence without its pages. This one is in no tree. `spans` may be NULL for none.
 */
attn_status sequence_outline(attn_cache *cache, const struct sequence_name *name,
                             const struct track_span *spans, struct cached_sequence **outline,
                             attn_error *error);

/* Makes an outline resident, with page tables for the caller to fill. */
attn_status outline_reserve(struct cached_sequence *outline, struct control *control,
                            attn_error *error);

/* Puts an outline in the tree, or gives its lengths to the sequence that is there, and frees that
 * one's pages. Gives the one in the tree. */
attn_status install_outline(attn_cache *cache, int64_t id, const struct track_span *spans,
                            struct cached_sequence **sequence, attn_error *error);

/* Whether the cache's tracks can have these spans. */
bool spans_are_valid(const attn_cache *cache, const struct track_span *spans, int64_t count);

/* The slots in use of a page that a track holds. */
static inline int tokens_in_page(int64_t length, int64_t index)
{
    return (int)clamp64(length - index * KEY_TILE, 0, KEY_TILE);
}

#endif
