#include "transaction.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

static attn_status check_addressing(const attn_request *request, bool writes, attn_error *error)
{
    const attn_options *options = &request->options;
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

static attn_status read_drafts(struct transaction *transaction, const attn_request *request,
                               const struct problem *problem, attn_error *error)
{
    int64_t batch = problem->batch, *ids = transaction->sorted_ids;
    TRY(check_integers(&request->seq_ids, "seq_ids", batch, error));
    TRY(check_integers(&request->positions, "positions", batch, error));
    for (int64_t b = 0; b < batch; b++) {
        struct draft *draft = &transaction->drafts[b];
        draft->id = ids[b] = entry(&request->seq_ids, b, b);
        draft->position = entry(&request->positions, b, request->options.position);
        draft->rows = problem->sequences[b].kv_len;
        TRY(check_sequence_id(draft->id, "seq_ids", error));
        if (transaction->writes && draft->position < 0)
            return attn_fail(error, ATTN_INVALID,
                             request->positions.dtype ? "positions" : "position",
                             "a position is %" PRId64 ", but must be 0 or more", draft->position);
    }
    qsort(ids, (size_t)batch, sizeof *ids, compare_ids);
    for (int64_t b = 1; transaction->writes && b < batch; b++)
        if (ids[b] == ids[b - 1])
            return attn_fail(error, ATTN_INVALID, "seq_ids",
                             "seq_ids holds %" PRId64
                             " twice, but a call can write a sequence only once",
                             ids[b]);
    return ATTN_OK;
}

static attn_status find_sequence(const struct transaction *transaction, struct draft *draft,
                                 attn_error *error)
{
    draft->sequence = cache_find(transaction->cache, draft->id);
    int64_t length = draft->sequence ? draft->sequence->layers[transaction->layer].length : 0;
    if (!transaction->writes) {
        draft->position = length;
        return draft->sequence ? ATTN_OK : no_such_sequence(draft->id, "seq_ids", error);
    }
    if (draft->position <= length)
        return ATTN_OK;
    return attn_fail(error, ATTN_CONFLICT, "position",
                     "position is %" PRId64 ", but sequence %" PRId64 " has length %" PRId64
                     " in layer %" PRId64,
                     draft->position, draft->id, length, transaction->layer);
}

static attn_status begin_sequence(attn_cache *cache, struct draft *draft, attn_error *error)
{
    struct stored_sequence *sequence;
    TRY(sequence_create(cache, draft->id, &sequence, error));
    attn_status status = cache_insert(cache, sequence, error);
    if (status == ATTN_OK)
        draft->sequence = sequence;
    else
        sequence_destroy(cache, sequence);
    return status;
}

static attn_status set_pages_aside(const struct transaction *transaction, struct draft *draft,
                                   attn_error *error)
{
    attn_cache *cache = transaction->cache;
    if (!draft->sequence)
        TRY(begin_sequence(cache, draft, error));
    const struct history *history = &draft->sequence->layers[transaction->layer];
    struct page_list *pages = &draft->pages;
    pages->kept = history->pages;
    pages->kept_count = pages_for(draft->position);
    if (draft->rows && draft->position % KEY_TILE &&
        (draft->position < history->length || history->pages[pages->kept_count - 1]->owners > 1))
        pages->kept_count--; /* someone may yet read the slots to be written, so the page is copied
                              */

    int64_t total = pages_for(draft->position + draft->rows), fresh = total - pages->kept_count;
    if (total > history->capacity)
        TRY(history_reserve(cache, &draft->larger, max64(total, 2 * history->capacity), error));
    if (fresh && !(pages->fresh = malloc((size_t)fresh * sizeof(struct page *))))
        return out_of_memory(error);
    for (; pages->fresh_count < fresh; pages->fresh_count++)
        TRY(page_take(&cache->account, page_bytes(&cache->paging),
                      &pages->fresh[pages->fresh_count], error));
    return ATTN_OK;
}

static void redirect(struct transaction *transaction, struct problem *problem)
{
    transaction->incoming[KEYS] = problem->k;
    transaction->incoming[VALUES] = problem->v;
    problem->paging = &transaction->cache->paging;
    problem->k = problem->v = (struct view){.dtype = problem->paging->dtype};
    problem->kv_rows = 1;
    for (int64_t b = 0; b < problem->batch; b++) {
        const struct draft *draft = &transaction->drafts[b];
        problem->sequences[b].pages = &draft->pages;
        problem->sequences[b].kv_len = draft->position + draft->rows;
        problem->kv_rows = max64(problem->kv_rows, draft->position + draft->rows);
    }
}

attn_status transaction_open(struct transaction *transaction, const attn_request *request,
                             struct problem *problem, struct control *control, attn_error *error)
{
    if (!request->cache)
        return ATTN_OK;
    size_t batch = (size_t)problem->batch;
    *transaction = (struct transaction){.cache = request->cache,
                                        .layer = request->options.layer,
                                        .writes = request->k.dtype,
                                        .sorted_ids = malloc(batch * sizeof(int64_t)),
                                        .drafts = calloc(batch, sizeof(struct draft))};
    if (!transaction->sorted_ids || !transaction->drafts)
        return out_of_memory(error);
    transaction->batch = problem->batch;
    TRY(check_addressing(request, transaction->writes, error));
    TRY(read_drafts(transaction, request, problem, error));

    transaction->claim = (struct claim){
        .ids = transaction->sorted_ids, .count = problem->batch, .exclusive = transaction->writes};
    TRY(cache_claim(transaction->cache, &transaction->claim, control));
    transaction->claimed = true;
    for (size_t b = 0; b < batch; b++)
        TRY(find_sequence(transaction, &transaction->drafts[b], error));
    for (size_t b = 0; b < batch; b++)
        TRY(set_pages_aside(transaction, &transaction->drafts[b], error));
    redirect(transaction, problem);
    return ATTN_OK;
}

static void commit_draft(attn_cache *cache, struct draft *draft, struct history *history)
{
    struct page_list *pages = &draft->pages;
    if (pages_for(history->length) > pages->kept_count)
        pages_release(&cache->account, history->pages + pages->kept_count,
                      pages_for(history->length) - pages->kept_count);
    if (draft->larger.pages) {
        for (int64_t i = 0; i < pages->kept_count; i++)
            draft->larger.pages[i] = history->pages[i];
        history_free_table(cache, history);
        *history = draft->larger;
        draft->larger.pages = NULL;
    }
    for (int64_t i = 0; i < pages->fresh_count; i++)
        history->pages[pages->kept_count + i] = pages->fresh[i];
    pages->fresh_count = 0;
    history->length = draft->position + draft->rows;
    draft->sequence->committed = true;
}

void transaction_commit(struct transaction *transaction)
{
    if (!transaction->writes || transaction->committed)
        return;
    pthread_mutex_lock(&transaction->cache->lock);
    for (struct draft *draft = transaction->drafts;
         draft < transaction->drafts + transaction->batch; draft++)
        commit_draft(transaction->cache, draft, &draft->sequence->layers[transaction->layer]);
    pthread_mutex_unlock(&transaction->cache->lock);
    transaction->committed = true;
}

void transaction_close(struct transaction *transaction)
{
    attn_cache *cache = transaction->cache;
    for (int64_t b = 0; b < transaction->batch; b++) {
        struct draft *draft = &transaction->drafts[b];
        pages_release(&cache->account, draft->pages.fresh, draft->pages.fresh_count);
        free(draft->pages.fresh);
        history_free_table(cache, &draft->larger);
        if (draft->sequence && !draft->sequence->committed)
            cache_remove(cache, draft->sequence);
    }
    if (transaction->claimed)
        cache_unclaim(cache, &transaction->claim);
    free(transaction->rotated_queries);
    free(transaction->sorted_ids);
    free(transaction->drafts);
}
