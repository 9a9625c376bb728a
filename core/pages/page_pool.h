/* The memory of all caches of an engine: pages, and the budget that bounds them. */
#ifndef ATTN_PAGE_POOL_H
#define ATTN_PAGE_POOL_H

#include "core/runtime/mutex.h"

/* Where a copy of a page lies on disk. */
struct place {
    uint64_t segment; /* 0: nowhere */
    int64_t offset;
    uint64_t checksum;
};

struct page {
    struct place place; /* first, as a key; the pool's mutex guards it */
    int placed_tokens;  /* that the copy holds */
    atomic_bool placed;
    atomic_int owners; /* a page with several is never written */
    char *data;
    int64_t returned; /* bytes of a free page that the system has been given back */
    struct slab *slab;
    struct page *next_free;
};

struct page_pool {
    struct mutex mutex;
    /* Frees some memory, unless the pool now uses less than `used`, its figure when it refused. If
     * it cannot, it returns ATTN_CACHE_FULL and may leave `error` as it is. No mutex is held. */
    attn_status (*make_room)(struct page_pool *pool, int64_t used, struct control *control,
                             attn_error *error);
    int64_t limit;
    _Atomic int64_t charged; /* bytes; it also counts free pages that the system has not got back */
    _Atomic int64_t used;    /* the sum of the accounts */
    _Atomic int64_t unplaced; /* bytes of live pages that have no copy on disk */
    struct slab *slabs;       /* newest first */
    void *by_place;           /* a tsearch tree of the others */
};

/* A cache's share of the pool. */
struct account {
    struct page_pool *pool;
    _Atomic int64_t bytes;
};

/* Returns slabs without a live page to the system. */
void page_pool_trim(struct page_pool *pool);

/* Who pays for memory. A change that will free some when it commits may pass the limit by that. */
struct allocator {
    struct account *account;
    int64_t credit;
    struct control *control; /* for the time that making room takes */
};

#define UNLIMITED_CREDIT (INT64_C(1) << 60)

/* Zeroed bookkeeping memory, within the budget. Free it with the same size. */
attn_status account_alloc(struct allocator allocator, size_t bytes, void *pointer,
                          attn_error *error);
void account_free(struct account *account, void *memory, size_t bytes);

/* A page with one owner and stale contents. */
attn_status page_take(struct allocator allocator, size_t bytes, struct page **page,
                      attn_error *error);

/* Each page that is not NULL loses an owner, and is free once it has none. */
void pages_release(struct account *account, struct page *const pages[], int64_t count);

/* Whether the page may be written, which needs a sole owner. Its copy on disk is then forgotten. */
bool page_open_for_writing(struct page_pool *pool, struct page *page);

/* The page that mirrors this place, with one more owner; or NULL. */
struct page *page_find(struct page_pool *pool, struct place place);

/* For a page that the caller owns. Its place is empty unless that holds just `tokens`. */
struct place page_place(struct page_pool *pool, const struct page *page, int tokens);
void page_set_place(struct page_pool *pool, struct page *page, struct place place, int tokens);

/* Before page_set_place: `*tally` will include the page's bytes whenever the page has a place. A
 * quota so counts once what is both in memory and on disk. */
void page_set_tally(struct page *page, _Atomic int64_t *tally);

/* Forgets the places in a segment from offset `first` up to `end`. */
void page_pool_forget(struct page_pool *pool, uint64_t segment, int64_t first, int64_t end);

#endif
