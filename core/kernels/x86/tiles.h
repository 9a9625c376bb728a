/* The wide layout's products on AMX.
 *
 * A tile register holds 16 lines of one vector. Registers 0 to 3 hold a block of the result: 32
 * lines of a strip, which is two vectors of queries. 4 and 5 hold keys or values, a row for each
 * line of the block, and 6 and 7 hold the strip's queries or weights. So four loads feed four
 * products. A block may reach past the rows, keys or channels in use. What it computes there is
 * never read; only the operands' depth must be padded with zeros. */
#ifndef ATTN_TILES_H
#define ATTN_TILES_H

#include "simd_avx512.h"

#include "core/kernels/generic/wide.h"

enum {
    TILE_LINES = 16,
    BLOCK_LINES = 2 * TILE_LINES,
    STRIP_VECTORS = 2,
    LINE_BYTES = sizeof(tile_line),
};

/* Other libraries in the process load configurations of their own, and another job may run on
 * this thread between key tiles. So ours is loaded for each key tile. */
static inline void tiles_claim(void)
{
    static const _Alignas(CACHE_LINE) struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    tile_configure(config);
}

static inline void tiles_release(void)
{
    _tile_release();
}

INLINE void block_zero(void)
{
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
}

INLINE void block_load(const tile_line *lines, int v)
{
    _tile_loadd(0, &lines[0][v], LINE_BYTES);
    _tile_loadd(1, &lines[0][v + 1], LINE_BYTES);
    _tile_loadd(2, &lines[TILE_LINES][v], LINE_BYTES);
    _tile_loadd(3, &lines[TILE_LINES][v + 1], LINE_BYTES);
}

INLINE void block_store(tile_line *lines, int v)
{
    _tile_stored(0, &lines[0][v], LINE_BYTES);
    _tile_stored(1, &lines[0][v + 1], LINE_BYTES);
    _tile_stored(2, &lines[TILE_LINES][v], LINE_BYTES);
    _tile_stored(3, &lines[TILE_LINES][v + 1], LINE_BYTES);
}

/* Adds 16 words of depth to the block. `product` is an intrinsic, whose registers are constants. */
#define BLOCK_MULTIPLY(product, a, a_stride, b, v)                                                 \
    do {                                                                                           \
        _tile_loadd(4, a, a_stride);                                                               \
        _tile_loadd(6, &(b)[0][v], LINE_BYTES);                                                    \
        product(0, 4, 6);                                                                          \
        _tile_loadd(7, &(b)[0][(v) + 1], LINE_BYTES);                                              \
        product(1, 4, 7);                                                                          \
        _tile_loadd(5, (const char *)(a) + TILE_LINES * (ptrdiff_t)(a_stride), a_stride);          \
        product(2, 5, 6);                                                                          \
        product(3, 5, 7);                                                                          \
    } while (0)

#endif
