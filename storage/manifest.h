/* A manifest says where on disk each page of a sequence or a block lies. The index and the bucket
 * hold these bytes, little-endian, so they must never change:
 *
 *   struct manifest    its head
 *   struct track_span  for each track
 *   struct place       for each page that is held: the first of every track, then the second, ...
 *   uint64_t           the XXH3 of all that */
#ifndef KEEP_MANIFEST_H
#define KEEP_MANIFEST_H

#include "core/cache/cache.h"

struct track_span {
    int64_t length, start;
};

struct manifest {
    uint8_t config[DIGEST_BYTES];
    struct sequence_name name;
    int64_t tracks, pages;
    struct track_span extents[];
};

/* Goes through the pages that a sequence holds, in a manifest's order. */
struct page_walk {
    const struct cached_sequence *sequence;
    int64_t index, track, end;
};

struct page_walk walk_pages(const struct cached_sequence *sequence);
bool next_page(struct page_walk *walk);

/* With every place empty, for the caller to fill, seal and free. NULL if memory ran out. */
struct manifest *manifest_of(const struct cached_sequence *sequence);
void manifest_seal(struct manifest *manifest);

size_t manifest_bytes(const struct manifest *manifest);

static inline struct place *manifest_places(const struct manifest *manifest)
{
    return (struct place *)(manifest->extents + manifest->tracks);
}

uint64_t manifest_read_seal(const struct manifest *manifest);

/* Whether these bytes, which must be aligned, pass their checksum; and also suit the cache. */
bool manifest_is_whole(const struct manifest *manifest, size_t size);
bool manifest_is_sound(const struct manifest *manifest, size_t size, const attn_cache *cache);

/* A sequence of those lengths, in no tree, and not resident. */
attn_status manifest_outline(const struct manifest *manifest, attn_cache *cache,
                             struct control *control, struct cached_sequence **outline,
                             attn_error *error);

/* The segments that it names, each once and in order, and then 0. Free them. NULL if memory ran
 * out. */
uint64_t *manifest_segments(const struct manifest *manifest);

uint64_t checksum(const void *data, size_t size);

#endif
