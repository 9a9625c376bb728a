/* Where the loop, the reference and the estimate get keys and values: from a request's tensors, or
 * from a cache's pages. */
#ifndef ATTN_KEY_SOURCE_H
#define ATTN_KEY_SOURCE_H

#include "view.h"

enum side { KEYS, VALUES };

struct key_source {
    /* Gives `count` keys and values from `first` on. They lie within one tile, and begin it. */
    void (*fetch)(const void *context, int64_t batch, int64_t kv_head, int64_t first, int count,
                  struct rows rows[2]);
    /* If set, gives the same for two sequences just where their tiles are the same memory. */
    const void *(*identify)(const void *context, int64_t batch, int64_t tile);
    const void *context;
    attn_dtype dtypes[2]; /* by side */
    bool mixed;           /* see struct work */
    /* If set, gives the sketch of a tile that is full. */
    const char *(*sketch)(const void *context, int64_t batch, int64_t kv_head, int64_t tile);
};

#endif
