/* A manifest says where in the folder each page of a sequence or a block lies. The index holds
 * these bytes, little-endian, so they must never change:
 *
 *   struct manifest    its head
 *   struct track_span  for each track
 *   struct place       for each page that is held: the first of every track, then the second, ...
 *   uint64_t           the XXH3 of all that */
#ifndef STORAGE_MANIFEST_H
#define STORAGE_MANIFEST_H

#include "state.h"

struct manifest {
    uint8_t config[DIGEST_BYTES];
    struct sequence_name name;
    int64_t tracks, pages;
    struct track_span spans[];
};

/* With every place empty, for the caller to fill, seal and free. NULL if memory ran out. */
struct manifest *manifest_of(const struct cached_sequence *sequence);
void manifest_seal(struct manifest *manifest);

size_t manifest_bytes(const struct manifest *manifest);

static inline struct place *manifest_places(const struct manifest *manifest)
{
    return (struct place *)(manifest->spans + manifest->tracks);
}

/* Whether these bytes, which must be aligned, pass their checksum and describe the named sequence.
 */
bool manifest_is_sound(const struct manifest *manifest, size_t size, const attn_cache *cache,
                       const struct sequence_name *name);

/* Goes through the pages of a manifest. */
struct page_walk {
    const attn_cache *cache;
    const struct manifest *manifest;
    int64_t end, index, track; /* the page is number `index` of that track */
    struct place *place;
    const struct page_layout *layout;
    int tokens;
};

struct page_walk walk_pages(const struct manifest *manifest, const attn_cache *cache);
bool next_page(struct page_walk *walk);

struct segment_use {
    uint64_t segment;
    uint64_t fingerprint; /* of the pages that are used */
};

/* The segments that it names, each once and in order, and then segment 0. Free them. NULL if memory
 * ran out. */
struct segment_use *manifest_segments(const struct manifest *manifest);

#endif
