#include "migration.h"

#include "storage/base/manifest.h"

#include <inttypes.h>
#include <nettle/base16.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Reading version 1 ---- */

static attn_status get_plain(struct bucket_io *io, struct key key, int64_t first, int64_t end,
                             struct object *object)
{
    struct s3_request request = {"GET", key.text, .first = first, .end = end};
    attn_status status = bucket_send(io, &request);
    *object = request.object;
    return status;
}

static int64_t place_end(const struct page_walk *walk)
{
    return walk->place->offset + (int64_t)page_bytes(walk->layout);
}

/* Reads the walk's page with those that follow it in its segment, and leaves the walk on the last.
 */
static attn_status read_run(struct bucket_io *io, const char *folder, struct page_walk *walk,
                            struct cached_sequence *sequence)
{
    struct page_walk page = *walk;
    struct place start = *walk->place;
    for (struct page_walk next = *walk; next_page(&next) && next.place->segment == start.segment &&
                                        next.place->offset == place_end(walk);)
        *walk = next;
    struct object run;
    struct allocator allocator = {&sequence->cache->account, 0, io->control};
    attn_status status = get_plain(io, format_key("%s%016" PRIx64, folder, start.segment),
                                   start.offset, place_end(walk), &run);
    for (bool more = true; status == ATTN_OK && more;
         more = page.place < walk->place && next_page(&page)) {
        const char *data = run.data + (page.place->offset - start.offset);
        struct page **to = &sequence->tracks[page.track].pages[page.index];
        if ((int64_t)run.size < place_end(&page) - start.offset ||
            checksum(data, page_bytes(page.layout)) != page.place->checksum)
            status = ATTN_DAMAGED;
        else if ((status = page_take(allocator, page_bytes(page.layout), to, &io->error)) ==
                 ATTN_OK)
            memcpy((*to)->data, data, page_bytes(page.layout));
    }
    free(run.data);
    return status == ATTN_NOT_FOUND ? ATTN_DAMAGED : status;
}

static attn_status read_pages(struct bucket_io *io, const char *folder, const struct object *object,
                              attn_cache *cache, const struct sequence_name *name,
                              struct cached_sequence **sequence)
{
    const struct manifest *manifest = (const struct manifest *)object->data;
    if (!manifest_is_sound(manifest, object->size, cache, name))
        return ATTN_DAMAGED;
    TRY(sequence_outline(cache, name, manifest->spans, sequence, &io->error));
    TRY(outline_reserve(*sequence, io->control, &io->error));
    for (struct page_walk walk = walk_pages(manifest, cache); next_page(&walk);)
        TRY(read_run(io, folder, &walk, *sequence));
    return ATTN_OK;
}

/* Gives a sequence or a block in no tree, and the version by which data directories know it. */
static attn_status read_version_1(struct bucket_io *io, const struct remote_cache *remote,
                                  attn_cache *cache, const struct sequence_name *name,
                                  struct cached_sequence **sequence, uint64_t *version)
{
    const char *hash = remote->name.text;
    bool is_block = name->id == BLOCK_ID;
    struct key key = is_block ? format_key("v1/%s/blocks/%s", hash, hex_digest(name->digest).text)
                              : format_key("v1/%s/heads/%" PRId64, hash, name->id),
               folder = is_block ? format_key("v1/%s/pages/", hash)
                                 : format_key("v1/%s/parts/%" PRId64 "/", hash, name->id);
    struct object manifest;
    *sequence = NULL;
    TRY(get_plain(io, key, 0, 0, &manifest));
    *version = (checksum(manifest.etag, strlen(manifest.etag)) | 2) & ~UINT64_C(1);
    attn_status status = read_pages(io, folder.text, &manifest, cache, name, sequence);
    free(manifest.data);
    if (status != ATTN_OK) {
        sequence_destroy(*sequence);
        *sequence = NULL;
    }
    return status == ATTN_DAMAGED
               ? attn_fail(&io->error, status, NULL, "%s in the store fails its checks", key.text)
               : status;
}

/* ---- Converting what is needed ---- */

static attn_status convert_design(struct bucket_io *io, struct pointer *pointer)
{
    struct object design;
    char *text;
    TRY(get_plain(io, format_key("v1/%s/design", pointer->name.text), 0, 0, &design));
    double ttl_s = strtod(design.data, &text), sequence_ttl_s = strtod(text, &text);
    pointer->at = (struct pointer_fields){MIGRATED, MIGRATED,       true,      true,
                                          ttl_s,    sequence_ttl_s, wall_ns(), wall_ns()};
    attn_status status = pointer_put(io, pointer, text + (*text == '\n'));
    free(design.data);
    return status;
}

/* Whoever wins a race, version 2 then has the answer. */
static bool is_settled(attn_status status)
{
    return status == ATTN_OK || status == ATTN_NOT_FOUND || status == ATTN_CONFLICT;
}

attn_status pointer_find(struct bucket_io *io, struct hex_digest name, struct pointer *pointer)
{
    TRY(pointer_get(io, name, pointer));
    if (pointer->at.origin || !io->bucket->has_version_1)
        return ATTN_OK;
    attn_status status = convert_design(io, pointer);
    return is_settled(status) ? pointer_get(io, name, pointer) : status;
}

static attn_status convert_sequence(struct bucket_io *io, const struct remote_cache *remote,
                                    attn_cache *cache, int64_t id, struct head *head)
{
    struct cached_sequence *sequence;
    head->at = (struct head_fields){MIGRATED, .used_until = wall_ns(), .generation = 1};
    attn_status status = read_version_1(io, remote, cache, &(struct sequence_name){.id = id},
                                        &sequence, &head->at.version);
    head->at.status = status == ATTN_DAMAGED ? HEAD_DAMAGED : HEAD_LIVE;
    if (status == ATTN_OK)
        status = upload_sequence(io, remote, sequence, &(struct head){0}, 0, head);
    sequence_destroy(sequence);
    return status == ATTN_OK || status == ATTN_DAMAGED ? head_put(io, head) : status;
}

attn_status head_find(struct bucket_io *io, const struct remote_cache *remote, attn_cache *cache,
                      int64_t id, struct head *head)
{
    TRY(head_get(io, remote, id, head));
    if (head->at.status != HEAD_ABSENT || !remote->migrating)
        return ATTN_OK;
    attn_status status = convert_sequence(io, remote, cache, id, head);
    head_free(head);
    return is_settled(status) ? head_get(io, remote, id, head) : status;
}

attn_status block_fetch(struct bucket_io *io, const struct remote_cache *remote, attn_cache *cache,
                        const struct sequence_name *name, struct cached_sequence **block)
{
    /* In this order, it cannot slip from one version to the other unseen. */
    if (remote->migrating &&
        read_version_1(io, remote, cache, name, block, &(uint64_t){0}) == ATTN_OK)
        return ATTN_OK;
    return download_block(io, remote, cache, name, block);
}

/* ---- Converting the rest ---- */

struct migration {
    struct bucket_io *io;
    struct remote_cache remote;
    attn_cache *cache;
};

static attn_status convert_block(const struct migration *migration, const char *hex)
{
    struct sequence_name name = {.id = BLOCK_ID};
    struct base16_decode_ctx decoder;
    struct cached_sequence *block = NULL;
    size_t size = DIGEST_BYTES;
    base16_decode_init(&decoder);
    if (strlen(hex) != 2 * size ||
        !base16_decode_update(&decoder, &size, name.digest, 2 * size, hex))
        return ATTN_OK;
    attn_status status = block_exists(migration->io, &migration->remote, &name);
    if (status == ATTN_NOT_FOUND)
        status = read_version_1(migration->io, &migration->remote, migration->cache, &name, &block,
                                &(uint64_t){0});
    if (block)
        status = upload_block(migration->io, &migration->remote, block);
    sequence_destroy(block);
    return status == ATTN_NOT_FOUND || status == ATTN_DAMAGED ? ATTN_OK : status;
}

static attn_status convert_listed(void *context, const struct s3_entry *entry)
{
    const struct migration *migration = context;
    const char *last = strrchr(entry->key, '/') + 1;
    if (strstr(entry->key, "/blocks/"))
        return convert_block(migration, last);
    if (!strstr(entry->key, "/heads/"))
        return ATTN_OK;
    struct head head;
    attn_status status = head_find(migration->io, &migration->remote, migration->cache,
                                   strtoll(last, NULL, 10), &head);
    head_free(&head);
    return status;
}

static attn_status convert_all(struct bucket_io *io, struct pointer *pointer, const char *prefix)
{
    struct migration migration = {io, .remote = remote_of(pointer)};
    TRY(pointer_make_cache(io, pointer, &migration.cache));
    attn_status status = bucket_list(io, prefix, convert_listed, &migration);
    attn_cache_destroy(migration.cache);
    TRY(status);
    free(pointer->config);
    TRY(pointer_get(io, pointer->name, pointer)); /* it has been in use meanwhile */
    if (!pointer->at.migrating)
        return ATTN_OK;
    pointer->at.migrating = false;
    return pointer_put(io, pointer, pointer->config);
}

static attn_status delete_listed(void *io, const struct s3_entry *entry)
{
    return bucket_delete(io, entry->key);
}

attn_status migrate_cache(struct bucket_io *io, struct hex_digest name)
{
    struct key prefix = format_key("v1/%s/", name.text);
    struct pointer pointer;
    attn_status status = pointer_find(io, name, &pointer);
    if (status == ATTN_OK && pointer.at.migrating)
        status = convert_all(io, &pointer, prefix.text);
    free(pointer.config);
    TRY(status);
    /* Without a design, a replica that knows the cache may be needed to make sense of the rest. */
    return pointer.at.origin ? bucket_list(io, prefix.text, delete_listed, io) : ATTN_OK;
}

struct bucket_scan {
    struct bucket_io *io;
    struct hex_digest last;
    attn_status status;
};

/* One cache's failure does not hold up the others. */
static attn_status migrate_listed(void *context, const struct s3_entry *entry)
{
    struct bucket_scan *scan = context;
    struct hex_digest name;
    if (sscanf(entry->key, "v1/%64[0-9a-f]", name.text) != 1 ||
        strcmp(name.text, scan->last.text) == 0)
        return ATTN_OK;
    scan->last = name;
    attn_status status = migrate_cache(scan->io, name);
    scan->status = status == ATTN_OK ? scan->status : status;
    return scan->io->control->status;
}

attn_status migrate_bucket(struct bucket_io *io)
{
    struct bucket_scan scan = {.io = io};
    TRY(bucket_list(io, "v1/", migrate_listed, &scan));
    return scan.status;
}
