/* Turns a bucket of version 1 into one of version 2, while it is in use. Version 1 had these
 * objects:
 *
 *   v1/NAME/design            the times to live, and on a second line the config
 *   v1/NAME/heads/ID          a sequence's manifest
 *   v1/NAME/parts/ID/SEGMENT  the segments that it names
 *   v1/NAME/blocks/DIGEST     a block's manifest
 *   v1/NAME/pages/SEGMENT     the segments that blocks name
 *
 * A cache first gets a pointer that says `migrating`. Each sequence is then converted when it is
 * first needed, or by the sweep, which at last clears that flag and deletes the old objects. No
 * step replaces an object of version 2, so any replica can repeat any of them. */
#ifndef STORAGE_MIGRATION_H
#define STORAGE_MIGRATION_H

#include "extent.h"
#include "pointer.h"

/* As pointer_get, head_get and download_block, but they also find what is still in version 1. */
attn_status pointer_find(struct bucket_io *io, struct hex_digest name, struct pointer *pointer);
attn_status head_find(struct bucket_io *io, const struct remote_cache *remote, attn_cache *cache,
                      int64_t id, struct head *head);
attn_status block_fetch(struct bucket_io *io, const struct remote_cache *remote, attn_cache *cache,
                        const struct sequence_name *name, struct cached_sequence **block);

/* Converts all that is left of one cache, or of all, and deletes it from version 1. */
attn_status migrate_cache(struct bucket_io *io, struct hex_digest name);
attn_status migrate_bucket(struct bucket_io *io);

#endif
