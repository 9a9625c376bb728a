/* A KV cache: sequences, each with a list of pages for every layer.
 *
 * Whoever reads or changes sequences first claims their ids. Claims are granted in order of
 * arrival, all ids at once, so there is neither deadlock nor starvation. The cache's own lock is
 * held only briefly: it guards the claims, the tree of sequences, and their lengths. */
#ifndef ATTN_CACHE_H
#define ATTN_CACHE_H

#include "core/runtime/pool.h"
#include "paging.h"

#include <sys/queue.h>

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

struct claim {
    const int64_t *ids; /* sorted */
    int64_t count;
    bool exclusive;
    TAILQ_ENTRY(claim) link;
};

struct attn_cache {
    attn_cache_geometry geometry;
    struct paging paging;
    struct account account;
    pthread_mutex_t lock;
    pthread_cond_t released;
    TAILQ_HEAD(, claim) claims;
    void *sequences; /* a tsearch tree */
};

int compare_ids(const void *a, const void *b);

static inline int64_t pages_for(int64_t tokens)
{
    return ceil_div(tokens, KEY_TILE);
}

/* Waits for the claim's turn. Fails, holding nothing, only if `control` says stop; it may be NULL.
 */
attn_status cache_claim(attn_cache *cache, struct claim *claim, struct control *control);
void cache_unclaim(attn_cache *cache, struct claim *claim);

/* The rest need a claim on the sequence, and those that change it an exclusive one. */

attn_status check_sequence_id(int64_t id, const char *field, attn_error *error);
attn_status no_such_sequence(int64_t id, const char *field, attn_error *error);

struct stored_sequence *cache_find(attn_cache *cache, int64_t id); /* NULL if there is none */

/* An empty sequence, not yet committed and not in the tree. */
attn_status sequence_create(attn_cache *cache, int64_t id, struct stored_sequence **sequence,
                            attn_error *error);
void sequence_destroy(attn_cache *cache, struct stored_sequence *sequence);

/* Puts a sequence in the tree, and destroys any that had its id. */
attn_status cache_insert(attn_cache *cache, struct stored_sequence *sequence, attn_error *error);

/* Takes it out of the tree, and destroys it. */
void cache_remove(attn_cache *cache, struct stored_sequence *sequence);

/* Gives an empty history a table for this many pages. */
attn_status history_reserve(attn_cache *cache, struct history *history, int64_t pages,
                            attn_error *error);
void history_free_table(attn_cache *cache, struct history *history);

#endif
