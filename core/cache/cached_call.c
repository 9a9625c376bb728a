#include "cached_call.h"

#include "core/problem/checks.h"

#include <inttypes.h>
#include <stdlib.h>

attn_status cached_call_geometry(struct request *request, attn_cache_geometry *geometry,
                                 attn_error *error)
{
    const struct cache_design *design = request->cache->design;
    int64_t layer = request->options.layer;
    if (layer < 0 || layer >= design->layers)
        return attn_fail(error, ATTN_INVALID, "layer",
                         "layer is %" PRId64 ", but the cache has layers 0 to %" PRId64, layer,
                         design->layers - 1);
    *geometry = cache_layer_geometry(request->cache, layer);
    if (!design->value_from_key)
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

static attn_status read_drafts(struct cached_call *call, const struct request *request,
                               const struct problem *problem, attn_error *error)
{
    int64_t batch = problem->batch, *ids = call->sorted_ids;
    TRY(check_integers(&request->seq_ids, "seq_ids", batch, error));
    TRY(check_integers(&request->positions, "positions", batch, error));
    for (int64_t b = 0; b < batch; b++) {
        struct draft *draft = &call->transaction.drafts[b];
        draft->layer = request->options.layer;
        draft->id = ids[b] = entry(&request->seq_ids, b, b);
        draft->position = entry(&request->positions, b, request->options.position);
        draft->rows = problem->sequences[b].kv_len;
        draft->may_be_new = draft->position == 0;
        TRY(check_sequence_id(draft->id, "seq_ids", error));
        if (request->k.dtype && draft->position < 0)
            return attn_fail(error, ATTN_INVALID,
                             request->positions.dtype ? "positions" : "position",
                             "a position is %" PRId64 ", but must be 0 or more", draft->position);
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

static attn_status check_position(const struct draft *draft, attn_error *error)
{
    struct history history =
        draft->sequence ? draft->sequence->tracks[draft->layer] : (struct history){0};
    if (draft->position > history.length)
        return attn_fail(error, ATTN_CONFLICT, "position",
                         "position is %" PRId64 ", but sequence %" PRId64 " has length %" PRId64
                         " in layer %" PRId64,
                         draft->position, draft->id, history.length, draft->layer);
    if (draft->position > 0 && draft->position < history.start)
        return attn_fail(error, ATTN_CONFLICT, "position",
                         "position is %" PRId64 ", but the window of layer %" PRId64
                         " has freed the first %" PRId64 " tokens of sequence %" PRId64,
                         draft->position, draft->layer, history.start, draft->id);
    return ATTN_OK;
}

static attn_status prepare_writes(struct transaction *transaction, bool attends, attn_error *error)
{
    for (int64_t i = 0; i < transaction->count; i++)
        TRY(check_position(&transaction->drafts[i], error));
    return transaction_append(transaction, attends, error);
}

static attn_status prepare_reads(struct transaction *transaction, attn_error *error)
{
    for (int64_t i = 0; i < transaction->count; i++) {
        struct draft *draft = &transaction->drafts[i];
        if (!draft->sequence)
            return no_such_sequence(draft->id, "seq_ids", error);
        for (int e = 0; e < extension_count(transaction->cache); e++) {
            const struct history *history =
                &draft->sequence->tracks[track_of(transaction->cache, draft->layer, e)];
            draft->position = history->length;
            draft->extensions[e] =
                (struct extension){{history->pages, .kept_count = pages_for(history->length)},
                                   .start = history->start};
        }
    }
    return ATTN_OK;
}

attn_status cached_call_check_reach(const struct cached_call *call, const struct problem *problem,
                                    attn_error *error)
{
    for (int64_t b = 0; b < call->transaction.count; b++) {
        const struct draft *draft = &call->transaction.drafts[b];
        int64_t queries = problem->sequences[b].q_len, start = draft->extensions->start;
        if (start == 0 || queries == 0)
            continue;
        struct span keys = problem_union(problem, b, 0, queries);
        if (keys.first < start)
            return attn_fail(error, ATTN_CONFLICT, "window_left",
                             "the call would see key %" PRId64 " of sequence %" PRId64
                             ", but the window of layer %" PRId64 " has freed the first %" PRId64
                             "; set window_left to at most the cache's window",
                             keys.first, draft->id, draft->layer, start);
    }
    return ATTN_OK;
}

static const struct page *page_of(const struct cached_call *call, int64_t batch, int extension,
                                  int64_t tile)
{
    return extension < call->extensions
               ? page_at(&call->transaction.drafts[batch].extensions[extension].pages,
                         tile * KEY_TILE)
               : NULL;
}

static uintptr_t identity(const void *call, int64_t batch, int64_t tile)
{
    const struct page *wide = page_of(call, batch, 1, tile), *page = page_of(call, batch, 0, tile);
    return (uintptr_t)(wide && page ? wide : page);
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
                      *wide = page_of(call, batch, 1, first / KEY_TILE);
    for (enum side side = KEYS; side <= VALUES; side++)
        rows[side] =
            page_rows(call->pagings[wide != NULL], wide ? wide : page, kv_head, side, count);
    rows[KEYS].centre = page_centre(call->pagings[0], page, kv_head);
}

static const char *sketch_of_page(const void *context, int64_t batch, int64_t kv_head, int64_t tile)
{
    const struct cached_call *call = context;
    return page_sketch(call->pagings[0], page_of(call, batch, 0, tile), kv_head);
}

static void redirect(const struct cached_call *call, struct problem *problem)
{
    const struct transaction *transaction = &call->transaction;
    const struct paging *paging = call->pagings[0];
    attn_dtype dtype = paging->format->dtype;
    problem->source = (struct key_source){fetch_from_page,
                                          compare_pages,
                                          call,
                                          {dtype, dtype},
                                          paging->centre || paging->format->wide,
                                          .sketch = paging->sketch ? sketch_of_page : NULL};
    problem->kv_rows = 1;
    for (int64_t b = 0; b < problem->batch; b++) {
        const struct draft *draft = &transaction->drafts[b];
        problem->sequences[b].kv_len = draft->position + draft->rows;
        problem->kv_rows = max64(problem->kv_rows, draft->position + draft->rows);
    }
}

attn_status cached_call_open(struct cached_call *call, const struct request *request,
                             struct problem *problem, struct control *control, attn_error *error)
{
    struct transaction *transaction = &call->transaction;
    bool writes = request->k.dtype;
    *call = (struct cached_call){
        {request->cache, .drafts = calloc((size_t)problem->batch, sizeof(struct draft))},
        malloc((size_t)problem->batch * sizeof(int64_t)),
        .queries = problem->q,
        .extensions = extension_count(request->cache)};
    for (int e = 0; e < call->extensions; e++)
        call->pagings[e] =
            &request->cache->tracks[track_of(request->cache, request->options.layer, e)].paging;
    if (!call->sorted_ids || !transaction->drafts)
        return out_of_memory(error);
    transaction->count = problem->batch;
    TRY(check_addressing(request, writes, error));
    TRY(read_drafts(call, request, problem, error));

    *(writes ? &transaction->claim.writes : &transaction->claim.reads) =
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
    free(call->transaction.drafts);
    free(call->sorted_ids);
    free(call->rotated_queries);
}
