/* The cache functions of attn.h that need an engine, or that wait without a deadline. */
#include "core/cache/sequences.h"
#include "engine.h"

attn_status attn_cache_create(attn_engine *engine, const attn_cache_geometry *geometry,
                              attn_cache **created, attn_error *error)
{
    return cache_create(&engine->store, &(struct cache_design){*geometry, false}, created, error);
}

attn_status attn_cache_fork(attn_cache *cache, const attn_fork *fork, attn_error *error)
{
    return sequence_fork(cache, fork, &(struct control){0}, error);
}

attn_status attn_cache_erase(attn_cache *cache, int64_t id, attn_error *error)
{
    return sequence_erase(cache, id, &(struct control){0}, error);
}

attn_status attn_cache_export(attn_cache *cache, int64_t id, attn_sequence_data *data,
                              attn_sequence_allocator *allocate, void *context, attn_error *error)
{
    return sequence_export(cache, id, data, allocate, context, &(struct control){0}, error);
}

attn_status attn_cache_import(attn_cache *cache, int64_t id, const attn_sequence_data *data,
                              attn_error *error)
{
    return sequence_import(cache, id, data, &(struct control){0}, error);
}
