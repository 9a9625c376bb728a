#include "single_centre.h"

#include "formats/int8.h"

#include <string.h>

/* Padding may hold anything, so a key is left out if most others have a scale sixteen times
 * smaller. */
static void mean_of_page(const struct row_ops *ops, const struct rows *keys, float *mean)
{
    enum { FOUR_EXPONENTS = 4 << 7 };
    _Alignas(CACHE_LINE) float key[ATTN_MAX_HEAD_DIM];
    int count = 0;
    memset(mean, 0, sizeof *mean * (size_t)keys->width);
    for (int j = 0; j < KEY_TILE; j++) {
        int smaller = 0;
        for (int i = 0; i < KEY_TILE; i++)
            smaller += keys->scales[i] + FOUR_EXPONENTS < keys->scales[j];
        if (smaller > KEY_TILE / 2)
            continue;
        ops->decode(key, keys, j);
        for (int d = 0; d < keys->width; d++)
            mean[d] += key[d];
        count++;
    }
    for (int d = 0; d < keys->width; d++)
        mean[d] /= (float)count;
}

/* The centre is the mean of the page before, or else the page's first key. A key is stored less the
 * centre, unless that is longer. */
const float *single_centre_next(const struct row_ops *ops, const struct rows *page,
                                const struct rows *before, const float *key, float *room)
{
    char *centre = (char *)centre_at(page->transforms, 0);
    int slot = page->count, width = page->width;
    if (slot == 0 && before)
        mean_of_page(ops, before, room);
    if (slot == 0 && !ops->store(centre, ATTN_BF16, before ? room : key, 1, padded(width)))
        memset(centre, 0, centre_bytes(page->transforms.layout));
    ops->to_f32(room, centre, ATTN_BF16, width);
    for (int d = 0; d < width; d++)
        room[d] = key[d] - room[d];
    bool shorter = dot_product(room, room, width) < dot_product(key, key, width);
    uint64_t *keys = page->transforms.keys;
    *keys = (slot ? *keys & low_bits(slot) : 0) | (uint64_t)shorter << slot;
    return shorter ? room : key;
}
