/* The neon backend: 32 registers of 4 lanes. */
#include "simd_neon.h"

#define TILE_VECTORS 4
#define BLOCK_ROWS   4

#include "core/kernels/generic/fused.h"

const struct backend neon_backend = {
    .name = "neon", .simd = SIMD_NAME, .ops = &ops, .wide = &wide, .narrow = &narrow};
