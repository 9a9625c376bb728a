/* The routes that make, list and delete caches. */
#include "proto/caches.h"
#include "core/cache/cache.h"
#include "routes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { CHARGE_BYTES = 64 << 10 };

/* A listing takes each lock for one entry at a time, and is charged for its text as that grows. */
struct listing {
    struct exchange *exchange;
    int64_t limit;     /* of caches, and of sequences in each */
    const char *after; /* a name or an id, or NULL */
    FILE *out;
    struct bytes text;
    int64_t charged;
};

static attn_status take_paging(void *listing, const char *name, const char *text, attn_error *error)
{
    static const struct option_field fields[] = {
        {"limit", offsetof(struct listing, limit), OPTION_INTEGER, ANY_CALL, NULL},
        {"after", offsetof(struct listing, after), OPTION_TEXT, ANY_CALL, NULL},
        {0}};
    TRY(option_set(listing, fields, name, text, error));
    if (((struct listing *)listing)->limit < 1)
        return attn_fail(error, ATTN_INVALID, "limit", "limit is %.64s, but must be 1 or more",
                         text);
    return ATTN_OK;
}

static attn_status open_listing(struct listing *listing, struct exchange *exchange)
{
    *listing = (struct listing){exchange, .limit = INT64_MAX};
    TRY(exchange_query(exchange, take_paging, listing));
    listing->out = open_memstream(&listing->text.data, &listing->text.size);
    return listing->out ? ATTN_OK : out_of_memory(&exchange->error);
}

static attn_status keep_within_limits(struct listing *listing)
{
    enum { COPIES = 3 }; /* as the stream grows, and then in the reply */
    struct exchange *exchange = listing->exchange;
    for (; listing->charged + CHARGE_BYTES < ftell(listing->out);
         listing->charged += CHARGE_BYTES) {
        if (exchange_charge(exchange, COPIES * CHARGE_BYTES) == ATTN_TOO_LARGE)
            return attn_fail(
                &exchange->error, ATTN_TOO_LARGE, "limit",
                "the listing does not fit --max-in-flight: page it with limit and after");
        TRY(exchange->error.status);
        if (exchange_abandoned(exchange))
            return attn_fail(&exchange->error, ATTN_CANCELLED, NULL,
                             "the client closed its connection");
    }
    return ATTN_OK;
}

static attn_status close_listing(struct listing *listing, attn_status status)
{
    fputc('\n', listing->out);
    struct bytes text = close_text(listing->out, &listing->text);
    if (status == ATTN_OK)
        return exchange_reply_text(listing->exchange, text, MEDIA_JSON);
    free(text.data);
    return status;
}

/* Lists the sequences whose ids follow `id`. */
static attn_status describe(struct listing *listing, const struct named_cache *entry, int64_t id)
{
    int64_t lengths[MOST_LAYERS], count = 0;
    if (!print_cache_start(listing->out, entry->name, entry->cache, entry->ttl_s))
        return out_of_memory(&listing->exchange->error);
    for (; count < listing->limit && cache_next(entry->cache, &id, lengths); count++) {
        print_sequence(listing->out, count == 0, id, lengths, entry->cache->config->layers);
        TRY(keep_within_limits(listing));
    }
    bool more = count == listing->limit && cache_next(entry->cache, &(int64_t){id}, lengths);
    print_cache_end(listing->out, more ? id : -1);
    return keep_within_limits(listing);
}

static attn_status describe_all(struct listing *listing)
{
    struct service *service = listing->exchange->service;
    char last[MAX_NAME_LENGTH + 1];
    snprintf(last, sizeof last, "%s", listing->after ? listing->after : "");
    fputs("{\"caches\":[", listing->out);
    struct named_cache *entry;
    for (int64_t count = 0; (entry = registry_hold_next(&service->registry, last)); count++) {
        if (count == listing->limit) {
            registry_release(&service->registry, entry, false);
            break;
        }
        fputs(count ? "," : "", listing->out);
        attn_status status = describe(listing, entry, -1);
        memcpy(last, entry->name, sizeof last);
        registry_release(&service->registry, entry, false);
        TRY(status);
    }
    attn_engine_info info = attn_engine_describe(service->engine);
    fprintf(listing->out, "],\"bytes\":%" PRId64 ",\"limit\":%" PRId64, info.cache_bytes,
            info.cache_memory);
    fprintf(listing->out, entry ? ",\"next\":\"%s\"}" : "}%.0s", last);
    return ATTN_OK;
}

attn_status list_caches(struct exchange *exchange)
{
    struct listing listing;
    TRY(open_listing(&listing, exchange));
    return close_listing(&listing, describe_all(&listing));
}

attn_status create_cache(struct exchange *exchange)
{
    struct service *service = exchange->service;
    struct cache_request request;
    struct listing listing;
    struct control control;
    exchange_control(exchange, 0, &control);
    TRY(decode_cache(exchange->in.body, &request, &exchange->error));
    attn_status status = registry_create(&service->registry, exchange->in.parts[0], &request,
                                         &control, &exchange->held.cache, &exchange->error);
    free(request.config);
    TRY(status);
    TRY(open_listing(&listing, exchange));
    return close_listing(&listing, describe(&listing, exchange->held.cache, -1));
}

static attn_status describe_named(struct listing *listing)
{
    struct exchange *exchange = listing->exchange;
    const char *after = listing->after;
    if (after && (!*after || after[strspn(after, "0123456789")]))
        return attn_fail(&exchange->error, ATTN_INVALID, "after",
                         "after is '%.64s', but must be a sequence id", after);
    struct named_cache *entry;
    struct control control;
    exchange_control(exchange, 0, &control);
    TRY(registry_hold(&exchange->service->registry, exchange->in.parts[0], &control, &entry,
                      &exchange->error));
    if (exchange->service->storage && !after)
        storage_discover(entry->cache, &control);
    attn_status status = describe(listing, entry, after ? strtoll(after, NULL, 10) : -1);
    registry_release(&exchange->service->registry, entry, false);
    return status;
}

attn_status show_cache(struct exchange *exchange)
{
    struct listing listing;
    TRY(open_listing(&listing, exchange));
    return close_listing(&listing, describe_named(&listing));
}

attn_status delete_cache(struct exchange *exchange)
{
    struct control control;
    exchange_control(exchange, 0, &control);
    TRY(registry_delete(&exchange->service->registry, exchange->in.parts[0], &control,
                        &exchange->error));
    return exchange_reply_changed(exchange);
}
