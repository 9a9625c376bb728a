#include "prefixes.h"

#include "core/base/sha256.h"
#include "quota.h"
#include "transaction.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

attn_status prompt_names(const attn_cache *cache, const struct prompt *prompt,
                         struct sequence_name **names, attn_error *error)
{
    *names = NULL;
    if (prompt->count < 0 || (prompt->count && !prompt->tokens))
        return attn_fail(error, ATTN_INVALID, "tokens", "tokens has no data, or a negative count");
    if (!(*names = calloc((size_t)(prompt->count / KEY_TILE) + 1, sizeof **names)))
        return out_of_memory(error);
    const char *salt = prompt->salt ? prompt->salt : "";
    uint8_t root[DIGEST_BYTES];
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, DIGEST_BYTES, cache->digest);
    sha256_update(&hash, strlen(salt), (const uint8_t *)salt);
    sha256_finish(&hash, root);
    for (int64_t i = 0; i < prompt->count / KEY_TILE; i++) {
        sha256_update(&hash, DIGEST_BYTES, i ? (*names)[i - 1].digest : root);
        sha256_update(&hash, KEY_TILE * sizeof *prompt->tokens,
                      (const uint8_t *)(prompt->tokens + i * KEY_TILE));
        sha256_finish(&hash, (*names)[i].digest);
        (*names)[i].id = BLOCK_ID;
    }
    return ATTN_OK;
}

struct chain {
    struct sequence_name *names;
    int64_t tokens, found; /* asked for; blocks that were there */
    bool replace;
};

/* From the last to the first, so that a chain is evicted from its end. */
static void touch_chain(attn_cache *cache, const struct sequence_name *names, int64_t count)
{
    mutex_lock(&cache->manager->lru.mutex);
    while (count-- > 0) {
        struct cached_sequence *block = block_find(cache, &names[count]);
        if (block)
            block_touch(block);
    }
    mutex_unlock(&cache->manager->lru.mutex);
}

/* Only the first block has residual copies, whatever the sequence holds. */
static attn_status publish_block(const struct transaction *transaction,
                                 const struct sequence_name *name, int64_t index, attn_error *error)
{
    attn_cache *cache = transaction->cache;
    struct lru *lru = &cache->manager->lru;
    mutex_lock(&lru->mutex);
    bool known = block_find(cache, name);
    mutex_unlock(&lru->mutex);
    if (known)
        return ATTN_OK;
    struct cached_sequence *block;
    TRY(sequence_create(cache, BLOCK_ID, transaction->allocator, &block, error));
    block->name = *name;
    attn_status status = ATTN_OK;
    for (int64_t t = 0; status == ATTN_OK && t < cache->track_count; t++) {
        struct page_table page = {.pages = transaction->updates->sequence->tracks[t].pages + index};
        if (!cache->tracks[t].residual || index == 0)
            status =
                page_table_share(&block->tracks[t], &page, KEY_TILE, transaction->allocator, error);
    }
    if (status == ATTN_OK)
        status = quota_make_room(cache->quota, 0, transaction->allocator.control, error);
    mutex_lock(&lru->mutex);
    (status == ATTN_OK ? block_adopt : sequence_destroy)(block);
    mutex_unlock(&lru->mutex);
    return status;
}

static attn_status publish_locked(struct transaction *transaction, void *context, attn_error *error)
{
    const struct chain *chain = context;
    const struct update *update = transaction->updates;
    if (!update->sequence)
        return no_such_sequence(update->id, NULL, error);
    for (int64_t layer = 0; layer < transaction->cache->config->layers; layer++) {
        const struct page_table *table = &update->sequence->tracks[layer];
        if (table->length < chain->tokens)
            return attn_fail(error, ATTN_CONFLICT, "tokens",
                             "there are %" PRId64 " tokens, but sequence %" PRId64
                             " has length %" PRId64 " in layer %" PRId64,
                             chain->tokens, update->id, table->length, layer);
        if (table->start > 0 && chain->tokens > 0)
            return attn_fail(error, ATTN_CONFLICT, "tokens",
                             "the window of layer %" PRId64 " has freed the first %" PRId64
                             " tokens of sequence %" PRId64,
                             layer, table->start, update->id);
    }
    for (int64_t i = 0; i < chain->tokens / KEY_TILE; i++)
        TRY(publish_block(transaction, &chain->names[i], i, error));
    touch_chain(transaction->cache, chain->names, chain->tokens / KEY_TILE);
    return ATTN_OK;
}

attn_status prefix_publish(attn_cache *cache, int64_t id, const struct prompt *prompt,
                           struct control *control, attn_error *error)
{
    struct chain chain = {.tokens = prompt->count};
    TRY(prompt_names(cache, prompt, &chain.names, error));
    attn_status status = transact(cache, &(struct update){.id = id}, 1, false, publish_locked,
                                  &chain, control, error);
    free(chain.names);
    return status;
}

/* Lengthens the sequence by the named block, if that can be had. */
static bool follow(struct cached_sequence *sequence, const struct sequence_name *name,
                   struct control *control)
{
    attn_cache *cache = sequence->cache;
    struct lru *lru = &cache->manager->lru;
    const struct pager *pager = cache->manager->pager;
    mutex_lock(&lru->mutex);
    struct cached_sequence *block = block_find(cache, name), *loaded = NULL;
    if (pager && !(block && pager->is_ready(cache, block, (struct sequence_use){.id = BLOCK_ID}))) {
        mutex_unlock(&lru->mutex);
        block = loaded = pager->load_block(cache, name, control);
        mutex_lock(&lru->mutex);
    }
    for (int64_t t = 0; block && t < cache->track_count; t++) {
        struct page_table *table = &sequence->tracks[t];
        table->pages[table->length / KEY_TILE] =
            block->tracks[t].length ? page_shared(block->tracks[t].pages[0]) : NULL;
        table->length += KEY_TILE;
        table->start = cache->tracks[t].residual ? table->length : 0;
    }
    if (loaded)
        block_adopt(loaded);
    mutex_unlock(&lru->mutex);
    return block;
}

static attn_status stage_match(struct transaction *transaction, void *context, attn_error *error)
{
    struct chain *chain = context;
    attn_cache *cache = transaction->cache;
    struct update *update = transaction->updates;
    for (int64_t t = 0; update->sequence && !chain->replace && t < cache->track_count; t++)
        if (update->sequence->tracks[t].length)
            return attn_fail(error, ATTN_CONFLICT, "replace",
                             "sequence %" PRId64 " holds tokens; delete it first, or set replace",
                             update->id);
    TRY(transaction_replace(transaction, update, 0, error));
    struct allocator allocator = transaction->allocator;
    int64_t blocks = chain->tokens / KEY_TILE, room = 0;
    touch_chain(cache, chain->names, blocks); /* so that making room takes others first */
    for (bool found = true; found && chain->found < blocks; chain->found += found) {
        if (chain->found == room) {
            room = min64(2 * room + KEY_TILE, blocks);
            for (int64_t t = 0; t < cache->track_count; t++)
                TRY(page_table_grow(cache, &update->replacement->tracks[t], room, allocator,
                                    error));
        }
        found = follow(update->replacement, &chain->names[chain->found], allocator.control);
    }
    touch_chain(cache, chain->names, chain->found);
    return quota_make_room(cache->quota, -allocator.credit, allocator.control, error);
}

attn_status prefix_match(attn_cache *cache, int64_t id, const struct prompt *prompt, bool replace,
                         int64_t *length, struct control *control, attn_error *error)
{
    struct chain chain = {.tokens = prompt->count, .replace = replace};
    TRY(check_sequence_id(id, NULL, error));
    TRY(prompt_names(cache, prompt, &chain.names, error));
    struct update update = {id, NEEDS_EXISTENCE, .may_be_new = true};
    attn_status status = transact(cache, &update, 1, true, stage_match, &chain, control, error);
    free(chain.names);
    TRY(status);
    *length = chain.found * KEY_TILE;
    cache->manager->matches++;
    cache->manager->hits += *length > 0;
    cache->manager->hit_tokens += *length;
    if (cache->quota) {
        cache->quota->prefixes.matches++;
        cache->quota->prefixes.hits += *length > 0;
        cache->quota->prefixes.hit_tokens += *length;
    }
    return ATTN_OK;
}
