/* The avx2 backend: 16 registers of 8 lanes. */
#include "simd_avx2.h"

#define TILE_VECTORS 2
#define BLOCK_ROWS   2

#include "core/kernels/generic/fused.h"

const struct backend avx2_backend = {
    .name = "avx2", .simd = SIMD_NAME, .ops = &ops, .wide = &wide, .narrow = &narrow};
