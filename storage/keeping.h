/* What the files of the storage share.
 *
 * One thread at a time has the turn to write: it alone adds or removes manifests and segments. It
 * never waits for a lock, so others may wait for the turn while they hold locks. Reading needs no
 * turn, since a locked sequence's manifest keeps its segments in place. */
#ifndef KEEP_KEEPING_H
#define KEEP_KEEPING_H

#include "core/cache/eviction.h"
#include "index.h"
#include "storage.h"

/* A version is the checksum of an ETag. Its lowest bit says that the folder holds later changes. */
enum { AHEAD = 1 };

struct storage {
    struct keeper keeper; /* first */
    struct page_pool *page_pool;
    int root, folder; /* descriptors of the data folder, and of its segments */
    struct index *index;
    struct bucket *bucket; /* or NULL */
    int64_t limit, segment_bytes;
    int64_t epoch_ns; /* from the monotonic clock to the calendar's */
    struct storage_counters counters;

    pthread_mutex_t mutex; /* guards the rest */
    pthread_cond_t changed;
    bool turn_taken, running;
    int waiting; /* for the turn */
    int64_t last_key, complained_ns;
    void *by_key; /* a tsearch tree of kept_caches */
    pthread_t thread;
};

struct kept_cache {
    int64_t key; /* in the index; first */
    struct storage *storage;
    attn_cache *cache;
    _Atomic double ttl_s;
    atomic_bool dropped; /* nothing more is written of it */
    char name[];
};

static inline struct cache_row cache_row_of(const attn_cache *cache)
{
    return (struct cache_row){cache->kept->key, cache->kept->name, cache->text, cache->kept->ttl_s,
                              cache->sequence_ttl_s};
}

/* storage.c */
attn_status turn_take(struct storage *storage, struct control *control, attn_error *error);
void turn_give(struct storage *storage);
attn_cache *storage_find(struct storage *storage, int64_t key); /* valid for the turn */

/* Counts and logs a failure that no request will report. */
void storage_complain(struct storage *storage, const attn_error *error);

/* writing.c. These need the turn. */
enum { BATCH_ENTRIES = 256 };

struct batch {
    struct cached_sequence *copies[BATCH_ENTRIES];
    int count;
};

/* Adds a copy, and marks the original as saved. It needs the residents' lock, and for a sequence a
 * lock. False if there is no room. */
bool batch_add(struct batch *batch, struct cached_sequence *sequence);

/* Writes and empties the batch. If that fails, the originals are unsaved again. */
attn_status batch_write(struct storage *storage, struct batch *batch, attn_error *error);

/* Writes one batch of the blocks that are unsaved, and the idle sequences that have been so since
 * `before_ns`. ATTN_NOT_FOUND if there were none. */
attn_status write_unsaved(struct storage *storage, int64_t before_ns, attn_error *error);

/* room.c */
attn_status keeper_spill(struct keeper *keeper, struct control *control, attn_error *error);
attn_status keeper_admit(struct keeper *keeper, struct control *control, attn_error *error);
attn_status make_disk_room(struct storage *storage, int64_t bytes,
                           attn_error *error); /* needs the turn */

/* reading.c */
attn_status keeper_recall(attn_cache *cache, int64_t id, enum need need, bool may_be_new,
                          struct control *control, attn_error *error);
struct cached_sequence *keeper_recall_block(attn_cache *cache, const struct sequence_name *name,
                                            struct control *control);

/* Fills in the row of this name, and checks it. ATTN_NOT_FOUND if there is none. Free its manifest.
 */
attn_status read_row(const attn_cache *cache, const struct sequence_name *name,
                     struct entry_row *row, attn_error *error);
void report_damage(const attn_cache *cache, int64_t id, const char *cause, attn_error *error);

/* Removes a row. It takes the turn. */
attn_status erase_row(const attn_cache *cache, const struct sequence_name *name,
                      struct control *control, attn_error *error);

/* Makes the sequence that a row describes known, and not resident. It replaces any that there is.
 */
attn_status take_outline(attn_cache *cache, const struct entry_row *row, bool shelved,
                         struct control *control, attn_error *error);

/* mirror.c. Those on a sequence need an exclusive lock. */
attn_status mirror_refresh(attn_cache *cache, int64_t id, bool needed, struct control *control,
                           attn_error *error);

/* Copies a manifest and its segments to the folder; `again` even those that are there. */
attn_status mirror_pull(attn_cache *cache, const struct sequence_name *name, bool again,
                        struct control *control, attn_error *error);
attn_status mirror_push(struct cached_sequence *sequence, struct control *control,
                        attn_error *error);
attn_status mirror_erase(const struct cached_sequence *sequence, struct control *control,
                         attn_error *error);
attn_status mirror_drop(const attn_cache *cache, struct control *control, attn_error *error);

#endif
