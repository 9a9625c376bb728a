/* Deletes from the bucket what nothing names any more, and what has expired. Any number of replicas
 * may sweep at once. Each object is listed before its pointer and its head are read, and the
 * invariants in bucket.h then say whether it is garbage for good. */
#ifndef STORAGE_SWEEP_H
#define STORAGE_SWEEP_H

#include "bucket.h"

/* Each asks for another sweep if it has to leave something for later. */
attn_status sweep_bucket(struct bucket_io *io);

/* These are for whoever has just made the garbage, and let nothing expire. */
void sweep_cache(struct bucket_io *io, const struct remote_cache *remote);
void sweep_sequence(struct bucket_io *io, const struct remote_cache *remote, int64_t id);

#endif
