/* The cache functions of attn.h that need an engine, or that wait without a deadline. */
#include "core/cache/export.h"
#include "core/cache/prefixes.h"
#include "core/cache/sequences.h"
#include "core/plan/engine.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

attn_status attn_cache_open(attn_engine *engine, const char *const fields[], attn_cache **cache,
                            attn_error *error)
{
    struct cache_config *config;
    double sequence_ttl_s;
    TRY(cache_config_read(fields, &config, &sequence_ttl_s, error));
    attn_status status = cache_create(&engine->page_pool, config, cache, error);
    free(config);
    TRY(status);
    (*cache)->sequence_ttl_s = sequence_ttl_s;
    return ATTN_OK;
}

attn_status attn_cache_create(attn_engine *engine, const attn_cache_geometry *geometry,
                              attn_cache **created, attn_error *error)
{
    const int64_t sizes[] = {geometry->layers, geometry->kv_heads, geometry->head_dim,
                             geometry->value_dim};
    char text[COUNT(sizes)][24];
    for (size_t i = 0; i < COUNT(sizes); i++)
        snprintf(text[i], sizeof text[i], "%" PRId64, sizes[i]);
    const char *const fields[] = {
        "layers", text[0],     "kv_heads", text[1], "head_dim",
        text[2],  "value_dim", text[3],    "dtype", attn_dtype_name(geometry->dtype),
        NULL};
    return attn_cache_open(engine, fields, created, error);
}

attn_status attn_cache_begin(attn_cache *cache, int64_t *id, attn_error *error)
{
    return sequence_begin(cache, id, &(struct control){0}, error);
}

attn_status attn_cache_publish(attn_cache *cache, int64_t id, const int64_t *tokens, int64_t count,
                               const char *salt, attn_error *error)
{
    return prefix_publish(cache, id, &(struct prompt){tokens, count, salt}, &(struct control){0},
                          error);
}

attn_status attn_cache_match(attn_cache *cache, int64_t id, const int64_t *tokens, int64_t count,
                             const char *salt, bool replace, int64_t *length, attn_error *error)
{
    return prefix_match(cache, id, &(struct prompt){tokens, count, salt}, replace, length,
                        &(struct control){0}, error);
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
