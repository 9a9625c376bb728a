/* The transforms that fit real keys into a few bits, and how to undo them.
 *
 * A fixed rotation spreads large channels over all others. Queries are rotated alike, so it is
 * never undone. The other two transforms belong to one page, which lists the keys that use each:
 *
 *   a centre   is an offset that keys share. It is subtracted before they are quantised.
 *   gains      are a power of two for each channel, as the channels were before the rotation.
 *              What the centre leaves is divided by them.
 *
 * So key = centre + G row, where G is the gains, seen through the rotation. G is symmetric, and so
 * query . key = query . centre + (G query) . row. Kernels thus read the rows as they lie.
 *
 * Data directories and exports hold this form, which docs/caches.md defines:
 *
 *   keys      [centres + gains] u64    bit j is set if key j uses that centre, or those gains
 *   centres   [centres][padded(width)] finite bf16
 *   gains     [gains][gain_bits][padded(width) / 32] u32, each with one bit of 32 exponents */
#ifndef ATTN_KEY_TRANSFORM_H
#define ATTN_KEY_TRANSFORM_H

#include "core/base/base.h"

enum {
    KEY_TILE = 64, /* so that the keys which one query sees in a tile fit one word */
    PAD = 32,      /* rows in scratch memory are padded to a multiple of this many elements */
    MOST_CENTRES = 2,
    MOST_GAINS = 2,
    NONE = -1, /* as the number of a centre, or of gains */
};

static inline int padded(int width)
{
    return (width + PAD - 1) / PAD * PAD;
}

struct transform_layout {
    int centres, gains; /* that a page has room for */
    int gain_bits, width;
    bool rotated;
    bool of_values; /* the values are the keys' first channels, and so share their transforms */
};

/* Those of one head of one page. Both are NULL if it can have none. */
struct key_transforms {
    const struct transform_layout *layout;
    uint64_t *keys;
};

static inline size_t centre_bytes(const struct transform_layout *layout)
{
    return sizeof(uint16_t) * (size_t)padded(layout->width);
}

static inline size_t gains_bytes(const struct transform_layout *layout)
{
    return (size_t)(layout->gain_bits * padded(layout->width) / 8);
}

static inline size_t transforms_bytes(const struct transform_layout *layout)
{
    return (size_t)layout->centres * (sizeof(uint64_t) + centre_bytes(layout)) +
           (size_t)layout->gains * (sizeof(uint64_t) + gains_bytes(layout));
}

/* These give NULL for NONE. */
static inline uint16_t *centre_at(struct key_transforms page, int number)
{
    uint16_t *first = (uint16_t *)(page.keys + page.layout->centres + page.layout->gains);
    return number == NONE ? NULL : first + (ptrdiff_t)number * padded(page.layout->width);
}

static inline uint32_t *gains_at(struct key_transforms page, int number)
{
    char *first = (char *)centre_at(page, page.layout->centres);
    return number == NONE ? NULL : (uint32_t *)(first + (size_t)number * gains_bytes(page.layout));
}

static inline uint64_t *keys_with_gains(struct key_transforms page)
{
    return page.keys + page.layout->centres;
}

/* The first of `count` sets of keys that holds key j, or NONE. */
static inline int set_of(const uint64_t sets[], int count, ptrdiff_t j)
{
    for (int i = 0; i < count; i++)
        if (sets[i] >> j & 1)
            return i;
    return NONE;
}

/* Key j's, or NULL. */
static inline const uint16_t *centre_of(struct key_transforms page, ptrdiff_t j)
{
    return page.layout ? centre_at(page, set_of(page.keys, page.layout->centres, j)) : NULL;
}

static inline const uint32_t *gains_of(struct key_transforms page, ptrdiff_t j)
{
    return page.layout ? gains_at(page, set_of(keys_with_gains(page), page.layout->gains, j))
                       : NULL;
}

/* The fixed rotation, and its inverse. */
void rotate(float *row, int width);
void unrotate(float *row, int width);

/* Between gains and their factors, which are powers of two from 1 up. `gains` may be NULL for ones.
 * `factors` has room for the padding. */
void gains_unpack(float *factors, const uint32_t *gains, const struct transform_layout *layout);
void gains_pack(uint32_t *gains, const float *factors, const struct transform_layout *layout);

/* Multiplies a row by G, given its factors. */
void gains_apply(float *row, const float *factors, const struct transform_layout *layout);

/* Turns the first `width` channels of stored row j into what they stand for. */
void transforms_undo(float *row, int width, struct key_transforms page, ptrdiff_t j);

/* What must be the same for keys to meet the same queries, and for their values to add up. */
struct key_basis {
    const uint32_t *gains;        /* or NULL */
    const uint16_t *value_centre; /* NULL unless the values share the keys' transforms */
};

struct key_basis key_basis_of(struct key_transforms page, ptrdiff_t j);
bool key_basis_equal(struct key_basis a, struct key_basis b, const struct transform_layout *layout);

/* The keys of a tile that have one basis. A kernel takes them in one step. */
struct key_group {
    uint64_t keys;
    struct key_basis basis;
    int centre_count;
    struct centre {
        const uint16_t *elements;
        uint64_t keys;
    } centres[KEY_TILE];
};

/* Takes the next group out of the keys that are `left`. False if there are none. */
bool key_group_next(struct key_transforms page, uint64_t *left, struct key_group *group);

#endif
