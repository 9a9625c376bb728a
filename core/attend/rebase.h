/* Moves a tile of queries from one basis of keys to another; key_transform.h says what that is.
 *
 * The kernel's queries are multiplied by the basis' gains, and its output adds up values as that
 * basis stores them. So where the basis changes, the output so far is set aside with its transforms
 * undone, and the kernel begins again. Pages keep their basis unless the keys change. */
#ifndef ATTN_REBASE_H
#define ATTN_REBASE_H

#include "core/kernels/kernel.h"

struct rebased_tile {
    struct key_basis basis; /* the present one */
    bool stepped;           /* the kernel has output in it */
    bool set_aside;         /* the rest are in use */
    float *output;          /* [rows][padded(value_dim)], from the earlier bases */
    float max[MAX_TILE_ROWS], sum[MAX_TILE_ROWS]; /* the tile's, when that was last added to */
};

/* Points `queries` at f32 copies of themselves in `room`, which are multiplied by the gains. */
void rebase_queries(const char *queries[], attn_dtype dtype, int rows, const uint32_t *gains,
                    const struct transform_layout *layout, const struct row_ops *ops, float *room);

/* Adds `output`, as the kernel's end() wrote it, to what is set aside. A logit is a score times
 * `unit`. */
void rebase_set_aside(struct rebased_tile *rebased, const struct tile *tile, const float *output,
                      float unit, const struct transform_layout *layout, const struct row_ops *ops);

#endif
