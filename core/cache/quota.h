/* Keeps a quota's caches within its limit on their bytes, in memory or not.
 *
 * A page counts once, however many sequences share it, and whether it is in memory, in storage or
 * in both. Past the limit, the quota's published blocks are evicted, and then its writes fail. */
#ifndef ATTN_QUOTA_H
#define ATTN_QUOTA_H

#include "cache.h"

void quota_init(struct quota *quota, struct cache_manager *manager, const char *name_prefix);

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
