/* The routes that manage caches and their sequences. */
#include "proto/caches.h"
#include "proto/values.h"
#include "routes.h"

#include <stdlib.h>
#include <string.h>

static json_t *describe(struct named_cache *entry)
{
    return encode_cache(entry->name, entry->cache, entry->ttl_s);
}

static void list_one(void *array, struct named_cache *entry)
{
    json_t **caches = array;
    *caches = json_appended(*caches, describe(entry));
}

attn_status list_caches(struct exchange *exchange)
{
    attn_engine_info info = attn_engine_describe(exchange->service->engine);
    json_t *caches = json_array();
    registry_list(&exchange->service->registry, list_one, &caches);
    return exchange_reply_json(exchange, json_pack("{so sI sI}", "caches", caches, "bytes",
                                                   (json_int_t)info.cache_bytes, "limit",
                                                   (json_int_t)info.cache_memory));
}

attn_status create_cache(struct exchange *exchange)
{
    struct service *service = exchange->service;
    attn_cache_geometry geometry;
    double ttl_s;
    TRY(decode_cache(exchange->body, &geometry, &ttl_s, &exchange->error));
    TRY(registry_create(&service->registry, service->engine, exchange->parts[0], &geometry, ttl_s,
                        &exchange->cache, &exchange->error));
    return exchange_reply_json(exchange, describe(exchange->cache));
}

attn_status show_cache(struct exchange *exchange)
{
    struct registry *registry = &exchange->service->registry;
    struct named_cache *entry;
    TRY(registry_hold(registry, exchange->parts[0], &entry, &exchange->error));
    json_t *description = describe(entry);
    registry_release(registry, entry, false);
    return exchange_reply_json(exchange, description);
}

attn_status delete_cache(struct exchange *exchange)
{
    TRY(registry_delete(&exchange->service->registry, exchange->parts[0], &exchange->error));
    return exchange_reply_ok(exchange);
}

static attn_status read_id(struct exchange *exchange, int64_t *id)
{
    const char *text = exchange->parts[1];
    *id = strtoll(text, NULL, 10);
    if (!text[strspn(text, "0123456789")])
        return ATTN_OK;
    return attn_fail(&exchange->error, ATTN_INVALID, "id",
                     "the sequence id is '%s', but must be a whole number, not negative", text);
}

attn_status fork_sequence(struct exchange *exchange)
{
    attn_fork fork;
    TRY(read_id(exchange, &fork.from));
    TRY(decode_fork(exchange->body, &fork, &exchange->error));
    TRY(attn_cache_fork(exchange->cache->cache, &fork, &exchange->error));
    return exchange_reply_ok(exchange);
}

static attn_status place_in_reply(void *context, attn_sequence_data *data, attn_error *error)
{
    (void)error; /* it is the exchange's */
    struct exchange *exchange = context;
    TRY(exchange_reserve_reply(exchange, sequence_file_bytes(data)));
    sequence_file_place(data, exchange->reply_buffer.data);
    return ATTN_OK;
}

attn_status export_sequence(struct exchange *exchange)
{
    int64_t id;
    attn_sequence_data data;
    TRY(read_id(exchange, &id));
    TRY(attn_cache_export(exchange->cache->cache, id, &data, place_in_reply, exchange,
                          &exchange->error));
    exchange->reply = sequence_file_finish(&data, exchange->reply_buffer.data);
    exchange->media_type = MEDIA_SAFETENSORS;
    return exchange->reply.data ? ATTN_OK : out_of_memory(&exchange->error);
}

attn_status import_sequence(struct exchange *exchange)
{
    int64_t id;
    attn_sequence_data data;
    TRY(read_id(exchange, &id));
    TRY(sequence_file_read(exchange->body, &data, &exchange->error));
    TRY(attn_cache_import(exchange->cache->cache, id, &data, &exchange->error));
    return exchange_reply_ok(exchange);
}

attn_status delete_sequence(struct exchange *exchange)
{
    int64_t id;
    TRY(read_id(exchange, &id));
    TRY(attn_cache_erase(exchange->cache->cache, id, &exchange->error));
    return exchange_reply_ok(exchange);
}
