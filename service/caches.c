/* The operations that make, describe and delete caches. */
#include "operations.h"

#include <inttypes.h>
#include <string.h>

enum { CHARGE_BYTES = 64 << 10 };

/* A listing takes each lock for one entry at a time, and is charged for its text as that grows. */
struct listing {
    struct invocation *invocation;
    FILE *out;
    int64_t charged;
};

static attn_status keep_within_limits(struct listing *listing)
{
    enum { COPIES = 3 }; /* as the stream grows, and then in the reply */
    struct invocation *invocation = listing->invocation;
    for (; listing->charged + CHARGE_BYTES < ftell(listing->out);
         listing->charged += CHARGE_BYTES) {
        attn_status status = invocation_charge(invocation, COPIES * CHARGE_BYTES);
        if (status == ATTN_TOO_LARGE)
            return attn_fail(
                invocation->error, status, "limit",
                "the listing does not fit --max-in-flight: page it with limit and after");
        TRY(status);
        if (!control_confirm(&invocation->control))
            return control_explain(&invocation->control, invocation->control.status,
                                   invocation->error);
    }
    return ATTN_OK;
}

/* Lists the sequences whose ids follow `id`. */
static attn_status print_cache(struct listing *listing, struct named_cache *entry, int64_t id)
{
    int64_t lengths[MOST_LAYERS], count = 0, limit = listing->invocation->paging.limit;
    int64_t used_ns = registry_used_ns(listing->invocation->registry, entry);
    struct sequence_usage usage;
    if (!print_cache_start(listing->out, plain_name(entry->name), entry->cache, entry->ttl_s,
                           used_ns))
        return out_of_memory(listing->invocation->error);
    for (; count < limit && cache_next_usage(entry->cache, &id, lengths, &usage); count++) {
        print_sequence(listing->out, count == 0, id, lengths, entry->cache->config->layers, usage);
        TRY(keep_within_limits(listing));
    }
    bool more = count == limit && cache_next(entry->cache, &(int64_t){id}, lengths);
    print_cache_end(listing->out, more ? id : -1);
    return keep_within_limits(listing);
}

/* The owner's own limit, or else that of memory, and the owner's bytes that count against it. */
static void print_totals(const struct listing *listing)
{
    struct quota *quota = &listing->invocation->owner->quota;
    struct quota_usage usage = quota_usage(quota);
    int64_t limit = quota->limit;
    fprintf(listing->out, "\"bytes\":%" PRId64 ",\"limit\":%" PRId64,
            limit ? usage.bytes : usage.resident_bytes, limit ? limit : quota->manager->pool.limit);
}

static attn_status print_caches(struct listing *listing)
{
    struct registry *registry = listing->invocation->registry;
    const struct owner *owner = listing->invocation->owner;
    struct paging paging = listing->invocation->paging;
    struct stored_name last = owner_qualify(owner, paging.after ? paging.after : "");
    if (!owner_has(owner, last.text))
        return attn_fail(listing->invocation->error, ATTN_INVALID, "after",
                         "after has a slash, but must be the name of a cache");
    fputs("{\"caches\":[", listing->out);
    struct named_cache *entry;
    bool more = false;
    for (int64_t count = 0; (entry = registry_hold_next(registry, last.text)); count++) {
        bool own = owner_has(owner, entry->name);
        if (!own || count == paging.limit) {
            more = own;
            registry_release(registry, entry, false);
            break;
        }
        fputs(count ? "," : "", listing->out);
        attn_status status = print_cache(listing, entry, -1);
        memcpy(last.text, entry->name, sizeof last.text);
        registry_release(registry, entry, false);
        TRY(status);
    }
    fputs("],", listing->out);
    print_totals(listing);
    fprintf(listing->out, more ? ",\"next\":\"%s\"}" : "}%.0s", plain_name(last.text));
    return ATTN_OK;
}

/* Of one cache, or with NULL of all. */
static attn_status reply_listing(struct invocation *invocation, struct named_cache *entry,
                                 int64_t after, attn_error *error)
{
    struct bytes text = {0};
    struct listing listing = {invocation, .out = open_memstream(&text.data, &text.size)};
    if (!listing.out)
        return out_of_memory(error);
    attn_status status = entry ? print_cache(&listing, entry, after) : print_caches(&listing);
    fputc('\n', listing.out);
    text = close_text(listing.out, &text);
    if (status == ATTN_OK)
        return reply_text(invocation, text, MEDIA_JSON);
    free(text.data);
    return status;
}

attn_status list_caches(struct invocation *invocation, attn_error *error)
{
    return reply_listing(invocation, NULL, -1, error);
}

attn_status create_cache(struct invocation *invocation, attn_error *error)
{
    struct cache_request request;
    TRY(decode_cache(invocation->json, &request, error));
    attn_status status =
        registry_create(invocation->registry, invocation_cache_name(invocation).text, &request,
                        &invocation->control, &invocation->held, error);
    free(request.config);
    if (request.ttl_s || request.sequence_ttl_s)
        service_expire_within(invocation->service, 0);
    TRY(status);
    return reply_listing(invocation, invocation->held, -1, error);
}

attn_status describe_cache(struct invocation *invocation, attn_error *error)
{
    int64_t after = -1;
    if (invocation->paging.after)
        TRY(decode_sequence_id(invocation->paging.after, "after", &after, error));
    TRY(invocation_hold(invocation));
    if (invocation->registry->storage && after < 0)
        storage_discover(invocation->held->cache, &invocation->control);
    attn_status status = reply_listing(invocation, invocation->held, after, error);
    registry_release(invocation->registry, invocation->held, false); /* a look is no use */
    invocation->held = NULL;
    return status;
}

attn_status delete_cache(struct invocation *invocation, attn_error *error)
{
    return registry_delete(invocation->registry, invocation_cache_name(invocation).text,
                           &invocation->control, error);
}
