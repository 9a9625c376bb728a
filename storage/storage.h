/* Keeps an engine's caches in a data folder, and perhaps in a bucket that other servers share.
 * docs/storage.md gives the guarantees. */
#ifndef STORAGE_STORAGE_H
#define STORAGE_STORAGE_H

#include "core/cache/prefixes.h"

struct storage;

struct storage_settings {
    const char *folder, *store_url; /* the second may be NULL */
    int64_t limit;                  /* bytes; 0: none */
};

struct storage_counters {
    _Atomic int64_t spills, loads, bytes_written, bytes_read, evictions, damaged, failures, uploads,
        downloads;
};

/* Takes a cache that the folder holds. */
typedef attn_status cache_taker(void *context, const char *name, attn_cache *cache, double ttl_s,
                                attn_error *error);

/* Makes the storage the store's keeper. Call storage_close afterwards, whatever it returns. */
attn_status storage_open(const struct storage_settings *settings, struct page_pool *page_pool,
                         cache_taker *take, void *context, struct storage **opened,
                         attn_error *error);

/* Writes all that is unsaved, once no request is left. The caches are then destroyed, and it is
 * closed. */
attn_status storage_finish(struct storage *storage, attn_error *error);
void storage_close(struct storage *storage);

const struct storage_counters *storage_counters(const struct storage *storage);
int64_t storage_bytes(const struct storage *storage);

/* A new cache must be attached before anyone uses it. */
attn_status storage_attach(struct storage *storage, attn_cache *cache, const char *name,
                           double ttl_s, attn_error *error);

/* Writes the cache's config and times to live. */
attn_status storage_define(attn_cache *cache, double ttl_s, attn_error *error);

/* Deletes all that is kept of the cache: here, or `everywhere`. */
attn_status storage_drop(attn_cache *cache, bool everywhere, struct control *control,
                         attn_error *error);

/* With `replace`, it takes the place of any version that another server has saved meanwhile. */
attn_status storage_save(attn_cache *cache, int64_t id, bool replace, struct control *control,
                         attn_error *error);

/* The rest do nothing without a bucket. */

/* Makes the cache that another server has put in the bucket, or gives NULL. Unless it is `needed`,
 * a bucket that does not answer counts as empty. */
attn_status storage_adopt(struct storage *storage, const char *name, bool needed,
                          attn_cache **cache, double *ttl_s, struct control *control,
                          attn_error *error);

/* Learns the lengths of the sequences that other servers have saved, as far as it can. */
void storage_discover(attn_cache *cache, struct control *control);

/* Copies a published prefix to the bucket, as far as it can. */
void storage_share_prefix(attn_cache *cache, const struct prompt *prompt, struct control *control);

#endif
