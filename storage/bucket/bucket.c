#include "bucket.h"

#include "core/base/sha256.h"
#include "permissions.h"

#include <inttypes.h>
#include <nettle/base16.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DOWN_NS (5 * SECOND_NS)

static attn_status check_once(struct bucket_io *io)
{
    struct bucket *bucket = io->bucket;
    struct bucket_features features;
    if (bucket->checked)
        return ATTN_OK;
    TRY(io_lock_take(&bucket->check, io->control, &io->error));
    attn_status status = ATTN_OK;
    if (!bucket->checked &&
        (status = check_permissions(bucket->s3, io->patience != PATIENT, &features, io->control,
                                    &io->error)) == ATTN_OK) {
        bucket->deletes_conditionally = features.deletes_conditionally;
        bucket->has_version_1 = features.has_version_1;
        bucket->checked = true;
    }
    io_lock_release(&bucket->check);
    return status;
}

attn_status bucket_open(struct bucket *bucket, const char *url, struct cache_manager *manager,
                        struct storage_counters *counters, attn_error *error)
{
    *bucket = (struct bucket){.manager = manager,
                              .counters = counters,
                              .check = IO_LOCK(RANK_BUCKET_CHECK),
                              .mutex = MUTEX(RANK_LEAF),
                              .changed = PTHREAD_COND_INITIALIZER};
    TRY(s3_open(url, &bucket->s3, error));
    struct bucket_io io = {bucket, &(struct control){0}, .patience = BRIEF};
    attn_status status = check_once(&io);
    if (status != ATTN_BUSY)
        return conclude(status, &io.error, error);
    report_failure(counters, &io.error);
    return ATTN_OK;
}

void bucket_close(struct bucket *bucket)
{
    s3_close(bucket->s3);
}

bool bucket_is_down(const struct bucket *bucket)
{
    int64_t failed_ns = bucket->failed_ns;
    return failed_ns && now_ns() - failed_ns < DOWN_NS;
}

void bucket_want_sweep(struct bucket *bucket)
{
    mutex_lock(&bucket->mutex);
    bucket->sweep_wanted = true;
    pthread_cond_broadcast(&bucket->changed);
    mutex_unlock(&bucket->mutex);
}

/* ---- Requests ---- */

static attn_status note_outcome(struct bucket_io *io, attn_status status)
{
    if (status == ATTN_DENIED)
        status = io->error.status = ATTN_BUSY;
    if (status == ATTN_BUSY)
        io->bucket->failed_ns = now_ns();
    else if (status == ATTN_OK || status == ATTN_NOT_FOUND || status == ATTN_CONFLICT)
        io->bucket->failed_ns = 0;
    return status;
}

static attn_status prepare(struct bucket_io *io)
{
    if (io->patience == OPTIONAL && bucket_is_down(io->bucket))
        return attn_fail(&io->error, ATTN_BUSY, NULL, "the store has just failed");
    return io->bucket->checked ? ATTN_OK : note_outcome(io, check_once(io));
}

attn_status bucket_send(struct bucket_io *io, struct s3_request *request)
{
    TRY(prepare(io));
    request->brief = io->patience != PATIENT;
    return note_outcome(io, s3_send(io->bucket->s3, request, io->control, &io->error));
}

attn_status bucket_list(struct bucket_io *io, const char *prefix, s3_visitor *visit, void *context)
{
    TRY(prepare(io));
    return note_outcome(io, s3_list(io->bucket->s3, prefix, io->patience != PATIENT, visit, context,
                                    io->control, &io->error));
}

static uint64_t seal_of(const char *key, const struct object *object)
{
    return seeded_checksum(object->data, object->size, checksum(key, strlen(key)));
}

attn_status bucket_get(struct bucket_io *io, const char *key, struct object *object)
{
    struct s3_request request = {"GET", .key = key};
    attn_status status = bucket_send(io, &request);
    *object = request.object;
    TRY(status);
    if (object->size >= SEAL_BYTES) {
        object->size -= SEAL_BYTES;
        if (memcmp(object->data + object->size, &(uint64_t){seal_of(key, object)}, SEAL_BYTES) == 0)
            return ATTN_OK;
    }
    free(object->data);
    object->data = NULL;
    return attn_fail(&io->error, ATTN_DAMAGED, NULL, "%s in the store fails its checksum", key);
}

attn_status bucket_put(struct bucket_io *io, const char *key, const char *expect,
                       struct object *object)
{
    struct s3_request request = {
        "PUT", key, {object->data, .size = object->size + SEAL_BYTES}, .expect = expect};
    memcpy(object->data + object->size, &(uint64_t){seal_of(key, object)}, SEAL_BYTES);
    io->bucket->counters->bytes_uploaded += (int64_t)request.object.size;
    TRY(bucket_send(io, &request));
    memcpy(object->etag, request.object.etag, ETAG_BYTES);
    return ATTN_OK;
}

attn_status bucket_delete(struct bucket_io *io, const char *key)
{
    attn_status status = bucket_send(io, &(struct s3_request){"DELETE", .key = key});
    return status == ATTN_NOT_FOUND ? ATTN_OK : status;
}

attn_status too_contended(struct bucket_io *io)
{
    return attn_fail(&io->error, ATTN_BUSY, NULL,
                     "other servers keep changing this in the store; try again");
}

/* ---- Keys ---- */

struct key format_key(const char *format, ...)
{
    struct key key;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(key.text, sizeof key.text, format, arguments);
    va_end(arguments);
    return key;
}

struct hex_digest hex_digest(const uint8_t digest[DIGEST_BYTES])
{
    struct hex_digest hex = {0};
    base16_encode_update(hex.text, DIGEST_BYTES, digest);
    return hex;
}

struct hex_digest hash_name(const char *name)
{
    uint8_t digest[DIGEST_BYTES];
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, strlen(name), (const uint8_t *)name);
    sha256_finish(&hash, digest);
    return hex_digest(digest);
}

struct key data_key(const struct remote_cache *remote, const char *rest)
{
    return format_key("v2/data/%s/%016" PRIx64 "/%s", remote->name.text, remote->incarnation, rest);
}
