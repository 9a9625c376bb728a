#include "export.h"

#include "core/pages/sketch_encode.h"
#include "core/problem/checks.h"
#include "transaction.h"

#include <inttypes.h>
#include <string.h>

/* Whether version 1 can describe the cache's rows. */
static bool has_plain_rows(const struct cache_config *config)
{
    return !config->format->residual && !config->center_keys && !config->value_from_key &&
           !*config->model && cache_config_is_uniform(config, SIZE_KV_HEADS) &&
           cache_config_is_uniform(config, SIZE_HEAD_DIM) &&
           cache_config_is_uniform(config, SIZE_VALUE_DIM);
}

static bool needs_version_2(const struct cache_config *config)
{
    return !has_plain_rows(config) || !cache_config_is_uniform(config, SIZE_WINDOW) ||
           config->sizes[0][SIZE_WINDOW] != NO_WINDOW;
}

/* What the tensors must hold. */
struct totals {
    int64_t tokens, bytes, page_bytes;
};

static void add_track(struct totals *totals, const struct track *track, int64_t length,
                      int64_t start)
{
    const struct page_layout *layout = &track->layout;
    int64_t tokens = max64(length - start, 0) +
                     (track->residual ? min64(min64(length, start), KEY_TILE) : 0),
            row = 0;
    for (int side = KEYS; side < layout->sides; side++)
        row +=
            layout->row_bytes[side] + (layout->format->quantised ? (int64_t)sizeof(uint16_t) : 0);
    totals->tokens += tokens;
    totals->bytes +=
        layout->heads *
        (tokens * row + (layout->centre ? pages_for(tokens) * (int64_t)centre_bytes(layout) : 0));
    totals->page_bytes += pages_for(tokens) * (int64_t)page_bytes(layout) +
                          pages_for(length) * (int64_t)sizeof(struct page *);
}

static attn_sequence_data shapes_for(const attn_cache *cache, bool version_2, struct totals totals)
{
    if (version_2)
        return (attn_sequence_data){
            .lengths = {NULL, ATTN_I64, 2, {cache->track_count, 2}},
            .k = {NULL, ATTN_U8, 1, {totals.bytes}},
            .v = {NULL, ATTN_U8, 1, {(int64_t)strlen(cache_config_text_of_rows(cache->text))}}};
    attn_cache_geometry geometry = cache_layer_geometry(cache, 0);
    attn_sequence_data data = {
        .lengths = {NULL, ATTN_I64, 1, {geometry.layers}},
        .k = {NULL, geometry.dtype, 3, {totals.tokens, geometry.kv_heads, geometry.head_dim}},
        .v = {NULL, geometry.dtype, 3, {totals.tokens, geometry.kv_heads, geometry.value_dim}},
    };
    if (cache->config->format->quantised)
        data.k_scales = data.v_scales =
            (attn_tensor){NULL, ATTN_BF16, 2, {totals.tokens, geometry.kv_heads}};
    return data;
}

/* Where the next token stands in the portable tensors. In version 2 all parts share one place. */
struct cursor {
    char *places[4], **rows[2], **scales[2];
    bool exporting;
};

static void copy(void *stored, char **portable, size_t bytes, bool exporting)
{
    memcpy(exporting ? *portable : stored, exporting ? stored : *portable, bytes);
    *portable += bytes;
}

static void transfer_centre(const struct page_layout *layout, struct centre *centre, int64_t tokens,
                            struct cursor *cursor)
{
    uint64_t keys = cursor->exporting ? centre->keys & low_bits(tokens) : 0;
    copy(cursor->exporting ? &keys : &centre->keys, cursor->rows[KEYS], sizeof keys,
         cursor->exporting);
    copy(centre->elements, cursor->rows[KEYS], centre_bytes(layout) - sizeof keys,
         cursor->exporting);
    for (int d = layout->width[KEYS]; !cursor->exporting && d < padded(layout->width[KEYS]); d++)
        centre->elements[d] = 0;
}

static void transfer_page(const struct page_layout *layout, const struct page *page, int64_t tokens,
                          struct cursor *cursor)
{
    for (int64_t head = 0; layout->centre && head < layout->heads; head++)
        transfer_centre(layout, page_centre(layout, page, head), tokens, cursor);
    for (int64_t slot = 0; slot < tokens; slot++)
        for (int64_t i = 0; i < layout->sides * layout->heads; i++) {
            int64_t head = i / layout->sides;
            enum side side = i % layout->sides;
            copy(page_row(layout, page, head, side, slot), cursor->rows[side],
                 (size_t)layout->row_bytes[side], cursor->exporting);
            if (layout->format->quantised)
                copy(page_scales(layout, page, head, side) + slot, cursor->scales[side],
                     sizeof(uint16_t), cursor->exporting);
        }
    for (int64_t i = 0; !cursor->exporting && tokens == KEY_TILE && i < 2 * layout->heads; i++)
        page_summarise(layout, page, i / 2, i % 2);
}

/* Copies every token between the sequence's pages and the portable tensors. */
static attn_status transfer(const struct cached_sequence *sequence, const attn_sequence_data *data,
                            bool exporting, struct control *control)
{
    struct cursor cursor = {{data->k.data, data->v.data, data->k_scales.data, data->v_scales.data},
                            .exporting = exporting};
    for (enum side side = KEYS; side <= VALUES; side++) {
        cursor.rows[side] = &cursor.places[is_version_2(data) ? 0 : side];
        cursor.scales[side] = &cursor.places[is_version_2(data) ? 0 : 2 + side];
    }
    for (int64_t t = 0; t < sequence->cache->track_count; t++) {
        const struct page_table *table = &sequence->tracks[t];
        for (int64_t i = 0; i < pages_for(table->length); i++) {
            if (!control_proceed(control, now_ns()))
                return control->status;
            if (table->pages[i])
                transfer_page(&sequence->cache->tracks[t].layout, table->pages[i],
                              min64(table->length - i * KEY_TILE, KEY_TILE), &cursor);
        }
    }
    return ATTN_OK;
}

struct export
{
    attn_sequence_data *data;
    attn_sequence_allocator *allocate;
    void *context;
};

static attn_status export_locked(struct transaction *transaction, void *context, attn_error *error)
{
    const struct export *export = context;
    const attn_cache *cache = transaction->cache;
    const struct cached_sequence *sequence = transaction->updates->sequence;
    attn_sequence_data *data = export->data;
    if (!sequence)
        return no_such_sequence(transaction->updates->id, NULL, error);
    struct totals totals = {0};
    for (int64_t t = 0; t < cache->track_count; t++)
        add_track(&totals, &cache->tracks[t], sequence->tracks[t].length,
                  sequence->tracks[t].start);
    *data = shapes_for(cache, needs_version_2(cache->config), totals);
    TRY(export->allocate(export->context, data, error));
    for (size_t t = 0, at = 0; t < (size_t)cache->track_count; t++) {
        attn_store(data->lengths.data, ATTN_I64, at++, (double)sequence->tracks[t].length);
        if (is_version_2(data))
            attn_store(data->lengths.data, ATTN_I64, at++, (double)sequence->tracks[t].start);
    }
    if (is_version_2(data))
        memcpy(data->v.data, cache_config_text_of_rows(cache->text), attn_tensor_bytes(&data->v));
    return transfer(sequence, data, true, transaction->allocator.control);
}

attn_status sequence_export(attn_cache *cache, int64_t id, attn_sequence_data *data,
                            attn_sequence_allocator *allocate, void *context,
                            struct control *control, attn_error *error)
{
    return transact(cache, &(struct update){.id = id}, 1, false, export_locked,
                    &(struct export){data, allocate, context}, control, error);
}

/* ---- Importing ---- */

static attn_status check_same_type(const attn_tensor *given, const attn_tensor *needed,
                                   const char *name, attn_error *error)
{
    if (given->dtype == needed->dtype && given->rank == needed->rank &&
        memcmp(given->shape, needed->shape, (size_t)needed->rank * sizeof *needed->shape) == 0)
        return ATTN_OK;
    return attn_fail(
        error, ATTN_CONFLICT, name, "%s is %s %s, but this cache and these lengths need %s %s",
        name, attn_dtype_name(given->dtype), format_shape(given->shape, given->rank).text,
        attn_dtype_name(needed->dtype), format_shape(needed->shape, needed->rank).text);
}

static attn_status check_config(const attn_cache *cache, const attn_sequence_data *data,
                                attn_error *error)
{
    const char *own = cache_config_text_of_rows(cache->text);
    size_t size = data->v.dtype == ATTN_U8 && data->v.rank == 1 ? attn_tensor_bytes(&data->v) : 0;
    if (!is_version_2(data))
        return has_plain_rows(cache->config) ? ATTN_OK
                                             : attn_fail(error, ATTN_CONFLICT, "format_version",
                                                         "the sequence has format version 1, which "
                                                         "cannot be from a cache with %.400s",
                                                         own);
    if (size == strlen(own) && memcmp(data->v.data, own, size) == 0)
        return ATTN_OK;
    return attn_fail(error, ATTN_CONFLICT, "design",
                     "the sequence is from a cache with %.*s, but this one has %.280s",
                     (int)(size < 280 ? size : 280), size ? (const char *)data->v.data : "", own);
}

/* A track's length and start. */
static struct page_table extent_in(const attn_sequence_data *data, int64_t t)
{
    struct page_table extent = {0};
    size_t columns = is_version_2(data) ? 2 : 1;
    const char *row = (const char *)data->lengths.data + (size_t)t * columns * sizeof(int64_t);
    memcpy(&extent.length, row, sizeof extent.length);
    memcpy(&extent.start, row + sizeof(int64_t), (columns - 1) * sizeof extent.start);
    return extent;
}

static attn_status check_data(const attn_cache *cache, const attn_sequence_data *data,
                              struct totals *totals, attn_error *error)
{
    TRY(check_config(cache, data, error));
    attn_sequence_data needed = shapes_for(cache, is_version_2(data), *totals);
    TRY(check_same_type(&data->lengths, &needed.lengths, is_version_2(data) ? "extents" : "lengths",
                        error));
    for (int64_t t = 0; t < cache->track_count; t++) {
        struct page_table extent = extent_in(data, t);
        if (!track_allows(&cache->tracks[t], extent.length, extent.start) ||
            extent.length != extent_in(data, t % cache->config->layers).length ||
            totals->page_bytes > UNLIMITED_CREDIT)
            return attn_fail(error, ATTN_INVALID, "lengths",
                             "lengths[%" PRId64 "] is %" PRId64 ", which is no length", t,
                             extent.length);
        add_track(totals, &cache->tracks[t], extent.length, extent.start);
    }
    needed = shapes_for(cache, is_version_2(data), *totals);
    TRY(check_same_type(&data->k, &needed.k, is_version_2(data) ? "rows" : "k", error));
    TRY(check_same_type(&data->v, &needed.v, "v", error));
    TRY(check_same_type(&data->k_scales, &needed.k_scales, "k_scales", error));
    return check_same_type(&data->v_scales, &needed.v_scales, "v_scales", error);
}

struct import {
    const attn_sequence_data *data;
    struct totals totals;
};

static attn_status stage_import(struct transaction *transaction, void *context, attn_error *error)
{
    const struct import *import = context;
    const attn_cache *cache = transaction->cache;
    struct update *update = transaction->updates;
    TRY(transaction_replace(transaction, update, import->totals.page_bytes, error));
    for (int64_t t = 0; t < cache->track_count; t++) {
        struct page_table *table = &update->replacement->tracks[t];
        *table = extent_in(import->data, t);
        TRY(page_table_reserve(table, pages_for(table->length), transaction->allocator, error));
        for (int64_t i = 0; i < pages_for(table->length); i++)
            if (track_holds(&cache->tracks[t], table->start, i))
                TRY(page_take(transaction->allocator, page_bytes(&cache->tracks[t].layout),
                              &table->pages[i], error));
    }
    TRY(transaction_admit(transaction, error));
    return transfer(update->replacement, import->data, false, transaction->allocator.control);
}

attn_status sequence_import(attn_cache *cache, int64_t id, const attn_sequence_data *data,
                            struct control *control, attn_error *error)
{
    struct import import = {.data = data};
    TRY(check_sequence_id(id, NULL, error));
    TRY(check_data(cache, data, &import.totals, error));
    struct update update = {id, NEEDS_EXISTENCE, .may_be_new = true};
    return transact(cache, &update, 1, true, stage_import, &import, control, error);
}
