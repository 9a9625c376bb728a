#include "state.h"

attn_status sequence_outline(attn_cache *cache, const struct sequence_name *name,
                             const struct track_span *spans, struct cached_sequence **outline,
                             attn_error *error)
{
    struct allocator allocator = {&cache->account, UNLIMITED_CREDIT, &(struct control){0}};
    TRY(sequence_create(cache, name->id, allocator, outline, error));
    (*outline)->name = *name;
    (*outline)->resident = false;
    for (int64_t t = 0; spans && t < cache->track_count; t++)
        (*outline)->tracks[t] = (struct page_table){spans[t].length, .start = spans[t].start};
    return ATTN_OK;
}

attn_status outline_reserve(struct cached_sequence *outline, struct control *control,
                            attn_error *error)
{
    struct allocator allocator = {&outline->cache->account, 0, control};
    outline->resident = true;
    for (int64_t t = 0; t < outline->cache->track_count; t++)
        TRY(page_table_reserve(&outline->tracks[t], pages_for(outline->tracks[t].length), allocator,
                               error));
    return ATTN_OK;
}

attn_status install_outline(attn_cache *cache, int64_t id, const struct track_span *spans,
                            struct cached_sequence **sequence, attn_error *error)
{
    struct cached_sequence *outline, *present = cache_find(cache, id);
    TRY(sequence_outline(cache, &(struct sequence_name){.id = id}, spans, &outline, error));
    outline->committed = true;
    attn_status status = present ? ATTN_OK : cache_insert(outline, error);
    if (present) {
        sequence_unload(present);
        sequence_exchange(present, outline);
    }
    if (present || status != ATTN_OK)
        sequence_destroy(outline);
    *sequence = cache_find(cache, id);
    return status;
}

bool spans_are_valid(const attn_cache *cache, const struct track_span *spans, int64_t count)
{
    bool valid = count == cache->track_count;
    for (int64_t t = 0; valid && t < count; t++)
        valid = track_allows(&cache->tracks[t], spans[t].length, spans[t].start);
    return valid;
}
