/* What a tile of queries sees: lengths, causal, windows and both masks, a key tile at a time. */
#ifndef ATTN_VISIBILITY_H
#define ATTN_VISIBILITY_H

#include "mask.h"

struct visibility {
    const struct problem *problem;
    int64_t summary_stride;
    int rows, bands;
    struct span any, all; /* what lengths, causal and the window leave to some row, to every row */
    struct span span[MAX_TILE_ROWS];
    const char *mask[MAX_TILE_ROWS];
    /* A band is a run of rows that share a row of the mask's summary and one of the block mask. */
    struct band {
        int end;
        const char *summary, *blocks;
    } band[MAX_TILE_ROWS];
};

void visibility_init(struct visibility *visibility, const struct problem *problem,
                     const struct view *summary, const int64_t *batches, const struct row_id *ids,
                     int rows);

/* The `enum content` of the key tile at `first`, quickly. It may claim too much, never too little.
 */
unsigned visibility_survey(const struct visibility *visibility, int64_t first);

/* Exactly which keys of that tile each row sees. */
void visibility_bits(const struct visibility *visibility, int64_t first, uint64_t visible[]);

/* How many keys of that tile come before the end of `any`. */
static inline int visibility_keys(const struct visibility *visibility, int64_t first)
{
    return (int)min64(visibility->any.end - first, KEY_TILE);
}

#endif
