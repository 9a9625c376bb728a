#include "cache.h"

#include "core/base/tree.h"

#include <inttypes.h>
#include <search.h>

enum { MOST_KV_HEADS = 4096, OWNER_BYTES = 256 /* for a name and the like */ };

static attn_status check_geometry(const attn_cache_geometry *geometry, attn_error *error)
{
    const struct {
        const char *name;
        int64_t value, most;
    } sizes[] = {{"layers", geometry->layers, MOST_LAYERS},
                 {"kv_heads", geometry->kv_heads, MOST_KV_HEADS},
                 {"head_dim", geometry->head_dim, ATTN_MAX_HEAD_DIM},
                 {"value_dim", geometry->value_dim, ATTN_MAX_HEAD_DIM}};
    for (size_t i = 0; i < COUNT(sizes); i++)
        if (sizes[i].value < 1 || sizes[i].value > sizes[i].most)
            return attn_fail(error, ATTN_INVALID, sizes[i].name,
                             "%s is %" PRId64 ", but must be from 1 to %" PRId64, sizes[i].name,
                             sizes[i].value, sizes[i].most);
    return ATTN_OK;
}

attn_status cache_create(struct store *store, const struct cache_design *design,
                         attn_cache **created, attn_error *error)
{
    const attn_cache_geometry *geometry = &design->geometry;
    TRY(check_geometry(geometry, error));
    const struct kv_format *format = format_find(geometry->dtype, error);
    if (!format)
        return error->status;
    struct account account = {.store = store};
    attn_cache *cache;
    TRY(account_alloc((struct payer){&account, 0}, sizeof *cache + OWNER_BYTES, &cache, error));
    cache->geometry = *geometry;
    cache->paging = paging_of(design, format);
    cache->account = account;
    pthread_mutex_init(&cache->lock, NULL);
    claims_init(&cache->claims);
    *created = cache;
    return ATTN_OK;
}

struct cache_design cache_design(const attn_cache *cache)
{
    return (struct cache_design){cache->geometry, cache->paging.sketch != 0};
}

void attn_cache_destroy(attn_cache *cache)
{
    if (!cache)
        return;
    while (cache->sequences) /* a tree's root, like any node, starts with its key */
        cache_remove(cache, *(struct stored_sequence **)cache->sequences);
    claims_free(&cache->claims);
    pthread_mutex_destroy(&cache->lock);
    account_free(&cache->account, cache, sizeof *cache + OWNER_BYTES);
}

attn_cache_geometry attn_cache_describe(const attn_cache *cache)
{
    return cache->geometry;
}
int64_t attn_cache_bytes(const attn_cache *cache)
{
    return cache->account.bytes;
}

attn_status check_sequence_id(int64_t id, const char *field, attn_error *error)
{
    if (id >= 0 && id < INT64_C(1) << 53)
        return ATTN_OK;
    return attn_fail(error, ATTN_INVALID, field,
                     "a sequence id is %" PRId64 ", but must be from 0 to 2^53 - 1", id);
}

attn_status no_such_sequence(int64_t id, const char *field, attn_error *error)
{
    return attn_fail(error, ATTN_NOT_FOUND, field, "the cache has no sequence %" PRId64, id);
}

/* A sequence starts with its id, so an id alone serves as a key. */
int compare_ids(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

struct stored_sequence *cache_find(attn_cache *cache, int64_t id)
{
    pthread_mutex_lock(&cache->lock);
    struct stored_sequence **node = tfind(&id, &cache->sequences, compare_ids);
    struct stored_sequence *sequence = node ? *node : NULL;
    pthread_mutex_unlock(&cache->lock);
    return sequence;
}

static size_t sequence_bytes(const attn_cache *cache)
{
    return sizeof(struct stored_sequence) + (size_t)cache->geometry.layers * sizeof(struct history);
}

attn_status sequence_create(attn_cache *cache, int64_t id, int64_t credit,
                            struct stored_sequence **sequence, attn_error *error)
{
    TRY(account_alloc((struct payer){&cache->account, credit}, sequence_bytes(cache), sequence,
                      error));
    (*sequence)->id = id;
    return ATTN_OK;
}

void sequence_destroy(attn_cache *cache, struct stored_sequence *sequence)
{
    for (int64_t layer = 0; sequence && layer < cache->geometry.layers; layer++) {
        struct history *history = &sequence->layers[layer];
        pages_release(&cache->account, history->pages, pages_for(history->length));
        history_free_table(cache, history);
    }
    account_free(&cache->account, sequence, sequence_bytes(cache));
}

attn_status cache_insert(attn_cache *cache, struct stored_sequence *sequence, attn_error *error)
{
    pthread_mutex_lock(&cache->lock);
    void *node = tsearch(sequence, &cache->sequences, compare_ids);
    pthread_mutex_unlock(&cache->lock);
    return node ? ATTN_OK : out_of_memory(error);
}

void cache_remove(attn_cache *cache, struct stored_sequence *sequence)
{
    pthread_mutex_lock(&cache->lock);
    tdelete(sequence, &cache->sequences, compare_ids);
    pthread_mutex_unlock(&cache->lock);
    sequence_destroy(cache, sequence);
}

attn_status history_reserve(attn_cache *cache, struct history *history, int64_t pages,
                            int64_t credit, attn_error *error)
{
    if (pages)
        TRY(account_alloc((struct payer){&cache->account, credit},
                          (size_t)pages * sizeof(struct page *), &history->pages, error));
    history->capacity = pages;
    return ATTN_OK;
}

void history_free_table(attn_cache *cache, struct history *history)
{
    account_free(&cache->account, history->pages,
                 (size_t)history->capacity * sizeof(struct page *));
    history->pages = NULL;
}

int64_t history_own_bytes(const attn_cache *cache, const struct history *history, int64_t first)
{
    int64_t pages = 0;
    for (int64_t i = first; i < pages_for(history->length); i++)
        pages += history->pages[i]->owners == 1;
    return pages * (int64_t)page_bytes(&cache->paging);
}

bool cache_next(attn_cache *cache, int64_t *id, int64_t lengths[MOST_LAYERS])
{
    pthread_mutex_lock(&cache->lock);
    const struct stored_sequence *sequence = tree_next(&cache->sequences, id, compare_ids);
    while (sequence && !sequence->committed)
        sequence = tree_next(&cache->sequences, sequence, compare_ids);
    for (int64_t layer = 0; sequence && layer < cache->geometry.layers; layer++)
        lengths[layer] = sequence->layers[layer].length;
    *id = sequence ? sequence->id : *id;
    pthread_mutex_unlock(&cache->lock);
    return sequence;
}

void attn_cache_list(attn_cache *cache, attn_sequence_visitor *visit, void *context)
{
    int64_t lengths[MOST_LAYERS];
    for (int64_t id = -1; cache_next(cache, &id, lengths);)
        visit(context, id, lengths);
}
