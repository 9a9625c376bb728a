/* The routes on one sequence of a cache. */
#include "core/cache/sequences.h"
#include "proto/caches.h"
#include "routes.h"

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
    control_start(&target->control, exchange_timeout_ms(exchange, options.timeout_ms),
                  exchange_abandoned, exchange);
    return ATTN_OK;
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
