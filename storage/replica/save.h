/* Sends what this replica does to a sequence to the bucket. Both need an exclusive lock. */
#ifndef STORAGE_SAVE_H
#define STORAGE_SAVE_H

#include "storage/base/state.h"

/* As storage_save. */
attn_status replica_save(attn_cache *cache, int64_t id, bool replace, struct control *control,
                         attn_error *error);

/* The bucket's part of a pager's `erase`. */
attn_status replica_erase(struct cached_sequence *sequence, bool expired, struct control *control,
                          attn_error *error);

#endif
