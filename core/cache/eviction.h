/* What leaves memory when it is full: published blocks, least recently used first, and with a pager
 * also idle sequences. */
#ifndef ATTN_EVICTION_H
#define ATTN_EVICTION_H

#include "cache.h"

/* Gives the manager an empty pool of `limit` bytes, which makes room by eviction. */
void cache_manager_init(struct cache_manager *manager, int64_t limit);

#endif
