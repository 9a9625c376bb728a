/* GET /v1/status: what the status page and attnctl show. A tenant gets only its own part. */
#include "core/cache/cache.h"
#include "proto/values.h"
#include "routes.h"

#include <string.h>

enum { MOST_CACHES_SHOWN = 20 }; /* for each tenant */

static double seconds_of(int64_t ns)
{
    return (double)ns / SECOND_NS;
}

static json_t *describe_usage(int64_t bytes, int64_t limit)
{
    return json_pack("{sI so}", "bytes", (json_int_t)bytes, "limit",
                     limit ? json_integer(limit) : json_null());
}

/* ---- History ---- */

static json_t *describe_quantiles(struct quantiles quantiles, int64_t count, double scale)
{
    if (!count)
        return json_null();
    return json_pack("{so so so}", "p50", json_any_number(scale * quantiles.p50), "p99",
                     json_any_number(scale * quantiles.p99), "max",
                     json_any_number(scale * quantiles.max));
}

static json_t *describe_history(struct telemetry *telemetry, int64_t started_ns, int64_t now)
{
    struct interval intervals[INTERVALS];
    telemetry_history(telemetry, now, intervals);
    json_t *list = json_array();
    for (const struct interval *each = intervals; each < intervals + INTERVALS; each++) {
        int64_t start = max64(each->number * INTERVAL_S * SECOND_NS, started_ns);
        int64_t end = min64((each->number + 1) * INTERVAL_S * SECOND_NS, now);
        if (end <= start)
            continue;
        // clang-format off
        list = json_appended(list, json_pack("{sf sf sI sI sI sI sI sf so so}",
            "age_s", seconds_of(now - end),
            "seconds", seconds_of(end - start),
            "requests", (json_int_t)each->requests,
            "failures", (json_int_t)each->failures,
            "calls", (json_int_t)each->calls,
            "verified", (json_int_t)each->verified,
            "tokens", (json_int_t)each->tokens,
            "flops", each->flops,
            "latency_ms", describe_quantiles(each->latency_s, each->calls, 1e3),
            "rel_l2", describe_quantiles(each->rel_l2, each->verified, 1)));
        // clang-format on
    }
    return list;
}

/* ---- Caches ---- */

/* An owner's largest caches, in order. The last slot is for one that is about to drop out. */
struct largest {
    struct held {
        struct named_cache *entry;
        int64_t bytes;
    } caches[MOST_CACHES_SHOWN + 1];
    int count;
};

/* The caller releases them. */
static struct largest hold_largest(struct registry *registry, const struct owner *owner)
{
    struct largest largest = {0};
    struct stored_name last = owner_qualify(owner, "");
    for (struct named_cache *entry; (entry = registry_hold_next(registry, last.text));) {
        if (!owner_has(owner, entry->name)) {
            registry_release(registry, entry, false);
            break;
        }
        memcpy(last.text, entry->name, sizeof last.text);
        struct held held = {entry, cache_total_bytes(entry->cache)};
        int place = largest.count++;
        for (; place > 0 && largest.caches[place - 1].bytes < held.bytes; place--)
            largest.caches[place] = largest.caches[place - 1];
        largest.caches[place] = held;
        if (largest.count > MOST_CACHES_SHOWN)
            registry_release(registry, largest.caches[--largest.count].entry, false);
    }
    return largest;
}

static int64_t count_sequences(attn_cache *cache)
{
    int64_t lengths[MOST_LAYERS], count = 0;
    for (int64_t id = -1; cache_next(cache, &id, lengths);)
        count++;
    return count;
}

static json_t *describe_caches(struct registry *registry, const struct owner *owner)
{
    struct largest largest = hold_largest(registry, owner);
    json_t *list = json_array();
    for (struct held *held = largest.caches; held < largest.caches + largest.count; held++) {
        attn_cache *cache = held->entry->cache;
        int64_t used_ns = registry_used_ns(registry, held->entry);
        // clang-format off
        list = json_appended(list, json_pack("{ss ss sI sI sf}",
            "name", plain_name(held->entry->name),
            "dtype", arithmetic_name(cache->config->format->dtype),
            "sequences", (json_int_t)count_sequences(cache),
            "bytes", (json_int_t)held->bytes,
            "idle_s", seconds_of(max64(now_ns() - used_ns, 0))));
        // clang-format on
        registry_release(registry, held->entry, false);
    }
    return list;
}

/* ---- Tenants ---- */

/* What all the tenants that a caller sees add up to. */
struct totals {
    int64_t resident_bytes, matches, hits, hit_tokens;
};

static json_t *describe_tenants(struct registry *registry, struct tenant *caller,
                                struct totals *totals)
{
    json_t *list = json_array();
    bool sees_all = tenant_is_operator(caller);
    for (struct tenant *tenant = caller; tenant; tenant = sees_all ? tenant->next : NULL) {
        struct quota *quota = &tenant->owner->quota;
        struct quota_usage usage = quota_usage(quota);
        int64_t limit = quota->limit;
        totals->resident_bytes += usage.resident_bytes;
        totals->hit_tokens += quota->prefixes.hit_tokens;
        totals->hits += quota->prefixes.hits;
        totals->matches += quota->prefixes.matches;
        if (tenant != caller && !tenant->listed && !usage.caches)
            continue;
        // clang-format off
        list = json_appended(list, json_pack("{ss sI so sI so}",
            "name", tenant->name,
            "bytes", (json_int_t)usage.bytes,
            "cache_limit", limit ? json_integer(limit) : json_null(),
            "cache_count", (json_int_t)usage.caches,
            "caches", describe_caches(registry, tenant->owner)));
        // clang-format on
    }
    return list;
}

attn_status serve_status(struct exchange *exchange)
{
    struct server *server = exchange->server;
    struct tenant *caller = exchange->tenant;
    struct registry *registry = &server->service.registry;
    bool sees_all = tenant_is_operator(caller);
    attn_engine_info engine = attn_engine_describe(server->service.engine);
    struct totals totals = {0};
    json_t *tenants = describe_tenants(registry, caller, &totals);
    json_t *disk = sees_all && registry->storage ? describe_usage(storage_bytes(registry->storage),
                                                                  server->settings->data_limit)
                                                 : json_null();
    int64_t now = now_ns();
    // clang-format off
    return reply_json(&exchange->invocation, json_pack(
        "{ss ss si sf ss? so so s{sI sI sI} so si si so}",
        "version", ATTN_VERSION,
        "backend", engine.backend,
        "threads", engine.threads,
        "uptime_s", seconds_of(now - server->started_ns),
        "tenant", sees_all ? NULL : caller->name,
        "memory", describe_usage(sees_all ? engine.cache_bytes : totals.resident_bytes,
                                 engine.cache_memory),
        "disk", disk,
        "prefixes", "matches", (json_int_t)totals.matches,
                    "hits", (json_int_t)totals.hits,
                    "hit_tokens", (json_int_t)totals.hit_tokens,
        "tenants", tenants,
        "interval_s", INTERVAL_S,
        "history_s", INTERVAL_S * INTERVALS,
        "intervals", describe_history(sees_all ? &server->telemetry : &caller->telemetry,
                                      server->started_ns, now)));
    // clang-format on
}
