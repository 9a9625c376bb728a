#include "write.h"

#include "core/pages/page_image.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* Last pages are soon replaced, and a window's are soon freed. Those go to segments of their own,
 * which then die whole. */
enum lifetime { LASTING, PASSING, LIFETIMES };

struct writer {
    struct folder *folder;
    struct segment_file files[LIFETIMES];
    struct segment *segments;                /* all that it has made */
    int64_t segment_count, slots[LIFETIMES]; /* where the open ones are among those */
    char *image;
    size_t image_bytes;
};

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

static int make_room_in_file(struct writer *writer, enum lifetime lifetime)
{
    struct segment_file *file = &writer->files[lifetime];
    int failure =
        file->segment.bytes >= writer->folder->segment_bytes ? finish_file(writer, lifetime) : 0;
    if (failure || file->segment.number)
        return failure;
    struct segment *segments =
        reallocarray(writer->segments, (size_t)writer->segment_count + 1, sizeof *segments);
    writer->segments = segments ? segments : writer->segments;
    if (!(failure = segments ? segment_create(writer->folder->pages, file) : ENOMEM))
        segments[writer->slots[lifetime] = writer->segment_count++] = file->segment;
    return failure;
}

/* Sets the walk's place. */
static int append_page(struct writer *writer, const struct page_walk *walk, const struct page *page)
{
    bool lasts = walk->tokens == KEY_TILE &&
                 (walk->cache->tracks[walk->track].keep == INT64_MAX || walk->index == 0);
    enum lifetime lifetime = lasts ? LASTING : PASSING;
    size_t bytes = page_bytes(walk->layout);
    if (bytes > writer->image_bytes) {
        free(writer->image);
        writer->image = malloc(writer->image_bytes = bytes);
    }
    int failure = writer->image ? make_room_in_file(writer, lifetime) : ENOMEM;
    if (failure)
        return failure;
    writer->files[lifetime].segment.cache = cache_state(walk->cache)->key;
    page_image(walk->layout, page, walk->tokens, writer->image);
    writer->folder->counters->bytes_written += (int64_t)bytes;
    return segment_append(&writer->files[lifetime], writer->image, bytes, walk->place);
}

/* Makes the rows count, unless there has been a `failure`. Either way it ends the writer. */
static attn_status commit(struct writer *writer, int failure, const struct entry_row *rows,
                          int count, attn_error *error)
{
    struct folder *folder = writer->folder;
    failure = failure ? failure : finish_files(writer);
    if (!failure && writer->segment_count && fsync(folder->pages) != 0)
        failure = errno;
    struct revision revision = {.segments = writer->segments,
                                .segment_count = writer->segment_count,
                                .put = rows,
                                .put_count = count};
    attn_status status =
        failure ? write_failure(failure, error) : folder_revise(folder, &revision, error);
    for (enum lifetime lifetime = 0; lifetime < LIFETIMES; lifetime++)
        segment_close(&writer->files[lifetime]);
    for (int64_t i = 0; status != ATTN_OK && i < writer->segment_count; i++) {
        uint64_t segment = writer->segments[i].number;
        page_pool_forget(&folder->manager->pool, segment, 0, INT64_MAX);
        if (!index_may_have_segment(folder->index, segment)) /* a failed commit may count */
            segment_remove(folder->pages, segment);
    }
    free(writer->segments);
    free(writer->image);
    return status;
}

static struct entry_row row_of(const struct cached_sequence *sequence)
{
    return (struct entry_row){cache_row_of(sequence->cache), sequence->name,
                              wall_of(sequence->used_ns),
                              .state = {sequence_state(sequence)->record, sequence->changes}};
}

static int write_snapshot(struct writer *writer, const struct cached_sequence *snapshot,
                          struct entry_row *row)
{
    struct page_pool *pool = &writer->folder->manager->pool;
    *row = row_of(snapshot);
    if (!(row->manifest = manifest_of(snapshot)))
        return ENOMEM;
    row->size = manifest_bytes(row->manifest);
    for (struct page_walk walk = walk_pages(row->manifest, snapshot->cache); next_page(&walk);) {
        struct page *page = snapshot->tracks[walk.track].pages[walk.index];
        *walk.place = page_place(pool, page, walk.tokens);
        if (walk.place->segment)
            continue;
        int failure = append_page(writer, &walk, page);
        if (failure)
            return failure;
        page_set_tally(page, &snapshot->cache->placed_bytes);
        page_set_place(pool, page, *walk.place, walk.tokens);
    }
    manifest_seal(row->manifest);
    return 0;
}

bool batch_add(struct batch *batch, struct cached_sequence *sequence)
{
    struct cached_sequence **snapshot = &batch->snapshots[batch->count];
    if (batch->count == BATCH_ENTRIES ||
        sequence_snapshot(sequence, snapshot, &(attn_error){0}) != ATTN_OK)
        return false;
    batch->count++;
    sequence_state(*snapshot)->record = sequence_state(sequence)->record;
    sequence_state(sequence)->in_folder = true;
    lru_mark_clean(&sequence->cache->manager->lru, sequence);
    return true;
}

attn_status batch_write(struct folder *folder, struct batch *batch, attn_error *error)
{
    struct writer writer = {.folder = folder};
    struct entry_row *rows = calloc((size_t)batch->count + 1, sizeof *rows);
    int count = 0, failure = rows ? 0 : ENOMEM;
    for (int i = 0; !failure && i < batch->count; i++) {
        const struct cached_sequence *snapshot = batch->snapshots[i],
                                     *next = batch->snapshots[min64(i + 1, batch->count - 1)];
        if (!cache_state(snapshot->cache)->dropped)
            failure = write_snapshot(&writer, snapshot, &rows[count++]);
        /* Only the blocks of one cache share segments, so that most segments die whole. */
        if (!failure && (next->cache != snapshot->cache || next->name.id != snapshot->name.id))
            failure = finish_files(&writer);
    }
    attn_status status = count || failure ? commit(&writer, failure, rows, count, error) : ATTN_OK;
    while (count)
        free(rows[--count].manifest);
    free(rows);
    while (batch->count) {
        struct cached_sequence *snapshot = batch->snapshots[--batch->count];
        if (status != ATTN_OK)
            cache_mark_dirty(snapshot->cache, &snapshot->name);
        sequence_destroy(snapshot);
    }
    return status;
}

attn_status write_dirty_of(struct folder *folder, const struct quota *quota, int64_t before_ns,
                           attn_error *error)
{
    enum { MOST_SEQUENCES = 16 }; /* so that a request does not wait long for the writer lock */
    struct lru *lru = &folder->manager->lru;
    struct batch batch = {0};
    bool fits = true;
    mutex_lock(&lru->mutex);
    struct cached_sequence *sequence = TAILQ_FIRST(&lru->dirty), *next;
    for (int sequences = 0; fits && sequence && sequences < MOST_SEQUENCES; sequence = next) {
        next = TAILQ_NEXT(sequence, by_change);
        if (quota && sequence->cache->quota != quota)
            continue;
        struct sequence_lock lock = {.reads = {&sequence->name.id, 1}};
        if (sequence->name.id == BLOCK_ID) {
            fits = batch_add(&batch, sequence);
        } else if (sequence->dirty_ns < before_ns &&
                   sequence_lock_try(&sequence->cache->locks, &lock)) {
            fits = batch_add(&batch, sequence);
            sequence_lock_release(&sequence->cache->locks, &lock);
            sequences++;
        }
    }
    mutex_unlock(&lru->mutex);
    return batch.count ? batch_write(folder, &batch, error)
           : fits      ? ATTN_NOT_FOUND
                       : out_of_memory(error);
}

attn_status write_dirty(struct folder *folder, int64_t before_ns, attn_error *error)
{
    return write_dirty_of(folder, NULL, before_ns, error);
}

attn_status folder_store(struct cached_sequence *sequence, struct control *control,
                         attn_error *error)
{
    const struct cache_state *cache = cache_state(sequence->cache);
    struct folder *folder = cache->folder;
    struct batch batch = {0};
    TRY(io_lock_take(&folder->writer, control, error));
    mutex_lock(&folder->manager->lru.mutex);
    bool dirty = sequence->dirty, added = dirty && batch_add(&batch, sequence);
    mutex_unlock(&folder->manager->lru.mutex);
    struct entry_row row = row_of(sequence);
    attn_status status = ATTN_OK;
    if (dirty)
        status = added ? batch_write(folder, &batch, error) : out_of_memory(error);
    else if (!cache->dropped && !sequence_state(sequence)->remote)
        status = folder_revise(folder, &(struct revision){.put = &row, .put_count = 1}, error);
    io_lock_release(&folder->writer);
    return status;
}

/* A page that cannot be read keeps its place, so that loading the sequence reports the damage. */
static int rewrite_page(struct writer *writer, const struct page_walk *walk)
{
    struct segment_file file = {0};
    struct page page = {.data = malloc(page_bytes(walk->layout))};
    int failure = page.data ? 0 : ENOMEM;
    if (!failure && segment_read(writer->folder->pages, &file, *walk->place, page.data,
                                 page_bytes(walk->layout)) == 0)
        failure = append_page(writer, walk, &page);
    segment_close(&file);
    free(page.data);
    return failure;
}

static attn_status rewrite_row(const attn_cache *cache, struct entry_row *row, attn_error *error)
{
    struct writer writer = {.folder = cache_state(cache)->folder};
    int failure = 0;
    for (struct page_walk walk = walk_pages(row->manifest, cache); !failure && next_page(&walk);)
        failure = walk.tokens < KEY_TILE ? rewrite_page(&writer, &walk) : 0;
    manifest_seal(row->manifest);
    row->cache = cache_row_of(cache);
    return commit(&writer, failure, row, 1, error);
}

void rewrite_last_pages(struct folder *folder)
{
    int64_t key = 0, lengths[MOST_LAYERS];
    io_lock_take_patiently(&folder->writer);
    for (attn_cache *cache; (cache = cache_pin_next(&folder->caches, &key));) {
        for (struct sequence_name name = {.id = -1}; cache_next(cache, &name.id, lengths);) {
            struct entry_row row;
            attn_error error;
            if (folder_read_row(cache, &name, &row, &error) == ATTN_OK && row.version_1 &&
                rewrite_row(cache, &row, &error) != ATTN_OK)
                report_failure(folder->counters, &error);
            free(row.manifest);
        }
        cache_unpin(&folder->caches, cache);
    }
    io_lock_release(&folder->writer);
}
