/* The sketch of a full tile of keys and values, and the kernels that read it.
 *
 * It holds the mean key and the mean value. What is left of each key is divided by any gains
 * of the page and rotated, so that its channels are alike, and kept as a code from 0 to 3 for each
 * channel. The code stands for (code - 1.5) times the key's scale. Data directories hold this form,
 * so it must never change.
 *
 *   codes   [word][SKETCH_LANES][4]   Byte c of lane l holds channel 4 word + c. Its pairs of bits
 *                                     belong to keys l, l + 16, l + 32 and l + 48.
 *   scales  [KEY_TILE]                bf16
 *   means   [padded(width)] by side   bf16. The first is NaN if the tile cannot be estimated. */
#ifndef ATTN_SKETCH_H
#define ATTN_SKETCH_H

#include "kernel.h"

enum { CODES_PER_BYTE = 4, SKETCH_LANES = KEY_TILE / CODES_PER_BYTE, MOST_LANES = 16 };

#define CODE_MIDDLE 1.5f

struct sketch_layout {
    int words, widths[2];
    ptrdiff_t scales, means[2], bytes;
};

static inline struct sketch_layout sketch_layout_of(int head_dim, int value_dim)
{
    struct sketch_layout layout = {(head_dim + 3) / 4, .widths = {head_dim, value_dim}};
    layout.scales = (ptrdiff_t)layout.words * 4 * SKETCH_LANES;
    layout.bytes = layout.scales + KEY_TILE * (ptrdiff_t)sizeof(uint16_t);
    for (int side = 0; side < 2; side++) {
        layout.means[side] = layout.bytes;
        layout.bytes += padded(layout.widths[side]) * (ptrdiff_t)sizeof(uint16_t);
    }
    return layout;
}

/* What choosing needs to know of a tile, so that it touches no page. It is one record:
 *
 *   weights  [row][KEY_TILE]       f16: exp(estimated logit - max), times a constant
 *   mean     [padded(value_dim)]   bf16, of the values
 *   maxes    [row]                 f32: the row's largest logit so far */
struct guess_layout {
    ptrdiff_t mean, maxes, bytes;
};

static inline struct guess_layout guess_layout_of(int64_t rows, int value_dim)
{
    ptrdiff_t mean = rows * KEY_TILE * (ptrdiff_t)sizeof(uint16_t),
              maxes = mean + padded(value_dim) * (ptrdiff_t)sizeof(uint16_t);
    return (struct guess_layout){mean, maxes,
                                 round_up(maxes + rows * (ptrdiff_t)sizeof(float), CACHE_LINE)};
}

struct scan_row {
    _Alignas(CACHE_LINE) float query[ATTN_MAX_HEAD_DIM]; /* padded with zeros */
    float gained[ATTN_MAX_HEAD_DIM];                     /* likewise, times the present gains */
    int8_t rotated[ATTN_MAX_HEAD_DIM];                   /* likewise, from that */
    float sums[MOST_LANES], squares[MOST_LANES];         /* of the weights so far, in parts */
    float max;
    float unit, middle; /* a score is unit * (rotated . codes - middle) * the key's scale */
};

/* The query rows of one key head, on their way through some of its tiles. */
struct scan {
    struct sketch_layout layout;
    struct guess_layout guess_layout;
    struct scan_row *rows;
    int count;
    float scale, softcap;
    enum reach reach;
};

struct scanner_row {
    float max;   /* the row's largest logit in all tiles */
    float floor; /* a key is chosen if its weight reaches this */
    float *tail; /* [padded(value_dim) + 1]: the other keys' output, and the sum of their weights */
    float known_max, factor; /* the kernel's own: factor undoes a guess's unit */
};

struct sketch_ops {
    /* Estimates each row's weights in a tile, and meanwhile prefetches the sketch at `next`. */
    void (*guess)(const struct scan *scan, const char *sketch, const char *next, char *guess);
    /* Adds the true weights of the group's keys that each row sees to its sums. */
    void (*weigh)(const struct scan *scan, const struct rows *keys, const struct key_group *group,
                  const uint64_t visible[]);
    /* Gives the keys that some row chooses, and adds the others to the tails, at the tile's mean
     * value. If more than `most` are chosen, all are. */
    uint64_t (*select_keys)(const struct guess_layout *layout, const char *guess,
                            struct scanner_row rows[], int count, int most);
};

#endif
