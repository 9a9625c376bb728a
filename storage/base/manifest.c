#include "manifest.h"

#include "common.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(struct manifest) == 88 && sizeof(struct place) == 24, "the stored form");

struct page_walk walk_pages(const struct manifest *manifest, const attn_cache *cache)
{
    struct page_walk walk = {cache, manifest, .track = -1, .place = manifest_places(manifest) - 1};
    for (int64_t t = 0; t < manifest->tracks; t++)
        walk.end = max64(walk.end, pages_for(manifest->spans[t].length));
    return walk;
}

bool next_page(struct page_walk *walk)
{
    for (; walk->index < walk->end; walk->index++, walk->track = -1)
        while (++walk->track < walk->manifest->tracks) {
            const struct track *track = &walk->cache->tracks[walk->track];
            struct track_span span = walk->manifest->spans[walk->track];
            walk->tokens = tokens_in_page(span.length, walk->index);
            if (walk->tokens && track_holds(track, span.start, walk->index)) {
                walk->layout = &track->layout;
                walk->place++;
                return true;
            }
        }
    return false;
}

static int64_t pages_held(const struct track *track, int64_t length, int64_t start)
{
    return pages_for(length) - start / KEY_TILE + (track->residual && start > 0);
}

size_t manifest_bytes(const struct manifest *manifest)
{
    return sizeof *manifest + (size_t)manifest->tracks * sizeof(struct track_span) +
           (size_t)manifest->pages * sizeof(struct place) + sizeof(uint64_t);
}

struct manifest *manifest_of(const struct cached_sequence *sequence)
{
    const attn_cache *cache = sequence->cache;
    const struct page_table *tables = sequence->tracks;
    struct manifest head = {.name = sequence->name, .tracks = cache->track_count};
    memcpy(head.config, cache->digest, DIGEST_BYTES);
    for (int64_t t = 0; t < head.tracks; t++)
        head.pages += pages_held(&cache->tracks[t], tables[t].length, tables[t].start);
    struct manifest *manifest = calloc(1, manifest_bytes(&head));
    if (!manifest)
        return NULL;
    *manifest = head;
    for (int64_t t = 0; t < head.tracks; t++)
        manifest->spans[t] = (struct track_span){tables[t].length, tables[t].start};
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

bool manifest_is_sound(const struct manifest *manifest, size_t size, const attn_cache *cache,
                       const struct sequence_name *name)
{
    if (size < sizeof *manifest || manifest->tracks != cache->track_count ||
        (uint64_t)manifest->pages > size || size != manifest_bytes(manifest) ||
        *seal_of(manifest) != checksum(manifest, size - sizeof(uint64_t)) ||
        !spans_are_valid(cache, manifest->spans, manifest->tracks))
        return false;
    int64_t pages = 0;
    for (int64_t t = 0; t < manifest->tracks; t++)
        pages += pages_held(&cache->tracks[t], manifest->spans[t].length, manifest->spans[t].start);
    return pages == manifest->pages && memcmp(manifest->config, cache->digest, DIGEST_BYTES) == 0 &&
           memcmp(&manifest->name, name, sizeof *name) == 0;
}

static int compare_uses(const void *left, const void *right)
{
    const struct segment_use *a = left, *b = right;
    return (a->segment > b->segment) - (a->segment < b->segment);
}

/* Joins neighbours of one segment, and returns how many are left. */
static size_t join_uses(struct segment_use *uses, size_t count)
{
    size_t distinct = 0;
    for (size_t i = 0; i < count; i++)
        if (distinct && uses[distinct - 1].segment == uses[i].segment)
            uses[distinct - 1].fingerprint += uses[i].fingerprint;
        else
            uses[distinct++] = uses[i];
    return distinct;
}

struct segment_use *manifest_segments(const struct manifest *manifest)
{
    size_t count = (size_t)manifest->pages;
    struct segment_use *uses = malloc((count + 1) * sizeof *uses);
    if (!uses)
        return NULL;
    for (size_t i = 0; i < count; i++) {
        const struct place *place = &manifest_places(manifest)[i];
        uses[i] = (struct segment_use){place->segment, checksum(place, sizeof *place)};
    }
    count = join_uses(uses, count);
    qsort(uses, count, sizeof *uses, compare_uses);
    uses[join_uses(uses, count)].segment = 0;
    return uses;
}
