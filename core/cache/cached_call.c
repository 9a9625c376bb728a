#include "cached_call.h"

#include "core/problem/checks.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static attn_status check_addressing(const struct request *request, bool writes, attn_error *error)
{
    const struct options *options = &request->options;
    bool positioned = request->positions.dtype || options->position != ATTN_NO_POSITION;
    int64_t layers = request->cache->geometry.layers;
    if (options->layer < 0 || options->layer >= layers)
        return attn_fail(error, ATTN_INVALID, "layer",
                         "layer is %" PRId64 ", but the cache has layers 0 to %" PRId64,
                         options->layer, layers - 1);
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
    return tensor->dtype
               ? (int64_t)fmin(attn_load(tensor->data, tensor->dtype, (size_t)index), 0x1p62)
               : otherwise;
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
    int64_t length = draft->sequence ? draft->sequence->layers[draft->layer].length : 0;
    if (draft->position <= length)
        return ATTN_OK;
    return attn_fail(error, ATTN_CONFLICT, "position",
                     "position is %" PRId64 ", but sequence %" PRId64 " has length %" PRId64
                     " in layer %" PRId64,
                     draft->position, draft->id, length, draft->layer);
}

static attn_status prepare_writes(struct transaction *transaction, attn_error *error)
{
    const attn_cache *cache = transaction->cache;
    struct draft *end = transaction->drafts + transaction->count;
    int64_t pages = 0, freed = 0;
    for (const struct draft *draft = transaction->drafts; draft < end; draft++) {
        TRY(check_position(draft, error));
        int64_t first = draft_first_fresh(draft);
        pages += pages_for(draft->position + draft->rows) - first;
        freed += draft->sequence
                     ? history_own_bytes(cache, &draft->sequence->layers[draft->layer], first)
                     : 0;
    }
    transaction_expect(transaction, pages * (int64_t)page_bytes(&cache->paging), freed);
    for (struct draft *draft = transaction->drafts; draft < end; draft++)
        TRY(transaction_append(transaction, draft, error));
    return ATTN_OK;
}

static attn_status prepare_reads(struct transaction *transaction, attn_error *error)
{
    for (int64_t i = 0; i < transaction->count; i++) {
        struct draft *draft = &transaction->drafts[i];
        if (!draft->sequence)
            return no_such_sequence(draft->id, "seq_ids", error);
        const struct history *history = &draft->sequence->layers[draft->layer];
        draft->position = history->length;
        draft->pages = (struct page_list){history->pages, .kept_count = pages_for(history->length)};
    }
    return ATTN_OK;
}

static const void *identify_page(const void *context, int64_t batch, int64_t tile)
{
    const struct transaction *transaction = context;
    return page_at(&transaction->drafts[batch].pages, tile * KEY_TILE);
}

static void fetch_from_page(const void *context, int64_t batch, int64_t kv_head, int64_t first,
                            int count, struct rows rows[2])
{
    const struct transaction *transaction = context;
    const struct page *page = page_at(&transaction->drafts[batch].pages, first);
    for (enum side side = KEYS; side <= VALUES; side++)
        rows[side] = page_rows(&transaction->cache->paging, page, kv_head, side, count);
}

static const char *sketch_of_page(const void *context, int64_t batch, int64_t kv_head, int64_t tile)
{
    const struct transaction *transaction = context;
    return page_sketch(&transaction->cache->paging, identify_page(context, batch, tile), kv_head);
}

static void redirect(const struct transaction *transaction, struct problem *problem)
{
    attn_dtype dtype = transaction->cache->paging.format->dtype;
    problem->source =
        (struct key_source){fetch_from_page, identify_page, transaction, {dtype, dtype},
 transaction->cache->paging.sketch ? sketch_of_page : NULL};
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
        .queries = problem->q};
    if (!call->sorted_ids || !transaction->drafts)
        return out_of_memory(error);
    transaction->count = problem->batch;
    TRY(check_addressing(request, writes, error));
    TRY(read_drafts(call, request, problem, error));

    *(writes ? &transaction->claim.writes : &transaction->claim.reads) =
        (struct ids){call->sorted_ids, problem->batch};
    TRY(transaction_begin(transaction, control));
    TRY(writes ? prepare_writes(transaction, error) : prepare_reads(transaction, error));
    redirect(transaction, problem);
    return ATTN_OK;
}

void cached_call_close(struct cached_call *call)
{
    transaction_close(&call->transaction);
    free(call->transaction.drafts);
    free(call->sorted_ids);
    free(call->rotated_queries);
}
