#include "manifest.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

_Static_assert(sizeof(struct manifest) == 88 && sizeof(struct place) == 24, "the stored form");

uint64_t checksum(const void *data, size_t size)
{
    return XXH3_64bits(data, size);
}

struct page_walk walk_pages(const struct cached_sequence *sequence)
{
    struct page_walk walk = {sequence, .track = -1};
    for (int64_t t = 0; t < sequence->cache->track_count; t++)
        walk.end = max64(walk.end, pages_for(sequence->tracks[t].length));
    return walk;
}

bool next_page(struct page_walk *walk)
{
    const attn_cache *cache = walk->sequence->cache;
    for (; walk->index < walk->end; walk->index++, walk->track = -1)
        while (++walk->track < cache->track_count) {
            const struct page_table *table = &walk->sequence->tracks[walk->track];
            if (walk->index < pages_for(table->length) &&
                track_holds(&cache->tracks[walk->track], table->start, walk->index))
                return true;
        }
    return false;
}

static int64_t pages_held(const struct track *track, struct track_span span)
{
    return pages_for(span.length) - span.start / KEY_TILE + (track->residual && span.start > 0);
}

size_t manifest_bytes(const struct manifest *manifest)
{
    return sizeof *manifest + (size_t)manifest->tracks * sizeof(struct track_span) +
           (size_t)manifest->pages * sizeof(struct place) + sizeof(uint64_t);
}

struct manifest *manifest_of(const struct cached_sequence *sequence)
{
    const attn_cache *cache = sequence->cache;
    struct manifest head = {.name = sequence->name, .tracks = cache->track_count};
    memcpy(head.config, cache->digest, DIGEST_BYTES);
    for (struct page_walk walk = walk_pages(sequence); next_page(&walk);)
        head.pages++;
    struct manifest *manifest = calloc(1, manifest_bytes(&head));
    if (!manifest)
        return NULL;
    *manifest = head;
    for (int64_t t = 0; t < head.tracks; t++)
        manifest->extents[t] =
            (struct track_span){sequence->tracks[t].length, sequence->tracks[t].start};
    return manifest;
}

static uint64_t *seal_of(const struct manifest *manifest)
{
    return (uint64_t *)(manifest_places(manifest) + manifest->pages);
}

void manifest_seal(struct manifest *manifest)
{
    *seal_of(manifest) = checksum(manifest, manifest_bytes(manifest) - sizeof(uint64_t));
}

uint64_t manifest_read_seal(const struct manifest *manifest)
{
    return *seal_of(manifest);
}

bool manifest_is_whole(const struct manifest *manifest, size_t size)
{
    return size >= sizeof *manifest && (uint64_t)manifest->tracks <= size &&
           (uint64_t)manifest->pages <= size && size == manifest_bytes(manifest) &&
           *seal_of(manifest) == checksum(manifest, size - sizeof(uint64_t));
}

bool manifest_is_sound(const struct manifest *manifest, size_t size, const attn_cache *cache)
{
    if (!manifest_is_whole(manifest, size) || manifest->tracks != cache->track_count)
        return false;
    int64_t pages = 0;
    for (int64_t t = 0; t < manifest->tracks; t++) {
        struct track_span span = manifest->extents[t];
        if (!track_allows(&cache->tracks[t], span.length, span.start))
            return false;
        pages += pages_held(&cache->tracks[t], span);
    }
    return pages == manifest->pages && memcmp(manifest->config, cache->digest, DIGEST_BYTES) == 0;
}

attn_status manifest_outline(const struct manifest *manifest, attn_cache *cache,
                             struct control *control, struct cached_sequence **outline,
                             attn_error *error)
{
    TRY(sequence_create(cache, manifest->name.id,
                        (struct allocator){&cache->account, UNLIMITED_CREDIT, control}, outline,
                        error));
    (*outline)->name = manifest->name;
    (*outline)->resident = false;
    for (int64_t t = 0; t < manifest->tracks; t++)
        (*outline)->tracks[t] =
            (struct page_table){manifest->extents[t].length, .start = manifest->extents[t].start};
    return ATTN_OK;
}

static int compare_segments(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

uint64_t *manifest_segments(const struct manifest *manifest)
{
    uint64_t *segments = malloc(((size_t)manifest->pages + 1) * sizeof *segments);
    size_t count = 0, distinct = 0;
    if (!segments)
        return NULL;
    for (int64_t i = 0; i < manifest->pages; i++)
        if (count == 0 || segments[count - 1] != manifest_places(manifest)[i].segment)
            segments[count++] = manifest_places(manifest)[i].segment;
    qsort(segments, count, sizeof *segments, compare_segments);
    for (size_t i = 0; i < count; i++)
        if (distinct == 0 || segments[distinct - 1] != segments[i])
            segments[distinct++] = segments[i];
    segments[distinct] = 0;
    return segments;
}
