/* Writes sequences and blocks to the folder.
 *
 * It works on snapshots that share their pages, so requests go on meanwhile. Only pages that have
 * no place yet are written. One change of the index then makes the whole batch count. */
#ifndef STORAGE_WRITE_H
#define STORAGE_WRITE_H

#include "folder.h"

enum { BATCH_ENTRIES = 256 };

struct batch {
    struct cached_sequence *snapshots[BATCH_ENTRIES];
    int count;
};

/* Writes a sequence now, with its record. It needs an exclusive lock. */
attn_status folder_store(struct cached_sequence *sequence, struct control *control,
                         attn_error *error);

/* Version 1 wrote whole pages. At start-up, this writes its sequences' last pages again, without
 * their stale rows. What fails is logged, and is tried again next time. */
void rewrite_last_pages(struct folder *folder);

/* The rest need the writer lock. */

/* Adds a snapshot, and marks the original as clean. It needs the LRU's mutex, and for a sequence
 * its lock. False if there is no room. */
bool batch_add(struct batch *batch, struct cached_sequence *sequence);

/* Writes and empties the batch. If that fails, the originals are dirty again. */
attn_status batch_write(struct folder *folder, struct batch *batch, attn_error *error);

/* Writes one batch of the dirty blocks, and of the idle sequences that have been dirty since
 * `before_ns`. ATTN_NOT_FOUND if there were none. */
attn_status write_dirty(struct folder *folder, int64_t before_ns, attn_error *error);

/* The same, for one quota's caches. */
attn_status write_dirty_of(struct folder *folder, const struct quota *quota, int64_t before_ns,
                           attn_error *error);

#endif
