/* What a sketch has made of one sequence: the keys to be read, and an estimate of the others.
 *
 * Only a tile that every query of its key head sees whole, and without a bias, loses keys. So the
 * chosen ones need neither positions nor masks. */
#ifndef ATTN_KEY_SELECTION_H
#define ATTN_KEY_SELECTION_H

#include "core/kernels/kernel.h"

#define ALL_KEYS UINT64_MAX

struct key_selection {
    int64_t first_tile, tiles;
    int64_t rows, chunks; /* of one key head. Row r is query r / group, of its head r % group. */
    uint64_t *chosen;     /* [kv_heads][tiles]; NULL if the sequence is read in full */
    /* [kv_heads][chunks][rows][tail_width]. Each is an output that is not yet divided, padded; the
     * sum of its weights; and the logit whose weight is 1, which is the same in every chunk. */
    float *tails;
    _Atomic int64_t keys_skipped, tiles_scanned;
};

static inline int tail_width(int value_dim)
{
    return padded(value_dim) + CACHE_LINE / (int)sizeof(float);
}

/* `key selection` may be NULL. */
static inline uint64_t selected_keys(const struct key_selection *selection, int64_t kv_head,
                                     int64_t tile)
{
    return selection && tile >= selection->first_tile
               ? selection->chosen[kv_head * selection->tiles + tile - selection->first_tile]
               : ALL_KEYS;
}

static inline float *selection_tail(const struct key_selection *selection, int64_t kv_head,
                                    int64_t chunk, int64_t row, int value_dim)
{
    return selection->tails +
           ((kv_head * selection->chunks + chunk) * selection->rows + row) * tail_width(value_dim);
}

#endif
