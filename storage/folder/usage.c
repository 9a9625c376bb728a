#include "usage.h"

#include <search.h>
#include <stdlib.h>

/* A segment starts with its number, so a number alone serves as a key. */
static int compare_numbers(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void book(struct usage *usage, int64_t key, int64_t bytes)
{
    attn_cache *cache = cache_pin(usage->caches, key);
    if (cache)
        cache->stored_bytes += bytes;
    cache_unpin(usage->caches, cache);
}

void usage_add(struct usage *usage, struct segment segment)
{
    struct segment *copy = malloc(sizeof *copy);
    if (!copy)
        return;
    *copy = segment;
    struct segment **node = tsearch(copy, &usage->segments, compare_numbers);
    if (node && *node == copy)
        book(usage, segment.cache, segment.bytes);
    else
        free(copy);
}

void usage_resize(struct usage *usage, uint64_t number, int64_t bytes)
{
    struct segment **node = tfind(&number, &usage->segments, compare_numbers);
    if (!node)
        return;
    struct segment *segment = *node;
    book(usage, segment->cache, bytes - segment->bytes);
    segment->bytes = bytes;
    if (bytes == 0) {
        tdelete(&number, &usage->segments, compare_numbers);
        free(segment);
    }
}

void usage_free(struct usage *usage)
{
    tdestroy(usage->segments, free);
}
