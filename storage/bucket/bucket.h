/* A bucket that replicas share. It knows nothing of the data directory. Its objects are:
 *
 *   v2/caches/NAME                        a pointer: the cache's config and present incarnation
 *   v2/data/NAME/INCARNATION/heads/ID     a head: a sequence's lengths, and its extents
 *   v2/data/NAME/INCARNATION/rows/ID/…    an extent: the rows of a run of its tokens
 *   v2/data/NAME/INCARNATION/blocks/HASH  the rows of 64 published tokens
 *
 * NAME is the SHA-256 of the cache's name. Each object ends in an XXH3 of itself and its key.
 *
 * Invariants:
 *  1. Pointers and heads change only by compare-and-swap, and never take an earlier value again.
 *     So a write that lands late either fails, or is what its writer last meant.
 *  2. Deletion swaps in a tombstone. An incarnation or a lineage that has ended never returns.
 *  3. An extent is uploaded for one generation of one head, before that head. A head names only its
 *     own extents and its predecessor's. So an extent that its own or a later generation does not
 *     name is garbage for good, whatever the clocks say.
 *  4. A pointer names an incarnation before anything is uploaded under it. */
#ifndef STORAGE_BUCKET_H
#define STORAGE_BUCKET_H

#include "s3.h"
#include "storage/base/common.h"
#include "storage/base/state.h"

struct bucket {
    struct s3 *s3;
    struct cache_manager *manager;
    struct storage_counters *counters;
    _Atomic int64_t failed_ns; /* of the last request, or 0 */

    struct io_lock check;
    atomic_bool checked; /* which sets the next two */
    bool deletes_conditionally, has_version_1;

    struct mutex mutex;
    pthread_cond_t changed;
    bool sweep_wanted; /* there may be garbage; the mutex guards it */
};

/* It fails if the bucket lacks something that we need, but not if it is merely down. Call
 * bucket_close afterwards, whatever it returns. */
attn_status bucket_open(struct bucket *bucket, const char *url, struct cache_manager *manager,
                        struct storage_counters *counters, attn_error *error);
void bucket_close(struct bucket *bucket);

/* Whether a request has failed in the last seconds, and none has succeeded since. */
bool bucket_is_down(const struct bucket *bucket);

void bucket_want_sweep(struct bucket *bucket);

enum patience {
    PATIENT,
    BRIEF,    /* see s3_request */
    OPTIONAL, /* brief, and not even tried while the bucket is down */
};

/* One task's requests. Many a failure is an answer here, so they have an error of their own. */
struct bucket_io {
    struct bucket *bucket;
    struct control *control;
    enum patience patience;
    attn_error error;
};

/* As s3_send and s3_list, but a refusal is ATTN_BUSY too. */
attn_status bucket_send(struct bucket_io *io, struct s3_request *request);
attn_status bucket_list(struct bucket_io *io, const char *prefix, s3_visitor *visit, void *context);

/* ATTN_DAMAGED if it fails its checksum; its ETag is then still set. Free its data on success. */
attn_status bucket_get(struct bucket_io *io, const char *key, struct object *object);

/* The data needs room for a checksum after its size. `expect` is as in s3_request. */
enum { SEAL_BYTES = sizeof(uint64_t) };
attn_status bucket_put(struct bucket_io *io, const char *key, const char *expect,
                       struct object *object);

/* An object that is gone already counts as deleted. */
attn_status bucket_delete(struct bucket_io *io, const char *key);

/* How often a compare-and-swap is tried, and the failure once that is used up. */
enum { SWAP_TRIES = 8 };
attn_status too_contended(struct bucket_io *io);

struct key {
    char text[sizeof((struct s3_entry *)0)->key];
};

struct key format_key(const char *format, ...) __attribute__((format(printf, 1, 2)));

struct hex_digest {
    char text[2 * DIGEST_BYTES + 1];
};

struct hex_digest hex_digest(const uint8_t digest[DIGEST_BYTES]);
struct hex_digest hash_name(const char *name);

/* One incarnation of a cache. */
struct remote_cache {
    struct hex_digest name;
    uint64_t incarnation;
    bool migrating; /* as in struct pointer */
};

/* The key of `rest` within it. */
struct key data_key(const struct remote_cache *remote, const char *rest);

#endif
