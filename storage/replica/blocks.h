/* Shares published prefixes through the bucket. A block's name stands for its contents, so replicas
 * cannot disagree about one. It ends with its cache's incarnation. */
#ifndef STORAGE_BLOCKS_H
#define STORAGE_BLOCKS_H

#include "core/cache/prefixes.h"
#include "storage/base/state.h"

/* One that came from the bucket is used only under the cache's lease. */
bool block_is_ready(const struct cached_sequence *block);

/* As a pager's `load_block`, with a bucket or without. Whatever goes wrong is a miss. */
struct cached_sequence *load_block(attn_cache *cache, const struct sequence_name *name,
                                   struct control *control);

/* As storage_share_prefix. */
void share_prefix(attn_cache *cache, const struct prompt *prompt, struct control *control);

#endif
