#include "extent.h"

#include "core/pages/page_image.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    EXTENT_BYTES = 16 << 20, /* or else one page of each track */
    MERGED_EXTENTS = 256,    /* so many small saves are uploaded again as one */
};

#define MOST_STORED_PER_LIVE_BYTE 1.8

/* ---- The pieces of an extent ---- */

struct piece_walk {
    const attn_cache *cache;
    const struct track_span *spans;
    const struct row_extent *extent;
    int64_t index, track; /* the piece is of page `index` of that track */
    const struct page_layout *layout;
    struct slots slots;
};

static int64_t end_of(const struct row_extent *extent)
{
    return extent->first + extent->tokens;
}

static bool is_in_group(const struct track *track, uint32_t group)
{
    return group == ALL_TRACKS || (track->keep == INT64_MAX) == (group == FULL_TRACKS);
}

static struct piece_walk walk_pieces(const attn_cache *cache, const struct track_span *spans,
                                     const struct row_extent *extent)
{
    return (struct piece_walk){cache, spans, extent, extent->first / KEY_TILE, .track = -1};
}

static bool next_piece(struct piece_walk *walk)
{
    const struct row_extent *extent = walk->extent;
    for (; walk->index < pages_for(end_of(extent)); walk->index++, walk->track = -1)
        while (++walk->track < walk->cache->track_count) {
            const struct track *track = &walk->cache->tracks[walk->track];
            struct track_span span = walk->spans[walk->track];
            walk->layout = &track->layout;
            walk->slots =
                (struct slots){tokens_in_page(extent->first, walk->index),
                               tokens_in_page(min64(end_of(extent), span.length), walk->index)};
            if (walk->slots.first < walk->slots.end && is_in_group(track, extent->group) &&
                track_holds(track, span.start, walk->index))
                return true;
        }
    return false;
}

/* Of the extent's rows that these spans hold. */
static size_t row_bytes_in(const attn_cache *cache, const struct track_span *spans,
                           const struct row_extent *extent)
{
    size_t bytes = 0;
    for (struct piece_walk walk = walk_pieces(cache, spans, extent); next_piece(&walk);)
        bytes += least_packed_bytes(walk.layout, walk.slots);
    return bytes;
}

static size_t span_bytes(const attn_cache *cache)
{
    return (size_t)cache->track_count * sizeof(struct track_span);
}

static struct key extent_key(const struct remote_cache *remote, int64_t id,
                             const struct row_extent *extent)
{
    return data_key(remote, format_key("rows/%" PRId64 "/%" PRIu32 "-%016" PRIx64, id,
                                       extent->generation, extent->object)
                                .text);
}

static struct key block_key(const struct remote_cache *remote, const struct sequence_name *name)
{
    return data_key(remote, format_key("blocks/%s", hex_digest(name->digest).text).text);
}

static const struct row_extent whole_block = {.tokens = KEY_TILE, .group = ALL_TRACKS};

/* ---- Uploading ---- */

static struct track_span *spans_of(const struct cached_sequence *sequence)
{
    struct track_span *spans = malloc(span_bytes(sequence->cache));
    for (int64_t t = 0; spans && t < sequence->cache->track_count; t++)
        spans[t] = (struct track_span){sequence->tracks[t].length, sequence->tracks[t].start};
    return spans;
}

static attn_status upload_extent(struct bucket_io *io, const char *key,
                                 const struct cached_sequence *sequence,
                                 const struct track_span *spans, const struct row_extent *extent)
{
    const attn_cache *cache = sequence->cache;
    size_t room = span_bytes(cache) + SEAL_BYTES;
    for (struct piece_walk walk = walk_pieces(cache, spans, extent); next_piece(&walk);)
        room += most_packed_bytes(walk.layout, walk.slots);
    struct object object = {.data = malloc(room)};
    if (!object.data)
        return out_of_memory(&io->error);
    char *end = mempcpy(object.data, spans, span_bytes(cache));
    for (struct piece_walk walk = walk_pieces(cache, spans, extent); next_piece(&walk);)
        end =
            page_pack(walk.layout, sequence->tracks[walk.track].pages[walk.index], walk.slots, end);
    object.size = (size_t)(end - object.data);
    attn_status status = bucket_put(io, key, NULL, &object);
    free(object.data);
    io->bucket->counters->uploads += status == ATTN_OK;
    return status;
}

struct upload {
    struct bucket_io *io;
    const struct remote_cache *remote;
    const struct cached_sequence *sequence;
    struct head *next;
};

static attn_status append_extent(const struct upload *upload, struct row_extent extent)
{
    struct head *next = upload->next;
    struct row_extent *extents =
        reallocarray(next->extents, next->at.extent_count + 1, sizeof *extents);
    if (!extents)
        return out_of_memory(&upload->io->error);
    extents[next->at.extent_count++] = extent;
    next->extents = extents;
    return ATTN_OK;
}

static int64_t tokens_per_extent(const attn_cache *cache, uint32_t group)
{
    int64_t bytes = 1;
    for (const struct track *track = cache->tracks; track < cache->tracks + cache->track_count;
         track++)
        bytes += is_in_group(track, group) ? (int64_t)page_bytes(&track->layout) : 0;
    return max64(EXTENT_BYTES / bytes, 1) * KEY_TILE;
}

static attn_status upload_range(const struct upload *upload, uint32_t group, int64_t first,
                                int64_t end)
{
    const struct cached_sequence *sequence = upload->sequence;
    const struct head *next = upload->next;
    for (int64_t step = tokens_per_extent(sequence->cache, group); first < end; first += step) {
        struct row_extent extent = {(uint64_t)(wall_ns() / SECOND_NS) << 32 | (uint32_t)random_id(),
                                    first, (uint32_t)min64(step, end - first), group,
                                    .generation = next->at.generation};
        extent.bytes = (uint32_t)min64((int64_t)row_bytes_in(sequence->cache, next->spans, &extent),
                                       UINT32_MAX);
        if (!extent.bytes)
            continue;
        TRY(upload_extent(upload->io, extent_key(upload->remote, sequence->name.id, &extent).text,
                          sequence, next->spans, &extent));
        TRY(append_extent(upload, extent));
    }
    return ATTN_OK;
}

/* Windows leave dead rows in extents. Past a bound, the extents that are mostly dead are replaced.
 */
static bool has_too_many_dead_rows(const struct upload *upload, const struct head *base)
{
    double stored = 0, live = 0;
    for (const struct row_extent *extent = base->extents;
         extent < base->extents + base->at.extent_count; extent++) {
        size_t bytes = row_bytes_in(upload->sequence->cache, upload->next->spans, extent);
        live += (double)bytes;
        stored += bytes ? extent->bytes : 0;
    }
    return stored > MOST_STORED_PER_LIVE_BYTE * live;
}

/* Returns how many extents stay. A run is merged once it is as long as the first one in it, so a
 * token is uploaded again only a few times however small the saves are. */
static uint32_t before_merge(const struct row_extent *extents, uint32_t count, int64_t most_tokens)
{
    if (count < MERGED_EXTENTS)
        return count;
    const struct row_extent *first = &extents[count - MERGED_EXTENTS];
    int64_t tokens = end_of(&extents[count - 1]) - first->first;
    return tokens <= most_tokens && 2 * (int64_t)first->tokens <= tokens ? count - MERGED_EXTENTS
                                                                         : count;
}

/* `old` are the group's extents that end by the first change. */
static attn_status upload_group(const struct upload *upload, uint32_t group,
                                const struct row_extent *old, uint32_t count, bool compact)
{
    const attn_cache *cache = upload->sequence->cache;
    int64_t covered = 0, longest = 0;
    count = before_merge(old, count, tokens_per_extent(cache, group));
    for (uint32_t i = 0; i < count; i++) {
        double live = (double)row_bytes_in(cache, upload->next->spans, &old[i]);
        if (live == 0 || (compact && old[i].bytes > MOST_STORED_PER_LIVE_BYTE * live))
            continue;
        TRY(upload_range(upload, group, covered, old[i].first));
        TRY(append_extent(upload, old[i]));
        covered = end_of(&old[i]);
    }
    for (int64_t t = 0; t < cache->track_count; t++)
        longest = max64(longest,
                        is_in_group(&cache->tracks[t], group) ? upload->next->spans[t].length : 0);
    return upload_range(upload, group, covered, longest);
}

attn_status upload_sequence(struct bucket_io *io, const struct remote_cache *remote,
                            const struct cached_sequence *sequence, const struct head *base,
                            int64_t first_changed, struct head *next)
{
    struct upload upload = {io, remote, sequence, next};
    if (!(next->spans = spans_of(sequence)))
        return out_of_memory(&io->error);
    next->at.track_count = (uint32_t)sequence->cache->track_count;
    bool compact = base->at.extent_count && has_too_many_dead_rows(&upload, base);
    for (uint32_t group = 0, end = 0; group < TRACK_GROUPS; group++) {
        uint32_t first = end, unchanged = 0;
        for (; end < base->at.extent_count && base->extents[end].group == group; end++)
            unchanged += end_of(&base->extents[end]) <= first_changed;
        TRY(upload_group(&upload, group, unchanged ? base->extents + first : NULL, unchanged,
                         compact));
    }
    return ATTN_OK;
}

attn_status block_exists(struct bucket_io *io, const struct remote_cache *remote,
                         const struct sequence_name *name)
{
    return bucket_send(io, &(struct s3_request){"HEAD", .key = block_key(remote, name).text});
}

attn_status upload_block(struct bucket_io *io, const struct remote_cache *remote,
                         const struct cached_sequence *block)
{
    struct track_span *spans = spans_of(block);
    attn_status status =
        spans ? upload_extent(io, block_key(remote, &block->name).text, block, spans, &whole_block)
              : out_of_memory(&io->error);
    free(spans);
    return status;
}

/* ---- Downloading ---- */

/* Each page is filled from its first slot on, so none keeps stale rows among its tokens. */
struct download {
    struct bucket_io *io;
    struct cached_sequence *sequence;
    int64_t first_page; /* the earlier ones are there already */
    int64_t missing;    /* slots */
};

static attn_status malformed(struct bucket_io *io)
{
    return attn_fail(&io->error, ATTN_DAMAGED, NULL,
                     "its rows in the store do not fit its lengths");
}

static attn_status take_pages(struct download *download)
{
    struct cached_sequence *sequence = download->sequence;
    attn_cache *cache = sequence->cache;
    struct allocator allocator = {&cache->account, 0, download->io->control};
    attn_error *error = &download->io->error;
    if (!sequence->resident)
        TRY(outline_reserve(sequence, allocator.control, error));
    download->first_page = INT64_MAX;
    for (int64_t t = 0; t < cache->track_count; t++) {
        struct page_table *table = &sequence->tracks[t];
        for (int64_t i = 0; i < pages_for(table->length); i++) {
            if (table->pages[i] || !track_holds(&cache->tracks[t], table->start, i))
                continue;
            TRY(page_take(allocator, page_bytes(&cache->tracks[t].layout), &table->pages[i],
                          error));
            download->first_page = min64(download->first_page, i);
            download->missing += tokens_in_page(table->length, i);
        }
    }
    return ATTN_OK;
}

static bool has_spans(const attn_cache *cache, const struct object *object)
{
    return object->size >= span_bytes(cache) &&
           spans_are_valid(cache, (const struct track_span *)object->data, cache->track_count);
}

static attn_status unpack_extent(struct download *download, const struct row_extent *extent,
                                 const struct object *object)
{
    const attn_cache *cache = download->sequence->cache;
    const struct track_span *spans = (const struct track_span *)object->data;
    if (!has_spans(cache, object))
        return malformed(download->io);
    const char *packed = object->data + span_bytes(cache), *end = object->data + object->size;
    size_t bytes;
    for (struct piece_walk walk = walk_pieces(cache, spans, extent); next_piece(&walk);
         packed += bytes) {
        const struct page_table *table = &download->sequence->tracks[walk.track];
        bytes = packed_bytes(walk.layout, walk.slots, packed, (size_t)(end - packed));
        if (bytes > (size_t)(end - packed) ||
            walk.slots.end > tokens_in_page(table->length, walk.index))
            return malformed(download->io);
        if (walk.index < download->first_page || !table->pages[walk.index])
            continue;
        page_unpack(walk.layout, table->pages[walk.index], walk.slots, packed);
        download->missing -= walk.slots.end - walk.slots.first;
    }
    download->io->bucket->counters->downloads++;
    return ATTN_OK;
}

int64_t tokens_unchanged_since(const struct head *head, uint32_t generation)
{
    int64_t tokens = INT64_MAX;
    for (uint32_t t = 0; t < head->at.track_count; t++)
        tokens = min64(tokens, head->spans[t].length);
    for (uint32_t i = 0; i < head->at.extent_count; i++)
        if (head->extents[i].generation > generation)
            tokens = min64(tokens, head->extents[i].first);
    return tokens;
}

attn_status download_sequence(struct bucket_io *io, const struct remote_cache *remote,
                              const struct head *head, struct cached_sequence *outline)
{
    struct download download = {io, .sequence = outline};
    TRY(take_pages(&download));
    for (uint32_t i = 0; i < head->at.extent_count; i++) {
        const struct row_extent *extent = &head->extents[i];
        struct object object;
        if (pages_for(end_of(extent)) <= download.first_page)
            continue;
        TRY(bucket_get(io, extent_key(remote, outline->name.id, extent).text, &object));
        attn_status status = unpack_extent(&download, extent, &object);
        free(object.data);
        TRY(status);
    }
    return download.missing ? malformed(io) : ATTN_OK;
}

static attn_status unpack_block(struct bucket_io *io, attn_cache *cache,
                                const struct sequence_name *name, const struct object *object,
                                struct cached_sequence **block)
{
    const struct track_span *spans = (const struct track_span *)object->data;
    bool whole = has_spans(cache, object);
    for (int64_t t = 0; whole && t < cache->track_count; t++)
        whole = spans[t].length == KEY_TILE || (cache->tracks[t].residual && !spans[t].length);
    if (!whole)
        return malformed(io);
    TRY(sequence_outline(cache, name, spans, block, &io->error));
    struct download download = {io, .sequence = *block};
    TRY(take_pages(&download));
    return unpack_extent(&download, &whole_block, object);
}

attn_status download_block(struct bucket_io *io, const struct remote_cache *remote,
                           attn_cache *cache, const struct sequence_name *name,
                           struct cached_sequence **block)
{
    struct object object;
    struct key key = block_key(remote, name);
    *block = NULL;
    attn_status status = bucket_get(io, key.text, &object);
    if (status == ATTN_OK)
        status = unpack_block(io, cache, name, &object, block);
    free(object.data);
    if (status != ATTN_OK) {
        sequence_destroy(*block);
        *block = NULL;
    }
    if (status == ATTN_DAMAGED) /* so that it is published anew */
        bucket_delete(&(struct bucket_io){io->bucket, io->control, .patience = io->patience},
                      key.text);
    return status;
}
