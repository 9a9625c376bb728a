#include "transaction.h"

#include <stdlib.h>

attn_status transaction_begin(struct transaction *transaction, struct control *control)
{
    TRY(claim_take(&transaction->cache->claims, &transaction->claim, control));
    for (int64_t i = 0; i < transaction->count; i++)
        transaction->drafts[i].sequence = cache_find(transaction->cache, transaction->drafts[i].id);
    return ATTN_OK;
}

void transaction_expect(struct transaction *transaction, int64_t needed, int64_t freed)
{
    transaction->credit = freed && needed <= freed ? UNLIMITED_CREDIT : freed;
}

/* A new sequence takes its place in the tree now, unseen, since that can fail. */
static attn_status ensure_sequence(const struct transaction *transaction, struct draft *draft,
                                   attn_error *error)
{
    if (draft->sequence)
        return ATTN_OK;
    struct stored_sequence *sequence;
    TRY(sequence_create(transaction->cache, draft->id, 0, &sequence, error));
    attn_status status = cache_insert(transaction->cache, sequence, error);
    if (status == ATTN_OK)
        draft->sequence = sequence;
    else
        sequence_destroy(transaction->cache, sequence);
    return status;
}

int64_t draft_first_fresh(const struct draft *draft)
{
    int64_t pages = pages_for(draft->position);
    if (!draft->rows || draft->position % KEY_TILE == 0)
        return pages;
    /* If anyone may yet read the slots to be written, their page is copied. */
    const struct history *history = &draft->sequence->layers[draft->layer];
    return pages - (draft->position < history->length || history->pages[pages - 1]->owners > 1);
}

attn_status transaction_append(struct transaction *transaction, struct draft *draft,
                               attn_error *error)
{
    attn_cache *cache = transaction->cache;
    TRY(ensure_sequence(transaction, draft, error));
    const struct history *history = &draft->sequence->layers[draft->layer];
    struct page_list *pages = &draft->pages;
    *pages = (struct page_list){.kept = history->pages, .kept_count = draft_first_fresh(draft)};
    draft->change = APPEND;

    int64_t total = pages_for(draft->position + draft->rows), fresh = total - pages->kept_count;
    if (total > history->capacity)
        TRY(history_reserve(cache, &draft->larger, max64(total, 2 * history->capacity),
                            transaction->credit, error));
    if (fresh && !(pages->fresh = malloc((size_t)fresh * sizeof(struct page *))))
        return out_of_memory(error);
    for (; pages->fresh_count < fresh; pages->fresh_count++)
        TRY(page_take((struct payer){&cache->account, transaction->credit},
                      page_bytes(&cache->paging), &pages->fresh[pages->fresh_count], error));
    return ATTN_OK;
}

attn_status transaction_replace(struct transaction *transaction, struct draft *draft,
                                attn_error *error)
{
    TRY(ensure_sequence(transaction, draft, error));
    draft->change = REPLACE;
    /* The commit frees as much bookkeeping again. */
    return sequence_create(transaction->cache, draft->id, UNLIMITED_CREDIT, &draft->replacement,
                           error);
}

static void commit_append(attn_cache *cache, struct draft *draft)
{
    struct history *history = &draft->sequence->layers[draft->layer];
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
}

static void commit_replacement(const attn_cache *cache, struct draft *draft)
{
    for (int64_t layer = 0; layer < cache->geometry.layers; layer++) {
        struct history replaced = draft->sequence->layers[layer];
        draft->sequence->layers[layer] = draft->replacement->layers[layer];
        draft->replacement->layers[layer] = replaced;
    }
}

void transaction_commit(struct transaction *transaction)
{
    if (!transaction->claim.writes.count || transaction->committed)
        return;
    pthread_mutex_lock(&transaction->cache->lock);
    for (int64_t i = 0; i < transaction->count; i++) {
        struct draft *draft = &transaction->drafts[i];
        if (draft->change == APPEND)
            commit_append(transaction->cache, draft);
        else if (draft->change == REPLACE)
            commit_replacement(transaction->cache, draft);
        if (draft->change != NO_CHANGE)
            draft->sequence->committed = draft->change != ERASE;
    }
    pthread_mutex_unlock(&transaction->cache->lock);
    transaction->committed = true;
}

void transaction_close(struct transaction *transaction)
{
    attn_cache *cache = transaction->cache;
    for (int64_t i = 0; i < transaction->count; i++) {
        struct draft *draft = &transaction->drafts[i];
        pages_release(&cache->account, draft->pages.fresh, draft->pages.fresh_count);
        free(draft->pages.fresh);
        history_free_table(cache, &draft->larger);
        sequence_destroy(cache, draft->replacement);
        if (draft->sequence && !draft->sequence->committed)
            cache_remove(cache, draft->sequence);
    }
    if (cache)
        claim_release(&cache->claims, &transaction->claim);
}
