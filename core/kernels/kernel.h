/* The contract between the attention loop and a kernel.
 *
 * The loop decides which query tiles meet which key tiles. A kernel does the arithmetic of one
 * such step, in a layout of its own. Kernels never allocate and never fail. */
#ifndef ATTN_KERNEL_H
#define ATTN_KERNEL_H

#include "row_format.h"

enum {
    MAX_TILE_ROWS = 64,
    NARROW_ROWS = 16, /* the most rows of a narrow kernel's tile */
};

/* Walks the cache lines of rows that will be needed next. */
struct prefetch {
    uintptr_t at, row_end;
    ptrdiff_t row_bytes, stride;
    int lines; /* still to go */
};

static inline struct prefetch prefetch_of(const struct rows *rows)
{
    ptrdiff_t bytes = row_bytes(rows->dtype, rows->width);
    int count = rows->count;
    if (bytes == rows->stride) {
        bytes *= count;
        count = count > 0;
    }
    return (struct prefetch){(uintptr_t)rows->data, (uintptr_t)rows->data + (uintptr_t)bytes, bytes,
                             rows->stride, count * (int)ceil_div(bytes, CACHE_LINE)};
}

enum reach { TO_L1, TO_L2 };

static inline void prefetch_line(uintptr_t at, enum reach reach)
{
    if (reach == TO_L1) // NOLINT(bugprone-branch-clone): the builtin takes only constants
        __builtin_prefetch((const void *)at, 0, 3);
    else
        __builtin_prefetch((const void *)at, 0, 2);
}

static inline void prefetch_lines(struct prefetch *next, int lines, enum reach reach)
{
    if (next->lines > 0 && next->at + (uintptr_t)lines * CACHE_LINE < next->row_end) {
        for (int i = 0; i < lines; i++, next->at += CACHE_LINE)
            prefetch_line(next->at, reach);
        next->lines -= lines;
        return;
    }
    for (; lines > 0 && next->lines > 0; lines--, next->lines--) {
        prefetch_line(next->at, reach);
        next->at += CACHE_LINE;
        if (next->at >= next->row_end) {
            next->row_end += (uintptr_t)next->stride;
            next->at = next->row_end - (uintptr_t)next->row_bytes;
        }
    }
}

/* The running state of a tile of queries. */
struct tile {
    /* Row r has weights exp(unit * (score - max[r])), which add up to sum[r]. */
    _Alignas(CACHE_LINE) float max[MAX_TILE_ROWS];
    float sum[MAX_TILE_ROWS];
    float slope[MAX_TILE_ROWS]; /* ALiBi */
    void *queries;              /* query_bytes(), in the kernel's layout */
    float *output;              /* [tile_rows * padded(value_dim)], likewise; not yet divided */
    int rows, head_dim, value_dim;
    /* The fast softmax may drop a key whose weight is, for every row, below this share of the row's
     * sum so far, not counting the row's heaviest key. */
    float negligible;
    float query_error; /* int16: the largest error of a score, per unit of the key's length */
    int rest;          /* steps until it next looks for such keys */
};

/* One query tile against one key tile. */
struct step {
    /* The kernel's own. */
    _Alignas(CACHE_LINE) float scores[MAX_TILE_ROWS * KEY_TILE];
    float peak[MAX_TILE_ROWS];  /* each row's largest score in this step */
    float decay[MAX_TILE_ROWS]; /* what this step multiplies earlier weights by */

    uint8_t live[KEY_TILE]; /* the keys, or pairs of keys, whose weights are in `scores` */
    int live_count;
    bool dropped; /* some keys were left out, and their values never read */

    /* The loop's. */
    _Alignas(CACHE_LINE) float bias[MAX_TILE_ROWS][KEY_TILE]; /* if `biased`: the float mask */
    float offset[MAX_TILE_ROWS][KEY_TILE]; /* if `centred`: the query times the key's centre */
    float distance[MAX_TILE_ROWS];   /* if `alibi`: the query's position less the first key's */
    uint64_t visible[MAX_TILE_ROWS]; /* if `masked`: bit j is set if the row sees key j */
    struct rows keys, values;        /* packed */
    struct prefetch next_keys, next_values;
    enum reach reach; /* of a narrow kernel's prefetches */
    int count;        /* the keys that take part */
    int64_t first_key;
    bool biased, centred, alibi, masked;
    bool fast;
    /* A plain score stays a bare dot product, and `unit` is the scale. One that softcap, ALiBi or
     * a float mask changes is `adjusted`: multiplied by `scale` first, and `unit` is 1. */
    bool adjusted;
    float scale, softcap, unit;
};

/* What a kernel is chosen for. */
struct work {
    int64_t rows; /* queries that read one key head */
    int head_dim, value_dim;
    attn_dtype keys, values;
    attn_dtype precision; /* the narrowest allowed */
    bool mixed;           /* a tile may be of a float dtype instead of the above */
    bool hides_keys;      /* so it cannot go to a kernel that needs whole tiles */
};

struct kernel {
    const char *name; /* layout, arithmetic and instruction set */
    attn_dtype precision;
    int tile_rows;
    bool drops_keys; /* in the fast softmax */
    /* Its rounding depends on all keys of a tile, so it must not meet a hidden one. A wider kernel
     * takes the steps that hide keys, on the same running state. */
    bool needs_whole_tiles;
    /* Of such a kernel, once the keys and values are packed: false leaves this step to the wider
     * one.
     */
    bool (*is_accurate)(const struct tile *tile, const struct step *step);
    bool (*accepts)(const struct work *work);
    /* Packs the queries and zeroes the output. `spare` holds tile_rows padded rows of floats. */
    void (*begin)(struct tile *tile, const char *const queries[], attn_dtype dtype, float *spare);
    /* Each points `rows` at the form that the kernel reads, in `buffer` if it must convert. */
    void (*pack_keys)(struct rows *rows, void *buffer);
    void (*pack_values)(struct rows *rows, void *buffer);
    /* Both products, and the softmax between them. */
    void (*step)(struct tile *tile, struct step *step);
    /* Writes the output as [tile_rows][padded(value_dim)]. */
    void (*end)(const struct tile *tile, float *rows);
    /* For estimates, in wide float kernels: the first product alone, and f32 weights from any
     * scores. Both lie as [key][tile_rows]. */
    void (*score)(const struct tile *tile, struct step *step);
    void (*weigh)(struct tile *tile, struct step *step);
    /* If set, gives up the registers that pack_keys claimed for the thread. */
    void (*release)(void);
};

static inline void kernel_release(const struct kernel *kernel)
{
    if (kernel && kernel->release)
        kernel->release();
}

/* Vectorised conversions of `count` elements between a float dtype and f32 or f64. */
struct row_ops {
    void (*to_f32)(float *to, const char *from, attn_dtype dtype, int count);
    /* Writes what row `j` stands for, padded with zeros to a whole vector. */
    void (*decode)(float *to, const struct rows *rows, ptrdiff_t j);
    /* Writes [count][width]. False if some element may not be finite. */
    bool (*to_f64)(double *to, const struct rows *rows);
    /* Stores from[i] / divisor. False if a result is not finite in `dtype`. */
    bool (*store)(char *to, attn_dtype dtype, const float *from, float divisor, int count);
    bool (*finite)(const struct rows *rows);
    /* Writes each query's products with the centres of the group's keys, or zero, to its line. */
    void (*score_centres)(float lines[][KEY_TILE], const char *const queries[], int rows,
                          attn_dtype dtype, int width, const struct key_group *group);
};

/* Room for a tile's queries as floats, and beside them as whole numbers with a scale. */
static inline size_t query_bytes(const struct kernel *kernel, int head_dim)
{
    int words = padded(head_dim) + (kernel->precision == ATTN_F32 ? 0 : padded(head_dim) / 2 + PAD);
    return sizeof(float) * (size_t)kernel->tile_rows * (size_t)words;
}

enum {
    /* Between packed rows: enough for any head, and an odd number of cache lines, so that a column
     * spreads over the cache's sets. */
    PACKED_STRIDE = ATTN_MAX_HEAD_DIM * sizeof(float) + CACHE_LINE,
    PACKED_ROWS_BYTES = KEY_TILE * PACKED_STRIDE,
    /* The buffer of pack_keys or pack_values: the rows, and room for a 16-bit transpose of them. */
    PACK_BYTES = PACKED_ROWS_BYTES * 3 / 2,
};

#endif
