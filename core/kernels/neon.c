/* The neon backend: 32 registers of 4 lanes. */
#include "simd_neon.h"

#define TILE_VECTORS 4
#define BLOCK_ROWS   4

#include "fused.h"

const struct backend neon_backend = {"neon", SIMD_NAME, &ops, &wide, NULL, &narrow};
