#include "model.h"

#include "storage/bucket/head.h"
#include "storage/bucket/pointer.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* As the manual states them. */
#define STALENESS_NS (2 * SECOND_NS)
#define OUTAGE_NS    (5 * SECOND_NS)

enum { MOST_VERSIONS = 256, TOKEN_BYTES = 2 * sizeof(float) };

struct version {
    int parent, writer, id;
    struct tokens tokens;
    bool acknowledged; /* its writer has been told that it is saved */
    bool withdrawn;    /* its writer deleted it before it had reached the bucket */
    bool forced;       /* a save with `replace` has made it a new beginning */
    int publishers;    /* a bit for each replica */
    bool block_landed;
    int64_t landed_ns, replaced_ns, deleted_ns, block_deleted_ns; /* in the bucket, or 0 */
};

/* A replica's copy of a sequence. */
struct copy {
    int held;    /* the version that it last showed */
    int durable; /* it keeps at least this one through a crash */
    bool exact;  /* there has been no crash since `held` */
    bool told_of_conflict;
    bool has_forced; /* it has been saved with `replace` */
    int64_t used_ns;
};

static struct model {
    int64_t ttl_ns, paused_ns;
    struct version versions[MOST_VERSIONS];
    int count;
    struct copy copies[REPLICAS][SEQUENCES];
    int64_t cache_created_ns[REPLICAS];
    /* The bucket. */
    uint64_t incarnation;
    int64_t cache_deleted_ns;
    struct {
        int version;
        int64_t since_ns, saved_ns, ended_ns;
    } heads[SEQUENCES];
} model;

static struct version *version_at(int number)
{
    return &model.versions[number];
}

static bool descends(int version, int ancestor)
{
    while (version != ancestor && version != NO_VERSION)
        version = version_at(version)->parent;
    return version == ancestor;
}

/* When the version, or one that it builds on, was first deleted in the bucket; or INT64_MAX. */
static int64_t deleted_ns(int number)
{
    int64_t earliest = INT64_MAX;
    for (; number != NO_VERSION && !version_at(number)->forced; number = version_at(number)->parent)
        if (version_at(number)->deleted_ns)
            earliest = min64(earliest, version_at(number)->deleted_ns);
    const struct version *root = version_at(number);
    return root->deleted_ns ? min64(earliest, root->deleted_ns) : earliest;
}

static bool is_forced(int version, int since)
{
    while (version != NO_VERSION && version != since && !version_at(version)->forced)
        version = version_at(version)->parent;
    return version != since && version != NO_VERSION;
}

int model_identify(const struct tokens *tokens)
{
    int number = tokens->count ? (int)tokens->at[tokens->count - 1] : NO_VERSION;
    if (number <= 0 || number >= model.count || version_at(number)->tokens.count != tokens->count ||
        memcmp(version_at(number)->tokens.at, tokens->at, (size_t)tokens->count * sizeof(float)) !=
            0)
        violation("these %d tokens were never written", tokens->count);
    return number;
}

/* ---- What lands in the bucket ---- */

static bool is_in_live_cache(const struct stored *stored)
{
    return model.incarnation &&
           strstr(stored->key, format_key("/%016" PRIx64 "/", model.incarnation).text);
}

static void end_sequence(int id)
{
    for (struct version *version = model.versions + 1; version < model.versions + model.count;
         version++)
        if (version->id == id && version->landed_ns && !version->deleted_ns)
            version->deleted_ns = world.now_ns;
    model.heads[id].version = NO_VERSION;
    model.heads[id].ended_ns = world.now_ns;
}

static void on_pointer(const struct pointer_fields *pointer)
{
    trace("  the pointer is %s %04x",
          pointer->live ? "live:" : "deleted:", (unsigned)(pointer->incarnation & 0xffff));
    if (pointer->live && model.incarnation && model.incarnation != pointer->incarnation)
        violation("a live cache was replaced");
    for (int id = 0; !pointer->live && id < SEQUENCES; id++)
        end_sequence(id);
    for (int i = 1; !pointer->live && i < model.count; i++)
        if (version_at(i)->block_landed && !version_at(i)->block_deleted_ns)
            version_at(i)->block_deleted_ns = world.now_ns;
    model.cache_deleted_ns = pointer->live ? model.cache_deleted_ns : world.now_ns;
    model.incarnation = pointer->live ? pointer->incarnation : 0;
}

/* With one head of one channel, an extent has a run of keys and one of values for each page. */
static void read_extent(const struct stored *stored, int64_t first, int64_t count,
                        struct tokens *tokens)
{
    const char *rows = stored->object.data + sizeof(struct track_span);
    if (stored->object.size != sizeof(struct track_span) + (size_t)count * TOKEN_BYTES + SEAL_BYTES)
        violation("%s holds more or less than its %" PRId64 " tokens", stored->key, count);
    for (int64_t end = first + count, run; first < end; first += run, rows += run * TOKEN_BYTES) {
        run = min64(end - first, KEY_TILE - first % KEY_TILE);
        memcpy(tokens->at + first, rows, (size_t)run * sizeof(float));
    }
}

/* Returns the version that a live head stands for. `named` counts its extents. */
static int read_head(const struct stored *stored, int id, int *named)
{
    const struct head_fields *head = (const void *)stored->object.data;
    const struct track_span *span = (const void *)(head + 1);
    const struct row_extent *extents = (const void *)(span + 1);
    struct tokens tokens = {.count = (int)span->length};
    for (const struct row_extent *extent = extents; extent < extents + head->extent_count;
         extent++) {
        struct key key = format_key("%.*s/rows/%d/%" PRIu32 "-%016" PRIx64,
                                    (int)(strstr(stored->key, "/heads/") - stored->key),
                                    stored->key, id, extent->generation, extent->object);
        if (!s3_find(key.text) && !is_in_live_cache(stored))
            return NO_VERSION;
        if (!s3_find(key.text))
            violation("a head names an extent that the bucket lacks");
        read_extent(s3_find(key.text), extent->first, extent->tokens, &tokens);
    }
    *named += (int)head->extent_count;
    return model_identify(&tokens);
}

static void on_head(const struct stored *stored, int id)
{
    const struct head_fields *head = (const void *)stored->object.data;
    int old = model.heads[id].version;
    if (!is_in_live_cache(stored)) { /* the save raced the cache's deletion */
        int number = head->status == HEAD_LIVE ? read_head(stored, id, &(int){0}) : NO_VERSION;
        if (number && !version_at(number)->landed_ns)
            version_at(number)->landed_ns = version_at(number)->deleted_ns = world.now_ns;
        return;
    }
    if (head->status != HEAD_LIVE) {
        trace("  sequence %d has a tombstone, generation %" PRIu32, id, head->generation);
        if (old && head->status == HEAD_EXPIRED &&
            world.now_ns - model.heads[id].saved_ns < model.ttl_ns)
            violation("sequence %d expired before its time", id);
        end_sequence(id);
        return;
    }
    int number = read_head(stored, id, &(int){0});
    trace("  sequence %d is version %d, generation %" PRIu32, id, number, head->generation);
    if (number == old)
        return;
    if (version_at(number)->withdrawn)
        violation("version %d reached the bucket after its writer had deleted it", number);
    if (old && !descends(number, old) && !is_forced(number, old))
        violation("version %d silently replaced version %d in the bucket", number, old);
    if (version_at(number)->forced)
        version_at(number)->deleted_ns = version_at(number)->replaced_ns = 0;
    if (deleted_ns(number) != INT64_MAX && deleted_ns(number) > model.paused_ns)
        violation("version %d brought a deleted sequence back", number);
    if (deleted_ns(number) != INT64_MAX)
        version_at(number)->forced = true, version_at(number)->deleted_ns = 0;
    if (old)
        version_at(old)->replaced_ns = world.now_ns;
    else
        model.heads[id].since_ns = world.now_ns;
    version_at(number)->landed_ns = world.now_ns;
    model.heads[id].version = number;
}

static void on_block(const struct stored *stored)
{
    struct tokens tokens = {0};
    read_extent(stored, 0, KEY_TILE, &tokens);
    struct version *version = version_at((int)tokens.at[KEY_TILE - 1]);
    if (!version->publishers)
        violation("the bucket has a block that nobody published");
    version->block_landed = true;
    version->block_deleted_ns = is_in_live_cache(stored) ? 0 : world.now_ns;
}

static int id_of(const struct stored *head)
{
    return (int)strtol(strrchr(head->key, '/') + 1, NULL, 10);
}

static void on_write(const struct stored *stored)
{
    if (strstr(stored->key, "v2/caches/"))
        on_pointer((const void *)stored->object.data);
    else if (strstr(stored->key, "/heads/"))
        on_head(stored, id_of(stored));
    else if (strstr(stored->key, "/blocks/"))
        on_block(stored);
}

void model_reset(double sequence_ttl_s)
{
    memset(&model, 0, sizeof model);
    model.ttl_ns = duration_ns(sequence_ttl_s);
    model.count = 1;
    store.on_write = on_write;
}

void model_check_bucket(void)
{
    int extents = 0, named = 0;
    for (const struct stored *stored = store.objects; stored < store.objects + store.count;
         stored++) {
        if (strstr(stored->key, "v2/data/") && !is_in_live_cache(stored))
            violation("%s has outlived its cache", stored->key);
        extents += strstr(stored->key, "/rows/") != NULL;
        if (strstr(stored->key, "/heads/") && stored->object.size > TOMBSTONE_BYTES)
            read_head(stored, id_of(stored), &named);
    }
    if (extents != named)
        violation("the bucket keeps %d extents that nothing names", extents - named);
}

/* ---- What replicas answer ---- */

static struct copy *copy_of(const struct client_call *call)
{
    return &model.copies[call->replica][call->id];
}

static bool was_cut_off(const struct client_call *call)
{
    int64_t failed_ns = store.failed_ns[call->replica];
    return failed_ns && failed_ns > call->start_ns - OUTAGE_NS - SECOND_NS / 100;
}

/* Whether the copy may be gone, as something has been deleted or has expired. */
static bool may_have_ended(const struct client_call *call, int version)
{
    const struct copy *copy = copy_of(call);
    bool deleted = false;
    for (; version != NO_VERSION; version = version_at(version)->parent)
        deleted |= version_at(version)->deleted_ns != 0;
    return deleted || model.cache_deleted_ns > model.cache_created_ns[call->replica] ||
           (model.ttl_ns && world.now_ns - copy->used_ns >= model.ttl_ns);
}

/* Guarantee 1: what a replica has acknowledged stays, until the bucket has it. */
static void check_nothing_lost(const struct client_call *call, int found)
{
    const struct copy *copy = copy_of(call);
    int kept = copy->exact ? copy->held : copy->durable;
    bool may_be_saved = version_at(copy->held)->landed_ns;
    for (int v = copy->held; !copy->exact && v != kept && v != NO_VERSION;
         v = version_at(v)->parent)
        may_be_saved |= version_at(v)->landed_ns != 0;
    if (kept == NO_VERSION || version_at(kept)->landed_ns || may_be_saved ||
        may_have_ended(call, copy->held) || may_have_ended(call, kept))
        return;
    if (copy->exact ? found != kept : !descends(found, kept))
        violation("version %d was lost without a word, for version %d", kept, found);
}

/* Guarantees 2 and 3: no answer from what was replaced or deleted, but for a replica's own changes.
 */
static void check_not_stale(const struct client_call *call, int found)
{
    const struct version *version = version_at(found);
    int64_t known_ns = call->start_ns - STALENESS_NS, deleted = deleted_ns(found);
    bool own = version->writer == call->replica && !version->acknowledged;
    bool forced_here = version->forced && copy_of(call)->has_forced;
    if (!version->landed_ns && version->writer != call->replica)
        violation("version %d is served, though only another replica has it", found);
    if (version->replaced_ns && version->replaced_ns < known_ns && !own && !forced_here)
        violation("version %d is served, though it has been replaced", found);
    if (deleted < known_ns && !forced_here &&
        !(own && (was_cut_off(call) || deleted < model.paused_ns)))
        violation("version %d is served, though it has been deleted", found);
}

void model_found(const struct client_call *call, int version)
{
    struct copy *copy = copy_of(call);
    trace("finds version %d", version);
    check_nothing_lost(call, version);
    if (version != NO_VERSION)
        check_not_stale(call, version);
    else if (model.heads[call->id].version && model.heads[call->id].since_ns < call->start_ns &&
             model.cache_deleted_ns < model.cache_created_ns[call->replica] && !was_cut_off(call))
        violation("sequence %d is not found, though it has been saved", call->id);
    if (version != copy->held)
        *copy = (struct copy){
            version, descends(version, copy->durable) ? copy->durable : NO_VERSION,
            .told_of_conflict = copy->told_of_conflict, .has_forced = copy->has_forced};
    copy->exact = true;
    copy->used_ns = call->start_ns;
}

void model_refused(const struct client_call *call, attn_status status)
{
    const struct copy *copy = copy_of(call);
    bool may_be_saved = false;
    for (int v = 1; v < model.count; v++)
        may_be_saved |= version_at(v)->id == call->id && version_at(v)->landed_ns;
    if (status != ATTN_BUSY && status != ATTN_CONFLICT)
        violation("a request fails with status %d", status);
    if (status == ATTN_CONFLICT && !may_be_saved && !model.heads[call->id].ended_ns)
        violation("a sequence that was never saved has a conflict");
    if (status == ATTN_BUSY && copy->exact && copy->held && !version_at(copy->held)->landed_ns &&
        !may_have_ended(call, copy->held))
        violation("version %d is out of reach, though this replica alone has it", copy->held);
}

int model_write(const struct client_call *call, int parent, int position, int count)
{
    struct copy *copy = copy_of(call);
    int number = model.count++;
    struct version *version = version_at(number);
    *version =
        (struct version){parent, call->replica, call->id, .tokens = version_at(parent)->tokens};
    version->tokens.count = position + count;
    for (int i = position; i < position + count; i++)
        version->tokens.at[i] = (float)number;
    copy->held = number;
    trace("writes version %d: %d tokens at %d", number, count, position);
    return number;
}

void model_saving(const struct client_call *call, bool replace)
{
    struct copy *copy = copy_of(call);
    /* After a crash, it may hold any version on the way to the last that it showed. */
    for (int v = copy->held; replace && v != NO_VERSION;
         v = copy->exact ? NO_VERSION : version_at(v)->parent)
        version_at(v)->forced = true;
    copy->has_forced |= replace;
}

void model_saved(const struct client_call *call, attn_status status)
{
    struct copy *copy = copy_of(call);
    struct version *held = version_at(copy->held);
    if (!copy->exact || copy->held == NO_VERSION || may_have_ended(call, copy->held)) {
        copy->told_of_conflict |= status == ATTN_CONFLICT;
        return;
    }
    bool has_rival = model.heads[call->id].ended_ns;
    for (int v = 1; v < model.count; v++)
        has_rival |= version_at(v)->id == call->id && version_at(v)->landed_ns &&
                     (!descends(copy->held, v) || version_at(v)->forced);
    if (status == ATTN_CONFLICT && !has_rival)
        violation("a save of version %d meets a conflict, though there is one history", copy->held);
    if (status == ATTN_OK && !held->landed_ns)
        violation("version %d was saved, but is not in the bucket", copy->held);
    if (status == ATTN_OK && model.heads[call->id].version == copy->held)
        model.heads[call->id].saved_ns = call->start_ns;
    held->acknowledged |= status == ATTN_OK && held->writer == call->replica;
    copy->told_of_conflict =
        status == ATTN_CONFLICT || (copy->told_of_conflict && status != ATTN_OK);
    copy->durable = copy->held;
}

void model_deleted(const struct client_call *call, attn_status status)
{
    struct copy *copy = copy_of(call);
    int saved = model.heads[call->id].version;
    bool survives = saved && version_at(saved)->landed_ns < call->start_ns;
    bool own_only = copy->told_of_conflict || model.heads[call->id].ended_ns ||
                    model.cache_deleted_ns || was_cut_off(call) ||
                    model.heads[call->id].since_ns > call->start_ns - STALENESS_NS;
    if (status == ATTN_OK && survives && !own_only)
        violation("version %d is still in the bucket after its deletion", saved);
    if (status != ATTN_OK)
        return;
    int v = copy->exact ? copy->held : NO_VERSION;
    for (; v != NO_VERSION && !version_at(v)->landed_ns; v = version_at(v)->parent)
        version_at(v)->withdrawn = true;
    *copy = (struct copy){.exact = true};
}

void model_cache_changed(const struct client_call *call)
{
    for (int id = 0; id < SEQUENCES; id++)
        check_nothing_lost(&(struct client_call){call->replica, id, call->start_ns}, NO_VERSION);
    model.cache_created_ns[call->replica] = call->start_ns;
    memset(model.copies[call->replica], 0, sizeof model.copies[call->replica]);
}

void model_cache_deleted(const struct client_call *call, attn_status status)
{
    if (status == ATTN_OK)
        memset(model.copies[call->replica], 0, sizeof model.copies[call->replica]);
}

void model_publishing(const struct client_call *call, int last_token)
{
    version_at(last_token)->publishers |= 1 << call->replica;
}

void model_matched(const struct client_call *call, int last_token)
{
    const struct version *version = version_at(last_token);
    bool own = version->publishers >> call->replica & 1;
    trace("matches a block of version %d", last_token);
    if (!version->publishers || (!own && !version->block_landed))
        violation("a block matches that this replica cannot have");
    if (version->block_deleted_ns && version->block_deleted_ns < call->start_ns - STALENESS_NS &&
        !(own &&
          (was_cut_off(call) || model.cache_created_ns[call->replica] > version->block_deleted_ns)))
        violation("a block of a deleted cache matches");
}

void model_flushed(int replica)
{
    for (struct copy *copy = model.copies[replica]; copy < model.copies[replica] + SEQUENCES;
         copy++)
        copy->durable = copy->exact ? copy->held : copy->durable;
}

void model_crashed(int replica)
{
    for (struct copy *copy = model.copies[replica]; copy < model.copies[replica] + SEQUENCES;
         copy++)
        copy->exact = false;
}

void model_long_pause(void)
{
    model.paused_ns = world.now_ns;
}
