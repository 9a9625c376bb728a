#include "key_transform.h"

#include <math.h>
#include <string.h>

/* Without irregular signs, a common offset, or what an earlier transform has spread, would pile up
 * in a few channels. */
static void flip_signs(float *row, int size)
{
    for (uint32_t i = 0; i < (uint32_t)size; i++)
        row[i] *= 1 - 2 * (float)(int)(i * i * UINT32_C(0x9e3779b1) >> 31);
}

/* The orthonormal Walsh-Hadamard transform; `size` is a power of two. Each round writes sums to the
 * first half and differences to the second, a form that vectorises at every stride. */
static void hadamard(float *row, int size)
{
    float spare[ATTN_MAX_HEAD_DIM], *from = row, *to = spare, unit = 1 / sqrtf((float)size);
    ptrdiff_t half = size / 2;
    for (int round = size; round > 1; round /= 2) {
        for (ptrdiff_t i = 0; i < half; i++) {
            to[i] = from[2 * i] + from[2 * i + 1];
            to[half + i] = from[2 * i] - from[2 * i + 1];
        }
        float *filled = to;
        to = from;
        from = filled;
    }
    for (int i = 0; i < size; i++)
        row[i] = from[i] * unit; // NOLINT(clang-analyzer-core.Undefined*): size is even or 1
}

static int power_of_two_within(int width)
{
    return 1 << (31 - __builtin_clz((unsigned)width));
}

void rotate(float *row, int width)
{
    int size = power_of_two_within(width);
    flip_signs(row, size);
    hadamard(row, size);
    if (size < width) {
        flip_signs(row + width - size, size);
        hadamard(row + width - size, size);
    }
}

void unrotate(float *row, int width)
{
    int size = power_of_two_within(width);
    if (size < width) {
        hadamard(row + width - size, size);
        flip_signs(row + width - size, size);
    }
    hadamard(row, size);
    flip_signs(row, size);
}

void gains_unpack(float *factors, const uint32_t *gains, const struct transform_layout *layout)
{
    int words = padded(layout->width) / 32;
    for (int d = 0; d < 32 * words; d++)
        factors[d] = 1;
    for (int bit = 0; gains && bit < layout->gain_bits; bit++)
        for (int word = 0; word < words; word++)
            for (uint32_t set = gains[bit * words + word]; set; set &= set - 1)
                factors[32 * word + __builtin_ctz(set)] *= (float)(1 << (1 << bit));
}

void gains_pack(uint32_t *gains, const float *factors, const struct transform_layout *layout)
{
    int words = padded(layout->width) / 32;
    memset(gains, 0, gains_bytes(layout));
    for (int d = 0; d < layout->width; d++) {
        uint32_t exponent = (uint32_t)ilogbf(factors[d]);
        for (int bit = 0; bit < layout->gain_bits; bit++)
            gains[bit * words + d / 32] |= (exponent >> bit & 1) << d % 32;
    }
}

void gains_apply(float *row, const float *factors, const struct transform_layout *layout)
{
    if (layout->rotated)
        unrotate(row, layout->width);
    for (int d = 0; d < layout->width; d++)
        // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Assign): there is one for each channel
        row[d] *= factors[d];
    if (layout->rotated)
        rotate(row, layout->width);
}

void transforms_undo(float *row, int width, struct key_transforms page, ptrdiff_t j)
{
    const uint32_t *gains = gains_of(page, j);
    const uint16_t *centre = centre_of(page, j);
    if (gains) {
        float factors[ATTN_MAX_HEAD_DIM];
        struct transform_layout part = *page.layout;
        gains_unpack(factors, gains, page.layout);
        part.width = width;
        gains_apply(row, factors, &part);
    }
    for (int d = 0; centre && d < width; d++) {
        union {
            uint32_t bits;
            float value;
        } element = {(uint32_t)centre[d] << 16};
        row[d] += element.value;
    }
}

struct key_basis key_basis_of(struct key_transforms page, ptrdiff_t j)
{
    return (struct key_basis){gains_of(page, j),
                              page.layout && page.layout->of_values ? centre_of(page, j) : NULL};
}

bool key_basis_equal(struct key_basis a, struct key_basis b, const struct transform_layout *layout)
{
    return (a.gains == b.gains ||
            (a.gains && b.gains && memcmp(a.gains, b.gains, gains_bytes(layout)) == 0)) &&
           (a.value_centre == b.value_centre ||
            (a.value_centre && b.value_centre &&
             memcmp(a.value_centre, b.value_centre, centre_bytes(layout)) == 0));
}

/* The keys that are in just the same of `count` sets as key j. */
static uint64_t keys_like(const uint64_t sets[], int count, int j)
{
    uint64_t alike = UINT64_MAX;
    for (int i = 0; i < count; i++)
        alike &= sets[i] >> j & 1 ? sets[i] : ~sets[i];
    return alike;
}

bool key_group_next(struct key_transforms page, uint64_t *left, struct key_group *group)
{
    const struct transform_layout *layout = page.layout;
    if (!*left)
        return false;
    int first = __builtin_ctzll(*left);
    group->keys = *left;
    group->basis = key_basis_of(page, first);
    group->centre_count = 0;
    if (layout) {
        group->keys &= keys_like(keys_with_gains(page), layout->gains, first) &
                       keys_like(page.keys, layout->of_values ? layout->centres : 0, first);
        for (int i = 0; i < layout->centres; i++)
            if (page.keys[i] & group->keys)
                group->centres[group->centre_count++] =
                    (struct centre){centre_at(page, i), page.keys[i] & group->keys};
    }
    *left &= ~group->keys;
    return true;
}
