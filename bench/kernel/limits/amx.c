#include "core/kernels/x86/tiles.h"
#include "probe.h"

/* The unit draws less power on zeros, and so runs faster than it would on data. */
static double arithmetic(long rounds)
{
    static _Thread_local tile_line operands[BLOCK_LINES];
    for (size_t i = 0; i < sizeof operands / sizeof(uint16_t); i++)
        ((uint16_t *)operands)[i] = (uint16_t)(0x3c00 | (i * 0x9e37 & 0x83ff));
    rounds /= 8;
    tiles_claim();
    block_zero();
    BLOCK_MULTIPLY(_tile_dpbf16ps, operands, LINE_BYTES, operands, 0);
    for (long round = 0; round < rounds; round++) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
    }
    block_store(operands, 0);
    tiles_release();
    return (double)rounds * 4 * (2 * TILE_LINES * LANES * 32);
}

const struct probe probe_amx = {arithmetic, NULL};
