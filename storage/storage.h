/* Keeps an engine's caches in a data directory, and perhaps in a bucket that other servers share.
 * It is the engine's pager. docs/storage.md gives the guarantees. */
#ifndef STORAGE_STORAGE_H
#define STORAGE_STORAGE_H

#include "base/common.h"
#include "core/cache/prefixes.h"

struct storage;

struct storage_settings {
    const char *folder, *store_url; /* the second may be NULL */
    int64_t limit;                  /* bytes; 0: none */
};

/* Takes a cache that the folder holds. */
typedef attn_status cache_taker(void *context, const char *name, attn_cache *cache,
                                attn_error *error);

/* Call storage_close afterwards, whatever it returns. */
attn_status storage_open(const struct storage_settings *settings, struct cache_manager *manager,
                         cache_taker *take, void *context, struct storage **opened,
                         attn_error *error);

/* Stops its threads and writes all that is dirty, once no request is left. The caches are then
 * destroyed, and it is closed. */
attn_status storage_finish(struct storage *storage, attn_error *error);
void storage_close(struct storage *storage);

const struct storage_counters *storage_counters(const struct storage *storage);
struct folder *storage_folder(struct storage *storage);
int64_t storage_bytes(const struct storage *storage);

/* ---- Caches. Each is attached before anyone uses it, and detached before it is destroyed. ---- */

/* If this fails, it destroys the cache. */
attn_status storage_attach(struct storage *storage, attn_cache *cache, const char *name,
                           attn_error *error);
void storage_detach(attn_cache *cache);

/* Makes and attaches the cache that another server has put in the bucket, or gives NULL. Unless it
 * is `needed`, a bucket that does not answer counts as empty. */
attn_status storage_adopt(struct storage *storage, const char *name, bool needed,
                          attn_cache **cache, struct control *control, attn_error *error);

/* Sets and stores the cache's times to live. */
attn_status storage_define(attn_cache *cache, double ttl_s, double sequence_ttl_s,
                           struct control *control, attn_error *error);

attn_status storage_delete(attn_cache *cache, struct control *control, attn_error *error);

/* What storage knows of a cache's end. */
struct cache_life {
    bool ended;      /* it has been deleted or has expired, perhaps on another server */
    bool shared;     /* so only storage_expire can let it expire */
    double ttl_s;    /* which another server may have set */
    int64_t used_ns; /* by any server */
};

struct cache_life storage_life(const attn_cache *cache);

/* Before a request: learns of a deletion on another server, if it has not just asked or is told to
 * ask `now`. `used_ns` is this server's last use. */
void storage_check(struct storage *storage, attn_cache *cache, int64_t used_ns, bool now,
                   struct control *control);

/* For a cache that has been idle here for its time to live. It ends unless it is in use elsewhere.
 */
void storage_expire(attn_cache *cache, int64_t used_ns, struct control *control);

/* ---- Sequences and prefixes ---- */

/* With `replace`, it takes the place of any version that another server has saved meanwhile. */
attn_status storage_save(attn_cache *cache, int64_t id, bool replace, struct control *control,
                         attn_error *error);

/* Learns the lengths of the sequences that other servers have saved, as far as it can. */
void storage_discover(attn_cache *cache, struct control *control);

/* Copies a published prefix to any bucket, as far as it can. */
void storage_share_prefix(attn_cache *cache, const struct prompt *prompt, struct control *control);

#endif
