/* Operations on whole sequences: fork, erase, export and import. Each builds its result aside and
 * then puts it in place, so a failure changes nothing. */
#include "cache.h"

#include "core/problem/problem.h"

#include <inttypes.h>
#include <string.h>

/* Commits the sequence if `status` is ATTN_OK; else, or if that fails, destroys it. */
static attn_status install(attn_cache *cache, struct stored_sequence *sequence, attn_status status,
                           attn_error *error)
{
    if (status == ATTN_OK) {
        sequence->committed = true;
        status = cache_insert(cache, sequence, error);
    }
    if (status != ATTN_OK)
        sequence_destroy(cache, sequence);
    return status;
}

static attn_status share_prefix(attn_cache *cache, struct stored_sequence *copy,
                                const struct stored_sequence *source, int64_t length,
                                attn_error *error)
{
    int64_t longest = 0;
    for (int64_t layer = 0; layer < cache->geometry.layers; layer++) {
        const struct history *from = &source->layers[layer];
        struct history *to = &copy->layers[layer];
        int64_t tokens = length < 0 ? from->length : min64(length, from->length);
        TRY(history_reserve(cache, to, pages_for(tokens), error));
        for (int64_t i = 0; i < pages_for(tokens); i++) {
            to->pages[i] = from->pages[i];
            to->pages[i]->owners++;
        }
        to->length = tokens;
        longest = max64(longest, from->length);
    }
    if (length > longest)
        return attn_fail(error, ATTN_CONFLICT, "length",
                         "length is %" PRId64 ", but sequence %" PRId64 " has length %" PRId64,
                         length, source->id, longest);
    return ATTN_OK;
}

static attn_status fork_claimed(attn_cache *cache, const attn_fork *fork, attn_error *error)
{
    struct stored_sequence *source = cache_find(cache, fork->from), *copy;
    if (!source)
        return no_such_sequence(fork->from, NULL, error);
    if (!fork->replace && cache_find(cache, fork->to))
        return attn_fail(error, ATTN_CONFLICT, "to",
                         "sequence %" PRId64 " exists; delete it first, or set replace", fork->to);
    TRY(sequence_create(cache, fork->to, &copy, error));
    return install(cache, copy, share_prefix(cache, copy, source, fork->length, error), error);
}

attn_status attn_cache_fork(attn_cache *cache, const attn_fork *fork, attn_error *error)
{
    TRY(check_sequence_id(fork->to, "to", error));
    int64_t ids[] = {min64(fork->from, fork->to), max64(fork->from, fork->to)};
    struct claim claim = {.ids = ids, .count = 2, .exclusive = true};
    cache_claim(cache, &claim, NULL);
    attn_status status = fork_claimed(cache, fork, error);
    cache_unclaim(cache, &claim);
    return status;
}

attn_status attn_cache_erase(attn_cache *cache, int64_t id, attn_error *error)
{
    struct claim claim = {.ids = &id, .count = 1, .exclusive = true};
    cache_claim(cache, &claim, NULL);
    struct stored_sequence *sequence = cache_find(cache, id);
    attn_status status = sequence ? ATTN_OK : no_such_sequence(id, NULL, error);
    if (sequence)
        cache_remove(cache, sequence);
    cache_unclaim(cache, &claim);
    return status;
}

static attn_sequence_data shapes_for(const attn_cache *cache, int64_t tokens)
{
    const attn_cache_geometry *geometry = &cache->geometry;
    attn_sequence_data data = {
        .lengths = {NULL, ATTN_I64, 1, {geometry->layers}},
        .k = {NULL, geometry->dtype, 3, {tokens, geometry->kv_heads, geometry->head_dim}},
        .v = {NULL, geometry->dtype, 3, {tokens, geometry->kv_heads, geometry->value_dim}},
    };
    if (geometry->dtype == ATTN_I8)
        data.k_scales = data.v_scales =
            (attn_tensor){NULL, ATTN_BF16, 2, {tokens, geometry->kv_heads}};
    return data;
}

static void copy(void *stored, void *portable, size_t bytes, bool exporting)
{
    memcpy(exporting ? portable : stored, exporting ? stored : portable, bytes);
}

/* Copies every token between the sequence's pages and the portable tensors. */
static void transfer(const attn_cache *cache, const struct stored_sequence *sequence,
                     const attn_sequence_data *data, bool exporting)
{
    const struct paging *paging = &cache->paging;
    char *rows[] = {data->k.data, data->v.data},
         *scales[] = {data->k_scales.data, data->v_scales.data};
    for (const struct history *layer = sequence->layers;
         layer < sequence->layers + cache->geometry.layers; layer++)
        for (int64_t token = 0; token < layer->length; token++)
            for (int64_t i = 0; i < 2 * paging->heads; i++) {
                const struct page *page = layer->pages[token / KEY_TILE];
                int64_t head = i / 2, slot = token % KEY_TILE;
                enum side side = i % 2;
                copy(page_row(paging, page, head, side, slot), rows[side],
                     (size_t)paging->row_bytes[side], exporting);
                rows[side] += paging->row_bytes[side];
                if (paging->dtype != ATTN_I8)
                    continue;
                copy(page_scales(paging, page, head, side) + slot, scales[side], sizeof(uint16_t),
                     exporting);
                scales[side] += sizeof(uint16_t);
            }
}

static attn_status export_claimed(attn_cache *cache, int64_t id, attn_sequence_data *data,
                                  attn_sequence_allocator *allocate, void *context,
                                  attn_error *error)
{
    const struct stored_sequence *sequence = cache_find(cache, id);
    if (!sequence)
        return no_such_sequence(id, NULL, error);
    int64_t tokens = 0;
    for (int64_t layer = 0; layer < cache->geometry.layers; layer++)
        tokens += sequence->layers[layer].length;
    *data = shapes_for(cache, tokens);
    TRY(allocate(context, data, error));
    for (size_t layer = 0; layer < (size_t)cache->geometry.layers; layer++)
        attn_store(data->lengths.data, ATTN_I64, layer, (double)sequence->layers[layer].length);
    transfer(cache, sequence, data, true);
    return ATTN_OK;
}

attn_status attn_cache_export(attn_cache *cache, int64_t id, attn_sequence_data *data,
                              attn_sequence_allocator *allocate, void *context, attn_error *error)
{
    struct claim claim = {.ids = &id, .count = 1};
    cache_claim(cache, &claim, NULL);
    attn_status status = export_claimed(cache, id, data, allocate, context, error);
    cache_unclaim(cache, &claim);
    return status;
}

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

static attn_status check_data(const attn_cache *cache, const attn_sequence_data *data,
                              attn_error *error)
{
    attn_sequence_data needed = shapes_for(cache, 0);
    TRY(check_same_type(&data->lengths, &needed.lengths, "lengths", error));
    int64_t tokens = 0;
    for (size_t layer = 0; layer < (size_t)cache->geometry.layers; layer++) {
        double length = attn_load(data->lengths.data, ATTN_I64, layer);
        if (length < 0 || length > 0x1p40)
            return attn_fail(error, ATTN_INVALID, "lengths",
                             "lengths[%zu] is %.0f, which is no length", layer, length);
        tokens += (int64_t)length;
    }
    needed = shapes_for(cache, tokens);
    TRY(check_same_type(&data->k, &needed.k, "k", error));
    TRY(check_same_type(&data->v, &needed.v, "v", error));
    TRY(check_same_type(&data->k_scales, &needed.k_scales, "k_scales", error));
    return check_same_type(&data->v_scales, &needed.v_scales, "v_scales", error);
}

static attn_status fill(attn_cache *cache, struct stored_sequence *sequence,
                        const attn_sequence_data *data, attn_error *error)
{
    for (size_t layer = 0; layer < (size_t)cache->geometry.layers; layer++) {
        struct history *history = &sequence->layers[layer];
        int64_t length = (int64_t)attn_load(data->lengths.data, ATTN_I64, layer);
        TRY(history_reserve(cache, history, pages_for(length), error));
        for (int64_t i = 0; i < pages_for(length); i++) {
            TRY(page_take(&cache->account, page_bytes(&cache->paging), &history->pages[i], error));
            history->length = min64(history->length + KEY_TILE, length);
        }
    }
    transfer(cache, sequence, data, false);
    return ATTN_OK;
}

attn_status attn_cache_import(attn_cache *cache, int64_t id, const attn_sequence_data *data,
                              attn_error *error)
{
    struct stored_sequence *sequence;
    TRY(check_sequence_id(id, NULL, error));
    TRY(check_data(cache, data, error));
    TRY(sequence_create(cache, id, &sequence, error));
    attn_status status = fill(cache, sequence, data, error);
    struct claim claim = {.ids = &id, .count = 1, .exclusive = true};
    cache_claim(cache, &claim, NULL);
    status = install(cache, sequence, status, error);
    cache_unclaim(cache, &claim);
    return status;
}
