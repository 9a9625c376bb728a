#include "transaction.h"

#include "quota.h"

#include <inttypes.h>
#include <stdlib.h>

static struct sequence_use use_of(const struct update *update)
{
    return (struct sequence_use){update->id, update->need, update->may_be_new};
}

static bool is_ready(const attn_cache *cache, const struct update *update)
{
    const struct pager *pager = cache->manager->pager;
    return !pager || update->need == NEEDS_NOTHING ||
           pager->is_ready(cache, update->sequence, use_of(update));
}

static void find_sequences(struct transaction *transaction)
{
    for (int64_t i = 0; i < transaction->count; i++)
        transaction->updates[i].sequence =
            cache_find(transaction->cache, transaction->updates[i].id);
}

static void unlock_sequences(struct transaction *transaction)
{
    cache_unlock(transaction->cache, &transaction->lock);
    for (int64_t i = 0; i < transaction->count; i++)
        transaction->updates[i].sequence = NULL;
}

attn_status transaction_begin(struct transaction *transaction, struct control *control,
                              attn_error *error)
{
    attn_cache *cache = transaction->cache;
    transaction->allocator = (struct allocator){&cache->account, 0, control};
    TRY(cache_lock(cache, &transaction->lock, control));
    find_sequences(transaction);
    bool ready = true;
    for (int64_t i = 0; i < transaction->count; i++)
        ready &= is_ready(cache, &transaction->updates[i]);
    if (ready)
        return ATTN_OK;
    if (transaction->lock.reads.count) {
        unlock_sequences(transaction);
        transaction->lock.exclusive = true;
        TRY(cache_lock(cache, &transaction->lock, control));
    }
    attn_status status = ATTN_OK;
    for (int64_t i = 0; status == ATTN_OK && i < transaction->count; i++) {
        struct update *update = &transaction->updates[i];
        update->sequence = cache_find(cache, update->id);
        if (!is_ready(cache, update))
            status = cache->manager->pager->load(cache, use_of(update), control, error);
    }
    find_sequences(transaction); /* some have come or gone */
    return status;
}

/* For `more` bytes beside those that the updates have taken so far. */
static attn_status check_quota(const struct transaction *transaction, int64_t more,
                               attn_error *error)
{
    const struct allocator *allocator = &transaction->allocator;
    if (allocator->credit == UNLIMITED_CREDIT)
        return ATTN_OK;
    return quota_make_room(transaction->cache->quota, more - allocator->credit, allocator->control,
                           error);
}

attn_status transaction_expect(struct transaction *transaction, int64_t needed, int64_t freed,
                               attn_error *error)
{
    int64_t limit = transaction->cache->account.pool->limit;
    transaction->allocator.credit = freed && needed <= freed ? UNLIMITED_CREDIT : freed;
    if (needed) /* before other owners' blocks are evicted for it */
        TRY(check_quota(transaction, needed, error));
    if (needed - freed <= limit) /* or else nothing should make room for it */
        return ATTN_OK;
    return attn_fail(error, ATTN_CACHE_FULL, NULL,
                     "cache memory is full: the request needs %" PRId64
                     " bytes, but the limit is %" PRId64 "; raise the limit",
                     needed - freed, limit);
}

attn_status transaction_admit(const struct transaction *transaction, attn_error *error)
{
    struct pager *pager = transaction->cache->manager->pager;
    TRY(check_quota(transaction, 0, error));
    if (!pager || transaction->allocator.credit == UNLIMITED_CREDIT)
        return ATTN_OK;
    return pager->reserve(pager, transaction->allocator.control, error);
}

/* A new sequence takes its place in the tree now, unseen, since that can fail. */
static attn_status ensure_sequence(const struct transaction *transaction, struct update *update,
                                   attn_error *error)
{
    if (update->sequence)
        return ATTN_OK;
    struct allocator allocator = transaction->allocator;
    struct cached_sequence *sequence;
    allocator.credit = 0;
    TRY(sequence_create(transaction->cache, update->id, allocator, &sequence, error));
    attn_status status = quota_make_room(transaction->cache->quota, 0, allocator.control, error);
    if (status == ATTN_OK)
        status = cache_insert(sequence, error);
    if (status == ATTN_OK)
        update->sequence = sequence;
    else
        sequence_destroy(sequence);
    return status;
}

/* ---- Appending ---- */

/* Where the track starts once the update is committed. */
static int64_t final_start(const struct track *track, const struct update *update,
                           const struct extension *extension)
{
    int64_t length = update->position + update->rows;
    return max64(extension->start, max64(length - track->keep, 0) / KEY_TILE * KEY_TILE);
}

/* Decides which pages stay, and counts the bytes of those that come and go. */
static void plan_extension(const struct update *update, int64_t t, struct extension *extension,
                           int64_t *needed, int64_t *freed)
{
    attn_cache *cache = update->sequence->cache;
    const struct track *track = &cache->tracks[t];
    const struct page_table *table = &update->sequence->tracks[t];
    int64_t kept = pages_for(update->position), bytes = (int64_t)page_bytes(&track->layout);
    /* If anyone may yet read the slots to be written, their page is copied. */
    if (update->rows && update->position % KEY_TILE && table->pages[kept - 1])
        kept -= update->position < table->length ||
                !page_open_for_writing(cache->account.pool, table->pages[kept - 1]);
    extension->pages = (struct page_list){.kept = table->pages, .kept_count = kept};
    extension->start = min64(table->start, round_up(update->position, KEY_TILE));
    int64_t start = final_start(track, update, extension);
    for (int64_t i = kept; i < pages_for(update->position + update->rows); i++)
        *needed += track_holds(track, start, i) ? bytes : 0;
    *freed += track_own_bytes(update->sequence, t, kept);
    for (int64_t i = table->start / KEY_TILE; i < min64(start / KEY_TILE, kept); i++)
        *freed += !track_holds(track, start, i) && table->pages[i]->owners == 1 ? bytes : 0;
}

static attn_status fill_extension(const struct transaction *transaction,
                                  const struct update *update, int64_t t,
                                  struct extension *extension, attn_error *error)
{
    const struct track *track = &transaction->cache->tracks[t];
    const struct page_table *table = &update->sequence->tracks[t];
    struct page_list *pages = &extension->pages;
    int64_t total = pages_for(update->position + update->rows), fresh = total - pages->kept_count;
    int64_t start = final_start(track, update, extension);
    if (total > table->capacity)
        TRY(page_table_reserve(&extension->larger, max64(total, 2 * table->capacity),
                               transaction->allocator, error));
    if (fresh && !(pages->fresh = calloc((size_t)fresh, sizeof(struct page *))))
        return out_of_memory(error);
    pages->fresh_count = fresh;
    for (int64_t i = pages->kept_count; i < total; i++)
        if (track_holds(track, start, i))
            TRY(page_take(transaction->allocator, page_bytes(&track->layout),
                          &pages->fresh[i - pages->kept_count], error));
    return ATTN_OK;
}

/* Adds the pages that the commit will free again. They are on credit, which the request's own size
 * bounds. */
static attn_status lend_pages(const struct transaction *transaction, const struct track *track,
                              struct extension *extension, attn_error *error)
{
    struct allocator allocator = transaction->allocator;
    struct page_list *pages = &extension->pages;
    allocator.credit = UNLIMITED_CREDIT;
    for (int64_t i = 0; i < pages->fresh_count; i++)
        if (!pages->fresh[i] && track_holds(track, extension->start, pages->kept_count + i))
            TRY(page_take(allocator, page_bytes(&track->layout), &pages->fresh[i], error));
    return ATTN_OK;
}

static attn_status plan_appends(struct transaction *transaction, int64_t *needed, attn_error *error)
{
    const attn_cache *cache = transaction->cache;
    int64_t freed = *needed = 0;
    for (struct update *update = transaction->updates;
         update < transaction->updates + transaction->count; update++)
        for (int e = 0; e < extension_count(cache); e++)
            plan_extension(update, track_of(cache, update->layer, e), &update->extensions[e],
                           needed, &freed);
    return transaction_expect(transaction, *needed, freed, error);
}

attn_status transaction_append(struct transaction *transaction, bool attends, attn_error *error)
{
    const attn_cache *cache = transaction->cache;
    struct update *end = transaction->updates + transaction->count;
    for (struct update *update = transaction->updates; update < end; update++) {
        TRY(ensure_sequence(transaction, update, error));
        update->change = APPEND;
    }
    /* A quota that refuses has evicted its blocks, which may have shared the pages to be freed. */
    int64_t needed;
    if (plan_appends(transaction, &needed, &(attn_error){0}) != ATTN_OK)
        TRY(plan_appends(transaction, &needed, error));
    for (struct update *update = transaction->updates; update < end; update++)
        for (int e = 0; e < extension_count(cache); e++)
            TRY(fill_extension(transaction, update, track_of(cache, update->layer, e),
                               &update->extensions[e], error));
    if (needed)
        TRY(transaction_admit(transaction, error));
    for (struct update *update = transaction->updates; update < end; update++)
        for (int e = 0; e < (attends ? extension_count(cache) : 1); e++)
            TRY(lend_pages(transaction, &cache->tracks[track_of(cache, update->layer, e)],
                           &update->extensions[e], error));
    return ATTN_OK;
}

static void commit_extension(attn_cache *cache, const struct update *update, int64_t t,
                             struct extension *extension)
{
    struct page_table *table = &update->sequence->tracks[t];
    struct page_list *pages = &extension->pages;
    if (pages_for(table->length) > pages->kept_count)
        pages_release(&cache->account, table->pages + pages->kept_count,
                      pages_for(table->length) - pages->kept_count);
    if (extension->larger.pages) {
        for (int64_t i = 0; i < pages->kept_count; i++)
            extension->larger.pages[i] = table->pages[i];
        page_table_free(cache, table);
        *table = extension->larger;
        extension->larger.pages = NULL;
    }
    for (int64_t i = 0; i < pages->fresh_count; i++)
        table->pages[pages->kept_count + i] = pages->fresh[i];
    pages->fresh_count = 0;
    table->length = update->position + update->rows;
    table->start = final_start(&cache->tracks[t], update, extension);
    for (int64_t i = extension->start / KEY_TILE; i < table->start / KEY_TILE; i++)
        if (!track_holds(&cache->tracks[t], table->start, i)) {
            pages_release(&cache->account, &table->pages[i], 1);
            table->pages[i] = NULL;
        }
}

/* ---- Replacing, and the end ---- */

static int64_t own_bytes(const struct cached_sequence *sequence)
{
    int64_t bytes = 0;
    for (int64_t t = 0; sequence && t < sequence->cache->track_count; t++)
        bytes += track_own_bytes(sequence, t, 0) +
                 sequence->tracks[t].capacity * (int64_t)sizeof(struct page *);
    return bytes;
}

attn_status transaction_replace(struct transaction *transaction, struct update *update,
                                int64_t needed, attn_error *error)
{
    /* Twice, for the same reason as in transaction_append. */
    if (transaction_expect(transaction, needed, own_bytes(update->sequence), &(attn_error){0}) !=
        ATTN_OK)
        TRY(transaction_expect(transaction, needed, own_bytes(update->sequence), error));
    TRY(ensure_sequence(transaction, update, error));
    update->change = REPLACE;
    struct allocator allocator = transaction->allocator;
    allocator.credit = UNLIMITED_CREDIT; /* the commit frees as much bookkeeping again */
    return sequence_create(transaction->cache, update->id, allocator, &update->replacement, error);
}

void transaction_commit(struct transaction *transaction)
{
    attn_cache *cache = transaction->cache;
    if (!transaction->lock.writes.count || transaction->committed)
        return;
    if (transaction->updates->change == REPLACE)
        sequence_exchange(transaction->updates->sequence, transaction->updates->replacement);
    mutex_lock(&cache->mutex);
    for (struct update *update = transaction->updates;
         update < transaction->updates + transaction->count; update++) {
        for (int e = 0; update->change == APPEND && e < extension_count(cache); e++)
            commit_extension(cache, update, track_of(cache, update->layer, e),
                             &update->extensions[e]);
        if (update->change != NO_CHANGE) {
            update->sequence->committed = update->change != ERASE;
            struct change_log *changes = &update->sequence->changes;
            changes->commits++;
            changes->first_position =
                update->change == APPEND ? min64(changes->first_position, update->position) : 0;
        }
    }
    mutex_unlock(&cache->mutex);
    transaction->committed = true;
}

void transaction_close(struct transaction *transaction)
{
    attn_cache *cache = transaction->cache;
    for (int64_t i = 0; i < transaction->count; i++) {
        struct update *update = &transaction->updates[i];
        for (int e = 0; e < extension_count(cache); e++) {
            struct extension *extension = &update->extensions[e];
            pages_release(&cache->account, extension->pages.fresh, extension->pages.fresh_count);
            free(extension->pages.fresh);
            page_table_free(cache, &extension->larger);
        }
        sequence_destroy(update->replacement);
        if (update->sequence && !update->sequence->committed)
            cache_remove(update->sequence);
        else if (update->sequence && update->need != NEEDS_NOTHING)
            sequence_touch(update->sequence, transaction->committed && update->change != NO_CHANGE);
    }
    if (!cache)
        return;
    unlock_sequences(transaction);
    /* Storage still holds what was replaced, and can only now be given the new pages. */
    if (transaction->committed && transaction->allocator.credit && cache->manager->pager)
        quota_make_room(cache->quota, 0, &(struct control){0}, &(attn_error){0});
}

attn_status transact(attn_cache *cache, struct update updates[], int count, bool writes,
                     update_builder *make, void *context, struct control *control,
                     attn_error *error)
{
    struct transaction transaction = {
        cache,
        {{&updates[count - 1].id, count - writes}, {&updates->id, writes}, .patient = writes},
        updates,
        .count = count};
    attn_status status = transaction_begin(&transaction, control, error);
    if (status == ATTN_OK)
        status = make(&transaction, context, error);
    if (status == ATTN_OK && updates->change == REPLACE && !control_confirm(control))
        status = control->status;
    if (status == ATTN_OK)
        transaction_commit(&transaction);
    transaction_close(&transaction);
    return control_explain(control, status, error);
}
