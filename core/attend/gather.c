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
    struct key_transforms transforms = gather->prefetching.rows[KEYS].transforms;
    if (slot >= 0 && transforms.layout)
        prefetch_line((uintptr_t)transforms.keys, TO_L2);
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

/* Rows of mixed pages have no dtype in common, so they are widened to f32. */
static struct rows gathered(const struct gather *gather, enum side side, int count)
{
    struct rows rows = gather->copying.rows[side];
    if (gather->problem->source.mixed)
        return plain_rows(gather->buffers[side], padded(rows.width) * (ptrdiff_t)sizeof(float),
                          ATTN_F32, count, rows.width);
    rows.data = gather->buffers[side];
    rows.count = count;
    rows.transforms = (struct key_transforms){0};
    rows.scales = rows.scales ? gather->scales[side] : NULL;
    return rows;
}

/* Makes a page's key the group's next, unless it has another basis. */
static bool join_group(struct key_group *group, int count, struct key_transforms page, int slot)
{
    struct key_basis basis = key_basis_of(page, slot);
    if (count && !key_basis_equal(basis, group->basis, page.layout))
        return false;
    group->basis = basis;
    const uint16_t *centre = centre_of(page, slot);
    if (!centre)
        return true;
    if (!group->centre_count || group->centres[group->centre_count - 1].elements != centre)
        group->centres[group->centre_count++] = (struct centre){centre, 0};
    group->centres[group->centre_count - 1].keys |= UINT64_C(1) << count;
    return true;
}

static void copy_row(struct gather *gather, enum side side, int slot, ptrdiff_t to)
{
    struct rows from = gather->copying.rows[side];
    if (gather->problem->source.mixed) {
        from.transforms = (struct key_transforms){0};
        gather->ops->decode((float *)gather->buffers[side] + to * padded(from.width), &from, slot);
        return;
    }
    memcpy(gather->buffers[side] + to * from.stride, from.data + slot * from.stride,
           (size_t)from.stride);
    if (from.scales)
        gather->scales[side][to] = from.scales[slot];
}

bool gather_next(struct gather *gather, struct rows *keys, struct rows *values,
                 struct key_group *group)
{
    struct picker *picker = &gather->copying;
    int count = 0;
    group->basis = (struct key_basis){0};
    group->centre_count = 0;
    for (int slot; count < KEY_TILE && (slot = pick(gather, picker)) >= 0; count++) {
        if (picker->rows[KEYS].transforms.layout &&
            !join_group(group, count, picker->rows[KEYS].transforms, slot)) {
            picker->left |= UINT64_C(1) << slot; /* for the next tile */
            break;
        }
        prefetch_key(gather);
        copy_row(gather, KEYS, slot, count);
        copy_row(gather, VALUES, slot, count);
    }
    group->keys = low_bits(count);
    *keys = gathered(gather, KEYS, count);
    *values = gathered(gather, VALUES, count);
    return count > 0;
}
