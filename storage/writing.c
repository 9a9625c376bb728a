/* Writes sequences and blocks to the folder.
 *
 * It works on copies that share their pages, so requests go on meanwhile. Only pages that have no
 * place yet are written. Their segments are synced first, and one change of the index then makes
 * the whole batch count. So a crash at any moment leaves each sequence as it once was. */
#include "keeping.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Last pages are soon replaced, and a window's are soon freed. Those go to segments of their own,
 * which then die whole. */
enum lifetime { LASTING, PASSING, LIFETIMES };

struct writer {
    struct storage *storage;
    struct segment_file files[LIFETIMES];
    struct segment *segments;                /* all that it has made */
    int64_t segment_count, slots[LIFETIMES]; /* where the open ones are among those */
    uint64_t trusted;                        /* the last segment that was found to exist */
    struct entry_row rows[BATCH_ENTRIES];
    int row_count;
};

bool batch_add(struct batch *batch, struct cached_sequence *sequence)
{
    attn_cache *cache = sequence->cache;
    struct allocator allocator = {&cache->account, UNLIMITED_CREDIT, &(struct control){0}};
    struct cached_sequence *copy;
    attn_error error;
    if (batch->count == BATCH_ENTRIES ||
        sequence_create(cache, sequence->name.id, allocator, &copy, &error) != ATTN_OK)
        return false;
    for (int64_t t = 0; t < cache->track_count; t++)
        if (page_table_share(&copy->tracks[t], &sequence->tracks[t], sequence->tracks[t].length,
                             allocator, &error) != ATTN_OK) {
            sequence_destroy(copy);
            return false;
        }
    copy->name = sequence->name;
    copy->used_ns = sequence->used_ns;
    copy->keeping.version = sequence->keeping.version |= sequence->keeping.diverged ? AHEAD : 0;
    batch->copies[batch->count++] = copy;
    sequence->keeping.shelved = true;
    resident_mark_saved(sequence);
    return true;
}

static int finish_file(struct writer *writer, enum lifetime lifetime)
{
    struct segment_file *file = &writer->files[lifetime];
    if (!file->segment.number)
        return 0;
    writer->segments[writer->slots[lifetime]] = file->segment;
    return segment_finish(file);
}

static int finish_files(struct writer *writer)
{
    int failure = finish_file(writer, LASTING);
    return failure ? failure : finish_file(writer, PASSING);
}

static int append(struct writer *writer, enum lifetime lifetime, const struct page *page,
                  size_t bytes, struct place *place)
{
    struct segment_file *file = &writer->files[lifetime];
    int failure =
        file->segment.bytes >= writer->storage->segment_bytes ? finish_file(writer, lifetime) : 0;
    if (!failure && !file->segment.number) {
        struct segment *segments =
            reallocarray(writer->segments, (size_t)writer->segment_count + 1, sizeof *segments);
        writer->segments = segments ? segments : writer->segments;
        if (!(failure = segments ? segment_create(writer->storage->folder, file) : ENOMEM))
            segments[writer->slots[lifetime] = writer->segment_count++] = file->segment;
    }
    return failure ? failure : segment_append(file, page->data, bytes, place);
}

/* A page may have been read from a segment just as that was removed. */
static bool exists(struct writer *writer, uint64_t segment)
{
    bool found = segment == writer->trusted;
    for (int64_t i = writer->segment_count - 1; !found && i >= 0; i--)
        found = writer->segments[i].number == segment;
    if (found || index_has_segment(writer->storage->index, segment))
        writer->trusted = segment;
    return writer->trusted == segment;
}

static int write_copy(struct writer *writer, const struct cached_sequence *copy)
{
    struct storage *storage = writer->storage;
    struct manifest *manifest = manifest_of(copy);
    if (!manifest)
        return ENOMEM;
    struct entry_row *row = &writer->rows[writer->row_count++];
    *row =
        (struct entry_row){cache_row_of(copy->cache), copy->name, copy->used_ns + storage->epoch_ns,
                           copy->keeping.version,     manifest,   manifest_bytes(manifest)};
    struct place *place = manifest_places(manifest);
    for (struct page_walk walk = walk_pages(copy); next_page(&walk); place++) {
        const struct track *track = &copy->cache->tracks[walk.track];
        const struct page_table *table = &copy->tracks[walk.track];
        struct page *page = table->pages[walk.index];
        *place = page_place(storage->page_pool, page);
        if (place->segment && exists(writer, place->segment))
            continue;
        bool lasts = (walk.index + 1) * KEY_TILE <= table->length &&
                     (track->keep == INT64_MAX || walk.index == 0);
        int failure =
            append(writer, lasts ? LASTING : PASSING, page, page_bytes(&track->layout), place);
        if (failure)
            return failure;
        page_set_place(storage->page_pool, page, *place);
        storage->counters.bytes_written += (int64_t)page_bytes(&track->layout);
    }
    manifest_seal(manifest);
    return 0;
}

static attn_status write_copies(struct writer *writer, const struct batch *batch, attn_error *error)
{
    int failure = 0;
    for (int i = 0; !failure && i < batch->count; i++) {
        const struct cached_sequence *copy = batch->copies[i],
                                     *next = i + 1 < batch->count ? batch->copies[i + 1] : NULL;
        failure = copy->cache->kept->dropped ? 0 : write_copy(writer, copy);
        /* Only blocks share segments, so that no sequence keeps another's garbage. */
        if (!failure && !(next && next->cache == copy->cache && next->name.id == copy->name.id))
            failure = finish_files(writer);
    }
    if (!failure && writer->segment_count && fsync(writer->storage->folder) != 0)
        failure = errno;
    if (failure)
        return storage_failure(failure, error);
    struct revision revision = {.segments = writer->segments,
                                .segment_count = writer->segment_count,
                                .put = writer->rows,
                                .put_count = writer->row_count};
    return index_revise(writer->storage->index, &revision, error);
}

static void undo(struct writer *writer, const struct batch *batch)
{
    struct storage *storage = writer->storage;
    for (enum lifetime lifetime = 0; lifetime < LIFETIMES; lifetime++)
        segment_close(&writer->files[lifetime]);
    for (int64_t i = 0; i < writer->segment_count; i++) {
        page_pool_forget_segment(storage->page_pool, writer->segments[i].number);
        if (!index_may_have_segment(storage->index,
                                    writer->segments[i].number)) /* a failed commit may count */
            segment_remove(storage->folder, writer->segments[i].number);
    }
    for (int i = 0; i < batch->count; i++)
        resident_mark_unsaved(batch->copies[i]->cache, &batch->copies[i]->name);
}

attn_status batch_write(struct storage *storage, struct batch *batch, attn_error *error)
{
    struct writer writer = {.storage = storage};
    attn_status status = batch->count ? write_copies(&writer, batch, error) : ATTN_OK;
    if (status != ATTN_OK)
        undo(&writer, batch);
    for (int i = 0; i < writer.row_count; i++)
        free(writer.rows[i].manifest);
    free(writer.segments);
    while (batch->count)
        sequence_destroy(batch->copies[--batch->count]);
    return status;
}

attn_status write_unsaved(struct storage *storage, int64_t before_ns, attn_error *error)
{
    enum { MOST_SEQUENCES = 16 }; /* so that a request does not wait long for its turn */
    struct residents *residents = &storage->page_pool->residents;
    struct batch batch = {0};
    bool fits = true;
    pthread_mutex_lock(&residents->mutex);
    struct cached_sequence *sequence = TAILQ_FIRST(&residents->unsaved), *next;
    for (int sequences = 0; fits && sequence && sequences < MOST_SEQUENCES; sequence = next) {
        next = TAILQ_NEXT(sequence, by_change);
        struct sequence_lock lock = {.reads = {&sequence->name.id, 1}};
        if (sequence->name.id == BLOCK_ID) {
            fits = batch_add(&batch, sequence);
        } else if (sequence->unsaved_ns < before_ns &&
                   sequence_lock_try(&sequence->cache->locks, &lock)) {
            fits = batch_add(&batch, sequence);
            sequence_lock_release(&sequence->cache->locks, &lock);
            sequences++;
        }
    }
    pthread_mutex_unlock(&residents->mutex);
    return batch.count ? batch_write(storage, &batch, error)
           : fits      ? ATTN_NOT_FOUND
                       : out_of_memory(error);
}
