/* Copies the keys that a key selection has chosen, and their values, together into tiles. */
#ifndef ATTN_GATHER_H
#define ATTN_GATHER_H

#include "core/problem/run.h"

/* Goes through the chosen keys of the tiles that are not read in full. */
struct picker {
    int64_t tile;
    uint64_t left;
    struct rows rows[2];
};

struct gather {
    const struct problem *problem;
    const struct row_ops *ops;
    const struct key_selection *selection;
    int64_t batch, kv_head, end_tile;
    struct picker copying, prefetching;
    char *buffers[2];
    uint16_t scales[2][KEY_TILE];
};

/* Takes its memory from the worker. The sequence must have a key selection. */
struct gather *gather_open(const struct run *run, int64_t batch, int64_t kv_head, struct span keys,
                           struct worker *worker);

/* Gives up to KEY_TILE keys and values, which form one group. False if none are left. */
bool gather_next(struct gather *gather, struct rows *keys, struct rows *values,
                 struct key_group *group);

#endif
