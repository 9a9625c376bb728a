/* A sequence of a cache: a page table for each track.
 *
 * A track is a layer's pages in one format. An int4 cache has a second, residual track for each
 * layer, with bf16 copies of the first page and the latest ones. */
#ifndef ATTN_SEQUENCE_H
#define ATTN_SEQUENCE_H

#include "core/pages/page_layout.h"

#include <sys/queue.h>

struct track {
    struct page_layout layout;
    int64_t keep;  /* pages before the last `keep` tokens are freed; INT64_MAX keeps all */
    bool residual; /* it also keeps its first page */
};

struct page_table {
    int64_t length; /* tokens */
    int64_t start;  /* a multiple of KEY_TILE; track_holds says which earlier pages are left */
    int64_t capacity;
    struct page **pages; /* NULL while the sequence is not resident */
};

enum { BLOCK_ID = -1 };

/* A published prefix is a chain of blocks. Each is a sequence of one page, which never changes. */
struct sequence_name {
    int64_t id;
    uint8_t digest[DIGEST_BYTES]; /* of a block: its tokens, and all before them */
};

/* What has been written since the pager last set `first_position` to UNCHANGED. */
struct change_log {
    int64_t commits; /* ever */
    int64_t first_position;
};

#define UNCHANGED INT64_MAX

struct cached_sequence {
    struct sequence_name name;
    attn_cache *cache;
    bool committed; /* false while the request that makes it is under way */
    bool resident;  /* its pages are in memory */
    _Atomic int64_t used_ns;
    struct change_log changes;

    /* The LRU's mutex guards these. */
    bool listed;
    bool dirty; /* the pager has yet to write it */
    int64_t dirty_ns;
    TAILQ_ENTRY(cached_sequence) by_use, by_change;

    void *pager_state; /* the pager's sequence_bytes, zeroed at first */
    struct page_table tracks[];
};

static inline int64_t pages_for(int64_t tokens)
{
    return ceil_div(tokens, KEY_TILE);
}

/* Whether a page table that starts at `start` has this page. */
static inline bool track_holds(const struct track *track, int64_t start, int64_t page)
{
    return page * KEY_TILE >= start || (track->residual && page == 0);
}

/* Whether a page table can have this length and start. */
static inline bool track_allows(const struct track *track, int64_t length, int64_t start)
{
    return length >= 0 && length <= INT64_C(1) << 32 && start >= 0 && start % KEY_TILE == 0 &&
           start <= (track->residual            ? round_up(length, KEY_TILE)
                     : track->keep == INT64_MAX ? 0
                                                : length);
}

#endif
