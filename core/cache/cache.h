/* A KV cache: sequences, each with a list of pages for every layer.
 *
 * Whoever reads or changes a sequence holds a claim on it, and changes go through a transaction.
 * The cache's own lock is held only briefly: it guards the tree of sequences, and their lengths. */
#ifndef ATTN_CACHE_H
#define ATTN_CACHE_H

#include "claims.h"
#include "paging.h"

enum { MOST_LAYERS = 4096 };

struct history {
    int64_t length; /* tokens */
    int64_t capacity;
    struct page **pages;
};

struct stored_sequence {
    int64_t id;
    bool committed; /* false while the request that makes it is under way */
    struct history layers[];
};

struct attn_cache {
    attn_cache_geometry geometry;
    struct paging paging;
    struct account account;
    struct claims claims;
    pthread_mutex_t lock;
    void *sequences; /* a tsearch tree */
};

attn_status cache_create(struct store *store, const struct cache_design *design, attn_cache **created, attn_error *error);
struct cache_design cache_design(const attn_cache *cache);

/* Finds the sequence whose id follows `*id`, which may be -1, and gives its id and each layer's
 * length. False past the last. It needs no claim. */
bool cache_next(attn_cache *cache, int64_t *id, int64_t lengths[MOST_LAYERS]);

int compare_ids(const void *a, const void *b);

static inline int64_t pages_for(int64_t tokens)
{
    return ceil_div(tokens, KEY_TILE);
}

/* The rest need a claim on the sequence, and those that change it an exclusive one. */

attn_status check_sequence_id(int64_t id, const char *field, attn_error *error);
attn_status no_such_sequence(int64_t id, const char *field, attn_error *error);

struct stored_sequence *cache_find(attn_cache *cache, int64_t id); /* NULL if there is none */

/* An empty sequence, not yet committed and not in the tree. */
attn_status sequence_create(attn_cache *cache, int64_t id, int64_t credit,
                            struct stored_sequence **sequence, attn_error *error);
void sequence_destroy(attn_cache *cache, struct stored_sequence *sequence);

/* Puts a sequence in the tree, which has none of its id. */
attn_status cache_insert(attn_cache *cache, struct stored_sequence *sequence, attn_error *error);

/* Takes it out of the tree, and destroys it. */
void cache_remove(attn_cache *cache, struct stored_sequence *sequence);

/* What freeing the history's pages from `first` on would give back. Shared ones give nothing. */
int64_t history_own_bytes(const attn_cache *cache, const struct history *history, int64_t first);

/* Gives an empty history a table for this many pages. */
attn_status history_reserve(attn_cache *cache, struct history *history, int64_t pages,
                            int64_t credit, attn_error *error);
void history_free_table(attn_cache *cache, struct history *history);

#endif
