/* The cache functions of attn.h that wait for a sequence, which they do without a deadline. */
#include "core/cache/export.h"
#include "core/cache/prefixes.h"
#include "core/cache/sequences.h"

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
