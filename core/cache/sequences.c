#include "sequences.h"

#include "core/base/tree.h"
#include "core/pages/page_image.h"
#include "transaction.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

static attn_status stage_beginning(struct transaction *transaction, void *context,
                                   attn_error *error)
{
    (void)context;
    return transaction->updates->sequence
               ? ATTN_CONFLICT
               : transaction_replace(transaction, transaction->updates, 0, error);
}

/* The id is random, so that it also differs from other servers' and from those that callers choose.
 */
attn_status sequence_begin(attn_cache *cache, int64_t *id, struct control *control,
                           attn_error *error)
{
    attn_status status;
    do {
        uint64_t bits = 0;
        if (getentropy(&bits, sizeof bits) != 0)
            return attn_fail(error, ATTN_BUSY, NULL, "the system gives no random numbers");
        *id = (int64_t)(bits >> 11);
        struct update update = {*id, NEEDS_EXISTENCE, .may_be_new = true};
        status = transact(cache, &update, 1, true, stage_beginning, NULL, control, error);
    } while (status == ATTN_CONFLICT);
    return status;
}

static int64_t prefix_of(const struct page_table *table, int64_t length)
{
    return length < 0 ? table->length : min64(length, table->length);
}

/* Storage cannot share a page that a fork cuts short, since the rest of it must go with the source.
 * A copy in memory makes the room for it count. */
static attn_status copy_cut_page(struct page_table *table, const struct track *track,
                                 struct allocator allocator, attn_error *error)
{
    struct page *copy,
        **cut = table->length % KEY_TILE ? &table->pages[table->length / KEY_TILE] : NULL;
    if (!cut || !*cut)
        return ATTN_OK;
    TRY(page_take(allocator, page_bytes(&track->layout), &copy, error));
    page_image(&track->layout, *cut, (int)(table->length % KEY_TILE), copy->data);
    pages_release(allocator.account, cut, 1);
    *cut = copy;
    return ATTN_OK;
}

static attn_status stage_fork(struct transaction *transaction, void *context, attn_error *error)
{
    const attn_fork *fork = context;
    const attn_cache *cache = transaction->cache;
    struct update *update = transaction->updates;
    const struct cached_sequence *source = transaction->updates[1].sequence;
    if (!source)
        return no_such_sequence(fork->from, NULL, error);
    if (!fork->replace && update->sequence)
        return attn_fail(error, ATTN_CONFLICT, "to",
                         "sequence %" PRId64 " exists; delete it first, or set replace", fork->to);
    int64_t longest = 0, pages = 0;
    for (int64_t t = 0; t < cache->track_count; t++) {
        int64_t tokens = prefix_of(&source->tracks[t], fork->length);
        longest = max64(longest, source->tracks[t].length);
        pages += pages_for(tokens);
        if (!cache->tracks[t].residual && tokens > 0 && tokens < source->tracks[t].start)
            return attn_fail(error, ATTN_CONFLICT, "length",
                             "length is %" PRId64 ", but the window of layer %" PRId64
                             " has freed the first %" PRId64 " tokens",
                             fork->length, t, source->tracks[t].start);
    }
    if (fork->length > longest)
        return attn_fail(error, ATTN_CONFLICT, "length",
                         "length is %" PRId64 ", but sequence %" PRId64 " has length %" PRId64,
                         fork->length, fork->from, longest);
    TRY(transaction_replace(transaction, update, pages * (int64_t)sizeof(struct page *), error));
    for (int64_t t = 0; t < cache->track_count; t++) {
        struct page_table *table = &update->replacement->tracks[t];
        TRY(page_table_share(table, &source->tracks[t], prefix_of(&source->tracks[t], fork->length),
                             transaction->allocator, error));
        if (cache->manager->pager && table->length < source->tracks[t].length)
            TRY(copy_cut_page(table, &cache->tracks[t], transaction->allocator, error));
    }
    return transaction_admit(transaction, error);
}

attn_status sequence_fork(attn_cache *cache, const attn_fork *fork, struct control *control,
                          attn_error *error)
{
    TRY(check_sequence_id(fork->to, "to", error));
    struct update updates[] = {{fork->to, NEEDS_EXISTENCE, .may_be_new = true}, {.id = fork->from}};
    return transact(cache, updates, 2, true, stage_fork, (void *)fork, control, error);
}

static attn_status erase(struct transaction *transaction, bool expired, struct control *control,
                         attn_error *error)
{
    struct update *update = transaction->updates;
    const struct pager *pager = transaction->cache->manager->pager;
    if (!control_confirm(control))
        return control->status;
    update->change = ERASE;
    return pager ? pager->erase(update->sequence, expired, control, error) : ATTN_OK;
}

static attn_status stage_erasure(struct transaction *transaction, void *context, attn_error *error)
{
    (void)context;
    return transaction->updates->sequence
               ? erase(transaction, false, transaction->allocator.control, error)
               : no_such_sequence(transaction->updates->id, NULL, error);
}

attn_status sequence_erase(attn_cache *cache, int64_t id, struct control *control,
                           attn_error *error)
{
    return transact(cache, &(struct update){id, .need = NEEDS_EXISTENCE}, 1, true, stage_erasure,
                    NULL, control, error);
}

static int64_t expiry_ns(const struct cached_sequence *sequence, double ttl_s)
{
    return sequence->used_ns + (int64_t)fmin(ttl_s * 1e9, 0x1p62);
}

static attn_status stage_expiry(struct transaction *transaction, void *ttl_s, attn_error *error)
{
    const struct cached_sequence *sequence = transaction->updates->sequence;
    return sequence && expiry_ns(sequence, *(double *)ttl_s) <= now_ns()
               ? erase(transaction, true, &(struct control){0}, error)
               : ATTN_OK;
}

/* Finds the sequence whose id follows `*id`, and gives when it expires. 0 past the last. */
static int64_t next_expiry(attn_cache *cache, int64_t *id, double ttl_s)
{
    mutex_lock(&cache->mutex);
    const struct cached_sequence *sequence = tree_next(&cache->sequences, id, compare_ids);
    int64_t expiry = sequence ? expiry_ns(sequence, ttl_s) : 0;
    *id = sequence ? sequence->name.id : *id;
    mutex_unlock(&cache->mutex);
    return expiry;
}

void attn_cache_expire(attn_cache *cache)
{
    enum { RETRY_NS = 250000000 }; /* for one that is in use, or that storage has held back */
    double ttl_s = cache->sequence_ttl_s;
    int64_t now = now_ns(), next = now + (int64_t)fmin(ttl_s * 1e9, 0x1p62);
    if (ttl_s == 0 || now < cache->next_expiry_ns)
        return;
    for (int64_t id = -1, expiry; (expiry = next_expiry(cache, &id, ttl_s));) {
        struct control control;
        control_start(&control, 1, NULL, NULL); /* one that is in use is not worth a wait */
        if (expiry > now)
            next = min64(next, expiry);
        else if (transact(cache, &(struct update){id, .need = NEEDS_NOTHING}, 1, true, stage_expiry,
                          &ttl_s, &control, &(attn_error){0}) != ATTN_OK)
            next = min64(next, now_ns() + RETRY_NS);
    }
    cache->next_expiry_ns = next;
}
