/* AMX in plain C, for tiles of 16 rows of 64 bytes. See intrinsics.h. Where the hardware would
 * raise an exception, an assertion fails. */
#ifndef TESTS_PLAIN_TILES_H
#define TESTS_PLAIN_TILES_H

#include "avx512.h"

#include <assert.h>

// NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp): the compiler's names

union plain_tile {
    uint8_t bytes[16][64];
    uint16_t halves[16][32];
    uint32_t words[16][16];
    float floats[16][16];
};

extern _Thread_local struct plain_tiles {
    bool configured;
    union plain_tile registers[8];
} plain_tiles;

static inline union plain_tile *tile_register(int number)
{
    assert(plain_tiles.configured);
    return &plain_tiles.registers[number];
}

PLAIN void load_tile_config(const uint8_t config[64])
{
    for (int i = 0; i < 64; i++) /* the palette, the bytes of each tile's rows, and their number */
        assert(config[i] == (i == 0 ? 1 : i / 16 == 1 && i % 2 == 0 ? 64 : i / 8 == 6 ? 16 : 0));
    plain_tiles = (struct plain_tiles){.configured = true};
}

#define tile_configure(config) load_tile_config((const uint8_t *)&(config))
#define tile_fence()           ((void)0)
#define _tile_release()        (plain_tiles.configured = false)
#define _tile_zero(number)     memset(tile_register(number), 0, sizeof(union plain_tile))

PLAIN void _tile_loadd(int number, const void *from, ptrdiff_t stride)
{
    for (int row = 0; row < 16; row++)
        memcpy(tile_register(number)->bytes[row], (const char *)from + row * stride, 64);
}

PLAIN void _tile_stored(int number, void *to, ptrdiff_t stride)
{
    for (int row = 0; row < 16; row++)
        memcpy((char *)to + row * stride, tile_register(number)->bytes[row], 64);
}

/* Even and odd products are summed apart, and only then added to the result. */
PLAIN void _tile_dpbf16ps(int sum, int left, int right)
{
    union plain_tile *c = tile_register(sum), *a = tile_register(left), *b = tile_register(right);
    for (int m = 0; m < 16; m++) {
        float sums[32] = {0};
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < 32; n++)
                sums[n] = add_bf16_product(sums[n], a->halves[m][2 * k + n % 2], b->halves[k][n]);
        for (int n = 0; n < 16; n++)
            c->floats[m][n] =
                flushed(flushed(c->floats[m][n]) + flushed(sums[2 * n] + sums[2 * n + 1]));
    }
}

/* The left operand is signed, and the right unsigned. */
PLAIN void _tile_dpbsud(int sum, int left, int right)
{
    union plain_tile *c = tile_register(sum), *a = tile_register(left), *b = tile_register(right);
    for (int m = 0; m < 16; m++)
        for (int k = 0; k < 16; k++)
            for (int n = 0; n < 64; n++)
                c->words[m][n / 4] +=
                    (uint32_t)((int8_t)a->bytes[m][4 * k + n % 4] * b->bytes[k][n]);
}

// NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)

#endif
