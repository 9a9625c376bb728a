#include "cached_call.h"

#include "core/problem/checks.h"

#include <inttypes.h>
#include <stdlib.h>

attn_status cached_call_geometry(struct request *request, attn_cache_geometry *geometry,
                                 attn_error *error)
{
    const struct cache_config *config = request->cache->config;
    int64_t layer = request->options.layer;
    if (layer < 0 || layer >= config->layers)
        return attn_fail(error, ATTN_INVALID, "layer",
                         "layer is %" PRId64 ", but the cache has layers 0 to %" PRId64, layer,
                         config->layers - 1);
    *geometry = cache_layer_geometry(request->cache, layer);
    if (!config->value_from_key)
        return ATTN_OK;
    if (request->v.dtype)
        return attn_fail(error, ATTN_INVALID, "v",
                         "the cache has value_from_key, so it takes k without v");
    request->v = request->k; /* only its shape is looked at */
    request->v_strides = request->k_strides;
    if (request->v.rank >= 1 && request->v.rank <= ATTN_MAX_RANK)
        request->v.shape[request->v.rank - 1] = geometry->value_dim;
    return ATTN_OK;
}

static attn_status check_addressing(const struct request *request, bool writes, attn_error *error)
{
    const struct options *options = &request->options;
    bool positioned = request->positions.dtype || options->position != ATTN_NO_POSITION;
    if (request->positions.dtype && options->position != ATTN_NO_POSITION)
        return attn_fail(error, ATTN_INVALID, "position",
                         "give option position or tensor positions, not both");
    if (writes && !positioned)
        return attn_fail(
            error, ATTN_INVALID, "position",
            "k and v need option position or tensor positions, to say where they are written");
    if (!writes && positioned)
        return attn_fail(error, ATTN_INVALID, "position",
                         "position describes a write, but the request has no k and v");
    return ATTN_OK;
}

static int64_t entry(const attn_tensor *tensor, int64_t index, int64_t otherwise)
{
    return tensor->dtype ? integer_at(tensor, index) : otherwise;
}

static attn_status read_updates(struct cached_call *call, const struct request *request,
                                const struct problem *problem, attn_error *error)
{
    int64_t batch = problem->batch, *ids = call->sorted_ids;
    TRY(check_integers(&request->seq_ids, "seq_ids", batch, error));
    TRY(check_integers(&request->positions, "positions", batch, error));
    for (int64_t b = 0; b < batch; b++) {
        struct update *update = &call->transaction.updates[b];
        update->layer = request->options.layer;
        update->id = ids[b] = entry(&request->seq_ids, b, b);
        update->position = entry(&request->positions, b, request->options.position);
        update->rows = problem->sequences[b].kv_len;
        update->may_be_new = update->position == 0;
        TRY(check_sequence_id(update->id, "seq_ids", error));
        if (request->k.dtype && update->position < 0)
            return attn_fail(error, ATTN_INVALID,
                             request->positions.dtype ? "positions" : "position",
                             "a position is %" PRId64 ", but must be 0 or more", update->position);
    }
    qsort(ids, (size_t)batch, sizeof *ids, compare_ids);
    for (int64_t b = 1; request->k.dtype && b < batch; b++)
        if (ids[b] == ids[b - 1])
            return attn_fail(error, ATTN_INVALID, "seq_ids",
                             "seq_ids holds %" PRId64
                             " twice, but a call can write a sequence only once",
                             ids[b]);
    return ATTN_OK;
}

static attn_status check_position(const struct update *update, attn_error *error)
{
    struct page_table table =
        update->sequence ? update->sequence->tracks[update->layer] : (struct page_table){0};
    if (update->position > table.length)
        return attn_fail(error, ATTN_CONFLICT, "position",
                         "position is %" PRId64 ", but sequence %" PRId64 " has length %" PRId64
                         " in layer %" PRId64,
                         update->position, update->id, table.length, update->layer);
    if (update->position > 0 && update->position < table.start)
        return attn_fail(error, ATTN_CONFLICT, "position",
                         "position is %" PRId64 ", but the window of layer %" PRId64
                         " has freed the first %" PRId64 " tokens of sequence %" PRId64,
                         update->position, update->layer, table.start, update->id);
    return ATTN_OK;
}

static attn_status prepare_writes(struct transaction *transaction, bool attends, attn_error *error)
{
    for (int64_t i = 0; i < transaction->count; i++)
        TRY(check_position(&transaction->updates[i], error));
    return transaction_append(transaction, attends, error);
}

static attn_status prepare_reads(struct transaction *transaction, attn_error *error)
{
    for (int64_t i = 0; i < transaction->count; i++) {
        struct update *update = &transaction->updates[i];
        if (!update->sequence)
            return no_such_sequence(update->id, "seq_ids", error);
        for (int e = 0; e < extension_count(transaction->cache); e++) {
            const struct page_table *table =
                &update->sequence->tracks[track_of(transaction->cache, update->layer, e)];
            update->position = table->length;
            update->extensions[e] = (struct extension){
                {table->pages, .kept_count = pages_for(table->length)}, .start = table->start};
        }
    }
    return ATTN_OK;
}

attn_status cached_call_check_reach(const struct cached_call *call, const struct problem *problem,
                                    attn_error *error)
{
    for (int64_t b = 0; b < call->transaction.count; b++) {
        const struct update *update = &call->transaction.updates[b];
        int64_t queries = problem->sequences[b].q_len, start = update->extensions->start;
        if (start == 0 || queries == 0)
            continue;
        struct span keys = problem_union(problem, b, 0, queries);
        if (keys.first < start)
            return attn_fail(error, ATTN_CONFLICT, "window_left",
                             "the call would see key %" PRId64 " of sequence %" PRId64
                             ", but the window of layer %" PRId64 " has freed the first %" PRId64
                             "; set window_left to at most the cache's window",
                             keys.first, update->id, update->layer, start);
    }
    return ATTN_OK;
}

static const struct page *page_of(const struct cached_call *call, int64_t batch, int extension,
                                  int64_t tile)
{
    if (extension >= call->extensions)
        return NULL;
    const struct page_list *pages = &call->transaction.updates[batch].extensions[extension].pages;
    prefetch_page_header(pages, tile * KEY_TILE);
    return page_at(pages, tile * KEY_TILE);
}

static uintptr_t identity(const void *call, int64_t batch, int64_t tile)
{
    const struct page *residual = page_of(call, batch, 1, tile),
                      *page = page_of(call, batch, 0, tile);
    return (uintptr_t)(residual && page ? residual : page);
}

static int compare_pages(const void *call, int64_t a, int64_t b, int64_t tile)
{
    uintptr_t x = identity(call, a, tile), y = identity(call, b, tile);
    return (x > y) - (x < y);
}

static void fetch_from_page(const void *context, int64_t batch, int64_t kv_head, int64_t first,
                            int count, char *room, struct rows rows[2])
{
    (void)room;
    const struct cached_call *call = context;
    const struct page *page = page_of(call, batch, 0, first / KEY_TILE),
                      *residual = page_of(call, batch, 1, first / KEY_TILE);
    for (enum side side = KEYS; side <= VALUES; side++) {
        rows[side] = page_rows(call->layouts[residual != NULL], residual ? residual : page, kv_head,
                               side, count);
        rows[side].transforms = page_transforms(call->layouts[0], page, kv_head, side);
    }
}

static const char *sketch_of_page(const void *context, int64_t batch, int64_t kv_head, int64_t tile)
{
    const struct cached_call *call = context;
    return page_sketch(call->layouts[0], page_of(call, batch, 0, tile), kv_head);
}

static void redirect(const struct cached_call *call, struct problem *problem)
{
    const struct transaction *transaction = &call->transaction;
    const struct page_layout *layout = call->layouts[0];
    attn_dtype dtype = layout->format->dtype;
    /* center_keys promises f32 products for many rows, which is what mixed tiles get. */
    bool mixed = layout->format->residual || transaction->cache->config->center_keys;
    problem->source =
        (struct key_source){fetch_from_page,
                            compare_pages,
                            call,
                            {dtype, dtype},
                            mixed,
                            .sketch = layout->sketch ? sketch_of_page : NULL,
                            .transforms = layout->transforms ? &layout->transform_layout : NULL};
    problem->kv_rows = 1;
    for (int64_t b = 0; b < problem->batch; b++) {
        const struct update *update = &transaction->updates[b];
        problem->sequences[b].kv_len = update->position + update->rows;
        problem->kv_rows = max64(problem->kv_rows, update->position + update->rows);
    }
}

attn_status cached_call_open(struct cached_call *call, const struct request *request,
                             struct problem *problem, struct control *control, attn_error *error)
{
    struct transaction *transaction = &call->transaction;
    bool writes = request->k.dtype;
    *call = (struct cached_call){
        {request->cache, .updates = calloc((size_t)problem->batch, sizeof(struct update))},
        malloc((size_t)problem->batch * sizeof(int64_t)),
        .queries = problem->q,
        .extensions = extension_count(request->cache)};
    for (int e = 0; e < call->extensions; e++)
        call->layouts[e] =
            &request->cache->tracks[track_of(request->cache, request->options.layer, e)].layout;
    if (!call->sorted_ids || !transaction->updates)
        return out_of_memory(error);
    transaction->count = problem->batch;
    TRY(check_addressing(request, writes, error));
    TRY(read_updates(call, request, problem, error));

    *(writes ? &transaction->lock.writes : &transaction->lock.reads) =
        (struct ids){call->sorted_ids, problem->batch};
    TRY(transaction_begin(transaction, control, error));
    TRY(writes ? prepare_writes(transaction, request->q.dtype, error)
               : prepare_reads(transaction, error));
    redirect(call, problem);
    return ATTN_OK;
}

void cached_call_close(struct cached_call *call)
{
    transaction_close(&call->transaction);
    free(call->transaction.updates);
    free(call->sorted_ids);
    free(call->rotated_queries);
}
