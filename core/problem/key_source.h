/* Where the loop, the reference and the estimate get keys and values: from a request's tensors or
 * pages, or from a cache's. */
#ifndef ATTN_KEY_SOURCE_H
#define ATTN_KEY_SOURCE_H

#include "view.h"

enum side { KEYS, VALUES };

struct key_source {
    /* Gives `count` keys and values from `first` on. They lie within one tile, and begin it.
     * Where they are not equally spaced, it copies them into `room`; or without room, gives only as
     * many as are. */
    void (*fetch)(const void *context, int64_t batch, int64_t kv_head, int64_t first, int count,
                  char *room, struct rows rows[2]);
    /* If set, orders two sequences by a whole tile. They are equal just if it is the same memory.
     */
    int (*compare)(const void *context, int64_t a, int64_t b, int64_t tile);
    const void *context;
    attn_dtype dtypes[2]; /* by side */
    bool mixed;           /* see struct work */
    /* If set, gives the sketch of a tile that is full. */
    const char *(*sketch)(const void *context, int64_t batch, int64_t kv_head, int64_t tile);
    size_t room_bytes;
    const struct transform_layout *transforms; /* if its keys may have any */
    bool token_major;                          /* see problem_is_token_major */
};

#endif
