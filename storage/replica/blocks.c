#include "blocks.h"

#include "cache_sync.h"
#include "storage/bucket/migration.h"
#include "storage/folder/eviction.h"
#include "storage/folder/load.h"

#include <stdlib.h>

bool block_is_ready(const struct cached_sequence *block)
{
    return !sequence_state(block)->record.base || is_fresh(cache_state(block->cache)->checked_ns);
}

static struct cached_sequence *fetch(struct bucket_io *io, attn_cache *cache,
                                     const struct sequence_name *name)
{
    const struct cache_state *state = cache_state(cache);
    struct cached_sequence *block = NULL;
    if (cache_sync(io, cache, state->incarnation ? CHECK_IF_STALE : CHECK) != ATTN_OK)
        return NULL;
    struct remote_cache remote = cache_remote(cache);
    attn_status status =
        remote.incarnation ? block_fetch(io, &remote, cache, name, &block) : ATTN_OK;
    if (status == ATTN_DAMAGED)
        report_damage(io->bucket->counters, state->name, BLOCK_ID, io->error.message,
                      &(attn_error){0});
    if (block && folder_reserve(state->folder, io->control, &io->error) != ATTN_OK) {
        sequence_destroy(block);
        return NULL;
    }
    if (block)
        sequence_state(block)->record = (struct sequence_record){remote.incarnation, .base = 1};
    return block;
}

struct cached_sequence *load_block(attn_cache *cache, const struct sequence_name *name,
                                   struct control *control)
{
    struct bucket_io io = {cache_state(cache)->bucket, control, .patience = OPTIONAL};
    struct cached_sequence *block;
    if (folder_load(cache, name, control, &block, &io.error) == ATTN_DAMAGED)
        folder_erase(cache, name, control, &io.error);
    if (!io.bucket || !block)
        return io.bucket ? fetch(&io, cache, name) : block;
    if (block_is_ready(block) || cache_sync(&io, cache, CHECK_IF_STALE) == ATTN_OK)
        return block;
    sequence_destroy(block);
    return NULL;
}

/* ATTN_NOT_FOUND if it has been evicted already. */
static attn_status copy_block(struct bucket_io *io, attn_cache *cache,
                              const struct sequence_name *name, struct cached_sequence **copy)
{
    mutex_lock(&cache->manager->lru.mutex);
    const struct cached_sequence *block = block_find(cache, name);
    attn_status status = block ? sequence_snapshot(block, copy, &io->error) : ATTN_NOT_FOUND;
    mutex_unlock(&cache->manager->lru.mutex);
    return status == ATTN_NOT_FOUND ? folder_load(cache, name, io->control, copy, &io->error)
                                    : status;
}

static attn_status share_blocks(struct bucket_io *io, attn_cache *cache,
                                const struct sequence_name *names, int64_t count)
{
    TRY(cache_sync(io, cache, SHARE));
    struct remote_cache remote = cache_remote(cache);
    for (int64_t i = 0; i < count; i++) {
        struct cached_sequence *block;
        io->patience = BRIEF;
        attn_status status = block_exists(io, &remote, &names[i]);
        if (status == ATTN_NOT_FOUND &&
            (status = copy_block(io, cache, &names[i], &block)) == ATTN_OK) {
            io->patience = PATIENT;
            status = upload_block(io, &remote, block);
            sequence_destroy(block);
        }
        TRY(status);
    }
    return ATTN_OK;
}

void share_prefix(attn_cache *cache, const struct prompt *prompt, struct control *control)
{
    struct bucket_io io = {cache_state(cache)->bucket, control, .patience = OPTIONAL};
    struct sequence_name *names = NULL;
    if (!io.bucket || prompt->count < KEY_TILE)
        return;
    attn_status status = prompt_names(cache, prompt, &names, &io.error);
    if (status == ATTN_OK)
        status = share_blocks(&io, cache, names, prompt->count / KEY_TILE);
    if (status != ATTN_OK && status != ATTN_NOT_FOUND)
        report_failure(io.bucket->counters, &io.error);
    if (cache_state(cache)->dropped)
        bucket_want_sweep(io.bucket);
    free(names);
}
