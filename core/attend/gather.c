#include "gather.h"

#include <string.h>

enum { KEYS_AHEAD = 12 }; /* enough lines in flight to keep memory busy */

/* The next key's place in the picker's rows, or -1. */
static inline int pick(const struct gather *gather, struct picker *picker)
{
    while (!picker->left) {
        if (picker->tile + 1 >= gather->end_tile)
            return -1;
        uint64_t chosen = selected_keys(gather->selection, gather->kv_head, ++picker->tile);
        picker->left = chosen == ALL_KEYS ? 0 : chosen;
        if (picker->left)
            problem_fetch(gather->problem, gather->batch, gather->kv_head,
                          (struct span){picker->tile * KEY_TILE, UNLIMITED}, NULL,
                          &picker->rows[KEYS], &picker->rows[VALUES]);
    }
    int slot = __builtin_ctzll(picker->left);
    picker->left &= picker->left - 1;
    return slot;
}

static void prefetch_key(struct gather *gather)
{
    int slot = pick(gather, &gather->prefetching);
    for (enum side side = KEYS; slot >= 0 && side <= VALUES; side++) {
        const struct rows *rows = &gather->prefetching.rows[side];
        for (ptrdiff_t at = 0; at < rows->stride; at += CACHE_LINE)
            prefetch_line((uintptr_t)(rows->data + slot * rows->stride + at), TO_L2);
        if (rows->scales)
            prefetch_line((uintptr_t)(rows->scales + slot), TO_L2);
    }
}

struct gather *gather_open(const struct run *run, int64_t batch, int64_t kv_head, struct span keys,
                           struct worker *worker)
{
    const struct problem *problem = run->problem;
    struct gather *gather = worker_scratch(worker, sizeof *gather);
    struct picker start = {.tile = keys.first / KEY_TILE - 1};
    size_t bytes = sizeof(float) * (KEY_TILE + 1) *
                   (size_t)padded((int)max64(problem->head_dim, problem->value_dim));
    *gather =
        (struct gather){problem,
                        run->backend->ops,
                        problem_key_selection(problem, batch),
                        batch,
                        kv_head,
                        keys.end / KEY_TILE,
                        start,
                        start,
                        .buffers = {worker_scratch(worker, bytes), worker_scratch(worker, bytes)}};
    for (int i = 0; i < KEYS_AHEAD; i++)
        prefetch_key(gather);
    return gather;
}

/* Rows of mixed pages have neither a dtype nor a centre in common, so they are decoded. */
static struct rows gathered(const struct gather *gather, enum side side, int count)
{
    struct rows rows = gather->copying.rows[side];
    if (gather->problem->source.mixed)
        return plain_rows(gather->buffers[side], padded(rows.width) * (ptrdiff_t)sizeof(float),
                          ATTN_F32, count, rows.width);
    rows.data = gather->buffers[side];
    rows.count = count;
    rows.scales = rows.scales ? gather->scales[side] : NULL;
    return rows;
}

bool gather_next(struct gather *gather, struct rows *keys, struct rows *values)
{
    const struct rows *from = gather->copying.rows;
    int count = 0;
    for (int slot; count < KEY_TILE && (slot = pick(gather, &gather->copying)) >= 0; count++) {
        prefetch_key(gather);
        for (enum side side = KEYS; side <= VALUES; side++) {
            ptrdiff_t bytes = from[side].stride;
            if (gather->problem->source.mixed) {
                gather->ops->decode((float *)gather->buffers[side] +
                                        (ptrdiff_t)count * padded(from[side].width),
                                    &from[side], slot);
                continue;
            }
            memcpy(gather->buffers[side] + count * bytes, from[side].data + slot * bytes,
                   (size_t)bytes);
            if (from[side].scales)
                gather->scales[side][count] = from[side].scales[slot];
        }
    }
    *keys = gathered(gather, KEYS, count);
    *values = gathered(gather, VALUES, count);
    return count > 0;
}
