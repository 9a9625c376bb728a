#include "scrub.h"

#include <stdlib.h>

struct range {
    int64_t first, end;
};

struct live_ranges {
    struct range *at;
    size_t count, capacity;
};

static attn_status add_range(struct live_ranges *live, struct range range, attn_error *error)
{
    if (live->count && live->at[live->count - 1].end == range.first) {
        live->at[live->count - 1].end = range.end;
        return ATTN_OK;
    }
    if (live->count == live->capacity) {
        struct range *at = reallocarray(live->at, 2 * live->capacity + 16, sizeof *at);
        if (!at)
            return out_of_memory(error);
        *live = (struct live_ranges){at, live->count, 2 * live->capacity + 16};
    }
    live->at[live->count++] = range;
    return ATTN_OK;
}

/* A row that cannot be understood may use all of the segment. */
static attn_status add_pages(struct folder *folder, struct entry_row *row, struct segment segment,
                             struct live_ranges *live, attn_error *error)
{
    attn_cache *cache = cache_pin(&folder->caches, row->cache.key);
    attn_status status = cache ? index_get(folder->index, row, error) : ATTN_OK;
    if (status == ATTN_OK && row->manifest &&
        manifest_is_sound(row->manifest, row->size, cache, &row->name)) {
        for (struct page_walk walk = walk_pages(row->manifest, cache);
             status == ATTN_OK && next_page(&walk);) {
            int64_t first = walk.place->offset, end = first + (int64_t)page_bytes(walk.layout);
            if (walk.place->segment == segment.number)
                status = add_range(live, (struct range){first, end}, error);
        }
    } else if (status == ATTN_OK) {
        status = add_range(live, (struct range){0, segment.bytes}, error);
    }
    free(row->manifest);
    cache_unpin(&folder->caches, cache);
    return status;
}

static attn_status find_live_ranges(struct folder *folder, struct segment segment,
                                    struct live_ranges *live, attn_error *error)
{
    for (int64_t cursor = 0;;) {
        struct entry_row row = {0};
        attn_status status = index_next_user(folder->index, segment.number, &cursor, &row, error);
        if (status != ATTN_OK)
            return status == ATTN_NOT_FOUND ? ATTN_OK : status;
        TRY(add_pages(folder, &row, segment, live, error));
    }
}

static attn_status erase_range(struct folder *folder, struct segment segment, struct range dead,
                               attn_error *error)
{
    if (dead.first >= dead.end)
        return ATTN_OK;
    folder->erasures++;
    page_pool_forget(&folder->manager->pool, segment.number, dead.first, dead.end);
    int failure = segment_erase(folder->pages, segment.number, dead.first, dead.end);
    return failure ? write_failure(failure, error) : ATTN_OK;
}

static attn_status erase_the_rest(struct folder *folder, struct segment segment,
                                  struct live_ranges *live, attn_error *error)
{
    int64_t end = 0;
    if (live->count)
        qsort(live->at, live->count, sizeof *live->at, compare_ids); /* by `first` */
    for (size_t i = 0; i < live->count; i++) {
        TRY(erase_range(folder, segment, (struct range){end, live->at[i].first}, error));
        end = max64(end, live->at[i].end);
    }
    TRY(erase_range(folder, segment, (struct range){end, segment.bytes}, error));
    segment.bytes = end;
    return folder_revise(folder, &(struct revision){.scrubbed = &segment}, error);
}

attn_status scrub_a_segment(struct folder *folder, attn_error *error)
{
    struct segment segment = index_unscrubbed_segment(folder->index);
    struct live_ranges live = {0};
    if (!segment.number || folder->backups)
        return ATTN_NOT_FOUND;
    attn_status status = find_live_ranges(folder, segment, &live, error);
    if (status == ATTN_OK)
        status = erase_the_rest(folder, segment, &live, error);
    free(live.at);
    return status;
}
