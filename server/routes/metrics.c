/* The counters as Prometheus text. */
#include "core/plan/engine.h"
#include "routes.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static void declare(FILE *out, const char *name, const char *type, const char *help)
{
    fprintf(out, "# HELP attnd_%s %s\n# TYPE attnd_%s %s\n", name, help, name, type);
}

static const char *type_of(const char *name)
{
    return strstr(name, "_total") ? "counter" : "gauge";
}

static void print_value(FILE *out, const char *name, double value, const char *help)
{
    declare(out, name, type_of(name), help);
    fprintf(out, "attnd_%s %.17g\n", name, value);
}

/* `labels` is empty, or ends in a comma. */
static void print_histogram(FILE *out, const char *name, const char *labels,
                            const struct histogram *histogram, const double bounds[BUCKETS])
{
    int64_t total = 0;
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        fprintf(out, "attnd_%s_bucket{%sle=\"%g\"} %" PRId64 "\n", name, labels, bounds[bucket],
                total += histogram->counts[bucket]);
    fprintf(out, "attnd_%s_bucket{%sle=\"+Inf\"} %" PRId64 "\n", name, labels,
            total += histogram->counts[BUCKETS]);
    int length = *labels ? (int)strlen(labels) - 1 : 0;
    fprintf(out, "attnd_%s_sum{%.*s} %.9g\nattnd_%s_count{%.*s} %" PRId64 "\n", name, length,
            labels, histogram->sum, name, length, labels, total);
}

/* Labels hold a route's pattern, never a client's text. */
static void print_requests(FILE *out, const struct counters *counters)
{
    declare(out, "requests_total", "counter", "Requests that have ended.");
    for (int route = 0; route <= MAX_ROUTES; route++)
        for (int status = 0; status < STATUS_COUNT; status++)
            if (counters->requests[route][status])
                fprintf(out,
                        "attnd_requests_total{method=\"%s\",route=\"%s\",status=\"%u\",code=\"%s\"}"
                        " %" PRId64 "\n",
                        route < MAX_ROUTES ? routes[route].method : "other",
                        route < MAX_ROUTES ? routes[route].pattern : "other", statuses[status].http,
                        statuses[status].code, counters->requests[route][status]);
}

static void print_storage(FILE *out, const struct server *server)
{
    static const struct storage_counters none;
    const struct cache_manager *caches = &server->service.engine->caches;
    const struct storage *storage = server->service.registry.storage;
    const struct storage_counters *kept = storage ? storage_counters(storage) : &none;
    const struct {
        const char *name;
        int64_t value;
        const char *help;
    } all[] = {
        {"prefix_matches_total", caches->matches, "Looks for a published prefix."},
        {"prefix_hits_total", caches->hits, "Those that found one."},
        {"prefix_hit_tokens_total", caches->hit_tokens, "Tokens that they found."},
        {"prefix_evictions_total", caches->evictions + kept->evictions,
         "Published blocks of 64 tokens that were dropped to make room."},
        {"spills_total", kept->spills, "Sequences that left memory for the data directory."},
        {"loads_total", kept->loads, "Sequences that came from there."},
        {"data_written_bytes_total", kept->bytes_written,
         "Bytes of pages written to the data directory."},
        {"data_read_bytes_total", kept->bytes_read, "Bytes of pages read from it."},
        {"data_bytes", storage ? storage_bytes(storage) : 0, "Size of the data directory."},
        {"data_damaged_total", kept->damaged,
         "Times that a stored sequence or prefix was found damaged."},
        {"data_failures_total", kept->failures,
         "Failures of the data directory or the bucket that the log reports."},
        {"store_uploads_total", kept->uploads, "Objects of tokens sent to the bucket."},
        {"store_uploaded_bytes_total", kept->bytes_uploaded, "Bytes of all objects sent there."},
        {"store_downloads_total", kept->downloads, "Objects of tokens fetched from it."},
    };
    for (size_t i = 0; i < COUNT(all); i++)
        print_value(out, all[i].name, (double)all[i].value, all[i].help);
}

static void print_tenant_requests(FILE *out, struct tenant *first)
{
    declare(out, "tenant_requests_total", "counter", "Requests of each tenant that have ended.");
    for (struct tenant *tenant = first; tenant; tenant = tenant->next) {
        struct counters counters = telemetry_read(&tenant->telemetry);
        for (attn_status status = 0; (int)status < STATUS_COUNT; status++)
            if (counters_requests(&counters, status))
                fprintf(
                    out,
                    "attnd_tenant_requests_total{tenant=\"%s\",status=\"%u\",code=\"%s\"} %" PRId64
                    "\n",
                    tenant->name, statuses[status].http, statuses[status].code,
                    counters_requests(&counters, status));
    }
    declare(out, "tenant_call_seconds", "histogram", "Whole time of a successful attention call.");
    for (struct tenant *tenant = first; tenant; tenant = tenant->next) {
        struct counters counters = telemetry_read(&tenant->telemetry);
        char labels[sizeof tenant->name + 16];
        snprintf(labels, sizeof labels, "tenant=\"%s\",", tenant->name);
        print_histogram(out, "tenant_call_seconds", labels, &counters.phases[TOTAL],
                        bounds_in_seconds);
    }
}

/* A metric's samples must stand together, so each tenant is read once for each. */
static void print_tenants(FILE *out, struct tenant *first)
{
    print_tenant_requests(out, first);
    for (size_t i = 0, count = 1; i < count; i++)
        for (struct tenant *tenant = first; tenant; tenant = tenant->next) {
            struct quota *quota = &tenant->owner->quota;
            struct counters counters = telemetry_read(&tenant->telemetry);
            const struct {
                const char *name;
                double value;
                const char *help;
            } all[] = {
                {"tenant_flops_total", counters.flops, "Floating-point operations."},
                {"tenant_tokens_total", (double)counters.tokens, "Query positions."},
                {"tenant_cache_bytes", (double)quota_usage(quota).bytes,
                 "Bytes of its caches, in memory or not."},
                {"tenant_cache_limit_bytes", (double)quota->limit,
                 "Its cache_limit, or 0 for none."},
                {"tenant_prefix_matches_total", (double)quota->prefixes.matches,
                 "Looks for a published prefix."},
                {"tenant_prefix_hits_total", (double)quota->prefixes.hits, "Those that found one."},
            };
            count = COUNT(all);
            if (tenant == first)
                declare(out, all[i].name, type_of(all[i].name), all[i].help);
            fprintf(out, "attnd_%s{tenant=\"%s\"} %.17g\n", all[i].name, tenant->name,
                    all[i].value);
        }
}

static void print_metrics(FILE *out, struct server *server, const struct counters *counters)
{
    print_requests(out, counters);
    declare(out, "phase_seconds", "histogram",
            "Time in each phase of a successful attention call.");
    for (enum phase phase = 0; phase < PHASES; phase++) {
        char labels[32];
        snprintf(labels, sizeof labels, "phase=\"%s\",", phase_names[phase]);
        print_histogram(out, "phase_seconds", labels, &counters->phases[phase], bounds_in_seconds);
    }
    declare(out, "relative_error", "histogram", "Relative L2 error of each verified output.");
    print_histogram(out, "relative_error", "", &counters->error, bounds_of_errors);
    attn_engine_info info = attn_engine_describe(server->service.engine);
    print_value(out, "flops_total", counters->flops,
                "Floating-point operations on visible query-key pairs.");
    print_value(out, "tokens_total", (double)counters->tokens, "Query positions.");
    print_value(out, "budget_retries_total", (double)counters->retries,
                "Reruns for an accuracy budget.");
    print_value(out, "budget_misses_total", (double)counters->budget_misses,
                "Replies that missed their accuracy budget.");
    print_value(out, "queue_depth", (double)server->admission.queued,
                "Requests that wait for cores or use them.");
    print_value(out, "in_flight_bytes", (double)server->admission.bytes,
                "Memory charged to requests.");
    print_value(out, "connections", (double)server->connections.count, "Open connections.");
    print_value(out, "cache_bytes", (double)info.cache_bytes, "Memory that caches use.");
    print_value(out, "cache_held_bytes", (double)server->service.engine->caches.pool.charged,
                "Memory that caches use, or hold for reuse.");
    print_value(out, "unacknowledged_changes_total", (double)counters->unacknowledged,
                "Changes to caches whose client left before the reply.");
    print_value(out, "log_lines_dropped_total", (double)server->log->dropped,
                "Log lines that were lost because nobody read them.");
    print_value(out, "cache_limit_bytes", (double)info.cache_memory, "Memory that caches may use.");
    print_storage(out, server);
    if (server->settings->tenants_file)
        print_tenants(out, &server->tenants.operator_tenant);
}

attn_status serve_metrics(struct exchange *exchange)
{
    struct counters counters = telemetry_read(&exchange->server->telemetry);
    struct bytes text = {0};
    FILE *out = open_memstream(&text.data, &text.size);
    if (!out)
        return out_of_memory(&exchange->error);
    print_metrics(out, exchange->server, &counters);
    return reply_text(&exchange->invocation, close_text(out, &text),
                      "text/plain; version=0.0.4; charset=utf-8");
}
