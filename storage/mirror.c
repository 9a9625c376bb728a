/* Copies manifests and segments between the folder and the bucket. A cache's objects are:
 *
 *   v1/CACHE/config              its times to live, and on a second line its config
 *   v1/CACHE/heads/ID            a sequence's manifest
 *   v1/CACHE/parts/ID/SEGMENT    the segments that it names
 *   v1/CACHE/blocks/DIGEST       a block's manifest
 *   v1/CACHE/pages/SEGMENT       the segments that blocks name
 *
 * CACHE is the SHA-256 of the name. Segments go first and never change. A sequence's manifest then
 * replaces only the version that this server has seen, so no server undoes another's save. */
#include "bucket.h"
#include "core/base/sha256.h"
#include "core/cache/transaction.h"
#include "keeping.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <nettle/base16.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct key {
    char text[192];
};

static struct key cache_key(const char *name, const char *rest)
{
    struct key key = {"v1/"};
    uint8_t digest[DIGEST_BYTES];
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, strlen(name), (const uint8_t *)name);
    sha256_finish(&hash, digest);
    base16_encode_update(key.text + strlen(key.text), DIGEST_BYTES, digest);
    snprintf(key.text + strlen(key.text), sizeof key.text - strlen(key.text), "/%s", rest);
    return key;
}

static struct key manifest_key(const attn_cache *cache, const struct sequence_name *name)
{
    char rest[96] = "blocks/";
    if (name->id == BLOCK_ID)
        base16_encode_update(rest + strlen(rest), DIGEST_BYTES, name->digest);
    else
        snprintf(rest, sizeof rest, "heads/%" PRId64, name->id);
    return cache_key(cache->kept->name, rest);
}

static struct key segment_key(const attn_cache *cache, int64_t id, uint64_t segment)
{
    char rest[64];
    struct segment_name name = segment_name(segment);
    if (id == BLOCK_ID)
        snprintf(rest, sizeof rest, "pages/%s", name.text);
    else
        snprintf(rest, sizeof rest, "parts/%" PRId64 "/%s", id, name.text);
    return cache_key(cache->kept->name, rest);
}

/* One request's dealings with the bucket. Its error reaches the caller only through `conclude`,
 * since many a failure is an answer here. */
struct errand {
    struct storage *storage;
    struct control *control;
    attn_error error;
};

static attn_status conclude(const struct errand *errand, attn_status status, attn_error *error)
{
    if (status != ATTN_OK)
        *error = errand->error;
    return status;
}

static attn_status carry(struct errand *errand, struct transfer *transfer)
{
    return bucket_transfer(errand->storage->bucket, transfer, errand->control, &errand->error);
}

static uint64_t version_of(const char *etag)
{
    return *etag ? (checksum(etag, strlen(etag)) | 2) & ~(uint64_t)AHEAD : 0;
}

/* A small object in memory, with a NUL after it. */
struct object {
    char *data;
    size_t size;
    char etag[ETAG_BYTES];
};

static attn_status get(struct errand *errand, struct key key, bool optional, struct object *object)
{
    *object = (struct object){0};
    struct transfer transfer = {"GET", key.text, open_memstream(&object->data, &object->size),
                                .optional = optional};
    if (!transfer.body)
        return out_of_memory(&errand->error);
    attn_status status = carry(errand, &transfer);
    if (fclose(transfer.body) != 0 || !object->data)
        status = out_of_memory(&errand->error);
    if (status == ATTN_OK) {
        memcpy(object->etag, transfer.etag, ETAG_BYTES);
    } else {
        free(object->data);
        *object = (struct object){0};
    }
    return status;
}

static attn_status put(struct errand *errand, struct key key, const char *expect,
                       struct object *object)
{
    struct transfer transfer = {"PUT", key.text, fmemopen(object->data, object->size, "r"),
                                (int64_t)object->size, .expect = expect};
    if (!transfer.body)
        return out_of_memory(&errand->error);
    attn_status status = carry(errand, &transfer);
    fclose(transfer.body);
    memcpy(object->etag, transfer.etag, ETAG_BYTES);
    return status;
}

static attn_status delete_object(struct errand *errand, const char *key)
{
    attn_status status = carry(errand, &(struct transfer){"DELETE", .key = key});
    return status == ATTN_NOT_FOUND ? ATTN_OK : status;
}

struct clearing {
    struct errand *errand;
    struct key folder;
};

static attn_status delete_listed(void *context, const char *rest, attn_error *error)
{
    (void)error; /* it is the errand's */
    const struct clearing *clearing = context;
    char key[2 * sizeof(struct key)];
    snprintf(key, sizeof key, "%s%s", clearing->folder.text, rest);
    return delete_object(clearing->errand, key);
}

static attn_status delete_folder(struct errand *errand, struct key folder)
{
    return bucket_list(errand->storage->bucket, folder.text, false, delete_listed,
                       &(struct clearing){errand, folder}, errand->control, &errand->error);
}

/* ---- Caches ---- */

attn_status storage_adopt(struct storage *storage, const char *name, bool needed,
                          attn_cache **cache, double *ttl_s, struct control *control,
                          attn_error *error)
{
    struct errand errand = {storage, .control = control};
    struct object object;
    *cache = NULL;
    attn_status status = storage->bucket ? get(&errand, cache_key(name, "design"), !needed, &object)
                                         : ATTN_NOT_FOUND;
    if (status != ATTN_OK)
        return conclude(&errand, status == ATTN_NOT_FOUND || !needed ? ATTN_OK : status, error);
    char *text;
    *ttl_s = strtod(object.data, &text);
    double sequence_ttl_s = strtod(text, &text);
    struct cache_config *config;
    status = cache_config_from_text(text + (*text == '\n'), &config, &errand.error);
    free(object.data);
    if (status == ATTN_INVALID)
        return attn_fail(error, ATTN_DAMAGED, "name",
                         "cache '%s' in the store is damaged, or from a newer attnd: %.300s", name,
                         errand.error.message);
    TRY(conclude(&errand, status, error));
    status = cache_create(storage->page_pool, config, cache, error);
    free(config);
    TRY(status);
    (*cache)->sequence_ttl_s = sequence_ttl_s;
    return ATTN_OK;
}

static const char *design_in(const struct object *object)
{
    const char *line = strchr(object->data, '\n');
    return line ? line + 1 : "";
}

static attn_status push_design(struct errand *errand, const attn_cache *cache, bool optional)
{
    struct key key = cache_key(cache->kept->name, "design");
    struct object object;
    attn_status status = get(errand, key, optional, &object);
    if (status == ATTN_NOT_FOUND) {
        int size = asprintf(&object.data, "%.17g %.17g\n%s", (double)cache->kept->ttl_s,
                            (double)cache->sequence_ttl_s, cache->text);
        if (size < 0)
            return out_of_memory(&errand->error);
        object.size = (size_t)size;
        if ((status = put(errand, key, "", &object)) == ATTN_CONFLICT) {
            free(object.data);
            status = get(errand, key, false, &object);
        }
    }
    if (status == ATTN_OK && strcmp(design_in(&object), cache->text) != 0)
        status = attn_fail(&errand->error, ATTN_CONFLICT, "name",
                           "the store has cache '%s' with another geometry: %.300s",
                           cache->kept->name, design_in(&object));
    free(object.data);
    return status;
}

/* Manifests go before their segments, and the config last, so that what a failure leaves is whole.
 */
attn_status mirror_drop(const attn_cache *cache, struct control *control, attn_error *error)
{
    static const char *const folders[] = {"heads/", "blocks/", "parts/", "pages/"};
    struct errand errand = {cache->kept->storage, .control = control};
    struct object config;
    attn_status status = get(&errand, cache_key(cache->kept->name, "design"), false, &config);
    bool ours = status == ATTN_OK && strcmp(design_in(&config), cache->text) == 0;
    free(config.data);
    if (!ours)
        return conclude(&errand, status == ATTN_NOT_FOUND ? ATTN_OK : status, error);
    for (size_t i = 0; i < COUNT(folders); i++)
        TRY(conclude(&errand, delete_folder(&errand, cache_key(cache->kept->name, folders[i])),
                     error));
    return conclude(&errand, delete_object(&errand, cache_key(cache->kept->name, "design").text),
                    error);
}

/* ---- From the bucket ---- */

static attn_status free_row(const struct entry_row *row, attn_status status)
{
    free(row->manifest);
    return status;
}

static attn_status get_manifest(struct errand *errand, const attn_cache *cache,
                                const struct sequence_name *name, bool optional,
                                struct entry_row *row, char etag[ETAG_BYTES])
{
    struct object object;
    attn_status status = get(errand, manifest_key(cache, name), optional, &object);
    *row = (struct entry_row){cache_row_of(cache),
                              *name,
                              now_ns() + errand->storage->epoch_ns,
                              version_of(object.etag),
                              (struct manifest *)object.data,
                              object.size};
    if (etag)
        memcpy(etag, object.etag, ETAG_BYTES);
    if (status != ATTN_OK || (manifest_is_sound(row->manifest, row->size, cache) &&
                              memcmp(&row->manifest->name, name, sizeof *name) == 0))
        return status;
    bool foreign = manifest_is_whole(row->manifest, row->size);
    free(row->manifest);
    row->manifest = NULL;
    if (foreign)
        return attn_fail(&errand->error, ATTN_CONFLICT, "name",
                         "the store has cache '%s' with another geometry", cache->kept->name);
    report_damage(cache, name->id, "its manifest in the store fails its checksum", &errand->error);
    return ATTN_DAMAGED;
}

/* Whether the bucket's manifest is one that this server has seen, or has sent. */
static bool is_known(const struct cached_sequence *sequence, const struct entry_row *row)
{
    return row->version == (sequence->keeping.version & ~(uint64_t)AHEAD) ||
           (row->manifest && manifest_read_seal(row->manifest) == sequence->keeping.sent);
}

/* What the folder has is given up only once the later version is there. */
static attn_status catch_up(struct errand *errand, attn_cache *cache,
                            const struct cached_sequence *sequence, struct entry_row *row)
{
    bool shelved = sequence && sequence->keeping.shelved;
    if (shelved) {
        TRY(mirror_pull(cache, &sequence->name, false, errand->control, &errand->error));
        free(row->manifest);
        TRY(read_row(cache, &sequence->name, row, &errand->error));
    }
    return take_outline(cache, row, shelved, errand->control, &errand->error);
}

/* A sequence that has changed here stays as it is, and its next save meets the other version. */
attn_status mirror_refresh(attn_cache *cache, int64_t id, bool needed, struct control *control,
                           attn_error *error)
{
    struct errand errand = {cache->kept->storage, .control = control};
    struct cached_sequence *sequence = cache_find(cache, id);
    struct entry_row row;
    if (sequence && sequence->keeping.diverged)
        return ATTN_OK;
    attn_status status =
        get_manifest(&errand, cache, &(struct sequence_name){.id = id}, !needed, &row, NULL);
    if (status == ATTN_NOT_FOUND && sequence && !sequence->keeping.shelved && !sequence->resident)
        cache_remove(sequence); /* it was only in the bucket */
    /* A damaged one becomes known too, so that it can be deleted or replaced. */
    else if (sequence ? status == ATTN_OK && !is_known(sequence, &row)
                      : status == ATTN_OK || status == ATTN_DAMAGED)
        return free_row(&row, conclude(&errand, catch_up(&errand, cache, sequence, &row), error));
    bool harmless =
        status == ATTN_NOT_FOUND || status == ATTN_DAMAGED || (status == ATTN_BUSY && !needed);
    return free_row(&row, conclude(&errand, harmless ? ATTN_OK : status, error));
}

static attn_status nothing_more(struct transaction *transaction, void *context, attn_error *error)
{
    (void)transaction, (void)context, (void)error;
    return ATTN_OK;
}

struct discovery {
    attn_cache *cache;
    struct control *control;
};

static attn_status discover(void *context, const char *rest, attn_error *error)
{
    const struct discovery *discovery = context;
    struct update update = {strtoll(rest, NULL, 10), NEEDS_EXISTENCE, .may_be_new = true};
    return cache_find(discovery->cache, update.id)
               ? ATTN_OK
               : transact(discovery->cache, &update, 1, true, nothing_more, NULL,
                          discovery->control, error);
}

void storage_discover(attn_cache *cache, struct control *control)
{
    struct bucket *bucket = cache->kept->storage->bucket;
    if (bucket)
        bucket_list(bucket, cache_key(cache->kept->name, "heads/").text, true, discover,
                    &(struct discovery){cache, control}, control, &(attn_error){0});
}

/* It comes under a name of its own, so that nobody sees it half written. */
static attn_status download(struct errand *errand, struct key key, uint64_t segment)
{
    struct storage *storage = errand->storage;
    struct segment_file file = {0};
    int failure = segment_create(storage->folder, &file);
    if (failure)
        return storage_failure(failure, &errand->error);
    struct transfer transfer = {"GET", key.text, .body = fdopen(file.descriptor, "w")};
    attn_status status = transfer.body ? carry(errand, &transfer) : out_of_memory(&errand->error);
    if (status == ATTN_OK && (fflush(transfer.body) != 0 || fdatasync(file.descriptor) != 0 ||
                              renameat(storage->folder, segment_name(file.segment.number).text,
                                       storage->folder, segment_name(segment).text) != 0))
        status = storage_failure(errno, &errand->error);
    if (status != ATTN_OK)
        segment_remove(storage->folder, file.segment.number);
    if (transfer.body)
        fclose(transfer.body);
    else
        close(file.descriptor);
    storage->counters.downloads += status == ATTN_OK;
    return status;
}

/* With the turn. ATTN_NOT_FOUND if a segment has been removed meanwhile. */
static attn_status file_row(struct errand *errand, const struct entry_row *row,
                            const uint64_t *numbers, struct segment *segments)
{
    struct storage *storage = errand->storage;
    int64_t count = 0, bytes = 0;
    for (; numbers[count]; count++)
        bytes += index_has_segment(storage->index, numbers[count])
                     ? 0
                     : max64(segment_size(storage->folder, numbers[count]), 0);
    TRY(make_disk_room(storage, bytes, &errand->error));
    for (int64_t i = 0; i < count; i++)
        if ((segments[i] = (struct segment){numbers[i], segment_size(storage->folder, numbers[i])})
                .bytes < 0)
            return ATTN_NOT_FOUND;
    if (fsync(storage->folder) != 0)
        return storage_failure(errno, &errand->error);
    return index_revise(
        storage->index,
        &(struct revision){
            .segments = segments, .segment_count = count, .put = row, .put_count = 1},
        &errand->error);
}

static attn_status pull_row(struct errand *errand, const attn_cache *cache,
                            const struct entry_row *row, bool again)
{
    struct storage *storage = errand->storage;
    uint64_t *numbers = manifest_segments(row->manifest);
    struct segment *segments = malloc(((size_t)row->manifest->pages + 1) * sizeof *segments);
    attn_status status = numbers && segments ? ATTN_OK : out_of_memory(&errand->error);
    for (size_t i = 0; status == ATTN_OK && numbers[i]; i++)
        if (again || segment_size(storage->folder, numbers[i]) < 0)
            status = download(errand, segment_key(cache, row->name.id, numbers[i]), numbers[i]);
    turn_take(storage, &(struct control){0}, &errand->error);
    if (status == ATTN_OK)
        status = cache->kept->dropped ? ATTN_NOT_FOUND : file_row(errand, row, numbers, segments);
    for (size_t i = 0; status != ATTN_OK && numbers && numbers[i]; i++)
        if (!index_may_have_segment(storage->index, numbers[i]))
            segment_remove(storage->folder, numbers[i]);
    turn_give(storage);
    free(numbers);
    free(segments);
    return status;
}

/* A segment goes missing if another server saves the sequence meanwhile. */
attn_status mirror_pull(attn_cache *cache, const struct sequence_name *name, bool again,
                        struct control *control, attn_error *error)
{
    enum { TRIES = 3 };
    struct errand errand = {cache->kept->storage, .control = control};
    for (int tries = 0; tries < TRIES; tries++) {
        struct entry_row row;
        attn_status status = get_manifest(&errand, cache, name, name->id == BLOCK_ID, &row, NULL);
        if (status == ATTN_NOT_FOUND)
            return attn_fail(error, status, NULL, "sequence %" PRId64 " is no longer in the store",
                             name->id);
        TRY(conclude(&errand, status, error));
        status = pull_row(&errand, cache, &row, again);
        free(row.manifest);
        if (status != ATTN_NOT_FOUND)
            return conclude(&errand, status, error);
    }
    report_damage(cache, name->id, "the store lacks some of its pages", error);
    return ATTN_DAMAGED;
}

/* ---- To the bucket ---- */

static attn_status upload(struct errand *errand, struct key key, uint64_t segment)
{
    struct storage *storage = errand->storage;
    int descriptor = openat(storage->folder, segment_name(segment).text, O_RDONLY | O_CLOEXEC);
    struct transfer transfer = {"PUT", key.text, descriptor < 0 ? NULL : fdopen(descriptor, "r"),
                                .size = segment_size(storage->folder, segment)};
    if (!transfer.body) {
        attn_fail(&errand->error, ATTN_BUSY, NULL, "pages/%s cannot be read: %s",
                  segment_name(segment).text, strerror(errno));
        close(descriptor);
        return ATTN_BUSY;
    }
    attn_status status = carry(errand, &transfer);
    fclose(transfer.body);
    storage->counters.uploads += status == ATTN_OK;
    return status;
}

static bool is_among(uint64_t segment, const uint64_t *segments)
{
    while (segments && *segments && *segments < segment)
        segments++;
    return segments && *segments == segment;
}

/* `old` is what the bucket has, if anything, and `expect` its ETag. Leaves the new version in
 * `row`. */
static attn_status push_row(struct errand *errand, const attn_cache *cache, struct entry_row *row,
                            const struct manifest *old, const char *expect)
{
    int64_t id = row->name.id;
    uint64_t *segments = manifest_segments(row->manifest),
             *there = old ? manifest_segments(old) : NULL;
    attn_status status = segments ? ATTN_OK : out_of_memory(&errand->error);
    for (size_t i = 0; status == ATTN_OK && segments[i]; i++) {
        struct key key = segment_key(cache, id, segments[i]);
        status = is_among(segments[i], there) ? ATTN_OK
                 : id == BLOCK_ID ? carry(errand, &(struct transfer){"HEAD", .key = key.text})
                                  : ATTN_NOT_FOUND;
        if (status == ATTN_NOT_FOUND)
            status = upload(errand, key, segments[i]);
    }
    struct object object = {(char *)row->manifest, .size = row->size};
    if (status == ATTN_OK)
        status = put(errand, manifest_key(cache, &row->name), expect, &object);
    row->version = version_of(object.etag);
    struct errand tidying = *errand;
    for (size_t i = 0; status == ATTN_OK && there && there[i]; i++)
        if (!is_among(there[i], segments) &&
            delete_object(&tidying, segment_key(cache, id, there[i]).text) != ATTN_OK)
            break;
    free(segments);
    free(there);
    return status;
}

static attn_status push_sequence(struct errand *errand, struct cached_sequence *sequence,
                                 struct entry_row *row)
{
    const attn_cache *cache = sequence->cache;
    struct entry_row old;
    char etag[ETAG_BYTES];
    TRY(push_design(errand, cache, false));
    attn_status status = get_manifest(errand, cache, &row->name, false, &old, etag);
    if (status == ATTN_OK &&
        manifest_read_seal(old.manifest) == manifest_read_seal(row->manifest)) {
        row->version = old.version;
    } else if (status == ATTN_OK && !is_known(sequence, &old)) {
        status = ATTN_CONFLICT;
    } else if (status == ATTN_OK || status == ATTN_NOT_FOUND || status == ATTN_DAMAGED) {
        sequence->keeping.version = old.version | AHEAD;
        sequence->keeping.sent = manifest_read_seal(row->manifest);
        status = push_row(errand, cache, row, old.manifest, etag);
    }
    free(old.manifest);
    if (status == ATTN_CONFLICT)
        return attn_fail(
            &errand->error, status, NULL,
            "another server has saved sequence %" PRId64
            " meanwhile; fork this server's version to keep it, or delete it to get the other",
            row->name.id);
    TRY(status);
    sequence->keeping.version = row->version;
    sequence->keeping.diverged = false;
    turn_take(errand->storage, &(struct control){0}, &errand->error);
    status = cache->kept->dropped
                 ? ATTN_OK
                 : index_revise(errand->storage->index,
                                &(struct revision){.put = row, .put_count = 1}, &errand->error);
    turn_give(errand->storage);
    return status;
}

attn_status mirror_push(struct cached_sequence *sequence, struct control *control,
                        attn_error *error)
{
    struct errand errand = {sequence->cache->kept->storage, .control = control};
    struct entry_row row;
    TRY(read_row(sequence->cache, &sequence->name, &row, error));
    attn_status status = push_sequence(&errand, sequence, &row);
    free(row.manifest);
    return conclude(&errand, status, error);
}

/* A version that this server has never seen stays. */
attn_status mirror_erase(const struct cached_sequence *sequence, struct control *control,
                         attn_error *error)
{
    const attn_cache *cache = sequence->cache;
    struct errand errand = {cache->kept->storage, .control = control};
    struct entry_row row;
    char etag[ETAG_BYTES];
    attn_status status = get_manifest(&errand, cache, &sequence->name, false, &row, etag);
    if (status == ATTN_OK || status == ATTN_DAMAGED)
        status =
            is_known(sequence, &row)
                ? carry(&errand, &(struct transfer){"DELETE", manifest_key(cache, &row.name).text,
                                                    .expect = etag})
                : ATTN_CONFLICT;
    /* Only its own segments, since another server may be saving the id anew. */
    uint64_t *segments = status == ATTN_OK && row.manifest ? manifest_segments(row.manifest) : NULL;
    for (size_t i = 0; segments && segments[i]; i++)
        if (delete_object(&errand, segment_key(cache, row.name.id, segments[i]).text) != ATTN_OK)
            break;
    free(segments);
    return free_row(&row,
                    conclude(&errand,
                             status == ATTN_NOT_FOUND || status == ATTN_CONFLICT ? ATTN_OK : status,
                             error));
}

static attn_status push_block(struct errand *errand, const attn_cache *cache,
                              const struct sequence_name *name)
{
    struct key key = manifest_key(cache, name);
    struct entry_row row;
    attn_status status = carry(errand, &(struct transfer){"HEAD", key.text, .optional = true});
    if (status != ATTN_NOT_FOUND)
        return status;
    TRY(read_row(cache, name, &row, &errand->error));
    status = push_row(errand, cache, &row, NULL, NULL);
    free(row.manifest);
    return status;
}

void storage_share_prefix(attn_cache *cache, const struct prompt *prompt, struct control *control)
{
    struct errand errand = {cache->kept->storage, .control = control};
    struct sequence_name *names = NULL;
    if (!errand.storage->bucket || prompt->count < KEY_TILE ||
        turn_take(errand.storage, control, &errand.error) != ATTN_OK)
        return;
    attn_status status;
    while ((status = write_unsaved(errand.storage, INT64_MIN, &errand.error)) == ATTN_OK &&
           control_proceed(control, now_ns()))
        continue;
    turn_give(errand.storage);
    if (status == ATTN_NOT_FOUND)
        status = push_design(&errand, cache, true);
    if (status == ATTN_OK)
        status = prompt_names(cache, prompt, &names, &errand.error);
    for (int64_t i = 0; status == ATTN_OK && i < prompt->count / KEY_TILE; i++)
        status = push_block(&errand, cache, &names[i]);
    if (status != ATTN_OK &&
        status != ATTN_NOT_FOUND) /* which means that the rest has been evicted */
        storage_complain(errand.storage, &errand.error);
    free(names);
}
