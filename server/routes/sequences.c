/* The routes on one sequence of a cache. */
#include "core/cache/sequences.h"
#include "core/cache/export.h"
#include "proto/sequence_file.h"
#include "proto/values.h"
#include "routes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* The sequence, and the reasons to give up on it. */
struct target {
    attn_cache *cache;
    int64_t id;
    struct control control;
};

static attn_status take_timeout(void *options, const char *name, const char *text,
                                attn_error *error)
{
    if (strcmp(name, "timeout_ms") != 0)
        return attn_fail(error, ATTN_INVALID, name,
                         "the query string gives '%.64s', but this route takes only timeout_ms",
                         name);
    TRY(option_set(options, option_fields, name, text, error));
    return options_check(options, error);
}

static attn_status aim(struct exchange *exchange, struct target *target)
{
    const char *text = exchange->in.parts[1];
    if (text[strspn(text, "0123456789")] || strlen(text) > MAX_NAME_LENGTH)
        return attn_fail(&exchange->error, ATTN_INVALID, "id",
                         "the sequence id is '%s', but must be a whole number, not negative, of at "
                         "most %d digits",
                         text, MAX_NAME_LENGTH);
    struct options options = options_default();
    TRY(exchange_query(exchange, take_timeout, &options));
    *target = (struct target){exchange->held.cache->cache, .id = strtoll(text, NULL, 10)};
    exchange_control(exchange, options.timeout_ms, &target->control);
    return ATTN_OK;
}

/* For a route that takes nothing. Many clients send an empty object then. */
static attn_status refuse_body(struct exchange *exchange)
{
    struct bytes body = exchange->in.body;
    json_t *root = NULL;
    if (body.size)
        TRY(parse_json(body.data, body.size, "the body", &root, &exchange->error));
    bool empty = !root || (json_is_object(root) && json_object_size(root) == 0);
    json_decref(root);
    return empty ? ATTN_OK
                 : attn_fail(&exchange->error, ATTN_INVALID, NULL,
                             "the body is not empty, but POST %s takes none",
                             exchange->in.route->pattern);
}

/* It cannot fail, so it may follow a change. */
static attn_status reply_number(struct exchange *exchange, const char *key, int64_t number)
{
    exchange_reply_changed(exchange);
    int size = snprintf(exchange->out.short_text, sizeof exchange->out.short_text,
                        "{\"%s\":%" PRId64 "}\n", key, number);
    exchange->out.body = (struct bytes){exchange->out.short_text, (size_t)size};
    return ATTN_OK;
}

attn_status begin_sequence(struct exchange *exchange)
{
    struct target target;
    TRY(aim(exchange, &target));
    TRY(refuse_body(exchange));
    TRY(sequence_begin(target.cache, &target.id, &target.control, &exchange->error));
    return reply_number(exchange, "id", target.id);
}

attn_status save_sequence(struct exchange *exchange)
{
    struct target target;
    TRY(aim(exchange, &target));
    TRY(refuse_body(exchange));
    if (!target.cache->kept)
        return attn_fail(
            &exchange->error, ATTN_CONFLICT, NULL,
            "this server keeps caches only in memory; start it with --data-dir to save them");
    TRY(storage_save(target.cache, target.id, false, &target.control, &exchange->error));
    return exchange_reply_ok(exchange);
}

attn_status publish_prefix(struct exchange *exchange)
{
    struct target target;
    struct prompt_request request;
    TRY(aim(exchange, &target));
    attn_status status = decode_prompt(exchange->in.body, false, &request, &exchange->error);
    if (status == ATTN_OK)
        status = prefix_publish(target.cache, target.id, &request.prompt, &target.control,
                                &exchange->error);
    if (status == ATTN_OK && target.cache->kept)
        storage_share_prefix(target.cache, &request.prompt, &target.control);
    prompt_request_free(&request);
    TRY(status);
    return exchange_reply_changed(exchange);
}

attn_status match_prefix(struct exchange *exchange)
{
    struct target target;
    struct prompt_request request;
    int64_t length = 0;
    TRY(aim(exchange, &target));
    attn_status status = decode_prompt(exchange->in.body, true, &request, &exchange->error);
    if (status == ATTN_OK)
        status = prefix_match(target.cache, target.id, &request.prompt, request.replace, &length,
                              &target.control, &exchange->error);
    prompt_request_free(&request);
    TRY(status);
    return reply_number(exchange, "length", length);
}

attn_status fork_sequence(struct exchange *exchange)
{
    struct target target;
    TRY(aim(exchange, &target));
    attn_fork fork = {.from = target.id};
    TRY(decode_fork(exchange->in.body, &fork, &exchange->error));
    TRY(sequence_fork(target.cache, &fork, &target.control, &exchange->error));
    return exchange_reply_changed(exchange);
}

static attn_status place_in_reply(void *context, attn_sequence_data *data, attn_error *error)
{
    (void)error; /* it is the exchange's */
    struct exchange *exchange = context;
    TRY(exchange_reserve_reply(exchange, sequence_file_bytes(data)));
    sequence_file_place(data, exchange->out.buffer.data);
    return ATTN_OK;
}

attn_status export_sequence(struct exchange *exchange)
{
    struct target target;
    attn_sequence_data data;
    TRY(aim(exchange, &target));
    TRY(sequence_export(target.cache, target.id, &data, place_in_reply, exchange, &target.control,
                        &exchange->error));
    exchange->out.body = sequence_file_finish(&data, exchange->out.buffer.data);
    exchange->out.media_type = MEDIA_SAFETENSORS;
    return ATTN_OK;
}

attn_status import_sequence(struct exchange *exchange)
{
    struct target target;
    attn_sequence_data data;
    TRY(aim(exchange, &target));
    TRY(sequence_file_read(exchange->in.body, &data, &exchange->error));
    TRY(sequence_import(target.cache, target.id, &data, &target.control, &exchange->error));
    return exchange_reply_changed(exchange);
}

attn_status delete_sequence(struct exchange *exchange)
{
    struct target target;
    TRY(aim(exchange, &target));
    TRY(sequence_erase(target.cache, target.id, &target.control, &exchange->error));
    return exchange_reply_changed(exchange);
}
