/* Moves rows between a sequence's pages and the bucket.
 *
 * An extent's object has the span of each track at the time. For each page of its tokens, and
 * within that for each track of its group that held the page, the packed slots follow. A block's
 * object is an extent of all tracks. Neither holds a row that was not asked for. */
#ifndef STORAGE_EXTENT_H
#define STORAGE_EXTENT_H

#include "head.h"

/* Fills in the spans and the extents of `next`, which has its generation. It keeps those of `base`
 * that end by `first_changed`, and uploads the rest. */
attn_status upload_sequence(struct bucket_io *io, const struct remote_cache *remote,
                            const struct cached_sequence *sequence, const struct head *base,
                            int64_t first_changed, struct head *next);

/* How many tokens at the start of a head are as they were in this generation of its lineage. */
int64_t tokens_unchanged_since(const struct head *head, uint32_t generation);

/* Gives pages to an outline of the head. Any that it has already stay. ATTN_NOT_FOUND if an extent
 * is missing, as after a later save. */
attn_status download_sequence(struct bucket_io *io, const struct remote_cache *remote,
                              const struct head *head, struct cached_sequence *outline);

/* The first gives ATTN_NOT_FOUND if the bucket lacks it. */
attn_status block_exists(struct bucket_io *io, const struct remote_cache *remote,
                         const struct sequence_name *name);
attn_status upload_block(struct bucket_io *io, const struct remote_cache *remote,
                         const struct cached_sequence *block);

/* Gives a block that is in no tree. */
attn_status download_block(struct bucket_io *io, const struct remote_cache *remote,
                           attn_cache *cache, const struct sequence_name *name,
                           struct cached_sequence **block);

#endif
