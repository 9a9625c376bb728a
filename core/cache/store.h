/* The memory of all caches of an engine: pages, and the budget that bounds them. */
#ifndef ATTN_STORE_H
#define ATTN_STORE_H

#include "core/base/base.h"

#include <pthread.h>
#include <stdatomic.h>

struct page {
    char *data;
    atomic_int owners; /* sequences; a page with several is never written */
    int64_t returned;  /* bytes of a free page that the system has been given back */
    struct slab *slab;
    struct page *next_free;
};

struct store {
    pthread_mutex_t lock;
    int64_t limit;
    _Atomic int64_t charged; /* bytes; it also counts free pages that the system has not got back */
    _Atomic int64_t used;    /* the sum of the accounts */
    struct slab *slabs;      /* newest first */
};

/* A cache's share of the store. */
struct account {
    struct store *store;
    _Atomic int64_t bytes;
};

void store_init(struct store *store, int64_t limit);

/* Returns slabs without a live page to the system. */
void store_trim(struct store *store);

/* Who pays for memory. A change that will free some when it commits may pass the limit by that. */
struct payer {
    struct account *account;
    int64_t credit;
};

#define UNLIMITED_CREDIT (INT64_C(1) << 60)

/* Zeroed bookkeeping memory, within the budget. Free it with the same size. */
attn_status account_alloc(struct payer payer, size_t bytes, void *pointer, attn_error *error);
void account_free(struct account *account, void *memory, size_t bytes);

/* A page with one owner and stale contents. */
attn_status page_take(struct payer payer, size_t bytes, struct page **page, attn_error *error);

/* Each page loses an owner, and is free once it has none. */
void pages_release(struct account *account, struct page *const pages[], int64_t count);

#endif
