/* The data directory: an index, and the segments that hold pages. It knows nothing of the bucket.
 *
 * Invariants:
 *  - A segment is synced before the index names it, and pages are erased only after the index has
 *    stopped naming them. So a crash at any moment leaves each sequence as it once was.
 *  - A page's place holds that page's own tokens and zeros, and the index names that place.
 *  - Only the holder of the writer lock changes the index or a segment. It never waits for a
 *    sequence lock. Reading needs no lock but the sequence's, whose row keeps its pages in place.
 *  - A cache that is in the LRU or the cache table stays alive while the writer lock is held. */
#ifndef STORAGE_FOLDER_H
#define STORAGE_FOLDER_H

#include "index.h"
#include "storage/base/cache_table.h"
#include "storage/base/common.h"
#include "usage.h"

#define INDEX_FILE "index.sqlite"

/* An unpacked backup has this file, with the size of the index, until it is first opened. */
#define BACKUP_MARKER "attnd-backup"

struct folder {
    struct cache_manager *manager;
    struct storage_counters *counters;
    struct cache_table caches;
    int root, pages; /* descriptors of the data directory, and of its segments' folder */
    struct index *index;
    int64_t limit, segment_bytes;
    struct io_lock writer;
    struct usage usage;
    int backups; /* that are being read, so that nothing may be erased; `writer` guards it */
    _Atomic int64_t
        erasures;    /* of pages or segments, so that a reader can tell that it raced one */
    bool unscrubbed; /* some segment may have dead pages; the LRU's mutex guards it */
};

/* `limit` is in bytes, or 0. Call folder_close afterwards, whatever it returns. */
attn_status folder_open(struct folder *folder, const char *path, int64_t limit,
                        struct cache_manager *manager, struct storage_counters *counters,
                        attn_error *error);
void folder_close(struct folder *folder);

/* Makes a cache the folder's, from a row of the index or a new one with key 0. If this fails, it
 * destroys the cache. */
attn_status folder_attach(struct folder *folder, attn_cache *cache, const struct cache_row *row,
                          struct bucket *bucket, attn_error *error);

/* Before the cache is destroyed. */
void folder_detach(attn_cache *cache);

/* Stores the cache's times to live, and this record in place of its present one. */
attn_status folder_define(attn_cache *cache, const struct cache_record *record, attn_error *error);

/* Each deletes all that the folder has of it. */
attn_status folder_drop(attn_cache *cache, struct control *control, attn_error *error);
attn_status folder_erase(attn_cache *cache, const struct sequence_name *name,
                         struct control *control, attn_error *error);

/* Erases what was kept for a backup. */
void folder_end_backup(struct folder *folder);

/* Fills in the row of this name, and checks it. ATTN_NOT_FOUND if it is an evicted block, or its
 * cache has been deleted. Free its manifest. */
attn_status folder_read_row(const attn_cache *cache, const struct sequence_name *name,
                            struct entry_row *row, attn_error *error);

/* These need the writer lock. The second also removes the segments that are left unused. */
struct cache_row cache_row_of(const attn_cache *cache);
attn_status folder_revise(struct folder *folder, const struct revision *revision,
                          attn_error *error);

#endif
