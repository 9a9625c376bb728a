/* Checks sequences against the bucket when no request is asking for them. */
#ifndef STORAGE_REFRESH_H
#define STORAGE_REFRESH_H

#include "storage/bucket/bucket.h"

/* Extends a sequence's lease. Unless its head has changed, it takes no lock on the sequence, so
 * decode steps go on. */
attn_status refresh_sequence(struct bucket_io *io, attn_cache *cache, int64_t id);

/* Follows the heads that have changed, by a listing. With `discovers`, it also learns of the
 * sequences that this replica lacks. */
attn_status refresh_cache(struct bucket_io *io, attn_cache *cache, bool discovers);

#endif
