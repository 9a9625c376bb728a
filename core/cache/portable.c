#include "portable.h"

#include "core/problem/checks.h"
#include "summary.h"
#include "transaction.h"

#include <inttypes.h>
#include <string.h>

/* Whether version 1 can describe the cache's rows. */
static bool has_plain_rows(const struct cache_design *design)
{
    return !design->format->wide && !design->center_keys && !design->value_from_key &&
           !*design->model && design_is_uniform(design, SIZE_KV_HEADS) &&
           design_is_uniform(design, SIZE_HEAD_DIM) && design_is_uniform(design, SIZE_VALUE_DIM);
}

static bool needs_version_2(const struct cache_design *design)
{
    return !has_plain_rows(design) || !design_is_uniform(design, SIZE_WINDOW) ||
           design->sizes[0][SIZE_WINDOW] != NO_WINDOW;
}

/* What the tensors must hold. */
struct totals {
    int64_t tokens, bytes, page_bytes;
};

static void add_track(struct totals *totals, const struct track *track, int64_t length,
                      int64_t start)
{
    const struct paging *paging = &track->paging;
    int64_t tokens = max64(length - start, 0) +
                     (track->wide ? min64(min64(length, start), KEY_TILE) : 0),
            row = 0;
    for (int side = KEYS; side < paging->sides; side++)
        row +=
            paging->row_bytes[side] + (paging->format->quantised ? (int64_t)sizeof(uint16_t) : 0);
    totals->tokens += tokens;
    totals->bytes +=
        paging->heads *
        (tokens * row + (paging->centre ? pages_for(tokens) * (int64_t)centre_bytes(paging) : 0));
    totals->page_bytes += pages_for(tokens) * (int64_t)page_bytes(paging) +
                          pages_for(length) * (int64_t)sizeof(struct page *);
}

static attn_sequence_data shapes_for(const attn_cache *cache, bool version_2, struct totals totals)
{
    if (version_2)
        return (attn_sequence_data){
            .lengths = {NULL, ATTN_I64, 2, {cache->track_count, 2}},
            .k = {NULL, ATTN_U8, 1, {totals.bytes}},
            .v = {NULL, ATTN_U8, 1, {(int64_t)strlen(design_text_of_rows(cache->text))}}};
    attn_cache_geometry geometry = attn_cache_describe(cache);
    attn_sequence_data data = {
        .lengths = {NULL, ATTN_I64, 1, {geometry.layers}},
        .k = {NULL, geometry.dtype, 3, {totals.tokens, geometry.kv_heads, geometry.head_dim}},
        .v = {NULL, geometry.dtype, 3, {totals.tokens, geometry.kv_heads, geometry.value_dim}},
    };
    if (cache->design->format->quantised)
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

static void transfer_centre(const struct paging *paging, struct centre *centre, int64_t tokens,
                            struct cursor *cursor)
{
    uint64_t keys = cursor->exporting ? centre->keys & low_bits(tokens) : 0;
    copy(cursor->exporting ? &keys : &centre->keys, cursor->rows[KEYS], sizeof keys,
         cursor->exporting);
    copy(centre->elements, cursor->rows[KEYS], centre_bytes(paging) - sizeof keys,
         cursor->exporting);
    for (int d = paging->width[KEYS]; !cursor->exporting && d < padded(paging->width[KEYS]); d++)
        centre->elements[d] = 0;
}

static void transfer_page(const struct paging *paging, const struct page *page, int64_t tokens,
                          struct cursor *cursor)
{
    for (int64_t head = 0; paging->centre && head < paging->heads; head++)
        transfer_centre(paging, page_centre(paging, page, head), tokens, cursor);
    for (int64_t slot = 0; slot < tokens; slot++)
        for (int64_t i = 0; i < paging->sides * paging->heads; i++) {
            int64_t head = i / paging->sides;
            enum side side = i % paging->sides;
            copy(page_row(paging, page, head, side, slot), cursor->rows[side],
                 (size_t)paging->row_bytes[side], cursor->exporting);
            if (paging->format->quantised)
                copy(page_scales(paging, page, head, side) + slot, cursor->scales[side],
                     sizeof(uint16_t), cursor->exporting);
        }
    for (int64_t i = 0; !cursor->exporting && tokens == KEY_TILE && i < 2 * paging->heads; i++)
        page_summarise(paging, page, i / 2, i % 2);
}

/* Copies every token between the sequence's pages and the portable tensors. */
static attn_status transfer(const struct stored_sequence *sequence, const attn_sequence_data *data,
                            bool exporting, struct control *control)
{
    struct cursor cursor = {{data->k.data, data->v.data, data->k_scales.data, data->v_scales.data},
                            .exporting = exporting};
    for (enum side side = KEYS; side <= VALUES; side++) {
        cursor.rows[side] = &cursor.places[is_version_2(data) ? 0 : side];
        cursor.scales[side] = &cursor.places[is_version_2(data) ? 0 : 2 + side];
    }
    for (int64_t t = 0; t < sequence->cache->track_count; t++) {
        const struct history *history = &sequence->tracks[t];
        for (int64_t i = 0; i < pages_for(history->length); i++) {
            if (!control_proceed(control, now_ns()))
                return control->status;
            if (history->pages[i])
                transfer_page(&sequence->cache->tracks[t].paging, history->pages[i],
                              min64(history->length - i * KEY_TILE, KEY_TILE), &cursor);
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

static attn_status export_claimed(struct transaction *transaction, void *context, attn_error *error)
{
    const struct export *export = context;
    const attn_cache *cache = transaction->cache;
    const struct stored_sequence *sequence = transaction->drafts->sequence;
    attn_sequence_data *data = export->data;
    if (!sequence)
        return no_such_sequence(transaction->drafts->id, NULL, error);
    struct totals totals = {0};
    for (int64_t t = 0; t < cache->track_count; t++)
        add_track(&totals, &cache->tracks[t], sequence->tracks[t].length,
                  sequence->tracks[t].start);
    *data = shapes_for(cache, needs_version_2(cache->design), totals);
    TRY(export->allocate(export->context, data, error));
    for (size_t t = 0, at = 0; t < (size_t)cache->track_count; t++) {
        attn_store(data->lengths.data, ATTN_I64, at++, (double)sequence->tracks[t].length);
        if (is_version_2(data))
            attn_store(data->lengths.data, ATTN_I64, at++, (double)sequence->tracks[t].start);
    }
    if (is_version_2(data))
        memcpy(data->v.data, design_text_of_rows(cache->text), attn_tensor_bytes(&data->v));
    return transfer(sequence, data, true, transaction->payer.control);
}

attn_status sequence_export(attn_cache *cache, int64_t id, attn_sequence_data *data,
                            attn_sequence_allocator *allocate, void *context,
                            struct control *control, attn_error *error)
{
    return transact(cache, &(struct draft){.id = id}, 1, false, export_claimed,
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

static attn_status check_design(const attn_cache *cache, const attn_sequence_data *data,
                                attn_error *error)
{
    const char *own = design_text_of_rows(cache->text);
    size_t size = data->v.dtype == ATTN_U8 && data->v.rank == 1 ? attn_tensor_bytes(&data->v) : 0;
    if (!is_version_2(data))
        return has_plain_rows(cache->design) ? ATTN_OK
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
static struct history extent_in(const attn_sequence_data *data, int64_t t)
{
    struct history extent = {0};
    size_t columns = is_version_2(data) ? 2 : 1;
    const char *row = (const char *)data->lengths.data + (size_t)t * columns * sizeof(int64_t);
    memcpy(&extent.length, row, sizeof extent.length);
    memcpy(&extent.start, row + sizeof(int64_t), (columns - 1) * sizeof extent.start);
    return extent;
}

static attn_status check_data(const attn_cache *cache, const attn_sequence_data *data,
                              struct totals *totals, attn_error *error)
{
    TRY(check_design(cache, data, error));
    attn_sequence_data needed = shapes_for(cache, is_version_2(data), *totals);
    TRY(check_same_type(&data->lengths, &needed.lengths, is_version_2(data) ? "extents" : "lengths",
                        error));
    for (int64_t t = 0; t < cache->track_count; t++) {
        struct history extent = extent_in(data, t);
        if (!track_allows(&cache->tracks[t], extent.length, extent.start) ||
            extent.length != extent_in(data, t % cache->design->layers).length ||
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

static attn_status draft_import(struct transaction *transaction, void *context, attn_error *error)
{
    const struct import *import = context;
    const attn_cache *cache = transaction->cache;
    struct draft *draft = transaction->drafts;
    TRY(transaction_replace(transaction, draft, import->totals.page_bytes, error));
    for (int64_t t = 0; t < cache->track_count; t++) {
        struct history *history = &draft->replacement->tracks[t];
        *history = extent_in(import->data, t);
        TRY(history_reserve(history, pages_for(history->length), transaction->payer, error));
        for (int64_t i = 0; i < pages_for(history->length); i++)
            if (track_holds(&cache->tracks[t], history->start, i))
                TRY(page_take(transaction->payer, page_bytes(&cache->tracks[t].paging),
                              &history->pages[i], error));
    }
    TRY(transaction_admit(transaction, error));
    return transfer(draft->replacement, import->data, false, transaction->payer.control);
}

attn_status sequence_import(attn_cache *cache, int64_t id, const attn_sequence_data *data,
                            struct control *control, attn_error *error)
{
    struct import import = {.data = data};
    TRY(check_sequence_id(id, NULL, error));
    TRY(check_data(cache, data, &import.totals, error));
    struct draft draft = {id, NEEDS_EXISTENCE, .may_be_new = true};
    return transact(cache, &draft, 1, true, draft_import, &import, control, error);
}
