/* Brings sequences and blocks back into memory. Pages that are there already are shared. */
#include "keeping.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void report_damage(const attn_cache *cache, int64_t id, const char *cause, attn_error *error)
{
    cache->kept->storage->counters.damaged++;
    if (id == BLOCK_ID)
        attn_fail(error, ATTN_DAMAGED, NULL, "a prefix of cache '%s' is damaged: %s",
                  cache->kept->name, cause);
    else
        attn_fail(error, ATTN_DAMAGED, NULL,
                  "sequence %" PRId64
                  " of cache '%s' is damaged: %s; delete it, or import it again",
                  id, cache->kept->name, cause);
    storage_complain(cache->kept->storage, error);
}

attn_status read_row(const attn_cache *cache, const struct sequence_name *name,
                     struct entry_row *row, attn_error *error)
{
    *row = (struct entry_row){cache_row_of(cache), .name = *name};
    attn_status status = index_get(cache->kept->storage->index, row, error);
    if (status == ATTN_OK && !row->manifest && (name->id == BLOCK_ID || cache->kept->dropped))
        return attn_fail(error, ATTN_NOT_FOUND, "name", "cache '%s' has been deleted",
                         cache->kept->name);
    if (status == ATTN_OK && row->manifest && manifest_is_sound(row->manifest, row->size, cache) &&
        memcmp(&row->manifest->name, name, sizeof *name) == 0)
        return ATTN_OK;
    free(row->manifest);
    row->manifest = NULL;
    if (status != ATTN_OK && status != ATTN_DAMAGED)
        return status;
    report_damage(cache, name->id, "its entry in the index fails its checksum", error);
    return ATTN_DAMAGED;
}

static attn_status read_failure(const struct cached_sequence *sequence, uint64_t segment,
                                int number, attn_error *error)
{
    char cause[128];
    if (number == EMFILE || number == ENFILE || number == ENOMEM)
        return attn_fail(error, ATTN_BUSY, NULL, "the data folder cannot be read now: %s",
                         strerror(number));
    snprintf(cause, sizeof cause, "pages/%s: %s", segment_name(segment).text,
             number == EBADMSG ? "a page is short, or fails its checksum" : strerror(number));
    report_damage(sequence->cache, sequence->name.id, cause, error);
    return ATTN_DAMAGED;
}

struct reader {
    struct segment_file files[2]; /* a sequence's pages alternate between two kinds of segment */
    const struct place *place, *end;
    uint64_t prefetched;
};

/* The disk reads the next segment while this thread checks the present one. */
static void read_ahead(const struct storage *storage, struct reader *reader)
{
    const struct place *next = reader->place;
    while (next < reader->end && (next->segment == reader->files[0].segment.number ||
                                  next->segment == reader->files[1].segment.number))
        next++;
    if (next < reader->end && next->segment != reader->prefetched)
        segment_prefetch(storage->folder, reader->prefetched = next->segment);
}

static attn_status read_page(struct reader *reader, const struct cached_sequence *sequence,
                             const struct track *track, struct allocator allocator,
                             struct page **page, attn_error *error)
{
    struct storage *storage = sequence->cache->kept->storage;
    struct place place = *reader->place;
    size_t bytes = page_bytes(&track->layout);
    if ((*page = page_find(storage->page_pool, place)))
        return ATTN_OK;
    TRY(page_take(allocator, bytes, page, error));
    struct segment_file *file = &reader->files[track->keep != INT64_MAX];
    bool opens = file->segment.number != place.segment;
    int failure = segment_read(storage->folder, file, place, (*page)->data, bytes);
    if (failure)
        return read_failure(sequence, place.segment, failure, error);
    if (opens)
        read_ahead(storage, reader);
    page_set_place(storage->page_pool, *page, place);
    storage->counters.bytes_read += (int64_t)bytes;
    return control_proceed(allocator.control, now_ns())
               ? ATTN_OK
               : control_explain(allocator.control, allocator.control->status, error);
}

static attn_status fill(struct cached_sequence *outline, const struct manifest *manifest,
                        struct control *control, attn_error *error)
{
    attn_cache *cache = outline->cache;
    struct allocator allocator = {&cache->account, 0, control};
    for (int64_t t = 0; t < cache->track_count; t++)
        TRY(page_table_reserve(&outline->tracks[t], pages_for(outline->tracks[t].length), allocator,
                               error));
    struct reader reader = {.place = manifest_places(manifest),
                            .end = manifest_places(manifest) + manifest->pages};
    attn_status status = ATTN_OK;
    for (struct page_walk walk = walk_pages(outline); status == ATTN_OK && next_page(&walk);
         reader.place++)
        status = read_page(&reader, outline, &cache->tracks[walk.track], allocator,
                           &outline->tracks[walk.track].pages[walk.index], error);
    segment_close(&reader.files[0]);
    segment_close(&reader.files[1]);
    outline->resident = true;
    return status;
}

/* Gives a sequence that is in no tree. */
static attn_status load(attn_cache *cache, const struct sequence_name *name,
                        struct control *control, struct cached_sequence **loaded, attn_error *error)
{
    struct entry_row row;
    *loaded = NULL;
    TRY(read_row(cache, name, &row, error));
    attn_status status = manifest_outline(row.manifest, cache, control, loaded, error);
    if (status == ATTN_OK)
        status = fill(*loaded, row.manifest, control, error);
    free(row.manifest);
    if (status == ATTN_OK) {
        (*loaded)->keeping.version = row.version;
    } else {
        sequence_destroy(*loaded);
        *loaded = NULL;
    }
    return status;
}

attn_status take_outline(attn_cache *cache, const struct entry_row *row, bool shelved,
                         struct control *control, attn_error *error)
{
    struct cached_sequence *outline, *sequence = cache_find(cache, row->name.id);
    struct manifest empty = {.name = row->name};
    TRY(manifest_outline(row->manifest ? row->manifest : &empty, cache, control, &outline, error));
    outline->name = row->name;
    outline->committed = true;
    attn_status status = sequence ? ATTN_OK : cache_insert(outline, error);
    if (sequence) {
        resident_leave(sequence);
        sequence_exchange(sequence, outline);
    }
    if (sequence || status != ATTN_OK)
        sequence_destroy(outline);
    TRY(status);
    sequence = sequence ? sequence : outline;
    sequence->keeping.shelved = shelved;
    sequence->keeping.version = row->version;
    return ATTN_OK;
}

attn_status keeper_recall(attn_cache *cache, int64_t id, enum need need, bool may_be_new,
                          struct control *control, attn_error *error)
{
    struct storage *storage = cache->kept->storage;
    if (storage->bucket && id >= 0)
        TRY(mirror_refresh(cache, id, !may_be_new && !cache_find(cache, id), control, error));
    struct cached_sequence *sequence = cache_find(cache, id), *loaded;
    if (!sequence || sequence->resident || need != NEEDS_CONTENTS)
        return ATTN_OK;
    if (!sequence->keeping.shelved)
        TRY(mirror_pull(cache, &sequence->name, false, control, error));
    sequence->keeping.shelved = true;
    attn_error failure;
    attn_status status = load(cache, &sequence->name, control, &loaded, &failure);
    /* The bucket's copy would silently undo what has been written since. */
    if (status == ATTN_DAMAGED && storage->bucket && !(sequence->keeping.version & AHEAD) &&
        mirror_pull(cache, &sequence->name, true, control, &(attn_error){0}) == ATTN_OK)
        status = load(cache, &sequence->name, control, &loaded, &failure);
    if (status != ATTN_OK) {
        *error = failure;
        return status;
    }
    sequence->keeping.version = loaded->keeping.version;
    sequence_exchange(sequence, loaded);
    sequence_destroy(loaded);
    storage->counters.loads++;
    return ATTN_OK;
}

/* Whatever goes wrong is a miss. */
struct cached_sequence *keeper_recall_block(attn_cache *cache, const struct sequence_name *name,
                                            struct control *control)
{
    struct cached_sequence *block;
    attn_error error;
    attn_status status = load(cache, name, control, &block, &error);
    if (status == ATTN_DAMAGED)
        erase_row(cache, name, control, &error);
    if ((status == ATTN_NOT_FOUND || status == ATTN_DAMAGED) && cache->kept->storage->bucket &&
        mirror_pull(cache, name, status == ATTN_DAMAGED, control, &error) == ATTN_OK)
        load(cache, name, control, &block, &error);
    return block;
}
