/* A KV cache: sequences, each with a list of pages for every track.
 *
 * A track is a layer's pages in one format. An int4 cache has a second track for each layer, with
 * residual copies of the first page and the latest ones.
 *
 * Whoever reads or changes a sequence holds a lock on it, and changes go through a transaction.
 * The cache's own lock is held only briefly: it guards the tree of sequences, and their lengths. */
#ifndef ATTN_CACHE_H
#define ATTN_CACHE_H

#include "core/pages/page_layout.h"
#include "sequence_lock.h"

enum { ROLLBACK_MARGIN = 128 }; /* tokens that a layer keeps beyond its window */

struct track {
    struct page_layout layout;
    int64_t keep;  /* pages before the last `keep` tokens are freed; INT64_MAX keeps all */
    bool residual; /* it also keeps its first page */
};

struct page_table {
    int64_t length; /* tokens */
    int64_t start; /* a multiple of KEY_TILE; the pages before it are NULL, but for a residual first
                      one */
    int64_t capacity;
    struct page **pages; /* NULL while the sequence is not resident */
};

enum { BLOCK_ID = -1 };

/* A published prefix is a chain of blocks. Each is a sequence of one page, which never changes. */
struct sequence_name {
    int64_t id;
    uint8_t digest[DIGEST_BYTES]; /* of a block: its tokens, and all before them */
};

struct cached_sequence {
    struct sequence_name name;
    attn_cache *cache;
    bool committed; /* false while the request that makes it is under way */
    bool resident;  /* its pages are in memory */
    _Atomic int64_t used_ns;

    /* The residents' lock guards these. */
    bool listed, unsaved;
    int64_t unsaved_ns;
    TAILQ_ENTRY(cached_sequence) by_use, by_change;

    struct keeping {
        atomic_bool shelved; /* the data folder may have it */
        bool diverged; /* this process has changed it since it came from the bucket or went there */
        uint64_t version; /* of that copy in the bucket, or 0; see keep/keeping.h */
        uint64_t sent; /* the seal of the last manifest that was sent there, perhaps unanswered */
    } keeping;

    struct page_table tracks[];
};

struct attn_cache {
    struct cache_config *config;
    char *text;                    /* the config's */
    uint8_t digest[DIGEST_BYTES];  /* of that text */
    _Atomic double sequence_ttl_s; /* 0: sequences never expire */
    _Atomic int64_t next_expiry_ns;
    struct account account;
    struct lock_queue locks;
    pthread_mutex_t mutex;
    void *sequences, *blocks; /* tsearch trees; the residents' lock guards the second */
    struct kept_cache *kept;  /* the keeper's */
    int64_t track_count;
    struct track tracks[]; /* the layers, and then their residual tracks */
};

attn_status cache_create(struct page_pool *page_pool, const struct cache_config *config,
                         attn_cache **created, attn_error *error);

attn_cache_geometry cache_layer_geometry(const attn_cache *cache, int64_t layer);

/* Finds the sequence whose id follows `*id`, which may be -1, and gives its id and each layer's
 * length. False past the last. It needs no lock. */
bool cache_next(attn_cache *cache, int64_t *id, int64_t lengths[MOST_LAYERS]);

int compare_ids(const void *a, const void *b);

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

/* The rest need a lock on the sequence, and those that change it an exclusive one. */

attn_status check_sequence_id(int64_t id, const char *field, attn_error *error);
attn_status no_such_sequence(int64_t id, const char *field, attn_error *error);

struct cached_sequence *cache_find(attn_cache *cache, int64_t id); /* NULL if there is none */

/* An empty sequence, not yet committed and not in the tree. */
attn_status sequence_create(attn_cache *cache, int64_t id, struct allocator allocator,
                            struct cached_sequence **sequence, attn_error *error);
void sequence_destroy(struct cached_sequence *sequence);

/* Frees its pages, and keeps its lengths. */
void sequence_unload(struct cached_sequence *sequence);

/* Exchanges the contents of a sequence in the tree with those of one that is not. */
void sequence_exchange(struct cached_sequence *sequence, struct cached_sequence *other);

/* Puts a sequence in the tree, which has none of its id. */
attn_status cache_insert(struct cached_sequence *sequence, attn_error *error);

/* Takes it out of the tree, and destroys it. */
void cache_remove(struct cached_sequence *sequence);

/* What freeing a track's pages from `first` on would give back. Shared ones give nothing. */
int64_t track_own_bytes(const struct cached_sequence *sequence, int64_t track, int64_t first);

/* Gives an empty page table, or any other, a table for this many pages. New entries are NULL. */
attn_status page_table_reserve(struct page_table *table, int64_t pages, struct allocator allocator,
                               attn_error *error);
attn_status page_table_grow(attn_cache *cache, struct page_table *table, int64_t pages,
                            struct allocator allocator, attn_error *error);
void page_table_free(attn_cache *cache, struct page_table *table);

/* Makes an empty page table share the first `length` tokens of another. */
attn_status page_table_share(struct page_table *to, const struct page_table *from, int64_t length,
                             struct allocator allocator, attn_error *error);

static inline struct page *page_shared(struct page *page)
{
    if (page)
        page->owners++;
    return page;
}

#endif
