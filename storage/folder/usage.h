/* Keeps each cache's stored_bytes: the size of its segments, which caches never share. */
#ifndef STORAGE_USAGE_H
#define STORAGE_USAGE_H

#include "segment.h"
#include "storage/base/cache_table.h"

/* The folder's writer lock guards it. */
struct usage {
    struct cache_table *caches;
    void *segments; /* a tsearch tree */
};

/* If memory runs out, the segment goes uncounted until the next start. */
void usage_add(struct usage *usage, struct segment segment);

/* A size of 0 forgets the segment. */
void usage_resize(struct usage *usage, uint64_t number, int64_t bytes);

void usage_free(struct usage *usage);

#endif
