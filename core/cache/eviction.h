/* What is in memory, and what leaves it when it is full.
 *
 * Published blocks leave least recently used first. If the store has a keeper, so do idle
 * sequences, and the keeper brings either back from disk when they are called. The library has no
 * keeper of its own: the server gives it one. */
#ifndef ATTN_EVICTION_H
#define ATTN_EVICTION_H

#include "cache.h"

/* How much of a sequence an operation needs. */
enum need { NEEDS_CONTENTS, NEEDS_EXISTENCE, NEEDS_NOTHING };

/* The functions on a sequence are called with an exclusive lock on it. */
struct keeper {
    /* Brings the sequence up to date, if there is one. If other servers cannot be asked, one
     * that `may_be_new` is taken to be. */
    attn_status (*recall)(attn_cache *cache, int64_t id, enum need need, bool may_be_new,
                          struct control *control, attn_error *error);
    /* Gives a block that is in no tree, or NULL. */
    struct cached_sequence *(*recall_block)(attn_cache *cache, const struct sequence_name *name,
                                            struct control *control);
    /* `everywhere` includes the copy that other servers share. */
    attn_status (*erase)(struct cached_sequence *sequence, bool everywhere, struct control *control,
                         attn_error *error);
    /* Moves some residents to disk. ATTN_NOT_FOUND if none can go now. */
    attn_status (*spill)(struct keeper *keeper, struct control *control, attn_error *error);
    /* Fails unless the disk has room for every page that is not yet on it. */
    attn_status (*admit)(struct keeper *keeper, struct control *control, attn_error *error);
    /* Calls residents_unlist at a moment when the keeper holds nothing of the cache. */
    void (*detach)(attn_cache *cache);
    bool shared; /* other servers may have saved what this one lacks */
};

static inline struct residents *residents_of(const attn_cache *cache)
{
    return &cache->account.page_pool->residents;
}

/* Frees some memory, unless the store now uses less than `used`, its figure when it refused. If it
 * cannot, it returns ATTN_CACHE_FULL and may leave `error` as it is. */
attn_status make_room(struct page_pool *page_pool, int64_t used, struct control *control,
                      attn_error *error);

/* Makes a sequence the most recently used. It needs a lock. */
void resident_touch(struct cached_sequence *sequence, bool changed);

/* After a write that failed. It needs no lock, and does nothing unless the name is resident. */
void resident_mark_unsaved(attn_cache *cache, const struct sequence_name *name);

/* Takes it out of the queues. */
void resident_leave(struct cached_sequence *sequence);

/* For the cache's end: lets go of the keeper, and frees the blocks. */
void residents_dismiss(attn_cache *cache);
void residents_unlist(attn_cache *cache);

/* These need the residents' lock. */
void resident_touch_locked(struct cached_sequence *sequence, bool changed);
void resident_mark_saved(struct cached_sequence *sequence);
struct cached_sequence *block_find(attn_cache *cache, const struct sequence_name *name);
bool block_insert(struct cached_sequence *block); /* false if it has a twin, or memory ran out */
void block_evict(struct cached_sequence *block);

#endif
