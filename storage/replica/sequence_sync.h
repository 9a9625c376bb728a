/* Brings what other replicas have done to a sequence into this one.
 *
 * A copy without changes follows the bucket, and is used only under a lease. A copy with changes is
 * never replaced, and stays usable while the bucket is down. It ends only with a deletion. */
#ifndef STORAGE_SEQUENCE_SYNC_H
#define STORAGE_SEQUENCE_SYNC_H

#include "cache_sync.h"
#include "history.h"

/* As a pager's `is_ready` and `load`, for a cache that has a bucket. */
bool replica_is_ready(const attn_cache *cache, const struct cached_sequence *sequence,
                      struct sequence_use use);
attn_status replica_load(attn_cache *cache, struct sequence_use use, struct control *control,
                         attn_error *error);

/* Under an exclusive lock: reads the head, and adds, replaces or removes the copy as that says.
 * With NEEDS_NOTHING it is no use of the sequence. Call head_free afterwards, whatever it returns.
 */
attn_status sequence_sync(struct bucket_io *io, attn_cache *cache, int64_t id, enum need need,
                          struct head *head);

/* Swaps in a head that shows a use at this time, unless it does already. */
attn_status record_use(struct bucket_io *io, const attn_cache *cache, struct head *head,
                       int64_t used_ns);

/* The 409 for a copy that has the flag DELETED_ELSEWHERE. */
attn_status deleted_elsewhere(const struct cached_sequence *sequence, attn_error *error);

#endif
