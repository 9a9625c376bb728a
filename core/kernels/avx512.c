/* The avx512 backend: 32 registers of 16 lanes. */
#include "simd_avx512.h"

#define TILE_VECTORS 4
#define BLOCK_ROWS   4

#include "fused.h"

extern const struct kernel avx512_wide_bf16;

const struct backend avx512_backend = {"avx512", SIMD_NAME, &ops, &wide, NULL, &narrow};
const struct backend avx512_bf16_backend = {"avx512", "avx512_bf16",     &ops,
                                            &wide,    &avx512_wide_bf16, &narrow};
