/* A head is the saved state of one sequence, or its tombstone. */
#ifndef STORAGE_HEAD_H
#define STORAGE_HEAD_H

#include "bucket.h"

enum head_status { HEAD_ABSENT, HEAD_LIVE, HEAD_DAMAGED, HEAD_DELETED, HEAD_EXPIRED };

/* The tracks that keep all their tokens, and those that free old ones, have extents of their own.
 */
enum track_group { FULL_TRACKS, SLIDING_TRACKS, TRACK_GROUPS, ALL_TRACKS = TRACK_GROUPS };

struct row_extent {
    uint64_t object; /* the second of its upload in the high half, and random in the low */
    int64_t first;   /* token */
    uint32_t tokens, group;
    uint32_t generation; /* of the head that it was uploaded for */
    uint32_t bytes;      /* of rows, or UINT32_MAX if there are more */
};

/* The object has these bytes, little-endian; then a span for each track; and then the extents, by
 * group and position. */
struct head_fields {
    uint64_t lineage;    /* the same from the sequence's first save to its deletion */
    uint64_t version;    /* of its contents; the writer draws it */
    int64_t commits;     /* in the writer's change log */
    int64_t used_until;  /* as in struct pointer */
    uint32_t generation; /* it grows with every change but that of `used_until` */
    uint32_t status, track_count, extent_count;
};

enum { TOMBSTONE_BYTES = sizeof(struct head_fields) + SEAL_BYTES };

struct head {
    struct key key;
    struct head_fields at;
    struct track_span *spans;
    struct row_extent *extents;
    char etag[ETAG_BYTES];
};

/* Call head_free afterwards, whatever it returns. */
attn_status head_get(struct bucket_io *io, const struct remote_cache *remote, int64_t id,
                     struct head *head);
void head_free(struct head *head);

/* A damaged head still stands for a sequence, which can be deleted or replaced. */
static inline bool head_exists(const struct head *head)
{
    return head->at.status == HEAD_LIVE || head->at.status == HEAD_DAMAGED;
}

/* It is never 0, and differs for each state of the object. */
uint64_t tag_of(const char *etag);

/* These swap the object that `head` was read from. ATTN_CONFLICT if that has changed. */
attn_status head_put(struct bucket_io *io, struct head *head);
attn_status head_delete(struct bucket_io *io, struct head *head, enum head_status cause);

/* Moves on to at least this generation with the same contents, so that no save that is under way
 * or was given up can land any more. */
attn_status head_fence(struct bucket_io *io, struct head *head, uint32_t generation);

/* The time after which nobody has used it. A new time to live counts from when it was set. */
static inline int64_t head_idle_since(const struct head *head, int64_t defined_at)
{
    return max64(head->at.used_until, defined_at);
}

#endif
