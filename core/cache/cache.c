#include "cache.h"

#include "core/base/sha256.h"
#include "core/base/tree.h"
#include "residence.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

enum { OWNER_BYTES = 256 }; /* for a name and the like */

static int64_t count_tracks(const struct cache_design *design)
{
    return design->format->wide ? 2 * design->layers : design->layers;
}

static size_t cache_bytes(const struct cache_design *design, const char *text)
{
    return sizeof(attn_cache) + (size_t)count_tracks(design) * sizeof(struct track) +
           design_bytes(design) + strlen(text) + 1 + OWNER_BYTES;
}

/* One allocation holds the cache, its tracks, its design and that design's text. */
static void lay_out(attn_cache *cache, const struct cache_design *design, const char *text)
{
    cache->track_count = count_tracks(design);
    cache->design = memcpy(cache->tracks + cache->track_count, design, design_bytes(design));
    cache->text = memcpy((char *)cache->design + design_bytes(design), text, strlen(text) + 1);
    for (int64_t t = 0; t < cache->track_count; t++) {
        int64_t layer = t % design->layers, window = design->sizes[layer][SIZE_WINDOW];
        bool wide = t >= design->layers;
        cache->tracks[t] = (struct track){paging_of(design, layer, wide),
                                          wide                  ? KEY_TILE
                                          : window == NO_WINDOW ? INT64_MAX
                                                                : window + ROLLBACK_MARGIN,
                                          wide};
    }
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, strlen(text), (const uint8_t *)text);
    sha256_finish(&hash, cache->digest);
    pthread_mutex_init(&cache->lock, NULL);
    claims_init(&cache->claims);
}

attn_status cache_create(struct store *store, const struct cache_design *design,
                         attn_cache **created, attn_error *error)
{
    struct account account = {.store = store};
    char *text = design_to_text(design);
    attn_status status = text ? account_alloc((struct payer){&account, 0, &(struct control){0}},
                                              cache_bytes(design, text), created, error)
                              : out_of_memory(error);
    if (status == ATTN_OK) {
        (*created)->account = account;
        lay_out(*created, design, text);
    }
    free(text);
    return status;
}

void attn_cache_destroy(attn_cache *cache)
{
    if (!cache)
        return;
    residents_dismiss(cache);
    while (cache->sequences) /* a tree's root, like any node, starts with its key */
        cache_remove(*(struct stored_sequence **)cache->sequences);
    claims_free(&cache->claims);
    pthread_mutex_destroy(&cache->lock);
    account_free(&cache->account, cache, cache_bytes(cache->design, cache->text));
}

attn_cache_geometry cache_layer_geometry(const attn_cache *cache, int64_t layer)
{
    const int64_t *sizes = cache->design->sizes[layer];
    return (attn_cache_geometry){cache->design->layers, sizes[SIZE_KV_HEADS], sizes[SIZE_HEAD_DIM],
                                 sizes[SIZE_VALUE_DIM], cache->design->format->dtype};
}

attn_cache_geometry attn_cache_describe(const attn_cache *cache)
{
    return cache_layer_geometry(cache, 0);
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
    return sizeof(struct stored_sequence) + (size_t)cache->track_count * sizeof(struct history);
}

attn_status sequence_create(attn_cache *cache, int64_t id, struct payer payer,
                            struct stored_sequence **sequence, attn_error *error)
{
    TRY(account_alloc(payer, sequence_bytes(cache), sequence, error));
    (*sequence)->name.id = id;
    (*sequence)->cache = cache;
    (*sequence)->resident = true;
    (*sequence)->used_ns = now_ns();
    return ATTN_OK;
}

void sequence_unload(struct stored_sequence *sequence)
{
    attn_cache *cache = sequence->cache;
    for (struct history *history = sequence->tracks;
         history < sequence->tracks + cache->track_count; history++) {
        if (history->pages)
            pages_release(&cache->account, history->pages, pages_for(history->length));
        history_free_table(cache, history);
    }
    sequence->resident = false;
}

void sequence_destroy(struct stored_sequence *sequence)
{
    if (!sequence)
        return;
    sequence_unload(sequence);
    account_free(&sequence->cache->account, sequence, sequence_bytes(sequence->cache));
}

void sequence_exchange(struct stored_sequence *sequence, struct stored_sequence *other)
{
    pthread_mutex_lock(&sequence->cache->lock);
    for (int64_t t = 0; t < sequence->cache->track_count; t++) {
        struct history replaced = sequence->tracks[t];
        sequence->tracks[t] = other->tracks[t];
        other->tracks[t] = replaced;
    }
    sequence->committed = true;
    pthread_mutex_unlock(&sequence->cache->lock);
    sequence->resident = other->resident;
}

attn_status cache_insert(struct stored_sequence *sequence, attn_error *error)
{
    attn_cache *cache = sequence->cache;
    pthread_mutex_lock(&cache->lock);
    void *node = tsearch(sequence, &cache->sequences, compare_ids);
    pthread_mutex_unlock(&cache->lock);
    return node ? ATTN_OK : out_of_memory(error);
}

void cache_remove(struct stored_sequence *sequence)
{
    attn_cache *cache = sequence->cache;
    resident_leave(sequence);
    pthread_mutex_lock(&cache->lock);
    tdelete(sequence, &cache->sequences, compare_ids);
    pthread_mutex_unlock(&cache->lock);
    sequence_destroy(sequence);
}

attn_status history_reserve(struct history *history, int64_t pages, struct payer payer,
                            attn_error *error)
{
    if (pages)
        TRY(account_alloc(payer, (size_t)pages * sizeof(struct page *), &history->pages, error));
    history->capacity = pages;
    return ATTN_OK;
}

attn_status history_grow(attn_cache *cache, struct history *history, int64_t pages,
                         struct payer payer, attn_error *error)
{
    struct history larger = {history->length, .start = history->start};
    TRY(history_reserve(&larger, pages, payer, error));
    for (int64_t i = 0; larger.pages && i < pages_for(history->length); i++)
        larger.pages[i] = history->pages[i];
    history_free_table(cache, history);
    *history = larger;
    return ATTN_OK;
}

void history_free_table(attn_cache *cache, struct history *history)
{
    account_free(&cache->account, history->pages,
                 (size_t)history->capacity * sizeof(struct page *));
    history->pages = NULL;
    history->capacity = 0;
}

attn_status history_share(struct history *to, const struct history *from, int64_t length,
                          struct payer payer, attn_error *error)
{
    TRY(history_reserve(to, pages_for(length), payer, error));
    for (int64_t i = 0; i < pages_for(length); i++)
        to->pages[i] = page_shared(from->pages[i]);
    to->length = length;
    to->start = min64(from->start, round_up(length, KEY_TILE));
    return ATTN_OK;
}

int64_t history_own_bytes(const struct stored_sequence *sequence, int64_t track, int64_t first)
{
    const struct history *history = &sequence->tracks[track];
    int64_t pages = 0;
    for (int64_t i = first; history->pages && i < pages_for(history->length); i++)
        pages += history->pages[i] && history->pages[i]->owners == 1;
    return pages * (int64_t)page_bytes(&sequence->cache->tracks[track].paging);
}

bool cache_next(attn_cache *cache, int64_t *id, int64_t lengths[MOST_LAYERS])
{
    pthread_mutex_lock(&cache->lock);
    const struct stored_sequence *sequence = tree_next(&cache->sequences, id, compare_ids);
    while (sequence && !sequence->committed)
        sequence = tree_next(&cache->sequences, sequence, compare_ids);
    for (int64_t layer = 0; sequence && layer < cache->design->layers; layer++)
        lengths[layer] = sequence->tracks[layer].length;
    *id = sequence ? sequence->name.id : *id;
    pthread_mutex_unlock(&cache->lock);
    return sequence;
}

void attn_cache_list(attn_cache *cache, attn_sequence_visitor *visit, void *context)
{
    int64_t lengths[MOST_LAYERS];
    for (int64_t id = -1; cache_next(cache, &id, lengths);)
        visit(context, id, lengths);
}
