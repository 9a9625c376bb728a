/* The operations on one sequence of a cache. */
#include "core/cache/sequences.h"
#include "core/cache/export.h"
#include "operations.h"
#include "proto/sequence_file.h"

attn_status new_sequence(struct invocation *invocation, attn_error *error)
{
    int64_t id;
    const json_t *body = invocation->json; /* many clients send an empty object for none */
    if (body && (!json_is_object(body) || json_object_size(body)))
        return attn_fail(error, ATTN_INVALID, NULL,
                         "the body is not empty, but this operation takes none");
    TRY(sequence_begin(invocation->held->cache, &id, &invocation->control, error));
    return reply_number(invocation, "id", id);
}

attn_status publish_prefix(struct invocation *invocation, attn_error *error)
{
    attn_cache *cache = invocation->held->cache;
    struct prompt prompt;
    TRY(decode_prompt(invocation->json, &prompt, NULL, &invocation->call, error));
    TRY(prefix_publish(cache, invocation->sequence, &prompt, &invocation->control, error));
    if (invocation->registry->storage)
        storage_share_prefix(cache, &prompt, &invocation->control);
    return ATTN_OK;
}

attn_status match_prefix(struct invocation *invocation, attn_error *error)
{
    struct prompt prompt;
    bool replace;
    int64_t length;
    TRY(decode_prompt(invocation->json, &prompt, &replace, &invocation->call, error));
    TRY(prefix_match(invocation->held->cache, invocation->sequence, &prompt, replace, &length,
                     &invocation->control, error));
    return reply_number(invocation, "length", length);
}

attn_status save_sequence(struct invocation *invocation, attn_error *error)
{
    bool replace;
    TRY(decode_save(invocation->json, &replace, error));
    if (!invocation->registry->storage)
        return attn_fail(error, ATTN_CONFLICT, NULL,
                         "the caches are only in memory; to save them, start the server with "
                         "--data-dir, or give the Engine a data_dir");
    return storage_save(invocation->held->cache, invocation->sequence, replace,
                        &invocation->control, error);
}

attn_status fork_sequence(struct invocation *invocation, attn_error *error)
{
    attn_fork fork = {.from = invocation->sequence};
    TRY(decode_fork(invocation->json, &fork, error));
    return sequence_fork(invocation->held->cache, &fork, &invocation->control, error);
}

static attn_status place_in_reply(void *context, attn_sequence_data *data, attn_error *error)
{
    (void)error; /* it is the invocation's */
    struct invocation *invocation = context;
    TRY(reply_reserve(invocation, sequence_file_bytes(data), &invocation->reply.body.data));
    sequence_file_place(data, invocation->reply.body.data);
    return ATTN_OK;
}

attn_status export_sequence(struct invocation *invocation, attn_error *error)
{
    attn_sequence_data data;
    TRY(sequence_export(invocation->held->cache, invocation->sequence, &data, place_in_reply,
                        invocation, &invocation->control, error));
    invocation->reply.body = sequence_file_finish(&data, invocation->reply.body.data);
    invocation->reply.media_type = MEDIA_SAFETENSORS;
    return ATTN_OK;
}

attn_status import_sequence(struct invocation *invocation, attn_error *error)
{
    attn_sequence_data data;
    TRY(sequence_file_read(invocation->message.body, &data, error));
    return sequence_import(invocation->held->cache, invocation->sequence, &data,
                           &invocation->control, error);
}

attn_status delete_sequence(struct invocation *invocation, attn_error *error)
{
    return sequence_erase(invocation->held->cache, invocation->sequence, &invocation->control,
                          error);
}
