#include "sweep.h"

#include "migration.h"
#include "permissions.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    DAY_S = 86400,
    UPLOAD_GRACE_S = 30,     /* without a new extent, after which a save counts as given up */
    TOMBSTONE_S = 7 * DAY_S, /* far longer than a signed request stays valid */
    BLOCK_S = 30 * DAY_S,    /* the next publish uploads it again */
    TOLERATED_FAILURES = 8,
};

struct upload {
    uint32_t generation;
    uint64_t object;
    struct key key;
};

struct sweep {
    struct bucket_io *io;
    bool expires;
    int failures;
    attn_status failure;
    struct remote_cache remote; /* that the listing has reached */
    struct pointer pointer;
    int64_t id; /* of the sequence whose extents these are */
    struct upload *uploads;
    size_t count;
};

static int64_t age_s(int64_t time_s)
{
    return wall_ns() / SECOND_NS - time_s;
}

/* Another replica has got there first, and what is left is for the next sweep. */
static attn_status unless_raced(const struct sweep *sweep, attn_status status)
{
    if (status == ATTN_CONFLICT)
        bucket_want_sweep(sweep->io->bucket);
    return status == ATTN_CONFLICT ? ATTN_OK : status;
}

static bool names(const struct head *head, const struct upload *upload)
{
    for (uint32_t i = 0; i < head->at.extent_count; i++)
        if (head->extents[i].object == upload->object &&
            head->extents[i].generation == upload->generation)
            return true;
    return false;
}

static attn_status fence_abandoned_saves(const struct sweep *sweep, struct head *head)
{
    uint32_t generation = head->at.generation;
    int64_t latest_s = 0;
    for (const struct upload *upload = sweep->uploads; upload < sweep->uploads + sweep->count;
         upload++)
        if (upload->generation > head->at.generation) {
            generation = (uint32_t)max64(generation, upload->generation);
            latest_s = max64(latest_s, (int64_t)(upload->object >> 32));
        }
    if (generation == head->at.generation || head->at.status == HEAD_DAMAGED)
        return ATTN_OK;
    /* A tombstone would hide a sequence that is still in version 1. */
    if (age_s(latest_s) >= UPLOAD_GRACE_S && !sweep->pointer.at.migrating)
        return head_fence(sweep->io, head, generation);
    bucket_want_sweep(sweep->io->bucket);
    return ATTN_OK;
}

static attn_status sweep_extents(struct sweep *sweep)
{
    struct head head;
    if (!sweep->count)
        return ATTN_OK;
    attn_status status = head_get(sweep->io, &sweep->remote, sweep->id, &head);
    if (status == ATTN_OK)
        status = fence_abandoned_saves(sweep, &head);
    for (size_t i = 0; status == ATTN_OK && i < sweep->count; i++)
        if (sweep->uploads[i].generation <= head.at.generation && !names(&head, &sweep->uploads[i]))
            status = bucket_delete(sweep->io, sweep->uploads[i].key.text);
    head_free(&head);
    sweep->count = 0;
    return unless_raced(sweep, status);
}

static attn_status note_extent(struct sweep *sweep, const struct s3_entry *entry, const char *name)
{
    char *rest;
    int64_t id = strtoll(name, &rest, 10);
    struct upload upload = {.key = format_key("%s", entry->key)};
    upload.generation = *rest == '/' ? (uint32_t)strtoul(rest + 1, &rest, 10) : 0;
    upload.object = *rest == '-' ? strtoull(rest + 1, &rest, 16) : 0;
    attn_status status = id == sweep->id ? ATTN_OK : sweep_extents(sweep);
    struct upload *uploads = reallocarray(sweep->uploads, sweep->count + 1, sizeof *uploads);
    if (!uploads)
        return out_of_memory(&sweep->io->error);
    uploads[sweep->count++] = upload;
    sweep->uploads = uploads;
    sweep->id = id;
    return status;
}

/* Without a conditional delete, a tombstone could take a new save with it. */
static attn_status sweep_head(const struct sweep *sweep, const struct s3_entry *entry, int64_t id)
{
    const struct pointer_fields *cache = &sweep->pointer.at;
    bool collects = sweep->io->bucket->deletes_conditionally && !cache->migrating;
    if (entry->size == TOMBSTONE_BYTES
            ? !collects || age_s(entry->modified_s) < TOMBSTONE_S
            : !has_expired(entry->modified_s * SECOND_NS, cache->sequence_ttl_s))
        return ATTN_OK;
    struct head head;
    attn_status status = head_get(sweep->io, &sweep->remote, id, &head);
    int64_t idle_since = head_idle_since(&head, cache->defined_at);
    if (status == ATTN_OK && head_exists(&head) && has_expired(idle_since, cache->sequence_ttl_s))
        status = head_delete(sweep->io, &head, HEAD_EXPIRED);
    else if (status == ATTN_OK && head.at.status >= HEAD_DELETED && collects &&
             has_expired(head.at.used_until, TOMBSTONE_S))
        status =
            bucket_send(sweep->io, &(struct s3_request){"DELETE", entry->key, .expect = head.etag});
    head_free(&head);
    return unless_raced(sweep, status);
}

/* If this fails, the pointer counts as absent, and the incarnation is left alone. */
static attn_status read_pointer(struct sweep *sweep, struct remote_cache remote)
{
    struct pointer *pointer = &sweep->pointer;
    sweep->remote = remote;
    free(pointer->config);
    attn_status status = pointer_get(sweep->io, remote.name, pointer);
    if (status == ATTN_OK && sweep->expires &&
        has_expired(pointer->at.used_until, pointer->at.ttl_s))
        status = pointer_delete(sweep->io, pointer);
    if (status != ATTN_OK)
        pointer->at = (struct pointer_fields){0};
    return unless_raced(sweep, status);
}

static attn_status sweep_object(struct sweep *sweep, const struct s3_entry *entry)
{
    struct remote_cache remote = {0};
    char incarnation[17], kind[8], name[sizeof(struct hex_digest)];
    if (sscanf(entry->key, "v2/data/%64[0-9a-f]/%16[0-9a-f]/%7[a-z]/%64s", remote.name.text,
               incarnation, kind, name) != 4)
        return ATTN_OK;
    remote.incarnation = strtoull(incarnation, NULL, 16);
    if (remote.incarnation != sweep->remote.incarnation ||
        strcmp(remote.name.text, sweep->remote.name.text) != 0) {
        attn_status status = sweep_extents(sweep);
        TRY(read_pointer(sweep, remote));
        TRY(status);
    }
    if (!sweep->pointer.at.origin)
        return ATTN_OK;
    if (!sweep->pointer.at.live || sweep->pointer.at.incarnation != remote.incarnation)
        return bucket_delete(sweep->io, entry->key);
    if (strcmp(kind, "rows") == 0)
        return note_extent(sweep, entry, name);
    if (sweep->expires && strcmp(kind, "heads") == 0)
        return sweep_head(sweep, entry, strtoll(name, NULL, 10));
    bool old = sweep->expires && entry->modified_s && age_s(entry->modified_s) > BLOCK_S;
    return old && strcmp(kind, "blocks") == 0 ? bucket_delete(sweep->io, entry->key) : ATTN_OK;
}

/* An object that keeps failing must not shield those after it. */
static attn_status visit(void *context, const struct s3_entry *entry)
{
    struct sweep *sweep = context;
    attn_status status = sweep_object(sweep, entry);
    if (status == ATTN_OK)
        return ATTN_OK;
    sweep->failure = status;
    return sweep->expires && ++sweep->failures < TOLERATED_FAILURES ? ATTN_OK : status;
}

static attn_status sweep_prefix(struct bucket_io *io, const char *prefix, bool expires)
{
    struct sweep sweep = {io, .expires = expires};
    attn_status status = bucket_list(io, prefix, visit, &sweep);
    if (status == ATTN_OK)
        status = sweep_extents(&sweep);
    status = status == ATTN_OK ? sweep.failure : status;
    if (status != ATTN_OK)
        bucket_want_sweep(io->bucket);
    free(sweep.pointer.config);
    free(sweep.uploads);
    return status;
}

void sweep_cache(struct bucket_io *io, const struct remote_cache *remote)
{
    if (sweep_prefix(io, data_key(remote, "").text, false) == ATTN_OK && remote->migrating)
        migrate_cache(io, remote->name);
}

void sweep_sequence(struct bucket_io *io, const struct remote_cache *remote, int64_t id)
{
    sweep_prefix(io, data_key(remote, format_key("rows/%" PRId64 "/", id).text).text, false);
}

static attn_status delete_old_check(void *io, const struct s3_entry *entry)
{
    return entry->modified_s && age_s(entry->modified_s) > DAY_S ? bucket_delete(io, entry->key)
                                                                 : ATTN_OK;
}

attn_status sweep_bucket(struct bucket_io *io)
{
    attn_status status = bucket_list(io, CHECKS_PREFIX, delete_old_check, io);
    if (status == ATTN_OK && io->bucket->has_version_1)
        status = migrate_bucket(io);
    if (status != ATTN_OK)
        bucket_want_sweep(io->bucket);
    TRY(sweep_prefix(io, "v2/data/", true));
    return status;
}
