/* A sequence leaves in the earliest version that holds it whole, so that most files open in every
 * release. A file's config says which transforms it has room for, and any cache with as much room
 * takes it. */
#include "export.h"

#include "core/pages/key_encoder.h"
#include "core/pages/sketch_encode.h"
#include "core/problem/checks.h"
#include "transaction.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Whether version 1 can describe the cache's rows, where they have no transforms. */
static bool has_plain_rows(const struct cache_config *config)
{
    return !config->format->residual && !config->value_from_key && !*config->model &&
           cache_config_is_uniform(config, SIZE_KV_HEADS) &&
           cache_config_is_uniform(config, SIZE_HEAD_DIM) &&
           cache_config_is_uniform(config, SIZE_VALUE_DIM);
}

static bool fits_version_1(const struct cache_config *config)
{
    return has_plain_rows(config) && !config->center_keys && !config->adaptive &&
           cache_config_is_uniform(config, SIZE_WINDOW) &&
           config->sizes[0][SIZE_WINDOW] == NO_WINDOW;
}

int sequence_data_version(const attn_sequence_data *data)
{
    if (!is_packed(data))
        return 1;
    return cache_config_text_is_adaptive(data->v.data, attn_tensor_bytes(&data->v)) ? 3 : 2;
}

/* The transforms that a file has for each head of each page. */
struct room {
    int centres, gains;
};

static struct room room_of(const struct cache_config *config)
{
    struct transform_layout layout = transform_layout_of(config, 0);
    return (struct room){layout.centres, layout.gains};
}

static struct transform_layout layout_in_file(const struct page_layout *page, struct room room)
{
    struct transform_layout layout = page->transform_layout;
    layout.centres = page->transforms ? room.centres : 0;
    layout.gains = page->transforms ? room.gains : 0;
    return layout;
}

/* What the tensors must hold. */
struct totals {
    int64_t tokens, bytes, page_bytes;
};

static void add_track(struct totals *totals, const struct track *track, struct room room,
                      int64_t length, int64_t start)
{
    const struct page_layout *layout = &track->layout;
    struct transform_layout transforms = layout_in_file(layout, room);
    int64_t tokens = max64(length - start, 0) +
                     (track->residual ? min64(min64(length, start), KEY_TILE) : 0),
            row = 0;
    for (int side = KEYS; side < layout->sides; side++)
        row += layout->row_bytes[side] + (layout->scales[side] ? (int64_t)sizeof(uint16_t) : 0);
    totals->tokens += tokens;
    totals->bytes +=
        layout->heads * (tokens * row + pages_for(tokens) * (int64_t)transforms_bytes(&transforms));
    totals->page_bytes += pages_for(tokens) * (int64_t)page_bytes(layout) +
                          pages_for(length) * (int64_t)sizeof(struct page *);
}

/* `design` is the config's text, and has no dtype in version 1. */
static attn_sequence_data shapes_for(const attn_cache *cache, attn_tensor design,
                                     struct totals totals)
{
    if (design.dtype)
        return (attn_sequence_data){.lengths = {NULL, ATTN_I64, 2, {cache->track_count, 2}},
                                    .k = {NULL, ATTN_U8, 1, {totals.bytes}},
                                    .v = design};
    attn_cache_geometry geometry = cache_layer_geometry(cache, 0);
    attn_sequence_data data = {
        .lengths = {NULL, ATTN_I64, 1, {geometry.layers}},
        .k = {NULL, geometry.dtype, 3, {totals.tokens, geometry.kv_heads, geometry.head_dim}},
        .v = {NULL, geometry.dtype, 3, {totals.tokens, geometry.kv_heads, geometry.value_dim}},
    };
    if (row_format_of(geometry.dtype).scaled)
        data.k_scales = data.v_scales =
            (attn_tensor){NULL, ATTN_BF16, 2, {totals.tokens, geometry.kv_heads}};
    return data;
}

/* Where the next token stands in the portable tensors. In a packed form all parts share one place.
 */
struct cursor {
    char *places[4], **rows[2], **scales[2];
    bool exporting;
    struct room room;
};

static void copy(void *stored, char **portable, size_t bytes, bool exporting)
{
    memcpy(exporting ? *portable : stored, exporting ? stored : *portable, bytes);
    *portable += bytes;
}

/* With less room than the page, a file has at most its first centre. */
static void export_transforms(struct key_transforms page, const struct transform_layout *file,
                              int tokens, char *to)
{
    if (file->gains) {
        memcpy(to, page.keys, transforms_bytes(file));
    } else if (file->centres) {
        memcpy(to, page.keys, sizeof *page.keys);
        memcpy(to + sizeof *page.keys, centre_at(page, 0), centre_bytes(file));
        if (page.layout->gains && *page.keys && !(*page.keys & low_bits(tokens)))
            memset(to + sizeof *page.keys, 0, centre_bytes(file)); /* it is a later key's */
    }
    transforms_truncate(to, file, tokens);
}

/* Whatever the file says, a key gets one centre and one set of gains, and padding is zero. */
static void import_transforms(struct key_transforms page, const struct transform_layout *file,
                              const char *from)
{
    const struct transform_layout *layout = page.layout;
    memset(page.keys, 0, transforms_bytes(layout));
    if (file->gains) {
        memcpy(page.keys, from, transforms_bytes(file));
        page.keys[1] &= ~page.keys[0];
        keys_with_gains(page)[1] &= ~keys_with_gains(page)[0];
    } else if (file->centres) {
        memcpy(page.keys, from, sizeof *page.keys);
        memcpy(centre_at(page, 0), from + sizeof *page.keys, centre_bytes(file));
    }
    for (int i = 0; i < layout->centres; i++)
        memset(centre_at(page, i) + layout->width, 0,
               sizeof(uint16_t) * (size_t)(padded(layout->width) - layout->width));
}

static void transfer_page(const struct page_layout *layout, const struct page *page, int64_t tokens,
                          struct cursor *cursor)
{
    struct transform_layout file = layout_in_file(layout, cursor->room);
    for (int64_t head = 0; layout->transforms && head < layout->heads; head++) {
        struct key_transforms transforms = page_transforms(layout, page, head, KEYS);
        if (cursor->exporting)
            export_transforms(transforms, &file, (int)tokens, *cursor->rows[KEYS]);
        else
            import_transforms(transforms, &file, *cursor->rows[KEYS]);
        *cursor->rows[KEYS] += transforms_bytes(&file);
    }
    for (int64_t slot = 0; slot < tokens; slot++)
        for (int64_t i = 0; i < layout->sides * layout->heads; i++) {
            int64_t head = i / layout->sides;
            enum side side = i % layout->sides;
            copy(page_row(layout, page, head, side, slot), cursor->rows[side],
                 (size_t)layout->row_bytes[side], cursor->exporting);
            if (layout->scales[side])
                copy(page_scales(layout, page, head, side) + slot, cursor->scales[side],
                     sizeof(uint16_t), cursor->exporting);
        }
    for (int64_t i = 0; !cursor->exporting && tokens == KEY_TILE && i < 2 * layout->heads; i++)
        page_summarise(layout, page, i / 2, i % 2);
}

/* Copies every token between the sequence's pages and the portable tensors. */
static attn_status transfer(const struct cached_sequence *sequence, const attn_sequence_data *data,
                            struct room room, bool exporting, struct control *control)
{
    struct cursor cursor = {{data->k.data, data->v.data, data->k_scales.data, data->v_scales.data},
                            .exporting = exporting,
                            .room = room};
    for (enum side side = KEYS; side <= VALUES; side++) {
        cursor.rows[side] = &cursor.places[is_packed(data) ? 0 : side];
        cursor.scales[side] = &cursor.places[is_packed(data) ? 0 : 2 + side];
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

/* Whether some key of the page uses more transforms than there is room for. */
static bool page_exceeds(const struct page_layout *layout, const struct page *page, int64_t tokens,
                         struct room room)
{
    const struct transform_layout *own = &layout->transform_layout;
    uint64_t keys = 0;
    for (int64_t head = 0; page && layout->transforms && head < layout->heads; head++)
        for (int i = room.centres; i < own->centres + own->gains; i++)
            keys |= page_transforms(layout, page, head, KEYS).keys[i];
    return keys & low_bits(tokens);
}

static bool needs_adaptive(const struct cached_sequence *sequence)
{
    const attn_cache *cache = sequence->cache;
    struct room room = {.centres = cache->config->center_keys};
    for (int64_t t = 0; cache->config->adaptive && t < cache->track_count; t++) {
        const struct page_table *table = &sequence->tracks[t];
        for (int64_t i = 0; i < pages_for(table->length); i++)
            if (page_exceeds(&cache->tracks[t].layout, table->pages[i],
                             table->length - i * KEY_TILE, room))
                return true;
    }
    return false;
}

static attn_status export_as(const struct cached_sequence *sequence,
                             const struct cache_config *config, const char *design,
                             const struct export *export, struct control *control,
                             attn_error *error)
{
    const attn_cache *cache = sequence->cache;
    attn_sequence_data *data = export->data;
    struct totals totals = {0};
    for (int64_t t = 0; t < cache->track_count; t++)
        add_track(&totals, &cache->tracks[t], room_of(config), sequence->tracks[t].length,
                  sequence->tracks[t].start);
    *data = shapes_for(cache,
                       fits_version_1(config)
                           ? (attn_tensor){0}
                           : (attn_tensor){NULL, ATTN_U8, 1, {(int64_t)strlen(design)}},
                       totals);
    TRY(export->allocate(export->context, data, error));
    for (size_t t = 0, at = 0; t < (size_t)cache->track_count; t++) {
        attn_store(data->lengths.data, ATTN_I64, at++, (double)sequence->tracks[t].length);
        if (is_packed(data))
            attn_store(data->lengths.data, ATTN_I64, at++, (double)sequence->tracks[t].start);
    }
    if (is_packed(data))
        memcpy(data->v.data, design, attn_tensor_bytes(&data->v));
    return transfer(sequence, data, room_of(config), true, control);
}

static attn_status export_locked(struct transaction *transaction, void *context, attn_error *error)
{
    const struct cache_config *own = transaction->cache->config;
    const struct cached_sequence *sequence = transaction->updates->sequence;
    if (!sequence)
        return no_such_sequence(transaction->updates->id, NULL, error);
    struct cache_config *config = malloc(cache_config_bytes(own));
    char *text = NULL;
    if (config) {
        memcpy(config, own, cache_config_bytes(own));
        config->adaptive = needs_adaptive(sequence);
        text = cache_config_to_text(config);
    }
    attn_status status = text ? export_as(sequence, config, cache_config_text_of_rows(text),
                                          context, transaction->allocator.control, error)
                              : out_of_memory(error);
    free(text);
    free(config);
    return status;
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

/* Finds the room that the file's pages have, which the cache's must have too. */
static attn_status check_config(const attn_cache *cache, const attn_sequence_data *data,
                                struct room *room, attn_error *error)
{
    const char *own = cache_config_text_of_rows(cache->text);
    size_t size = data->v.dtype == ATTN_U8 && data->v.rank == 1 ? attn_tensor_bytes(&data->v) : 0;
    if (!is_packed(data))
        return has_plain_rows(cache->config) ? ATTN_OK
                                             : attn_fail(error, ATTN_CONFLICT, "format_version",
                                                         "the sequence has format version 1, which "
                                                         "cannot be from a cache with %.400s",
                                                         own);
    const char *design = size ? data->v.data : "";
    char *text = strndup(design, size);
    struct cache_config *config = NULL;
    attn_status status = text ? cache_config_from_text(text, &config, error) : out_of_memory(error);
    bool fits = status == ATTN_OK && strlen(text) == size &&
                cache_config_same_rows(config, cache->config) &&
                room_of(config).centres <= room_of(cache->config).centres;
    if (fits)
        *room = room_of(config);
    free(config);
    free(text);
    if (fits || status == ATTN_NO_MEMORY)
        return status;
    return attn_fail(error, ATTN_CONFLICT, "design",
                     "the sequence is from a cache with %.*s, but this one has %.280s",
                     (int)(size < 280 ? size : 280), design, own);
}

/* A track's length and start. */
static struct page_table extent_in(const attn_sequence_data *data, int64_t t)
{
    struct page_table extent = {0};
    size_t columns = is_packed(data) ? 2 : 1;
    const char *row = (const char *)data->lengths.data + (size_t)t * columns * sizeof(int64_t);
    memcpy(&extent.length, row, sizeof extent.length);
    memcpy(&extent.start, row + sizeof(int64_t), (columns - 1) * sizeof extent.start);
    return extent;
}

struct import {
    const attn_sequence_data *data;
    struct room room;
    struct totals totals;
};

static attn_status check_data(const attn_cache *cache, struct import *import, attn_error *error)
{
    const attn_sequence_data *data = import->data;
    struct totals *totals = &import->totals;
    TRY(check_config(cache, data, &import->room, error));
    attn_tensor design = is_packed(data) ? data->v : (attn_tensor){0};
    attn_sequence_data needed = shapes_for(cache, design, *totals);
    TRY(check_same_type(&data->lengths, &needed.lengths, is_packed(data) ? "extents" : "lengths",
                        error));
    for (int64_t t = 0; t < cache->track_count; t++) {
        struct page_table extent = extent_in(data, t);
        if (!track_allows(&cache->tracks[t], extent.length, extent.start) ||
            extent.length != extent_in(data, t % cache->config->layers).length ||
            totals->page_bytes > UNLIMITED_CREDIT)
            return attn_fail(error, ATTN_INVALID, "lengths",
                             "lengths[%" PRId64 "] is %" PRId64 ", which is no length", t,
                             extent.length);
        add_track(totals, &cache->tracks[t], import->room, extent.length, extent.start);
    }
    needed = shapes_for(cache, design, *totals);
    TRY(check_same_type(&data->k, &needed.k, is_packed(data) ? "rows" : "k", error));
    TRY(check_same_type(&data->v, &needed.v, "v", error));
    TRY(check_same_type(&data->k_scales, &needed.k_scales, "k_scales", error));
    return check_same_type(&data->v_scales, &needed.v_scales, "v_scales", error);
}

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
    return transfer(update->replacement, import->data, import->room, false,
                    transaction->allocator.control);
}

attn_status sequence_import(attn_cache *cache, int64_t id, const attn_sequence_data *data,
                            struct control *control, attn_error *error)
{
    struct import import = {.data = data};
    TRY(check_sequence_id(id, NULL, error));
    TRY(check_data(cache, &import, error));
    struct update update = {id, NEEDS_EXISTENCE, .may_be_new = true};
    return transact(cache, &update, 1, true, stage_import, &import, control, error);
}
