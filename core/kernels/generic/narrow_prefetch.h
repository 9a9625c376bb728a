/* Prefetching for the narrow kernels.
 *
 * Decoding is bound by memory, and a core can wait for only so many cache lines at once. So the
 * next tile's keys and values are prefetched side by side, in small beats, through the whole step:
 * seven eighths of them during the two products, and the rest during the softmax. A beat advances
 * by a fraction of a line and counts nothing, which keeps it to a few instructions. */
#ifndef ATTN_NARROW_PREFETCH_H
#define ATTN_NARROW_PREFETCH_H

#include "simd.h"

enum {
    BLOCK_ROWS = 4,              /* each block of query rows passes over the tile once */
    BEAT_BYTES = 2 * CACHE_LINE, /* that a product reads between beats */
};

struct stream {
    uintptr_t at, row_end;
    uintptr_t advance, gap, stride;
};

struct prefetcher {
    struct stream keys, values;
    int row_beats; /* for each query row's softmax */
    enum reach reach;
};

INLINE struct stream stream_of(const struct prefetch *next, int64_t beats, const void *idle)
{
    if (next->lines == 0)
        return (struct stream){(uintptr_t)idle, UINTPTR_MAX, 0, 0, 0};
    int64_t advance = min64(ceil_div(next->lines * CACHE_LINE, beats), CACHE_LINE);
    return (struct stream){next->at, next->row_end, (uintptr_t)advance,
                           (uintptr_t)(next->stride - next->row_bytes), (uintptr_t)next->stride};
}

/* `bytes` is what the products read in one pass. */
INLINE struct prefetcher prefetcher_open(const struct tile *tile, const struct step *step,
                                         int64_t bytes)
{
    int64_t beats = ceil_div(tile->rows, BLOCK_ROWS) * bytes / BEAT_BYTES;
    int row_beats = (int)(beats / 7 / tile->rows) + 1;
    beats += row_beats * tile->rows;
    return (struct prefetcher){stream_of(&step->next_keys, beats, step),
                               stream_of(&step->next_values, beats, step), row_beats, step->reach};
}

INLINE void stream_beat(struct stream *stream, enum reach reach)
{
    prefetch_line(stream->at, reach);
    stream->at += stream->advance;
    if (__builtin_expect(stream->at >= stream->row_end, 0)) {
        stream->at += stream->gap;
        stream->row_end += stream->stride;
    }
}

INLINE void beat(struct prefetcher *prefetcher)
{
    stream_beat(&prefetcher->keys, prefetcher->reach);
    stream_beat(&prefetcher->values, prefetcher->reach);
}

/* Call it before each load of `bytes` in an unrolled run that reads a multiple of BEAT_BYTES. Most
 * calls compile to nothing. */
INLINE void pace(struct prefetcher *prefetcher, ptrdiff_t load, ptrdiff_t bytes)
{
    if (load * bytes % BEAT_BYTES == 0)
        beat(prefetcher);
}

/* How many times to unroll a loop that reads `bytes`, for a run of whole beats. */
INLINE int beat_unrolling(ptrdiff_t bytes)
{
    return bytes < BEAT_BYTES ? (int)(BEAT_BYTES / bytes) : 1;
}

/* Runs a product over the tile's rows, BLOCK_ROWS at a time, with the row count a constant. The
 * prefetcher is copied, so that it can live in registers. */
#define BY_ROWS(product, dtype, tile, step, shared_prefetcher)                                     \
    do {                                                                                           \
        struct prefetcher own = *(shared_prefetcher);                                              \
        for (int first = 0, left; (left = (tile)->rows - first) > 0; first += BLOCK_ROWS)          \
            left >= BLOCK_ROWS ? product(dtype, BLOCK_ROWS, tile, step, first, &own)               \
            : left == 1        ? product(dtype, 1, tile, step, first, &own)                        \
            : left == 2        ? product(dtype, 2, tile, step, first, &own)                        \
                               : product(dtype, 3, tile, step, first, &own);                              \
        *(shared_prefetcher) = own;                                                                \
    } while (0)

#endif
