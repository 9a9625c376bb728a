/* The caches of one owner, and a limit on their bytes, in memory or not.
 *
 * A page counts once, however many sequences share it, and whether it is in memory, in storage or
 * in both. Past the limit, the owner's published blocks are evicted, and then its writes fail. */
#ifndef ATTN_QUOTA_H
#define ATTN_QUOTA_H

#include "core/runtime/mutex.h"

#include <sys/queue.h>

struct cache_manager;

struct prefix_counters {
    _Atomic int64_t matches, hits, hit_tokens;
};

struct quota {
    struct cache_manager *manager;
    struct mutex mutex; /* guards the list */
    LIST_HEAD(, attn_cache) caches;
    _Atomic int64_t limit; /* bytes; 0: none */
    struct prefix_counters prefixes;
};

void quota_init(struct quota *quota, struct cache_manager *manager);

/* A cache joins before anyone uses it, and leaves as it is destroyed. */
void quota_join(struct quota *quota, attn_cache *cache);
void quota_leave(attn_cache *cache);

struct quota_usage {
    int64_t caches;
    int64_t bytes, resident_bytes; /* the first is what the limit bounds */
};

struct quota_usage quota_usage(struct quota *quota);

/* By how much `more` bytes would pass the limit. Not positive if they fit, or `quota` is NULL. */
int64_t quota_excess(struct quota *quota, int64_t more);

/* Evicts blocks until `more` bytes fit, or fails with ATTN_CACHE_FULL. No mutex may be held. */
attn_status quota_make_room(struct quota *quota, int64_t more, struct control *control,
                            attn_error *error);

#endif
