#include "transaction.h"

#include <inttypes.h>
#include <stdlib.h>

/* A sequence that has been idle for longer may have moved on at another server. */
enum { TRUSTED_MS = 2000 };

static bool must_recall(const struct keeper *keeper, const struct draft *draft)
{
    const struct stored_sequence *sequence = draft->sequence;
    if (!keeper || draft->need == NEEDS_NOTHING)
        return false;
    if (keeper->shared && (!sequence || ms_since(sequence->used_ns) > TRUSTED_MS))
        return true;
    return sequence && !sequence->resident && draft->need == NEEDS_CONTENTS;
}

static attn_status claim_sequences(struct transaction *transaction)
{
    TRY(claim_take(&transaction->cache->claims, &transaction->claim, transaction->payer.control));
    residents_of(transaction->cache)->active++;
    for (int64_t i = 0; i < transaction->count; i++)
        transaction->drafts[i].sequence = cache_find(transaction->cache, transaction->drafts[i].id);
    return ATTN_OK;
}

static void release_sequences(struct transaction *transaction)
{
    bool counted = transaction->claim.granted;
    claim_release(&transaction->cache->claims, &transaction->claim);
    residents_of(transaction->cache)->active -= counted; /* only now can its memory leave */
    for (int64_t i = 0; i < transaction->count; i++)
        transaction->drafts[i].sequence = NULL;
}

attn_status transaction_begin(struct transaction *transaction, struct control *control,
                              attn_error *error)
{
    attn_cache *cache = transaction->cache;
    const struct keeper *keeper = residents_of(cache)->keeper;
    transaction->payer = (struct payer){&cache->account, 0, control};
    TRY(claim_sequences(transaction));
    bool recalls = false;
    for (int64_t i = 0; i < transaction->count; i++)
        recalls |= must_recall(keeper, &transaction->drafts[i]);
    if (recalls && transaction->claim.reads.count) {
        release_sequences(transaction);
        transaction->claim.exclusive = true;
        TRY(claim_sequences(transaction));
    }
    attn_status status = ATTN_OK;
    for (int64_t i = 0; recalls && status == ATTN_OK && i < transaction->count; i++) {
        struct draft *draft = &transaction->drafts[i];
        draft->sequence = cache_find(cache, draft->id);
        if (must_recall(keeper, draft))
            status =
                keeper->recall(cache, draft->id, draft->need, draft->may_be_new, control, error);
    }
    for (int64_t i = 0; recalls && i < transaction->count; i++) /* sequences have come and gone */
        transaction->drafts[i].sequence = cache_find(cache, transaction->drafts[i].id);
    return status;
}

attn_status transaction_expect(struct transaction *transaction, int64_t needed, int64_t freed,
                               attn_error *error)
{
    int64_t limit = transaction->cache->account.store->limit;
    transaction->payer.credit = freed && needed <= freed ? UNLIMITED_CREDIT : freed;
    if (needed - freed <= limit) /* or else nothing should make room for it */
        return ATTN_OK;
    return attn_fail(error, ATTN_CACHE_FULL, NULL,
                     "cache memory is full: the request needs %" PRId64
                     " bytes, but the limit is %" PRId64 "; raise the limit",
                     needed - freed, limit);
}

attn_status transaction_admit(const struct transaction *transaction, attn_error *error)
{
    struct keeper *keeper = residents_of(transaction->cache)->keeper;
    if (!keeper || transaction->payer.credit == UNLIMITED_CREDIT)
        return ATTN_OK;
    return keeper->admit(keeper, transaction->payer.control, error);
}

/* A new sequence takes its place in the tree now, unseen, since that can fail. */
static attn_status ensure_sequence(const struct transaction *transaction, struct draft *draft,
                                   attn_error *error)
{
    if (draft->sequence)
        return ATTN_OK;
    struct payer payer = transaction->payer;
    struct stored_sequence *sequence;
    payer.credit = 0;
    TRY(sequence_create(transaction->cache, draft->id, payer, &sequence, error));
    attn_status status = cache_insert(sequence, error);
    if (status == ATTN_OK)
        draft->sequence = sequence;
    else
        sequence_destroy(sequence);
    return status;
}

/* ---- Appending ---- */

/* Where the track starts once the draft is committed. */
static int64_t final_start(const struct track *track, const struct draft *draft,
                           const struct extension *extension)
{
    int64_t length = draft->position + draft->rows;
    return max64(extension->start, max64(length - track->keep, 0) / KEY_TILE * KEY_TILE);
}

/* Decides which pages stay, and counts the bytes of those that come and go. */
static void plan_extension(const struct draft *draft, int64_t t, struct extension *extension,
                           int64_t *needed, int64_t *freed)
{
    attn_cache *cache = draft->sequence->cache;
    const struct track *track = &cache->tracks[t];
    const struct history *history = &draft->sequence->tracks[t];
    int64_t kept = pages_for(draft->position), bytes = (int64_t)page_bytes(&track->paging);
    /* If anyone may yet read the slots to be written, their page is copied. */
    if (draft->rows && draft->position % KEY_TILE && history->pages[kept - 1])
        kept -= draft->position < history->length ||
                !page_open_for_writing(cache->account.store, history->pages[kept - 1]);
    extension->pages = (struct page_list){.kept = history->pages, .kept_count = kept};
    extension->start = min64(history->start, round_up(draft->position, KEY_TILE));
    int64_t start = final_start(track, draft, extension);
    for (int64_t i = kept; i < pages_for(draft->position + draft->rows); i++)
        *needed += track_holds(track, start, i) ? bytes : 0;
    *freed += history_own_bytes(draft->sequence, t, kept);
    for (int64_t i = history->start / KEY_TILE; i < min64(start / KEY_TILE, kept); i++)
        *freed += !track_holds(track, start, i) && history->pages[i]->owners == 1 ? bytes : 0;
}

static attn_status fill_extension(const struct transaction *transaction, const struct draft *draft,
                                  int64_t t, struct extension *extension, attn_error *error)
{
    const struct track *track = &transaction->cache->tracks[t];
    const struct history *history = &draft->sequence->tracks[t];
    struct page_list *pages = &extension->pages;
    int64_t total = pages_for(draft->position + draft->rows), fresh = total - pages->kept_count;
    int64_t start = final_start(track, draft, extension);
    if (total > history->capacity)
        TRY(history_reserve(&extension->larger, max64(total, 2 * history->capacity),
                            transaction->payer, error));
    if (fresh && !(pages->fresh = calloc((size_t)fresh, sizeof(struct page *))))
        return out_of_memory(error);
    pages->fresh_count = fresh;
    for (int64_t i = pages->kept_count; i < total; i++)
        if (track_holds(track, start, i))
            TRY(page_take(transaction->payer, page_bytes(&track->paging),
                          &pages->fresh[i - pages->kept_count], error));
    return ATTN_OK;
}

/* Adds the pages that the commit will free again. They are on credit, which the request's own size
 * bounds. */
static attn_status lend_pages(const struct transaction *transaction, const struct track *track,
                              struct extension *extension, attn_error *error)
{
    struct payer payer = transaction->payer;
    struct page_list *pages = &extension->pages;
    payer.credit = UNLIMITED_CREDIT;
    for (int64_t i = 0; i < pages->fresh_count; i++)
        if (!pages->fresh[i] && track_holds(track, extension->start, pages->kept_count + i))
            TRY(page_take(payer, page_bytes(&track->paging), &pages->fresh[i], error));
    return ATTN_OK;
}

attn_status transaction_append(struct transaction *transaction, bool attends, attn_error *error)
{
    const attn_cache *cache = transaction->cache;
    struct draft *end = transaction->drafts + transaction->count;
    int64_t needed = 0, freed = 0;
    for (struct draft *draft = transaction->drafts; draft < end; draft++) {
        TRY(ensure_sequence(transaction, draft, error));
        draft->change = APPEND;
        for (int e = 0; e < extension_count(cache); e++)
            plan_extension(draft, track_of(cache, draft->layer, e), &draft->extensions[e], &needed,
                           &freed);
    }
    TRY(transaction_expect(transaction, needed, freed, error));
    for (struct draft *draft = transaction->drafts; draft < end; draft++)
        for (int e = 0; e < extension_count(cache); e++)
            TRY(fill_extension(transaction, draft, track_of(cache, draft->layer, e),
                               &draft->extensions[e], error));
    if (needed)
        TRY(transaction_admit(transaction, error));
    for (struct draft *draft = transaction->drafts; draft < end; draft++)
        for (int e = 0; e < (attends ? extension_count(cache) : 1); e++)
            TRY(lend_pages(transaction, &cache->tracks[track_of(cache, draft->layer, e)],
                           &draft->extensions[e], error));
    return ATTN_OK;
}

static void commit_extension(attn_cache *cache, const struct draft *draft, int64_t t,
                             struct extension *extension)
{
    struct history *history = &draft->sequence->tracks[t];
    struct page_list *pages = &extension->pages;
    if (pages_for(history->length) > pages->kept_count)
        pages_release(&cache->account, history->pages + pages->kept_count,
                      pages_for(history->length) - pages->kept_count);
    if (extension->larger.pages) {
        for (int64_t i = 0; i < pages->kept_count; i++)
            extension->larger.pages[i] = history->pages[i];
        history_free_table(cache, history);
        *history = extension->larger;
        extension->larger.pages = NULL;
    }
    for (int64_t i = 0; i < pages->fresh_count; i++)
        history->pages[pages->kept_count + i] = pages->fresh[i];
    pages->fresh_count = 0;
    history->length = draft->position + draft->rows;
    history->start = final_start(&cache->tracks[t], draft, extension);
    for (int64_t i = extension->start / KEY_TILE; i < history->start / KEY_TILE; i++)
        if (!track_holds(&cache->tracks[t], history->start, i)) {
            pages_release(&cache->account, &history->pages[i], 1);
            history->pages[i] = NULL;
        }
}

/* ---- Replacing, and the end ---- */

attn_status transaction_replace(struct transaction *transaction, struct draft *draft,
                                int64_t needed, attn_error *error)
{
    int64_t freed = 0;
    for (int64_t t = 0; draft->sequence && t < transaction->cache->track_count; t++)
        freed += history_own_bytes(draft->sequence, t, 0) +
                 draft->sequence->tracks[t].capacity * (int64_t)sizeof(struct page *);
    TRY(transaction_expect(transaction, needed, freed, error));
    TRY(ensure_sequence(transaction, draft, error));
    draft->change = REPLACE;
    struct payer payer = transaction->payer;
    payer.credit = UNLIMITED_CREDIT; /* the commit frees as much bookkeeping again */
    return sequence_create(transaction->cache, draft->id, payer, &draft->replacement, error);
}

void transaction_commit(struct transaction *transaction)
{
    attn_cache *cache = transaction->cache;
    if (!transaction->claim.writes.count || transaction->committed)
        return;
    if (transaction->drafts->change == REPLACE)
        sequence_exchange(transaction->drafts->sequence, transaction->drafts->replacement);
    pthread_mutex_lock(&cache->lock);
    for (struct draft *draft = transaction->drafts;
         draft < transaction->drafts + transaction->count; draft++) {
        for (int e = 0; draft->change == APPEND && e < extension_count(cache); e++)
            commit_extension(cache, draft, track_of(cache, draft->layer, e), &draft->extensions[e]);
        if (draft->change != NO_CHANGE) {
            draft->sequence->committed = draft->change != ERASE;
            draft->sequence->keeping.diverged = true;
        }
    }
    pthread_mutex_unlock(&cache->lock);
    transaction->committed = true;
}

void transaction_close(struct transaction *transaction)
{
    attn_cache *cache = transaction->cache;
    for (int64_t i = 0; i < transaction->count; i++) {
        struct draft *draft = &transaction->drafts[i];
        for (int e = 0; e < extension_count(cache); e++) {
            struct extension *extension = &draft->extensions[e];
            pages_release(&cache->account, extension->pages.fresh, extension->pages.fresh_count);
            free(extension->pages.fresh);
            history_free_table(cache, &extension->larger);
        }
        sequence_destroy(draft->replacement);
        if (draft->sequence && !draft->sequence->committed)
            cache_remove(draft->sequence);
        else if (draft->sequence && draft->need != NEEDS_NOTHING)
            resident_touch(draft->sequence, transaction->committed && draft->change != NO_CHANGE);
    }
    if (cache)
        release_sequences(transaction);
}

attn_status transact(attn_cache *cache, struct draft drafts[], int count, bool writes,
                     drafter *make, void *context, struct control *control, attn_error *error)
{
    struct transaction transaction = {
        cache,
        {{&drafts[count - 1].id, count - writes}, {&drafts->id, writes}, .patient = writes},
        drafts,
        .count = count};
    attn_status status = transaction_begin(&transaction, control, error);
    if (status == ATTN_OK)
        status = make(&transaction, context, error);
    if (status == ATTN_OK && drafts->change == REPLACE && !control_confirm(control))
        status = control->status;
    if (status == ATTN_OK)
        transaction_commit(&transaction);
    transaction_close(&transaction);
    return control_explain(control, status, error);
}
