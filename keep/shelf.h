/* Keeps an engine's caches in a data folder, and perhaps in a bucket that other servers share.
 * docs/storage.md gives the guarantees. */
#ifndef KEEP_SHELF_H
#define KEEP_SHELF_H

#include "core/cache/prefixes.h"

struct shelf;

struct shelf_settings {
    const char *folder, *store_url; /* the second may be NULL */
    int64_t limit;                  /* bytes; 0: none */
};

struct shelf_counters {
    _Atomic int64_t spills, loads, bytes_written, bytes_read, evictions, damaged, failures, uploads,
        downloads;
};

/* Takes a cache that the folder holds. */
typedef attn_status cache_taker(void *context, const char *name, attn_cache *cache, double ttl_s,
                                attn_error *error);

/* Makes the shelf the store's keeper. Call shelf_close afterwards, whatever it returns. */
attn_status shelf_open(const struct shelf_settings *settings, struct store *store,
                       cache_taker *take, void *context, struct shelf **opened, attn_error *error);

/* Writes all that is unsaved, once no request is left. The caches are then destroyed, and it is
 * closed. */
attn_status shelf_finish(struct shelf *shelf, attn_error *error);
void shelf_close(struct shelf *shelf);

const struct shelf_counters *shelf_counters(const struct shelf *shelf);
int64_t shelf_bytes(const struct shelf *shelf);

/* A new cache must be attached before anyone uses it. */
attn_status shelf_attach(struct shelf *shelf, attn_cache *cache, const char *name, double ttl_s,
                         attn_error *error);

/* Writes the cache's design and times to live. */
attn_status shelf_define(attn_cache *cache, double ttl_s, attn_error *error);

/* Deletes all that is kept of the cache: here, or `everywhere`. */
attn_status shelf_drop(attn_cache *cache, bool everywhere, struct control *control,
                       attn_error *error);

attn_status shelf_save(attn_cache *cache, int64_t id, struct control *control, attn_error *error);

/* The rest do nothing without a bucket. */

/* Makes the cache that another server has put in the bucket, or gives NULL. Unless it is `needed`,
 * a bucket that does not answer counts as empty. */
attn_status shelf_adopt(struct shelf *shelf, const char *name, bool needed, attn_cache **cache,
                        double *ttl_s, struct control *control, attn_error *error);

/* Learns the lengths of the sequences that other servers have saved, as far as it can. */
void shelf_discover(attn_cache *cache, struct control *control);

/* Copies a published prefix to the bucket, as far as it can. */
void shelf_share_prefix(attn_cache *cache, const struct prompt *prompt, struct control *control);

#endif
