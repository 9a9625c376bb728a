#include "sequences.h"

#include "core/problem/checks.h"
#include "summary.h"
#include "transaction.h"

#include <inttypes.h>
#include <string.h>

static int64_t table_bytes(int64_t pages)
{
    return pages * (int64_t)sizeof(struct page *);
}

/* Drafts the change to one sequence. */
typedef attn_status drafter(struct transaction *transaction, struct draft *draft,
                            const void *context, struct control *control, attn_error *error);

/* `source` is another sequence that is read, or NULL. */
static attn_status change(attn_cache *cache, int64_t id, const int64_t *source, drafter *make,
                          const void *context, struct control *control, attn_error *error)
{
    struct draft draft = {.id = id};
    struct transaction transaction = {
        cache, {{source, source != NULL}, {&id, 1}, .patient = true}, &draft, .count = 1};
    attn_status status = transaction_begin(&transaction, control);
    if (status == ATTN_OK)
        status = make(&transaction, &draft, context, control, error);
    if (status == ATTN_OK && !control_confirm(control))
        status = control->status;
    if (status == ATTN_OK)
        transaction_commit(&transaction);
    transaction_close(&transaction);
    return control_explain(control, status, error);
}

/* Begins the draft's replacement, which needs this many bytes. */
static attn_status replace(struct transaction *transaction, struct draft *draft, int64_t needed,
                           attn_error *error)
{
    int64_t freed = 0;
    for (int64_t layer = 0; draft->sequence && layer < transaction->cache->geometry.layers;
         layer++) {
        const struct history *history = &draft->sequence->layers[layer];
        freed += history_own_bytes(transaction->cache, history, 0) + table_bytes(history->capacity);
    }
    transaction_expect(transaction, needed, freed);
    return transaction_replace(transaction, draft, error);
}

static int64_t prefix_of(const struct history *history, int64_t length)
{
    return length < 0 ? history->length : min64(length, history->length);
}

static attn_status draft_fork(struct transaction *transaction, struct draft *draft,
                              const void *context, struct control *control, attn_error *error)
{
    (void)control;
    const attn_fork *fork = context;
    attn_cache *cache = transaction->cache;
    const struct stored_sequence *source = cache_find(cache, fork->from);
    if (!source)
        return no_such_sequence(fork->from, NULL, error);
    if (!fork->replace && draft->sequence)
        return attn_fail(error, ATTN_CONFLICT, "to",
                         "sequence %" PRId64 " exists; delete it first, or set replace", fork->to);
    int64_t longest = 0, pages = 0;
    for (int64_t layer = 0; layer < cache->geometry.layers; layer++) {
        longest = max64(longest, source->layers[layer].length);
        pages += pages_for(prefix_of(&source->layers[layer], fork->length));
    }
    if (fork->length > longest)
        return attn_fail(error, ATTN_CONFLICT, "length",
                         "length is %" PRId64 ", but sequence %" PRId64 " has length %" PRId64,
                         fork->length, source->id, longest);
    TRY(replace(transaction, draft, table_bytes(pages), error));
    for (int64_t layer = 0; layer < cache->geometry.layers; layer++) {
        const struct history *from = &source->layers[layer];
        struct history *to = &draft->replacement->layers[layer];
        int64_t tokens = prefix_of(from, fork->length);
        TRY(history_reserve(cache, to, pages_for(tokens), transaction->credit, error));
        for (int64_t i = 0; i < pages_for(tokens); i++) {
            to->pages[i] = from->pages[i];
            to->pages[i]->owners++;
        }
        to->length = tokens;
    }
    return ATTN_OK;
}

attn_status sequence_fork(attn_cache *cache, const attn_fork *fork, struct control *control,
                          attn_error *error)
{
    TRY(check_sequence_id(fork->to, "to", error));
    return change(cache, fork->to, &fork->from, draft_fork, fork, control, error);
}

static attn_status draft_erasure(struct transaction *transaction, struct draft *draft,
                                 const void *context, struct control *control, attn_error *error)
{
    (void)transaction, (void)context, (void)control;
    draft->change = ERASE;
    return draft->sequence ? ATTN_OK : no_such_sequence(draft->id, NULL, error);
}

attn_status sequence_erase(attn_cache *cache, int64_t id, struct control *control,
                           attn_error *error)
{
    return change(cache, id, NULL, draft_erasure, NULL, control, error);
}

static attn_sequence_data shapes_for(const attn_cache *cache, int64_t tokens)
{
    const attn_cache_geometry *geometry = &cache->geometry;
    attn_sequence_data data = {
        .lengths = {NULL, ATTN_I64, 1, {geometry->layers}},
        .k = {NULL, geometry->dtype, 3, {tokens, geometry->kv_heads, geometry->head_dim}},
        .v = {NULL, geometry->dtype, 3, {tokens, geometry->kv_heads, geometry->value_dim}},
    };
    if (cache->paging.format->scaled)
        data.k_scales = data.v_scales =
            (attn_tensor){NULL, ATTN_BF16, 2, {tokens, geometry->kv_heads}};
    return data;
}

static void copy(void *stored, char **portable, size_t bytes, bool exporting)
{
    memcpy(exporting ? *portable : stored, exporting ? stored : *portable, bytes);
    *portable += bytes;
}

/* Where the next token stands in the portable tensors. */
struct cursor {
    char *rows[2], *scales[2];
    bool exporting;
};

static void transfer_token(const struct paging *paging, const struct page *page, int64_t slot,
                           struct cursor *cursor)
{
    for (int64_t i = 0; i < 2 * paging->heads; i++) {
        enum side side = i % 2;
        copy(page_row(paging, page, i / 2, side, slot), &cursor->rows[side],
             (size_t)paging->row_bytes[side], cursor->exporting);
        if (paging->format->scaled)
            copy(page_scales(paging, page, i / 2, side) + slot, &cursor->scales[side],
                 sizeof(uint16_t), cursor->exporting);
        if (!cursor->exporting && slot == KEY_TILE - 1)
            page_summarise(paging, page, i / 2, side);
    }
}

/* Copies every token between the sequence's pages and the portable tensors. */
static attn_status transfer(const attn_cache *cache, const struct stored_sequence *sequence,
                            const attn_sequence_data *data, bool exporting, struct control *control)
{
    struct cursor cursor = {
        {data->k.data, data->v.data}, {data->k_scales.data, data->v_scales.data}, exporting};
    for (const struct history *layer = sequence->layers;
         layer < sequence->layers + cache->geometry.layers; layer++)
        for (int64_t token = 0; token < layer->length; token++) {
            if (token % KEY_TILE == 0 && !control_proceed(control, now_ns()))
                return control->status;
            transfer_token(&cache->paging, layer->pages[token / KEY_TILE], token % KEY_TILE,
                           &cursor);
        }
    return ATTN_OK;
}

static attn_status export_claimed(attn_cache *cache, int64_t id, attn_sequence_data *data,
                                  attn_sequence_allocator *allocate, void *context,
                                  struct control *control, attn_error *error)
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
    return transfer(cache, sequence, data, true, control);
}

attn_status sequence_export(attn_cache *cache, int64_t id, attn_sequence_data *data,
                            attn_sequence_allocator *allocate, void *context,
                            struct control *control, attn_error *error)
{
    struct claim claim = {.reads = {&id, 1}};
    attn_status status = claim_take(&cache->claims, &claim, control);
    if (status == ATTN_OK)
        status = export_claimed(cache, id, data, allocate, context, control, error);
    claim_release(&cache->claims, &claim);
    return control_explain(control, status, error);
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

static int64_t length_in(const attn_sequence_data *data, int64_t layer)
{
    return (int64_t)attn_load(data->lengths.data, ATTN_I64, (size_t)layer);
}

static attn_status draft_import(struct transaction *transaction, struct draft *draft,
                                const void *data, struct control *control, attn_error *error)
{
    attn_cache *cache = transaction->cache;
    size_t bytes = page_bytes(&cache->paging);
    int64_t pages = 0;
    for (int64_t layer = 0; layer < cache->geometry.layers; layer++)
        pages += pages_for(length_in(data, layer));
    TRY(replace(transaction, draft, pages * (int64_t)bytes + table_bytes(pages), error));
    for (int64_t layer = 0; layer < cache->geometry.layers; layer++) {
        struct history *history = &draft->replacement->layers[layer];
        int64_t length = length_in(data, layer);
        TRY(history_reserve(cache, history, pages_for(length), transaction->credit, error));
        for (int64_t i = 0; i < pages_for(length); i++) {
            TRY(page_take((struct payer){&cache->account, transaction->credit}, bytes,
                          &history->pages[i], error));
            history->length = min64(history->length + KEY_TILE, length);
        }
    }
    return transfer(cache, draft->replacement, data, false, control);
}

attn_status sequence_import(attn_cache *cache, int64_t id, const attn_sequence_data *data,
                            struct control *control, attn_error *error)
{
    TRY(check_sequence_id(id, NULL, error));
    TRY(check_data(cache, data, error));
    return change(cache, id, NULL, draft_import, data, control, error);
}
