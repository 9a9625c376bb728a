#include "load.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct reader {
    struct folder *folder;
    struct page_walk walk;
    struct allocator allocator;
    struct segment_file files[2]; /* a sequence's pages alternate between two kinds of segment */
    uint64_t prefetched;
};

static attn_status read_failure(const struct reader *reader, int number, attn_error *error)
{
    char cause[128];
    if (number == EMFILE || number == ENFILE || number == ENOMEM)
        return attn_fail(error, ATTN_BUSY, NULL, "the data directory cannot be read now: %s",
                         strerror(number));
    snprintf(cause, sizeof cause, "pages/%s: %s", segment_name(reader->walk.place->segment).text,
             number == EBADMSG ? "a page is short, or fails its checksum" : strerror(number));
    return report_damage(reader->folder->counters, cache_state(reader->walk.cache)->name,
                         reader->walk.manifest->name.id, cause, error);
}

/* The disk reads the next segment while this thread checks the present one. */
static void read_ahead(struct reader *reader)
{
    const struct manifest *manifest = reader->walk.manifest;
    const struct place *next = reader->walk.place,
                       *end = manifest_places(manifest) + manifest->pages;
    while (next < end && (next->segment == reader->files[0].segment.number ||
                          next->segment == reader->files[1].segment.number))
        next++;
    if (next < end && next->segment != reader->prefetched)
        segment_prefetch(reader->folder->pages, reader->prefetched = next->segment);
}

static attn_status read_page(struct reader *reader, struct page **page, attn_error *error)
{
    const struct page_walk *walk = &reader->walk;
    struct folder *folder = reader->folder;
    struct control *control = reader->allocator.control;
    size_t bytes = page_bytes(walk->layout);
    if ((*page = page_find(&folder->manager->pool, *walk->place)))
        return ATTN_OK;
    TRY(page_take(reader->allocator, bytes, page, error));
    struct segment_file *file = &reader->files[walk->cache->tracks[walk->track].keep != INT64_MAX];
    bool opens = file->segment.number != walk->place->segment;
    int failure = segment_read(folder->pages, file, *walk->place, (*page)->data, bytes);
    if (failure)
        return read_failure(reader, failure, error);
    if (opens)
        read_ahead(reader);
    folder->counters->bytes_read += (int64_t)bytes;
    return control_proceed(control, now_ns()) ? ATTN_OK
                                              : control_explain(control, control->status, error);
}

static attn_status fill(struct cached_sequence *outline, const struct manifest *manifest,
                        struct control *control, attn_error *error)
{
    attn_cache *cache = outline->cache;
    struct reader reader = {cache_state(cache)->folder, walk_pages(manifest, cache),
                            .allocator = {&cache->account, 0, control}};
    TRY(outline_reserve(outline, control, error));
    attn_status status = ATTN_OK;
    while (status == ATTN_OK && next_page(&reader.walk))
        status =
            read_page(&reader, &outline->tracks[reader.walk.track].pages[reader.walk.index], error);
    segment_close(&reader.files[0]);
    segment_close(&reader.files[1]);
    return status;
}

static void set_places(const struct cached_sequence *sequence, const struct manifest *manifest)
{
    for (struct page_walk walk = walk_pages(manifest, sequence->cache); next_page(&walk);) {
        struct page *page = sequence->tracks[walk.track].pages[walk.index];
        page_set_tally(page, &sequence->cache->placed_bytes);
        page_set_place(&sequence->cache->manager->pool, page, *walk.place, walk.tokens);
    }
}

static void forget_places(const struct cached_sequence *sequence, const struct manifest *manifest)
{
    for (const struct place *place = manifest_places(manifest);
         place < manifest_places(manifest) + manifest->pages; place++)
        page_pool_forget(&sequence->cache->manager->pool, place->segment, place->offset,
                         place->offset + 1);
}

static bool is_still_stored(attn_cache *cache, const struct sequence_name *name,
                            const struct entry_row *row)
{
    struct entry_row now;
    if (folder_read_row(cache, name, &now, &(attn_error){0}) != ATTN_OK)
        return false;
    bool same = now.size == row->size && memcmp(now.manifest, row->manifest, row->size) == 0;
    free(now.manifest);
    return same;
}

attn_status folder_load(attn_cache *cache, const struct sequence_name *name,
                        struct control *control, struct cached_sequence **loaded, attn_error *error)
{
    const struct folder *folder = cache_state(cache)->folder;
    int64_t erasures = folder->erasures;
    struct entry_row row;
    *loaded = NULL;
    TRY(folder_read_row(cache, name, &row, error));
    attn_status status = sequence_outline(cache, name, row.manifest->spans, loaded, error);
    if (status == ATTN_OK)
        status = fill(*loaded, row.manifest, control, error);
    if (status == ATTN_OK) {
        sequence_state(*loaded)->record = row.state.record;
        set_places(*loaded, row.manifest);
        /* No lock keeps a block's row, so its pages may have been erased meanwhile. */
        if (name->id == BLOCK_ID && folder->erasures != erasures &&
            !is_still_stored(cache, name, &row))
            forget_places(*loaded, row.manifest);
    } else {
        sequence_destroy(*loaded);
        *loaded = NULL;
    }
    free(row.manifest);
    return status;
}

attn_status folder_page_in(struct cached_sequence *sequence, struct control *control,
                           attn_error *error)
{
    struct cached_sequence *loaded;
    if (sequence->resident)
        return ATTN_OK;
    TRY(folder_load(sequence->cache, &sequence->name, control, &loaded, error));
    sequence_exchange(sequence, loaded);
    sequence_destroy(loaded);
    sequence_touch(sequence, false);
    cache_state(sequence->cache)->folder->counters->loads++;
    return ATTN_OK;
}
